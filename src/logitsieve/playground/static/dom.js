// Building elements. Strings always become text nodes, so no prompt or token is read as HTML.

export function element(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function shape(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export function fill(node, { style = {}, ...attributes }, children = []) {
  for (const [name, value] of Object.entries(style)) node.style.setProperty(name, value);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else if (value !== undefined) node.setAttribute(name, value);
  }
  node.append(...children);
  return node;
}

// Like `replaceChildren`, but those that stay are not touched, so they keep a click or the focus.
export function setChildren(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.childNodes]) if (!wanted.has(child)) child.remove();
  children.forEach((child, position) => {
    if (parent.childNodes[position] !== child) parent.insertBefore(child, parent.childNodes[position] ?? null);
  });
}

export function options(pairs) {
  return pairs.map(([value, label]) => element("option", { value }, label));
}

// A message can end with a line of text and a caret under its mistake. That would not survive
// wrapping, so the mistake is marked in the line itself.
export function showMessage(node, message) {
  node.hidden = !message;
  const [, words, line, indent] = message?.match(/^([^]*\n)(.*)\n( *)\^$/) ?? [];
  if (!words) return node.replaceChildren(message ?? "");
  const letters = [...line];
  const [, mistake, rest] = letters.slice(indent.length).join("").match(/^(\w+|.?)(.*)$/u);
  node.replaceChildren(words, letters.slice(0, indent.length).join(""), element("mark", {}, mistake || " "), rest);
}

// Arrows, Home and End within a list that is one stop for the Tab key. Gives the item moved to.
export function moveFocus(event, back, forward) {
  const items = [...event.currentTarget.querySelectorAll("[tabindex]")];
  const from = items.indexOf(event.target);
  const item = items[{ [back]: from - 1, [forward]: from + 1, Home: 0, End: items.length - 1 }[event.key]];
  if (!item || event.altKey) return null;
  event.preventDefault();
  item.focus();
  return item;
}

// Controls and direction marks would be invisible, or would reorder their neighbours.
export function visible(text) {
  return text.replace(/[^\P{Cc}\n\t]|\p{Bidi_Control}/gu, (character) =>
    `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

export const KEPT = -1;

// The style that gives an element the colour of a stage, by its position in the chain.
export function coloured(position) {
  const hue = (position * 137.5) % 360; // Past the named colours, each is far from the last few.
  const unnamed = `light-dark(oklch(.5 .13 ${hue}), oklch(.8 .11 ${hue}))`;
  return { "--colour": position === KEPT ? "var(--accent)" : `var(--stage-${position}, ${unnamed})` };
}
