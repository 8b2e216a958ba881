// A lane's text: its tokens, and keeping the one that matters in view.

import { element, fill, moveFocus, setChildren, visible } from "./dom.js";

const MOST_BITS = 10; // The surprise that gets the deepest colour.
const ENDINGS = { end: "ended", limit: "limit reached" };
const characters = new Intl.Segmenter();

export class TextBox {
  spans = {};
  follows = true;
  lookedAt = null;

  constructor(box, onChoose) {
    this.box = box;
    box.onclick = ({ target }) => target.dataset.position && onChoose(Number(target.dataset.position));
    box.onkeydown = (event) => moveFocus(event, "ArrowLeft", "ArrowRight")?.click();
    // Scrolling away stops the following, and scrolling to the end starts it again.
    box.onscroll = () => {
      if (Math.abs(box.scrollTop - this.ownScroll) <= 1) return;
      const isAtEnd = box.scrollTop + box.clientHeight > box.scrollHeight - 8;
      this.follows = isAtEnd && this.lookedAt === null;
    };
    new ResizeObserver(() => this.reveal()).observe(box);
  }

  span(name, attributes, text) {
    const node = (this.spans[name] ??= element("span"));
    if (node.textContent !== text) node.textContent = text;
    return fill(node, attributes);
  }

  // `lookedAt` is the position that the user chose, or null. `rest` is any text that has no tokens yet.
  draw({ opening, tokens, rest, at, lookedAt, difference }) {
    const hadFocus = this.box.contains(document.activeElement);
    const option = (position) =>
      ({ role: "option", "data-position": position, "aria-selected": position === at, tabindex: position === at ? 0 : -1 });
    const texts = wholeCharacters(tokens.map(({ text }) => text));
    const spans = tokens.map(({ surprise, avoided = [], inside, forced }, position) => this.span(position, {
      ...option(position),
      class: ["token", position === difference && "differs", avoided.length && "went-back", inside && "inside", forced && "forced"]
        .filter(Boolean).join(" "),
      title: [`${surprise.toFixed(1)} bits of surprise.`, forced && "Between forced it.", avoided.length && wentBack(avoided)]
        .filter(Boolean).join(" "),
      style: { "--surprise": Math.min(surprise / MOST_BITS, 1) },
    }, shown(texts[position])));
    const stop = tokens.at(-1)?.stop;
    let end;
    if (rest !== null) end = this.span("plain", { class: "plain" }, shown(rest));
    else if (stop) end = this.span("ending", { class: "ending" }, ENDINGS[stop]);
    else end = this.span("next", { ...option(tokens.length), class: "next" }, "next");
    setChildren(this.box, [this.span("prompt", { class: "prompt" }, visible(opening)), ...spans, end]);
    this.follows ||= lookedAt !== this.lookedAt;
    this.lookedAt = lookedAt;
    this.target = (lookedAt !== null && spans[at]) || end;
    this.reveal();
    if (hadFocus && !this.box.contains(document.activeElement)) (this.box.querySelector("[tabindex='0']") ?? spans.at(-1))?.focus();
  }

  // Unlike `scrollIntoView`, this moves the box and leaves the page where it is.
  reveal() {
    const { box, target } = this;
    if (!this.follows || !target) return;
    const top = target.offsetTop - box.scrollTop;
    if (top < 0 || top + target.offsetHeight > box.clientHeight) box.scrollTop = target.offsetTop - box.clientHeight / 2;
    this.ownScroll = box.scrollTop;
  }
}

export function listed(phrases) {
  return new Intl.ListFormat("en-GB").format(phrases.map((phrase) => `“${visible(phrase)}”`));
}

export function wentBack(avoided) {
  return `The text went back to here, to avoid ${listed(avoided)}.`;
}

function shown(text) {
  return visible(text).replaceAll("\n", "↵\n");
}

// A flag or an accented letter that spans tokens goes whole with the last of them.
function wholeCharacters(texts) {
  const whole = texts.join("");
  const segments = characters.segment(whole);
  let [start, end] = [0, 0];
  return texts.map((text) => {
    end += text.length;
    const from = start;
    start = segments.containing(end)?.index ?? end;
    return whole.slice(from, start);
  });
}
