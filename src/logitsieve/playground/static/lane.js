// One chain with the text that it writes and the charts of a draw.

import { drawCharts, scaleBars } from "./charts.js";
import { element, fill, setChildren, showMessage, visible } from "./dom.js";
import { Editor } from "./editor.js";
import { ask, latest } from "./server.js";

const MOST_BITS = 10; // The surprise that gets the deepest colour.
const ENDINGS = { end: "ended", limit: "limit reached" };

export class Lane {
  // A token is { id }, and once the server has seen it also { text, surprise, stop }.
  constructor(page) {
    this.page = page;
    this.root = document.querySelector("#lane").content.firstElementChild.cloneNode(true);
    this.text = this.root.querySelector(".tokens");
    this.error = this.root.querySelector(".text .error");
    this.charts = this.root.querySelector(".charts");
    this.tokens = [];
    this.spans = {};
    this.lookedAt = null;
    this.refresh = latest(() => this.explain());
    this.catchUp = latest(() => this.describeTokens());
    this.editor = new Editor(this.root, page, () => page.chainChanged(this));

    this.text.onclick = ({ target }) => target.dataset.place && page.look(Number(target.dataset.place));
    this.text.onkeydown = (event) => moveFocus(event, "ArrowLeft", "ArrowRight")?.click();
    this.root.querySelector(".bars").onkeydown = (event) => moveFocus(event, "ArrowUp", "ArrowDown");
  }

  get ids() {
    return this.tokens.map((token) => token.id);
  }

  get hasEnded() {
    return Boolean(this.tokens.at(-1)?.stop);
  }

  // The place that the charts show. No token follows the end.
  get at() {
    return Math.min(this.page.at ?? Infinity, this.tokens.length - this.hasEnded);
  }

  place(at) {
    const { ids } = this;
    return { ...this.page.setup, chain: this.editor.chain ?? "", tokens: ids.slice(0, at), token: ids[at] };
  }

  // An answer is dropped if `tokens` was replaced while it was on its way.
  setTokens(tokens) {
    this.tokens = tokens;
    this.catchUp();
  }

  // The token that the chain draws at a place, or null with the reason in view.
  async drawAt(at) {
    await this.editor.settled();
    const token = this.editor.chain === null ? null : await this.ask("step", { ...this.place(at), token: null });
    if (!token) this.root.querySelector(".error:not([hidden])")?.scrollIntoView({ block: "nearest" });
    return token;
  }

  async step() {
    const { tokens } = this;
    const { length } = tokens;
    const token = !this.hasEnded && await this.drawAt(length);
    if (!token || tokens !== this.tokens || length !== tokens.length) return false;
    tokens.push(token);
    return !token.stop;
  }

  async describeTokens() {
    const { tokens } = this;
    for (const [at, token] of tokens.entries()) {
      if (!this.page.isReady || tokens !== this.tokens) return;
      if ("text" in token) continue;
      const found = await this.ask("step", this.place(at));
      if (!found) return;
      Object.assign(token, found);
      this.page.refresh();
    }
  }

  async ask(route, place) {
    try {
      const answer = await ask(route, place);
      showMessage(this.error, "");
      return answer;
    } catch (error) {
      showMessage(this.error, error.isAboutChain ? "" : error.message);
      if (error.isAboutChain && this.editor.chain !== null) showMessage(this.editor.error, error.message);
      return null;
    }
  }

  async explain() {
    const { at, tokens } = this;
    const isWaiting = !this.page.isReady || tokens.slice(0, at + 1).some((token) => !("text" in token));
    if (isWaiting) this.catchUp();
    const place = this.place(at);
    this.charts.ariaBusy = true;
    const data = isWaiting || this.editor.chain === null ? null : await this.ask("explain", place);
    this.charts.ariaBusy = this.charts.querySelector(".bars").inert = !data;
    if (!data || this.editor.chain === null) return;
    showMessage(this.editor.error, "");
    const isNext = place.token === undefined;
    this.charts.querySelector("h2").textContent = isNext ? "Next token" : `Token ${at + 1}`;
    this.charts.querySelector(".hint").textContent =
      isNext ? "Choose any token to write it." : "Choose another token to branch from here.";
    drawCharts(this.charts, data, place.token, (id) => {
      if (tokens === this.tokens) this.page.branch(this, [...tokens.slice(0, at), { id }]);
    });
    if (this.root.isConnected) scaleBars(this.root.parentNode);
  }

  drawText(difference) {
    const hadFocus = this.text.contains(document.activeElement);
    const { at } = this;
    const { scrollTop, scrollHeight, clientHeight } = this.text;
    const isFollowing = this.page.at === null && scrollTop + clientHeight > scrollHeight - 8;
    const span = (name, attributes, text) => {
      const node = (this.spans[name] ??= element("span"));
      if (node.textContent !== text) node.textContent = text;
      return fill(node, attributes);
    };
    const option = (place) =>
      ({ role: "option", "data-place": place, "aria-selected": place === at, tabindex: place === at ? 0 : -1 });
    const tokens = this.tokens.map(({ text = "…", surprise = 0 }, place) => span(place, {
      ...option(place),
      class: place === difference ? "token differs" : "token",
      title: `${surprise.toFixed(1)} bits of surprise`,
      style: { "--surprise": Math.min(surprise / MOST_BITS, 1) },
    }, visible(text).replaceAll("\n", "↵\n")));
    const end = this.hasEnded
      ? span("ending", { class: "ending" }, ENDINGS[this.tokens.at(-1).stop])
      : span("next", { ...option(this.tokens.length), class: "next" }, "next");
    const { prompt, chat } = this.page.setup;
    const start = span("prompt", { class: "prompt" }, visible(prompt) + (chat ? "\n" : ""));
    setChildren(this.text, [start, ...tokens, end]);
    if (isFollowing) this.text.scrollTop = this.text.scrollHeight;
    else if (this.page.at !== this.lookedAt) reveal(this.text, (this.page.at !== null && tokens[at]) || end);
    this.lookedAt = this.page.at;
    if (hadFocus && !this.text.contains(document.activeElement)) this.text.querySelector("[tabindex='0']").focus();
  }
}

// Unlike `scrollIntoView`, this moves the box and leaves the page where it is.
function reveal(box, node) {
  const top = node.offsetTop - box.scrollTop;
  if (top < 0 || top + node.offsetHeight > box.clientHeight) box.scrollTop = node.offsetTop - box.clientHeight / 2;
}

// Arrows, Home and End within a list that is one stop for the Tab key. Gives the item moved to.
function moveFocus(event, back, forward) {
  const items = [...event.currentTarget.querySelectorAll("[tabindex]")];
  const from = items.indexOf(event.target);
  const item = items[{ [back]: from - 1, [forward]: from + 1, Home: 0, End: items.length - 1 }[event.key]];
  if (!item || event.altKey) return null;
  event.preventDefault();
  item.focus();
  return item;
}
