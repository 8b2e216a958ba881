// One chain's editor: its stages, its text, its audit, and copying it.

import { element, options, showMessage } from "./dom.js";
import { afterPause, ask } from "./server.js";
import { StageList } from "./stages.js";

export class Editor {
  chain = null; // The text to run, or null while there is none that could.
  // Why there is none: a message, and perhaps the position of a stage. If it `waits` for the server
  // or the model, the text is not at fault.
  mistake = null;
  version = 0;
  typed = false; // Whether the text has changed since the stages last followed it.
  isNewText = false; // Whether it has changed since its engine was chosen.
  isFromControls = false;
  givesNegative = false; // Whether the text, once read, may still replace the negative prompt.
  copiedFor = null; // What the last copy was made from.

  constructor(root, page, onChange, wholeText) {
    const find = (selector) => root.querySelector(selector);
    Object.assign(this, { page, onChange, wholeText });
    for (const name of ["source", "engine", "audit", "copied", "form", "remark"]) this[name] = find(`.${name}`);
    this.error = find(".editor .error");
    this.list = new StageList(find(".stages"), page.catalogue, () => this.stagesChanged());
    this.auditSoon = afterPause(400, () => this.read(false));

    const { engines } = page.catalogue;
    find(".add").append(...this.list.choices(false));
    find(".add").value = "TopP";
    this.add = find(".add-button");
    this.add.onclick = () => this.list.add(find(".add").value);

    this.engine.append(...options([["", "any engine"], ...engines.map((name) => [name, name])]));
    this.engine.onchange = () => this.load(this.source.value, this.engine.value);
    const readSoon = afterPause(250, () => this.settled());
    this.source.oninput = () => {
      this.givesNegative = true;
      this.textChanged(true);
      readSoon();
    };

    this.form.append(...options([
      ["python", "As Python"],
      ["command", "As a command"],
      ...engines.map((name) => [name, `As ${name} settings`]),
    ]));
    this.form.onchange = () => this.dropStaleCopy();
    find(".copy").onclick = () => this.copy();
  }

  get hasMistake() {
    return Boolean(this.mistake) && !this.mistake.waits;
  }

  load(source, engine) {
    this.source.value = source;
    this.engine.value = engine;
    this.textChanged(false);
    this.settled();
  }

  // Until the text has been read, the controls would overwrite it.
  textChanged(isNewText) {
    this.version++;
    Object.assign(this, { typed: true, isNewText, isFromControls: false });
    this.list.lock(true);
    this.add.disabled = true;
    this.dropStaleCopy();
  }

  // With a server that has come back or a model that has loaded, the text can mean more.
  readAgain() {
    if (this.isFromControls) return this.auditSoon();
    this.textChanged(this.isNewText);
    this.settled();
  }

  // Resolves once all that was typed has been read.
  async settled() {
    while (this.typed) await this.read(true);
  }

  stagesChanged() {
    this.version++;
    const mistake = this.list.mistake();
    Object.assign(this, { typed: false, isFromControls: true, chain: mistake ? null : this.list.text() });
    if (!mistake) this.source.value = this.chain;
    // The server's word on the last chain stays up until it has seen this one, so as not to flicker.
    this.showMistake(mistake ?? (this.mistake?.isAboutChain ? this.mistake : null));
    this.showRemark({});
    this.add.disabled = false;
    if (!this.list.stages.length) this.add.focus(); // The focus went with the last stage.
    this.auditSoon();
    this.onChange();
  }

  // Audit the text. If it was typed, and not written by the controls, they follow it.
  async read(isTyped) {
    if (!isTyped && (this.typed || this.chain === null)) return;
    const { version } = this;
    const paste = { text: this.source.value, engine: this.engine.value || null, is_new: this.isNewText };
    const found = await ask("read", paste).catch(({ message, isOutage }) => ({ error: message, waits: isOutage }));
    if (version !== this.version || (isTyped && !this.typed)) return;
    this.showAudit(found.audit, found.usual_engine);
    if (!isTyped) return this.list.showCaptions(found.stages ?? []);
    this.typed = false;
    this.chain = found.chain ?? null;
    if ("engine" in found) this.engine.value = found.engine ?? "";
    if (this.givesNegative && "negative" in found) {
      this.givesNegative = false;
      this.page.setNegative(found.negative);
    }
    this.showRemark(found);
    this.add.disabled = this.chain === null;
    if (found.stages) this.list.show(found.stages);
    this.list.lock(!found.stages);
    this.showMistake(found.error ? { message: found.error, stage: found.stage, waits: found.waits } : null);
    this.onChange();
  }

  showMistake(mistake) {
    this.mistake = mistake;
    showMessage(this.error, mistake?.message);
    // Text that the controls wrote can be unreadable only because of the last change to them.
    const position = mistake?.stage ?? (mistake && this.isFromControls ? this.list.all.indexOf(this.list.edited) : -1);
    const neighbour = this.list.cardAt(position)?.querySelector(".caption") ?? this.source.parentNode;
    if (neighbour.nextSibling !== this.error) neighbour.after(this.error);
  }

  // A question comes with the text to use if the answer is yes.
  showRemark({ question, note }) {
    const yes = question && element("button", { type: "button", onclick: () => {
      this.load(question.text, this.engine.value);
      this.source.focus();
    } }, "Yes");
    this.remark.replaceChildren(...[note, question?.message, yes].filter(Boolean).flatMap((part) => [part, " "]));
    this.remark.hidden = !question && !note;
    this.remark.classList.toggle("question", Boolean(question));
  }

  showAudit(audit, usualEngine) {
    this.audit.hidden = !audit;
    if (!audit) return;
    const subject = audit.engine ? ` of ${audit.engine} settings` : "";
    const doubt = usualEngine && usualEngine !== audit.engine.split("@")[0] ? `, though they look like ${usualEngine}'s` : "";
    this.audit.querySelector("summary").textContent = `Audit${subject}${doubt}: ${audit.verdict}`;
    this.audit.querySelector("pre").textContent = audit.text;
    this.audit.open ||= Boolean(audit.engine);
    if (audit.engine && this.typed && document.activeElement === this.source) this.audit.scrollIntoView({ block: "nearest" });
  }

  // All that a copy in the chosen form depends on. An engine's settings hold no text.
  get copyKey() {
    const whole = this.wholeText();
    const parts = ["python", "command"].includes(this.form.value) ? whole : [whole.chain, whole.negative, whole.avoid];
    return JSON.stringify([this.form.value, this.source.value, parts]);
  }

  dropStaleCopy() {
    this.copied.hidden ||= this.copiedFor !== this.copyKey;
  }

  async copy() {
    const [message, code] = this.copied.children;
    code.textContent = "";
    await this.settled();
    this.copiedFor = this.copyKey;
    try {
      if (this.chain === null) throw new Error(this.mistake?.waits ? this.mistake.message : "Mend the chain first.");
      const { text, notes } = await ask("export", { ...this.wholeText(), form: this.form.value });
      const outcome = await navigator.clipboard.writeText(text)
        .then(() => "Copied.", () => "The browser refused to copy it. Here it is.");
      message.textContent = [outcome, ...notes.map((note) => `Note: ${note}.`)].join("\n");
      code.textContent = text;
    } catch (error) {
      message.textContent = error.message;
    }
    this.copied.hidden = false;
    this.copied.scrollIntoView({ block: "nearest" });
  }
}
