// The list of stages and their controls. A stage is { name, values }, and each value is chain text.

import { coloured, element, options } from "./dom.js";

const UNFINISHED_NUMBER = /^[-+]?\.?$|\de[-+]?$/;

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

  show(stages) {
    this.stages = stages;
    this.list.replaceChildren(...stages.map((stage, place) => this.card(stage, place)));
  }

  add(name) {
    const values = Object.fromEntries(this.kinds.get(name).parameters.map((p) => [p.name, p.start]));
    this.rearrange([...this.stages, { name, values }]);
  }

  rearrange(stages, place, action) {
    this.show(stages);
    this.list.children[place]?.querySelector(`[data-action=${action}]`).focus();
    this.onChange();
  }

  move(from, to, action) {
    if (!(to in this.stages)) return;
    this.rearrange(this.stages.toSpliced(from, 1).toSpliced(to, 0, this.stages[from]), to, action);
  }

  card(stage, place) {
    const kind = this.kinds.get(stage.name);
    const last = this.stages.length - 1;
    // An end's button is not disabled outright, or the keyboard's focus would be lost with it.
    const button = (action, sign, label, idle, onclick) => element("button", {
      type: "button", class: "icon", "data-action": action, title: label,
      "aria-label": label, "aria-disabled": idle, onclick,
    }, sign);
    const controls = (wanted) => kind.parameters
      .filter((p) => (p.main || stage.values[p.name] !== p.default) === wanted)
      .map((p) => this.control(stage, p));
    const others = controls(false);
    return element("li", { style: coloured(place) },
      element("div", { class: "title" },
        element("strong", { title: kind.summary }, stage.name),
        button("up", "↑", `Move ${stage.name} up`, place === 0, () => this.move(place, place - 1, "up")),
        button("down", "↓", `Move ${stage.name} down`, place === last, () => this.move(place, place + 1, "down")),
        button("remove", "×", `Remove ${stage.name}`, false, () =>
          this.rearrange(this.stages.toSpliced(place, 1), Math.min(place, last - 1), "remove"))),
      ...controls(true),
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
        const value = input.value.trim() || (parameter.default ?? "None");
        const isUnfinished = type === "input" && UNFINISHED_NUMBER.test(input.value);
        if (isUnfinished || value === stage.values[name]) return;
        stage.values[name] = value;
        for (const other of inputs) if (other !== input) other.value = stage.values[name];
        this.onChange();
      };
    }
    return element("div", { class: "control" }, element("span", {}, name), element("div", {}, ...inputs));
  }
}
