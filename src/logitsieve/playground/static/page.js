// The page: what the lanes share, and the controls above them.

import { addressOf, readAddress } from "./address.js";
import { showMessage } from "./dom.js";
import { Lane } from "./lane.js";
import { afterPause, ask, atMostEvery, latest, watchServer } from "./server.js";
import { listed } from "./text.js";

const TOKENS_AT_A_TIME = 100;
const PHRASES_SHOWN = 8;
const FIELDS = ["prompt", "negative", "avoid", "seed"];
const byId = (id) => document.getElementById(id);

class Page {
  lanes = [];
  status = { state: "loading" }; // The server's.
  model = ""; // The one whose ids the tokens are.
  at = null; // The position that the charts show, or null to follow the text.
  opening = {}; // The prompt that the text follows. The field is ahead of it during an edit.
  run = null; // The writing that is under way, with how many tokens it has `left`.
  stepping = null; // The last step that was asked for. It can outlast the run that asked.

  constructor(catalogue) {
    this.catalogue = catalogue;
    this.isUnstarted = !new URLSearchParams(location.hash.slice(1)).has("chain");
    this.saveSoon = atMostEvery(300, () => this.save());
    const promptPaused = afterPause(250, () => this.refresh());
    for (const id of ["prompt", "chat"]) {
      byId(id).oninput = () => {
        byId("no-template").hidden = true;
        this.clear();
        promptPaused();
      };
    }
    for (const id of ["negative", "seed"]) byId(id).oninput = promptPaused;
    this.readPhrases = latest(() => this.showPhrases());
    byId("avoid").oninput = afterPause(250, this.readPhrases);
    byId("compare").onchange = ({ target }) => this.compare(target.checked);
    byId("write").onclick = () => (this.run ? this.stop() : this.write(TOKENS_AT_A_TIME));
    byId("step").onclick = () => (this.run ? this.run.left++ : this.write(1));
    byId("clear").onclick = byId("start-again").onclick = () => {
      this.clear();
      this.refresh();
    };
    byId("rewrite").onclick = () => this.rewrite();
    byId("difference").firstChild.onclick = () => this.look(this.difference);
    addEventListener("keydown", ({ key, ctrlKey, metaKey }) => {
      if (key === "Enter" && (ctrlKey || metaKey)) byId("write").click();
      if (key === "Escape") this.stop();
    });
    // Not "hashchange": the entry that `remember` adds has the same address until the next save.
    addEventListener("popstate", () => this.open());
    byId("setup").disabled = false;
  }

  get setup() {
    return { ...Object.fromEntries(FIELDS.map((id) => [id, byId(id).value])), chat: byId("chat").checked };
  }

  get hasSeed() {
    const { seed } = this.setup;
    return /^\s*\d+\s*$/.test(seed) && BigInt(seed) < 2n ** 64n;
  }

  get hasText() {
    return this.lanes.some((lane) => lane.tokens.length);
  }

  get isTextForeign() {
    return this.hasText && this.serverModel !== undefined && this.model !== this.serverModel;
  }

  // Why nothing can be written or charted now, or null.
  get obstacle() {
    const { state, message } = this.status;
    if (state === "down") return message;
    if (state === "failed") return "There is no model to chart.";
    if (this.isTextForeign) return "This text is another model's.";
    if (state === "loading") return "The charts appear when the model is ready.";
    if (!byId("bad-phrases").hidden) return "The phrases to avoid need mending.";
    return this.hasSeed ? null : "The seed needs mending.";
  }

  get isReady() {
    return this.obstacle === null;
  }

  // The first position where both texts have a token and they differ, or -1.
  get difference() {
    const [first, second = []] = this.lanes.map((lane) => lane.ids);
    return first.findIndex((id, position) => position < second.length && id !== second[position]);
  }

  get comparison() {
    if (this.difference >= 0) return `The texts first differ at token ${this.difference + 1}`;
    const broken = this.lanes.findIndex(({ editor }) => editor.hasMistake);
    if (broken >= 0) return `Chain ${"AB"[broken]} has a mistake, so it cannot write.`;
    const [shorter, longer] = this.lanes.map(({ tokens }) => tokens.length).sort((a, b) => a - b);
    if (shorter < longer) return `One text is ${longer - shorter} tokens longer. Rewrite compares them from the start.`;
    return `Both chains use the same seed.${shorter ? " Their texts agree so far." : ""}`;
  }

