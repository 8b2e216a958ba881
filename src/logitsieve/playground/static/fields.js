// Between what people type in a stage's field and chain text.

const STRING = /"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'/g;
const GROUP = /\[[^[\](){}]*\]|\([^[\](){}]*\)|\{[^[\](){}]*\}/;
const QUOTED = new RegExp(`^(?:${STRING.source})$`);
// An item ends at a comma that is in neither its quotes nor a run of ids.
const ITEM = new RegExp(String.raw`\s*(?:(?:${STRING.source})(?=\s*(?:[,:]|$))|[[(][\d\s,]*[\])])?[^,]*`, "g");
const BRACKETED = new RegExp(String.raw`^[[{]((?:${STRING.source}|\[[\d\s,]*\]|[^[\]{}"'])*)[\]}](?=\s*(?:,|$))`);
const NUMBER = /^[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?$/i;

// It completes a sentence that starts with the parameter's name.
export class FieldError extends Error {}

export function isUnfinished(typed) {
  return /^[-+]?[.,]?$|\de[-+]?$|^[-+]?\d+,$/.test(typed);
}

// A decimal comma becomes a point, and a list, a mapping or a marker needs neither brackets nor quotes.
export function asChainText(typed, parameter) {
  const text = typed.trim();
  const { holds } = parameter;
  if (holds === "list") return `[${itemsOf(text).map((item) => asItem(item)).join(", ")}]`;
  if (holds === "mapping") return `{${pairsOf(text).join(", ")}}`;
  if (!text && parameter.default === null) throw new FieldError("needs a value");
  if (!text || (parameter.default === "None" && /^none$/i.test(text))) return parameter.default;
  if (holds === "marker") return /^\[[\d\s,]+\]$/.test(text) ? text : asItem(text, true);
  checkIsOneValue(text.replace(/(?<=^[-+]?\d*),(?=\d+\s*%?$)/, "."));
  return holds === "value" && !/^[-+]?\d*[.,]?\d+$/.test(text) ? text : asNumber(text, parameter);
}

// The other way: a value as people would type it, so that they can add to it.
export function asTyped(value, { holds, placeholder }) {
  if (placeholder && value === "None") return "";
  if (holds === "marker") {
    return /^'(?!\d+'|none'|[\s([]|.*\s'$)(?:[^'"\\]|\\n)+'$/i.test(value) ? value.slice(1, -1) : value;
  }
  if (!["list", "mapping"].includes(holds) || !/^[[{]/.test(value)) return value;
  return value.slice(1, -1).replace(STRING, (word) => (/^.\p{L}(?:[\p{L}\d -]*[\p{L}\d])?.$/u.test(word) ? word.slice(1, -1) : word));
}

function itemsOf(text) {
  return text.replace(BRACKETED, "$1").match(ITEM).filter((item) => item.trim());
}

function pairsOf(text) {
  const items = [];
  for (const item of itemsOf(text)) {
    const isFraction = /^\d+\s*$/.test(item) && /:\s*[-+]?\d*$/.test(items.at(-1) ?? "");
    items.push(isFraction ? `${items.pop()},${item}` : item);
  }
  return items.map((item) => {
    const [, word, amount] = item.trim().match(/^(.+):\s*([^:'"]+)$/) ?? [];
    if (!word) throw new FieldError(`needs a number for each word, as in ${item.trim().replace(/:$/, "")}: 2`);
    return `${asItem(word)}: ${/^-inf$/i.test(amount) ? "-inf" : asNumber(amount, { hint: `a number for ${word}` })}`;
  });
}

// `\n` is a line break in a marker or by itself, and not in a word such as `\newline`.
function asItem(typed, isMarker = false) {
  const text = typed.trim();
  if (/^\d+$/.test(text)) return text.replace(/^0+(?=\d)/, "");
  if (QUOTED.test(text) || /^[[(]\s*\d[\d\s,]*[\])]$/.test(text)) return text;
  if (!isMarker && /^[[({"]./.test(text) && !/^\[[^,]*\]$/.test(text)) {
    throw new FieldError(`has a bracket or a quote in ${text}: close it, or put the whole word in quotes`);
  }
  const hasEscapes = isMarker || /^(?:\\[nt])+$/.test(text);
  return JSON.stringify(hasEscapes ? text.replaceAll("\\n", "\n").replaceAll("\\t", "\t") : text);
}

function asNumber(typed, { holds, hint, slider }) {
  const either = (...readings) => new FieldError(`could be ${readings.join(" or ")}: type one of those`);
  const text = typed.replace("\u2212", "-").replace(/(?<=^[-+]?\d*),(?=\d)/, ".");
  if (/^[-+]?[1-9]\d{0,2},\d{3}$/.test(typed)) {
    if (holds === "integer") return typed.replace(",", "");
    throw either(text, typed.replace(",", ""));
  }
  const percent = text.match(/^(\d*\.?\d+)\s*%$/);
  if (percent && holds === "number" && slider.max <= 1) return String(Number(`${percent[1]}e-2`));
  if (!NUMBER.test(text)) throw new FieldError(`must be ${hint || "a number"}, not ${typed}`);
  const [, sign, digits] = text.match(/^([-+]?)0+([1-9]\d*)$/) ?? [];
  if (digits && holds !== "integer") throw either(text.replace("0", "0."), sign + digits);
  return digits ? sign + digits : text;
}

// More than one would spill into other parameters.
function checkIsOneValue(text) {
  let rest = text.replace(STRING, "0");
  while (GROUP.test(rest)) rest = rest.replace(GROUP, "0");
  if (/[,=|#'"[\](){}]/.test(rest)) throw new FieldError("takes one value, with any brackets and quotes closed");
}
