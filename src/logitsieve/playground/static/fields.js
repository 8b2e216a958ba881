// What people type in a stage's field, as chain text.

const STRING = /"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'/g;
const GROUP = /\[[^[\](){}]*\]|\([^[\](){}]*\)|\{[^[\](){}]*\}/;
const THOUSANDS = /^[-+]?[1-9]\d{0,2},\d{3}$/;

export function isUnfinished(typed) {
  return /^[-+]?[.,]?$|\de[-+]?$|^[-+]?\d+,$/.test(typed);
}

// A decimal comma becomes a point, and a list or a mapping needs neither brackets nor quotes.
export function asChainText(typed, { holds, default: usual }) {
  const text = typed.trim();
  if (holds === "chain") return text || usual;
  if (holds === "marker" && text && !/^(None$|[[(]\d)/.test(text)) return asItem(text);
  if (["list", "mapping"].includes(holds) && !/^[[({]/.test(text)) {
    const items = text.match(/(?:"[^"]*"|'[^']*'(?=\s*(?:[,:]|$))|[^,])+/g) ?? [];
    if (holds === "list") return `[${items.map(asItem).join(", ")}]`;
    const pairs = items.map((item) => item.match(/^(.+):(.*)$/) ?? [item, item, "None"]);
    return `{${pairs.map(([, word, amount]) => `${asItem(word)}: ${amount.trim()}`).join(", ")}}`;
  }
  if (/^[-+]?\d*,\d+$/.test(text) && !THOUSANDS.test(text)) return text.replace(",", ".");
  return text || (usual ?? "None");
}

function asItem(typed) {
  const text = typed.trim();
  return /^\d+$|^(["']).*\1$/.test(text) ? text : JSON.stringify(text);
}

// Why a field's text cannot go into the chain, where it would spill into other parameters.
export function faultOf(text, holds) {
  if (THOUSANDS.test(text)) return `could be ${text.replace(",", ".")} or ${text.replace(",", "")}: type one of those`;
  let rest = text.replace(STRING, "0");
  while (GROUP.test(rest)) rest = rest.replace(GROUP, "0");
  if (holds === "chain") rest = rest.replaceAll("|", "");
  return /[,=|#'"[\](){}]/.test(rest) ? "takes one value, with any brackets and quotes closed" : null;
}