  open() {
    const { setup, model, at, lanes } = readAddress(this.catalogue);
    for (const id of FIELDS) byId(id).value = setup[id];
    byId("avoid-field").open ||= Boolean(setup.avoid);
    byId("chat").checked = setup.chat;
    byId("compare").checked = lanes.length > 1;
    this.dropLanes(0);
    Object.assign(this, { at, model });
    for (const lane of lanes) this.addLane(lane);
    this.stop();
    this.readPhrases();
  }

  // How the server reads the list, so that no phrase is taken for another unseen.
  async showPhrases() {
    const { avoid } = this.setup;
    const { phrases = [], message, isOutage } = avoid ? await ask("phrases", { avoid }).catch((error) => error) : {};
    const more = phrases.length > PHRASES_SHOWN ? `, and ${phrases.length - PHRASES_SHOWN} more` : "";
    byId("phrases").textContent = phrases.length ? `Avoiding ${listed(phrases.slice(0, PHRASES_SHOWN))}${more}.` : "";
    showMessage(byId("bad-phrases"), isOutage ? "" : message);
    this.refresh();
  }

  setNegative(text) {
    byId("negative").value = text;
    this.refresh();
  }

  // The box can be ticked by an address, or before the model has loaded.
  offerChatTemplate() {
    const isLacking = this.status.state === "ready" && !this.status.chats && !this.isTextForeign;
    if (this.status.state === "ready") byId("chat").parentNode.hidden = isLacking;
    if (this.status.chats) byId("no-template").hidden = true;
    if (!isLacking || !byId("chat").checked) return;
    byId("chat").checked = byId("no-template").hidden = false;
  }

  // The model's own settings are known only once it has loaded. They never replace an edit.
  takeStartingChain() {
    const { start } = this.status;
    for (const { editor, tokens } of start && this.isUnstarted ? this.lanes : []) {
      if (editor.source.value === this.catalogue.chain && !tokens.length) editor.load(start.chain, "");
    }
    this.isUnstarted = false;
  }

  save() {
    const { model, at } = this;
    const setup = { ...this.setup, ...this.opening };
    history.replaceState(null, "", addressOf({ setup, model, at, lanes: this.lanes.map(stateOf) }));
  }

  // Before work is thrown away, so that the browser's Back button brings it back.
  remember() {
    this.save();
    history.pushState(null, "", location.hash);
  }

  addLane({ source, engine, tokens, text }) {
    const lane = new Lane(this);
    this.lanes.push(lane);
    lane.root.ariaLabel = `Chain ${"AB"[this.lanes.length - 1]}`;
    byId("lanes").append(lane.root);
    lane.editor.load(source, engine);
    lane.setTokens(structuredClone(tokens), text);
  }

  dropLanes(kept) {
    for (const lane of this.lanes.splice(kept)) {
      lane.setTokens([]);
      lane.root.remove();
    }
  }

  compare(isWanted) {
    this.remember();
    if (isWanted) this.addLane(stateOf(this.lanes[0]));
    else this.dropLanes(1);
    this.stop();
    this.refresh();
  }

  clear() {
    if (this.hasText) this.remember();
    for (const lane of this.lanes) lane.setTokens([]);
    this.at = null;
    this.stop();
  }

  branch(lane, tokens) {
    if (tokens.length <= lane.tokens.length) this.remember();
    lane.setTokens(tokens);
    this.at = null;
    this.stop();
    lane.refresh();
  }

  look(position) {
    this.at = this.lanes.some((lane) => position < lane.tokens.length) ? position : null;
    this.refresh();
  }

  // The old texts stay unless there is something to put in the place of each.
  async rewrite() {
    const run = { left: 0 };
    this.run = run;
    this.draw();
    const firsts = await Promise.all(this.lanes.map((lane) => lane.drawAt(0)));
    if (this.run !== run) return;
    if (!firsts.every(Boolean)) return this.stop();
    this.clear();
    this.write(TOKENS_AT_A_TIME);
  }

