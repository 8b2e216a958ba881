// The list of stages and their controls. A stage is { name, values }. A value is chain text, or for
// a side of a Between a list of stages. Positions count those too, as the server does.

import { coloured, element, options } from "./dom.js";
import { FieldError, asChainText, asTyped, isUnfinished } from "./fields.js";

export class StageList {
  stages = [];
  edited = null; // The stage that was changed last.
  faults = new WeakMap(); // By stage and then by parameter, what was typed and why it is no value.

  constructor(list, catalogue, onChange) {
    this.list = list;
    this.kinds = new Map(catalogue.stages.map((kind) => [kind.name, kind]));
    this.onChange = onChange;
  }

  get all() {
    return flattened(this.stages);
  }

  text(stages = this.stages) {
    return stages.map(({ name, values }) => {
      const given = this.kinds.get(name).parameters.flatMap((p) => {
        const value = p.holds === "chain" ? this.text(values[p.name]) || p.default : values[p.name];
        return value === p.default ? [] : p.positional ? value : `${p.name}=${value}`;
      });
      return `${name}(${given.join(", ")})`;
    }).join(" | ");
  }

  // A field that does not hold a value.
  mistake() {
    for (const [position, stage] of this.all.entries()) {
      const [fault] = this.faults.get(stage)?.values() ?? [];
      if (fault) return { message: fault.message, stage: position };
    }
    return null;
  }

  // While it is locked, it does not stand for the chain's text.
  lock(isLocked) {
    this.list.closest("fieldset").disabled = isLocked;
  }

  cardAt(position) {
    return this.list.querySelectorAll("li")[position];
  }

  showCaptions(stages) {
    const { all } = this;
    flattened(stages).forEach(({ caption }, position) => {
      all[position].caption = this.cardAt(position).querySelector(".caption").textContent = caption;
    });
  }

  // The side that ran in the charts' draw.
  showSide(side) {
    this.list.dataset.side = side;
  }

  show(stages) {
    this.stages = stages;
    this.list.replaceChildren(...this.cards(stages));
  }

  // A side cannot hold a stage that has sides.
  choices(isSide) {
    const kinds = [...this.kinds.values()].filter((kind) => !isSide || kind.parameters.every((p) => p.holds !== "chain"));
    return [...Map.groupBy(kinds, (kind) => kind.family)].map(([family, members]) =>
      element("optgroup", { label: family[0].toUpperCase() + family.slice(1) }, ...options(members.map(({ name }) => [name, name]))));
  }

  add(name, siblings = this.stages) {
    const kind = this.kinds.get(name);
    const values = Object.fromEntries(kind.parameters.map((p) => [p.name, p.holds === "chain" ? [] : p.start]));
    const stage = { name, values };
    siblings.splice(kind.goes_first ? 0 : siblings.length, 0, stage);
    this.edited = stage;
    this.rearranged(siblings);
    this.cardAt(this.all.indexOf(stage)).scrollIntoView({ block: "nearest" });
  }

  // The cards are made anew, so the focus goes to a stage's button, or else to its side's Add.
  rearranged(siblings, stage, action) {
    this.show(this.stages);
    const side = [...this.list.querySelectorAll(".side")].find((node) => node.stages === siblings);
    const card = this.cardAt(this.all.indexOf(stage));
    (card?.querySelector(`[data-action=${action}]`) ?? side?.querySelector(":scope > .row button"))?.focus();
    this.onChange();
  }

  move(siblings, from, to, action) {
    if (!(to in siblings)) return;
    siblings.splice(to, 0, ...siblings.splice(from, 1));
    this.rearranged(siblings, siblings[to], action);
  }

  remove(siblings, index) {
    siblings.splice(index, 1);
    this.rearranged(siblings, siblings[index] ?? siblings.at(-1), "remove");
  }

  cards(siblings) {
    const { all } = this;
    return siblings.map((stage, index) => this.card(siblings, index, all.indexOf(stage)));
  }

