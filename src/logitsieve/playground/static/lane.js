// One chain with the text that it writes and the charts of a draw.

import { Bars, drawOverview, scaleBars } from "./charts.js";
import { element, showMessage } from "./dom.js";
import { Editor } from "./editor.js";
import { afterPause, ask, latest } from "./server.js";
import { TextBox, listed, wentBack } from "./text.js";

const SIDES = {
  inside: "The inside chain runs here.",
  outside: "The outside chain runs here.",
  forced: "The budget is spent, so Between forces this token.",
};

export class Lane {
  // A token is { id }, and once the server has seen it also { text, surprise, stop }. Where the text
  // went back to avoid a phrase, it has the ids that were `masked` and the phrases `avoided`. It is
  // `midword` if it spells a phrase that was written only as the start of a longer word. With a
  // Between, it can be `inside` a span, and can have been `forced` when it was written.
  tokens = [];
  savedText = ""; // The address's, for as long as the tokens have no text of their own.

  constructor(page) {
    this.page = page;
    this.root = document.querySelector("#lane").content.firstElementChild.cloneNode(true);
    const find = (selector) => this.root.querySelector(selector);
    for (const name of ["charts", "hint", "word", "answers"]) this[name] = find(`.${name}`);
    this.error = find(".text .error");
    this.box = new TextBox(find(".tokens"), (position) => this.choose(position));
    this.bars = new Bars(find(".bars"));
    this.refresh = latest(() => this.explain());
    this.catchUp = latest(() => this.describeTokens());
    this.editor = new Editor(this.root, page, () => page.chainChanged(this), () => this.requestAt(this.tokens.length));
    this.word.oninput = afterPause(250, this.refresh);
  }

  get ids() {
    return this.tokens.map((token) => token.id);
  }

  get text() {
    return this.isDescribed ? this.tokens.map(({ text }) => text).join("") : this.savedText;
  }

  get isDescribed() {
    return this.tokens.every((token) => "text" in token);
  }

  get hasEnded() {
    return Boolean(this.tokens.at(-1)?.stop);
  }

  // The position that the charts show. No token follows the end.
  get at() {
    return Math.min(this.page.at ?? Infinity, this.tokens.length - this.hasEnded);
  }

  requestAt(at) {
    const { ids, page: { setup, model } } = this;
    const backtracks = this.tokens.slice(0, at + 1).map(({ masked }, position) => [position, masked]);
    const masked = Object.fromEntries(backtracks.filter(([, found]) => found?.length));
    const midword = this.tokens[at - 1]?.midword;
    return { ...setup, model, chain: this.editor.chain ?? "", tokens: ids.slice(0, at), token: ids[at], masked, midword };
  }

  // An answer is dropped if `tokens` was replaced while it was on its way.
  setTokens(tokens, savedText = "") {
    Object.assign(this, { tokens, savedText });
  }

  // On a small screen, the bars that this changes can be out of sight.
  choose(position) {
    this.page.look(position);
    const { top } = this.bars.list.getBoundingClientRect();
    if (top > innerHeight - 100) this.root.querySelector(".text").scrollIntoView({ block: "start" });
  }

  // The token that the chain writes at a position, or null with the reason in view.
  async drawAt(at) {
    await this.editor.settled();
    const request = { ...this.requestAt(at), token: null };
    delete request.masked[at];
    const found = this.editor.chain === null ? null : await this.ask("step", request);
    if (!found) this.root.querySelector(".error:not([hidden])")?.scrollIntoView({ block: "nearest" });
    return found;
  }

  // Gives whether it can go on.
  async step(isWanted) {
    const { tokens } = this;
    await this.catchUp(); // Only the server can tell whether the text has ended.
    const canGoOn = isWanted() && tokens === this.tokens && this.isDescribed && !this.hasEnded;
    const token = canGoOn && await this.drawAt(tokens.length);
    if (!token || tokens !== this.tokens) return false;
    tokens.push(token);
    return !this.hasEnded;
  }

