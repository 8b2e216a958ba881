// The three pictures of one draw: bars for the likeliest tokens, the funnel and the whole row.

import { KEPT, coloured, element, fill, moveFocus, setChildren, shape, visible } from "./dom.js";

const FLOOR = -12; // The curve's lowest power of ten.

function percent(share) {
  if (share === 0 || share === 1) return `${share * 100}%`;
  if (share < 0.0001) return "<0.01%";
  if (share > 0.9995) return ">99.9%";
  return `${(share * 100).toFixed(share < 0.01 ? 2 : 1)}%`;
}

// Tokens that end inside a character would all look alike, so they show their ids.
function spelled({ id, text }) {
  const shown = visible(text).replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "→");
  return shown.replace(/^$|\ufffd+$/, `#${id}`);
}

function bar(share, kind = "") {
  return element("i", { class: `bar ${kind}`, style: { "--share": share } });
}

// One scale for all the lanes, so that their bars can be compared.
export function scaleBars(lanes) {
  const shares = [...lanes.querySelectorAll(".bars .bar")].map((bar) => bar.style.getPropertyValue("--share"));
  lanes.style.setProperty("--largest", Math.max(0, ...shares));
  const lengths = [...lanes.querySelectorAll(".fate")].map((fate) => fate.textContent.length);
  lanes.style.setProperty("--longest-fate", Math.max(6, ...lengths));
}

export function drawOverview(root, data) {
  root.querySelector(".funnel tbody").replaceChildren(...funnel(data));
  root.querySelector(".curve").replaceChildren(...curve(data));
  root.querySelector(".overview").hidden = false;
}

// A stage has its card's colour. The mask has no card.
function colourOf(fate, stages) {
  if (fate === KEPT) return coloured(KEPT);
  const { position } = stages[fate + 1];
  return position === undefined ? { "--colour": "var(--bad)" } : coloured(position);
}

export class Bars {
  pressed = null;

  constructor(list) {
    this.list = list;
    list.onkeydown = (event) => moveFocus(event, "ArrowUp", "ArrowDown");
    list.onpointerdown = () => {
      this.pressed = new Promise((resolve) => {
        const over = new AbortController();
        const release = () => {
          over.abort();
          setTimeout(resolve, 50); // The click comes after the pointer has gone up.
        };
        for (const name of ["pointerup", "pointercancel", "blur"]) addEventListener(name, release, over);
      });
    };
  }

  // A bar that changed under a pressed pointer would lose the click, or give it to another token.
  async released() {
    for (let waited; waited !== this.pressed;) await (waited = this.pressed);
  }

  // The buttons stay, and keep the focus.
  draw({ tokens, funnel, drawn }, written, isForced, onChoose) {
    const { list } = this;
    const hadFocus = list.contains(document.activeElement);
    setChildren(list, tokens.map((token, position) => {
      const isKept = token.fate === KEPT;
      const fate = isKept ? percent(token.after) : funnel[token.fate + 1].name;
      const tag = token.id === written ? "written" : token.id !== drawn ? "" : isForced ? "forced" : "drawn";
      const label = `${spelled(token)}: rank ${token.rank}, ${percent(token.before)} before, `
        + `${isKept ? `${fate} after` : `removed by ${fate}`}${tag && `, ${tag}`}`;
      const button = list.children[position] ?? element("button", { type: "button" });
      button.replaceChildren(
        element("span", { class: "name" }, element("code", {}, spelled(token)), element("small", {}, tag)),
        element("span", { class: "pair" }, bar(token.before, "before"), bar(token.after)),
        element("span", { class: "number" }, percent(token.before)),
        element("span", { class: "fate" }, fate));
      return fill(button, {
        class: isKept ? "kept" : "removed", style: colourOf(token.fate, funnel),
        "data-id": token.id, "data-tag": tag, title: `${label} (id ${token.id})`, "aria-label": label,
        tabindex: token.id === (written ?? drawn) ? 0 : -1, onclick: () => onChoose(token.id),
      });
    }));
    if (hadFocus && !list.contains(document.activeElement)) list.querySelector("[tabindex='0']").focus();
  }
}

function funnel({ funnel: stages }) {
  const cell = (share, text) => element("td", {}, element("span", {}, text), bar(share));
  const between = stages.findIndex((stage) => stage.side);
  return stages.map(({ name, kept, mass, note, side }, index) =>
    element("tr", {
      class: side && index > between ? "nested" : "",
      style: index ? colourOf(index - 1, stages) : { "--colour": "var(--soft)" },
    },
      element("th", { scope: "row" }, name, element("small", {}, note)),
      cell(Math.log1p(kept) / Math.log1p(stages[0].kept), kept.toLocaleString("en")),
      cell(mass, percent(mass))));
}

// Both axes are logarithmic. Each strip stands for the ranks up to its own.
function curve({ curve: points, funnel: stages }) {
  const [left, right, top, bottom] = [34, 356, 6, 114];
  const size = points.at(-1)[0];
  const x = (rank) => left + ((right - left) * Math.log(rank)) / Math.log(size + 1);
  const y = (power) => top + ((bottom - top) * Math.max(power, FLOOR + 0.2)) / FLOOR;
  const strips = points.map(([rank, probability, fate], index) => {
    const start = x((points[index - 1]?.[0] ?? 0) + 1);
    const height = y(Math.log10(probability));
    return shape("rect", {
      x: start, width: x(rank + 1) - start, y: height, height: bottom - height,
      class: fate === KEPT ? "kept" : "removed", style: colourOf(fate, stages),
    });
  });
  const heights = [0, -3, -6, -9].flatMap((power) => [
    shape("line", { x1: left, x2: right, y1: y(power), y2: y(power) }),
    shape("text", { x: left - 5, y: y(power) + 3, "text-anchor": "end" }, power ? `1e${power}` : "1"),
  ]);
  const ranks = [1, 10, 100, 1e3, 1e4, 1e5].filter((rank) => x(rank) < right - 10).map((rank) =>
    shape("text", { x: x(rank), y: bottom + 13, "text-anchor": "middle" },
      rank.toLocaleString("en", { notation: "compact" })));
  return [...heights, ...strips, ...ranks];
}
