// One chain's editor: its stages, its text, its audit, and copying it.

import { element, options, showMessage } from "./dom.js";
import { afterPause, ask } from "./server.js";
import { StageList } from "./stages.js";

export class Editor {
  // `chain` is the text to run, or null while what was typed cannot be read.
  constructor(root, page, onChange) {
    const find = (selector) => root.querySelector(selector);
    Object.assign(this, { page, onChange, chain: null, version: 0 });
    for (const name of ["source", "engine", "audit", "copied"]) this[name] = find(`.${name}`);
    this.error = find(".editor .error");
    this.list = new StageList(find(".stages"), page.catalogue, () => this.stagesChanged());
    this.auditSoon = afterPause(400, () => this.read(false));

    const { stages, engines } = page.catalogue;
    for (const [family, kinds] of Map.groupBy(stages, (kind) => kind.family)) {
      const label = family[0].toUpperCase() + family.slice(1);
      find(".add").append(element("optgroup", { label }, ...options(kinds.map(({ name }) => [name, name]))));
    }
    find(".add").value = "TopP";
    this.add = find(".add-button");
    this.add.onclick = () => this.list.add(find(".add").value);

    this.engine.append(...options([["", "any engine"], ...engines.map((name) => [name, name])]));
    this.engine.onchange = () => this.load(this.source.value, this.engine.value);
    const readSoon = afterPause(250, () => this.settled());
    this.source.oninput = () => {
      this.version++;
      this.typed = true;
      readSoon();
    };

    find(".form").append(...options([
      ["python", "As Python"],
      ["command", "As a command"],
      ...engines.map((name) => [name, `As ${name} settings`]),
    ]));
    find(".copy").onclick = () => this.copy(find(".form").value);
  }

  load(source, engine) {
    this.source.value = source;
    this.engine.value = engine;
    this.version++;
    this.typed = true;
    this.settled();
  }

  // Resolves once all that was typed has been read.
  async settled() {
    while (this.typed) await this.read(true);
  }

  stagesChanged() {
    this.version++;
    this.typed = false;
    this.source.value = this.chain = this.list.text();
    this.copied.hidden = true;
    this.add.disabled = false;
    if (!this.list.stages.length) this.add.focus(); // The focus went with the last stage.
    this.auditSoon();
    this.onChange();
  }

  // Audit the text. If it was typed, and not written by the controls, they follow it.
  async read(isTyped) {
    if (!isTyped && (this.typed || this.chain === null)) return;
    const { version } = this;
    const found = await ask("read", { text: this.source.value, engine: this.engine.value || null })
      .catch((error) => ({ error: error.message }));
    if (version !== this.version || (isTyped && !this.typed)) return;
    this.showAudit(found.audit, found.usual_engine);
    if (!isTyped) return;
    this.typed = false;
    this.chain = found.chain ?? null;
    this.copied.hidden = true;
    this.add.disabled = this.chain === null; // It would overwrite the text.
    showMessage(this.error, found.error);
    if (found.stages) this.list.show(found.stages);
    this.onChange();
  }

  showAudit(audit, usualEngine) {
    this.audit.hidden = !audit;
    if (!audit) return;
    const subject = audit.engine ? ` of ${audit.engine} settings` : "";
    const doubt = usualEngine && usualEngine !== audit.engine ? `, though they look like ${usualEngine}'s` : "";
    this.audit.querySelector("summary").textContent = `Audit${subject}${doubt}: ${audit.verdict}`;
    this.audit.querySelector("pre").textContent = audit.text;
    this.audit.open ||= Boolean(audit.engine);
    if (audit.engine && this.typed && document.activeElement === this.source) this.audit.scrollIntoView({ block: "nearest" });
  }

  async copy(form) {
    const [message, code] = this.copied.children;
    code.textContent = "";
    await this.settled();
    try {
      if (this.chain === null) throw new Error("Mend the chain first.");
      const { text, notes } = await ask("export", { ...this.page.setup, chain: this.chain, form });
      const outcome = await navigator.clipboard.writeText(text)
        .then(() => "Copied.", () => "The browser refused to copy it. Here it is.");
      message.textContent = [outcome, ...notes.map((note) => `Note: ${note}.`)].join("\n");
      code.textContent = text;
    } catch (error) {
      message.textContent = error.message;
    }
    this.copied.hidden = false;
  }
}
