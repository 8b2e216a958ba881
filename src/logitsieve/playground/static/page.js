// The page: what the lanes share, and the controls above them.

import { addressOf, readAddress } from "./address.js";
import { Lane } from "./lane.js";
import { afterPause, ask, atMostEvery } from "./server.js";

const TOKENS_AT_A_TIME = 100;
const byId = (id) => document.getElementById(id);

class Page {
  lanes = [];
  isLoaded = false;
  at = null; // The place that the charts show, or null to follow the text.
  opening = {}; // The prompt that the text follows. The field is ahead of it during an edit.
  run = null; // The writing that is under way, with how many tokens it has `left`.

  constructor(catalogue) {
    this.catalogue = catalogue;
    this.saveSoon = atMostEvery(300, () => this.save());
    const promptPaused = afterPause(250, () => this.refresh());
    for (const id of ["prompt", "chat"]) {
      byId(id).oninput = () => {
        this.clear();
        promptPaused();
      };
    }
    for (const id of ["negative", "seed"]) byId(id).oninput = promptPaused;
    byId("compare").onchange = ({ target }) => this.compare(target.checked);
    byId("write").onclick = () => (this.run ? this.stop() : this.write(TOKENS_AT_A_TIME));
    byId("step").onclick = () => (this.run ? this.run.left++ : this.write(1));
    byId("clear").onclick = () => {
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
  }

  get setup() {
    const [prompt, negative, seed] = ["prompt", "negative", "seed"].map((id) => byId(id).value);
    return { prompt, negative, seed, chat: byId("chat").checked };
  }

  get hasSeed() {
    const { seed } = this.setup;
    return /^\s*\d+\s*$/.test(seed) && BigInt(seed) < 2n ** 64n;
  }

  get isReady() {
    return this.isLoaded && this.hasSeed;
  }

  // The first place where both texts have a token and they differ, or -1.
  get difference() {
    const [first, second = []] = this.lanes.map((lane) => lane.ids);
    return first.findIndex((id, place) => place < second.length && id !== second[place]);
  }

  open() {
    const { setup, at, lanes } = readAddress(this.catalogue);
    for (const id of ["prompt", "negative", "seed"]) byId(id).value = setup[id];
    byId("chat").checked = setup.chat;
    byId("compare").checked = lanes.length > 1;
    this.at = at;
    this.dropLanes(0);
    for (const { source, engine, ids } of lanes) this.addLane(source, engine, ids.map((id) => ({ id })));
    this.stop();
  }

  save() {
    const lanes = this.lanes.map(({ editor, ids }) =>
      ({ source: editor.source.value, engine: editor.engine.value, ids }));
    const setup = { ...this.setup, ...this.opening };
    history.replaceState(null, "", addressOf({ setup, at: this.at, lanes }, this.catalogue));
  }

  // Before work is thrown away, so that the browser's Back button brings it back.
  remember() {
    this.save();
    history.pushState(null, "", location.hash);
  }

  addLane(source, engine, tokens) {
    const lane = new Lane(this);
    this.lanes.push(lane);
    lane.root.ariaLabel = `Chain ${"AB"[this.lanes.length - 1]}`;
    byId("lanes").append(lane.root);
    lane.editor.load(source, engine);
    lane.setTokens(tokens);
  }

  dropLanes(kept) {
    for (const lane of this.lanes.splice(kept)) {
      lane.setTokens([]);
      lane.root.remove();
    }
  }

  compare(isWanted) {
    const [{ editor, tokens }] = this.lanes;
    this.remember();
    if (isWanted) this.addLane(editor.source.value, editor.engine.value, [...tokens]);
    else this.dropLanes(1);
    this.stop();
    this.refresh();
  }

  clear() {
    if (this.lanes.some((lane) => lane.tokens.length)) this.remember();
    for (const lane of this.lanes) lane.setTokens([]);
    this.at = null;
    this.stop();
  }

  branch(lane, tokens) {
    if (tokens.length <= lane.tokens.length) this.remember();
    lane.setTokens(tokens);
    this.at = null;
    this.stop();
  }

  look(place) {
    this.at = this.lanes.some((lane) => place < lane.tokens.length) ? place : null;
    this.refresh();
  }

  // The old text stays unless there is something to put in its place.
  async rewrite() {
    this.stop();
    const firsts = await Promise.all(this.lanes.map((lane) => lane.drawAt(0)));
    if (!firsts.some(Boolean)) return;
    this.clear();
    this.write(TOKENS_AT_A_TIME);
  }

  async write(count) {
    if (!this.isReady) return;
    const run = { left: count };
    this.run = run;
    this.at = null;
    for (; run.left > 0 && this.run === run; run.left--) {
      this.draw();
      const goOn = await Promise.all(this.lanes.map((lane) => lane.step()));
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
    const guided = this.lanes.some(({ editor }) => editor.list.stages.some(({ name }) => name === "Guidance"));
    byId("negative-field").hidden = !guided;
    lane.refresh();
    this.saveSoon();
  }

  refresh() {
    this.draw();
    for (const lane of this.lanes) lane.refresh();
  }

  draw() {
    const { difference, setup: { prompt, chat } } = this;
    this.opening = { prompt, chat };
    for (const lane of this.lanes) lane.drawText(difference);
    const isOver = this.lanes.every((lane) => lane.hasEnded);
    byId("write").textContent = this.run ? "Stop" : "Write";
    // Not disabled outright, or the keyboard's focus would be lost when a text ends.
    byId("write").ariaDisabled = byId("step").ariaDisabled = !this.isReady || isOver;
    byId("rewrite").disabled = !this.isReady;
    byId("bad-seed").hidden = this.hasSeed;
    byId("difference").hidden = this.lanes.length < 2;
    Object.assign(byId("difference").firstChild, {
      disabled: difference < 0,
      textContent: difference < 0
        ? "Both chains use the same seed. Their texts agree so far."
        : `The texts first differ at token ${difference + 1}`,
    });
    this.saveSoon();
  }

  async waitForModel() {
    const status = await ask("status").catch(({ message }) => ({ state: "failed", message }));
    const text = status.state === "failed" ? status.message : `${status.model} · ${status.message}`;
    if (byId("status").textContent !== text) byId("status").textContent = text;
    byId("status").dataset.state = status.state;
    byId("chat").parentNode.hidden = status.chats === false && !byId("chat").checked;
    if (status.state === "failed") {
      for (const hint of document.querySelectorAll(".hint")) hint.textContent = "There is no model to chart.";
    }
    if (status.state === "loading") setTimeout(() => this.waitForModel(), 300);
    if (status.state !== "ready") return;
    this.isLoaded = true;
    for (const lane of this.lanes) lane.editor.auditSoon(); // Now with the tokenizer.
    this.refresh();
  }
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
const page = new Page(await ask("catalogue"));
page.open();
page.waitForModel();