  card(siblings, index, position) {
    const stage = siblings[index];
    const { summary, parameters } = this.kinds.get(stage.name);
    // An end's button is not disabled outright, or the keyboard's focus would be lost with it.
    const button = (action, sign, label, idle, act) => element("button", {
      type: "button", class: "icon", "data-action": action, title: label,
      "aria-label": label, "aria-disabled": idle,
      // The second click of a double one lands on the stage that has taken this one's place.
      onclick: ({ detail }) => detail < 2 && act(),
    }, sign);
    const { chain: sides = [], main = [], other = [] } = Object.groupBy(parameters, (p) => {
      const isShown = p.main || stage.values[p.name] !== p.default || this.faults.get(stage)?.has(p.name);
      return p.holds === "chain" ? "chain" : isShown ? "main" : "other";
    });
    return element("li", { style: coloured(position) },
      element("div", { class: "title" },
        element("strong", { title: summary }, stage.name),
        button("up", "↑", `Move ${stage.name} up`, index === 0, () => this.move(siblings, index, index - 1, "up")),
        button("down", "↓", `Move ${stage.name} down`, index === siblings.length - 1, () => this.move(siblings, index, index + 1, "down")),
        button("remove", "×", `Remove ${stage.name}`, false, () => this.remove(siblings, index))),
      ...main.map((p) => this.control(stage, p)),
      element("small", { class: "caption" }, stage.caption ?? ""),
      ...sides.map(({ name }) => this.side(name, stage.values[name])),
      element("details", {},
        element("summary", {}, other.length ? "About and options" : "About"),
        element("p", {}, summary), ...other.map((p) => this.control(stage, p))));
  }

  side(name, stages) {
    const choice = element("select", { "aria-label": `Stage for ${name}` }, ...this.choices(true));
    choice.value = "TopP";
    const add = element("button", { type: "button", "aria-label": `Add ${name}`, onclick: () => this.add(choice.value, stages) }, "Add");
    const node = element("div", { class: `side ${name}`, role: "group", "aria-label": name },
      element("span", {}, name),
      element("ol", {}, ...this.cards(stages)),
      element("div", { class: "row" }, choice, add));
    return Object.assign(node, { stages });
  }

  control(stage, parameter) {
    const { name, choices, slider, hint, placeholder } = parameter;
    const label = `${stage.name} ${name}`;
    if (!this.faults.has(stage)) this.faults.set(stage, new Map());
    const faults = this.faults.get(stage);
    const field = choices
      ? element("select", { "aria-label": label }, ...options(choices.map((c) => [c, c.replaceAll("'", "")])))
      : element("input", { "aria-label": label, title: hint, placeholder, spellcheck: false, autocomplete: "off" });
    const inputs = slider ? [element("input", { type: "range", "aria-label": label, ...slider }), field] : [field];
    const shown = () => asTyped(stage.values[name], parameter);
    for (const input of inputs) {
      input.value = input === field && faults.has(name) ? faults.get(name).typed : shown();
      input.oninput = input.onchange = ({ type }) => {
        const typed = input.value;
        if (input.matches(":disabled") || (type === "input" && isUnfinished(typed) && (typed || slider))) return;
        const [before, hadFault] = [stage.values[name], faults.delete(name)];
        try {
          stage.values[name] = asChainText(typed, parameter);
          for (const one of inputs) if (one !== input || (type === "change" && slider)) one.value = shown();
        } catch (error) {
          if (!(error instanceof FieldError)) throw error;
          faults.set(name, { typed, message: `${stage.name}: ${name} ${error.message}` });
        }
        if (before === stage.values[name] && !hadFault && !faults.has(name)) return;
        this.edited = stage;
        this.onChange();
      };
    }
    return element("div", { class: "control" }, element("span", {}, name), element("div", {}, ...inputs));
  }
}

function flattened(stages) {
  return stages.flatMap((stage) => [stage, ...Object.values(stage.values).filter(Array.isArray).flatMap(flattened)]);
}