  async describeTokens() {
    const { tokens } = this;
    for (const [at, token] of tokens.entries()) {
      if (!this.page.isReady || tokens !== this.tokens) return;
      if ("text" in token) continue;
      const found = await this.ask("step", this.requestAt(at));
      if (!found) return;
      Object.assign(token, found);
      this.page.refresh();
    }
  }

  async ask(route, request) {
    try {
      const answer = await ask(route, request);
      showMessage(this.error, "");
      return answer;
    } catch (error) {
      showMessage(this.error, error.isAboutChain ? "" : error.message);
      if (error.isAboutChain && this.editor.chain === request.chain) this.editor.showMistake(error);
      return null;
    }
  }

  async explain() {
    const { at, tokens, page, editor } = this;
    const isWaiting = !page.isReady || tokens.slice(0, at + 1).some((token) => !("text" in token));
    this.catchUp();
    if (!page.isReady) showMessage(this.error, "");
    const request = { ...this.requestAt(at), rest: this.ids.slice(at), word: this.word.value };
    this.charts.ariaBusy = true;
    const found = isWaiting || editor.chain === null ? null : await this.ask("explain", request);
    await this.bars.released();
    const data = editor.chain === null ? null : found;
    this.charts.ariaBusy = this.bars.list.inert = !data;
    if (data && editor.chain === request.chain) editor.showMistake(null);
    this.hint.classList.toggle("mistake", editor.hasMistake && !data);
    if (!data) {
      this.hint.textContent = editor.mistake?.message.split("\n")[0] ?? page.obstacle ?? (this.error.textContent || "Working…");
      return;
    }
    const isNext = request.token === undefined;
    const side = data.funnel.find((stage) => stage.side)?.side ?? "";
    editor.list.showSide(side);
    this.markSpans(tokens, data.inside);
    this.charts.querySelector("h2").textContent = isNext ? "Next token" : `Token ${at + 1}`;
    this.hint.textContent = [
      SIDES[side],
      tokens[at]?.avoided?.length && !isNext && wentBack(tokens[at].avoided),
      data.avoided.length && `The chain's first choice here leads to ${listed(data.avoided)}, so it draws again.`,
      isNext ? "Choose any token to write it." : "Choose another token to branch from here.",
    ].filter(Boolean).join(" ");
    this.answers.replaceChildren(...data.answers.map((answer) => element("p", {}, answer)));
    this.bars.draw(data, request.token, side === "forced", (id) => {
      const token = { id, forced: side === "forced" && id === data.drawn };
      if (tokens === this.tokens && id !== request.token) page.branch(this, [...tokens.slice(0, at), token]);
    });
    drawOverview(this.charts, data);
    if (this.root.isConnected) scaleBars(this.root.parentNode);
  }

  // Which tokens are inside a span depends on the chain's markers as they are now.
  markSpans(tokens, inside) {
    const changed = tokens.filter((token, position) => position < inside.length && Boolean(token.inside) !== inside[position]);
    for (const token of changed) token.inside = !token.inside;
    if (changed.length) this.drawText(this.page.difference);
  }

  // The address's text stands in for the tokens that the server has not described.
  textAfter(known) {
    const start = known.map(({ text }) => text).join("");
    if (this.text && this.text.startsWith(start)) return this.text.slice(start.length);
    const missing = this.tokens.length - known.length;
    return missing > 1 ? ` [${missing} tokens]` : "…";
  }

  drawText(difference) {
    const { tokens, at, page } = this;
    const opening = page.setup.prompt + (page.setup.chat ? "\n" : "");
    const known = page.isTextForeign ? [] : tokens.filter((token) => "text" in token);
    const rest = known.length < tokens.length ? this.textAfter(known) : null;
    this.box.draw({ opening, tokens: known, rest, at, lookedAt: page.at, difference });
    for (const name of ["inside", "forced"]) this.root.querySelector(`.key.${name}`).hidden = !known.some((token) => token[name]);
  }
}