  async write(count) {
    if (!this.isReady) return;
    const run = { left: count };
    this.run = run;
    this.at = null;
    for (const { box } of this.lanes) box.follows = true;
    const isWanted = () => this.run === run;
    this.draw();
    await this.stepping;
    for (; run.left > 0 && isWanted(); run.left--) {
      this.stepping = Promise.all(this.lanes.map((lane) => lane.step(isWanted)));
      const goOn = await this.stepping;
      this.refresh();
      if (!goOn.includes(true)) break;
    }
    if (this.run === run) this.stop();
  }

  stop() {
    this.run = null;
    this.draw();
  }

  chainChanged(lane) {
    const guided = this.lanes.some(({ editor }) => editor.list.all.some(({ name }) => name === "Guidance"));
    byId("negative-field").hidden = !guided;
    this.draw();
    lane.refresh();
  }

  refresh() {
    this.draw();
    for (const lane of this.lanes) lane.refresh();
  }

  draw() {
    this.offerChatTemplate();
    const { difference, setup: { prompt, chat } } = this;
    this.opening = { prompt, chat };
    if (!this.hasText) this.model = this.serverModel ?? "";
    for (const lane of this.lanes) {
      lane.drawText(difference);
      lane.editor.dropStaleCopy();
    }
    const isOver = this.lanes.every((lane) => lane.hasEnded);
    byId("write").textContent = this.run ? "Stop" : "Write";
    // Not disabled outright, or the keyboard's focus would be lost when a text ends.
    byId("write").ariaDisabled = byId("step").ariaDisabled = !this.run && (!this.isReady || isOver);
    byId("rewrite").disabled = !this.isReady;
    const { start } = this.status;
    const isAtStart = this.lanes.some(({ editor }) => editor.source.value === start?.chain);
    showMessage(byId("origin"), isAtStart ? `The settings are from ${start.origin}.` : "");
    byId("bad-seed").hidden = this.hasSeed;
    byId("difference").hidden = this.lanes.length < 2;
    Object.assign(byId("difference").firstChild, { disabled: difference < 0, textContent: this.comparison });
    byId("foreign").hidden = !this.isTextForeign;
    if (this.isTextForeign) {
      const writer = this.model || "another model";
      byId("foreign").firstChild.textContent = `This text was written by ${writer}, but the server runs `
        + `${this.serverModel}. To go on with it, start the server with that model. The address keeps the text.`;
    }
    this.saveSoon();
  }

  showStatus(status, isNew) {
    this.status = status;
    this.serverModel = status.model ?? this.serverModel;
    if (!isNew) return;
    if (!this.isReady) this.run = null;
    if (status.state === "ready") this.takeStartingChain();
    if (status.state !== "down") {
      this.readPhrases();
      for (const lane of this.lanes) {
        lane.error.hidden = true;
        lane.editor.readAgain();
      }
    }
    this.refresh();
  }
}

function stateOf({ editor, tokens, text }) {
  return { source: editor.source.value, engine: editor.engine.value, tokens, text };
}

function showHeader({ state, model, message }) {
  const text = state === "loading" || state === "ready" ? `${model} · ${message}` : message;
  if (byId("status").textContent !== text) byId("status").textContent = text;
  byId("status").dataset.state = state === "down" ? "failed" : state;
}

function setUpTheme() {
  const { style } = document.documentElement;
  style.colorScheme = localStorage.getItem("theme") ?? "";
  byId("theme").onclick = () => {
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    const wanted = (style.colorScheme || system) === "dark" ? "light" : "dark";
    style.colorScheme = wanted === system ? "" : wanted;
    localStorage.setItem("theme", style.colorScheme);
  };
}

setUpTheme();
let page = null;
watchServer(async (status, isNew) => {
  showHeader(status);
  const catalogue = (isNew || !page) && await ask("catalogue").catch(() => null);
  if (catalogue && !page) {
    page = new Page(catalogue);
    page.open();
    isNew = true;
  } else if (catalogue && JSON.stringify(catalogue) !== JSON.stringify(page.catalogue)) {
    page.save(); // The server has other stages now.
    location.reload();
  }
  page?.showStatus(status, isNew);
});
