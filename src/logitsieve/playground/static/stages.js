// The list of stages and their controls. A stage is { name, values }, and each value is chain text.

import { coloured, element, options } from "./dom.js";
import { asChainText, faultOf, isUnfinished } from "./fields.js";

export class StageList {
  constructor(list, catalogue, onChange) {
    this.list = list;
    this.kinds = new Map(catalogue.stages.map((kind) => [kind.name, kind]));
    this.onChange = onChange;
    this.stages = [];
  }

  text() {
    return this.stages.map(({ name, values }) => {
      const given = this.kinds.get(name).parameters
        .filter((p) => values[p.name] !== p.default)
        .map((p) => (p.positional ? values[p.name] : `${p.name}=${values[p.name]}`));
      return `${name}(${given.join(", ")})`;
    }).join(" | ");
  }

  // A field that does not hold one value.
  mistake() {
    for (const [stage, { name, values }] of this.stages.entries()) {
      for (const parameter of this.kinds.get(name).parameters) {
        const fault = faultOf(values[parameter.name], parameter.holds);
        if (fault) return { message: `${name}: ${parameter.name} ${fault}`, stage };
      }
    }
    return null;
  }

  // While it is locked, it does not stand for the chain's text.
  lock(isLocked) {
    this.list.closest("fieldset").disabled = isLocked;
  }

  cardAt(position) {
    return this.list.children[position];
  }

  showCaptions(stages) {
    stages.forEach(({ caption }, position) => {
      this.stages[position].caption = this.cardAt(position).querySelector(".caption").textContent = caption;
    });
  }

  show(stages) {
    this.stages = stages;
    this.list.replaceChildren(...stages.map((stage, position) => this.card(stage, position)));
  }

  add(name) {
    const kind = this.kinds.get(name);
    const values = Object.fromEntries(kind.parameters.map((p) => [p.name, p.start]));
    this.rearrange(this.stages.toSpliced(kind.goes_first ? 0 : Infinity, 0, { name, values }));
  }

  rearrange(stages, position, action) {
    this.show(stages);
    this.list.children[position]?.querySelector(`[data-action=${action}]`).focus();
    this.onChange();
  }

  move(from, to, action) {
    if (!(to in this.stages)) return;
    this.rearrange(this.stages.toSpliced(from, 1).toSpliced(to, 0, this.stages[from]), to, action);
  }

  card(stage, position) {
    const kind = this.kinds.get(stage.name);
    const last = this.stages.length - 1;
    // An end's button is not disabled outright, or the keyboard's focus would be lost with it.
    const button = (action, sign, label, idle, act) => element("button", {
      type: "button", class: "icon", "data-action": action, title: label,
      "aria-label": label, "aria-disabled": idle,
      // The second click of a double one lands on the stage that has taken this one's place.
      onclick: ({ detail }) => detail < 2 && act(),
    }, sign);
    const controls = (wanted) => kind.parameters
      .filter((p) => (p.main || stage.values[p.name] !== p.default) === wanted)
      .map((p) => this.control(stage, p));
    const others = controls(false);
    return element("li", { style: coloured(position) },
      element("div", { class: "title" },
        element("strong", { title: kind.summary }, stage.name),
        button("up", "↑", `Move ${stage.name} up`, position === 0, () => this.move(position, position - 1, "up")),
        button("down", "↓", `Move ${stage.name} down`, position === last, () => this.move(position, position + 1, "down")),
        button("remove", "×", `Remove ${stage.name}`, false, () =>
          this.rearrange(this.stages.toSpliced(position, 1), Math.min(position, last - 1), "remove"))),
      ...controls(true),
      element("small", { class: "caption" }, stage.caption ?? ""),
      element("details", {},
        element("summary", {}, others.length ? "About and options" : "About"),
        element("p", {}, kind.summary), ...others));
  }

  control(stage, parameter) {
    const { name, choices, slider, hint } = parameter;
    const label = `${stage.name} ${name}`;
    const field = choices
      ? element("select", { "aria-label": label }, ...options(choices.map((c) => [c, c.replaceAll("'", "")])))
      : element("input", { "aria-label": label, title: hint, spellcheck: false, autocomplete: "off" });
    const inputs = [field];
    if (slider) inputs.unshift(element("input", { type: "range", "aria-label": label, ...slider }));
    for (const input of inputs) {
      input.value = stage.values[name];
      input.oninput = input.onchange = ({ type }) => {
        if (input.matches(":disabled") || (type === "input" && isUnfinished(input.value))) return;
        const value = asChainText(input.value, parameter);
        if (type === "change") input.value = value;
        if (value === stage.values[name]) return;
        stage.values[name] = value;
        for (const other of inputs) if (other !== input) other.value = stage.values[name];
        this.onChange();
      };
    }
    return element("div", { class: "control" }, element("span", {}, name), element("div", {}, ...inputs));
  }
}
