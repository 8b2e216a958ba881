// The page's state as the address's fragment. People keep these links, so the names must stay.

const LANES = ["", "2"];
const MARKS = ["forced", "midword"]; // Each is saved as the positions of the tokens that have it.

export function readAddress(catalogue) {
  const found = new URLSearchParams(location.hash.slice(1));
  return {
    setup: {
      prompt: found.get("prompt") ?? "Once upon a time, there was a",
      negative: found.get("negative") ?? "",
      avoid: found.get("avoid") ?? "",
      seed: found.get("seed") ?? "7",
      chat: found.has("chat"),
    },
    model: found.get("model") ?? "",
    at: /^\d+$/.test(found.get("at")) ? Number(found.get("at")) : null,
    lanes: LANES.filter((n) => !n || found.has(`chain${n}`)).map((n) => ({
      source: found.get(`chain${n}`) ?? catalogue.chain,
      engine: found.get(`engine${n}`) ?? "",
      tokens: readTokens(found, n),
      text: found.get(`text${n}`) ?? "",
    })),
  };
}

// A backtrack is a position, the ids that were masked there, and the phrases: "3 17.52", then a line each.
function readTokens(found, n) {
  const numbersIn = (name) => (found.get(name + n)?.match(/\d+/g) ?? []).map(Number);
  const tokens = numbersIn("tokens").map((id) => ({ id }));
  for (const [numbers, ...avoided] of found.getAll(`back${n}`).map((backtrack) => backtrack.split("\n"))) {
    const [position, ...masked] = (numbers.match(/\d+/g) ?? []).map(Number);
    if (position in tokens) Object.assign(tokens[position], { masked, avoided });
  }
  for (const mark of MARKS) {
    for (const position of numbersIn(mark)) if (position in tokens) tokens[position][mark] = true;
  }
  return tokens;
}

export function addressOf({ setup, model, at, lanes }) {
  const fields = new URLSearchParams({ prompt: setup.prompt, seed: setup.seed });
  for (const name of ["negative", "avoid"]) if (setup[name]) fields.set(name, setup[name]);
  if (setup.chat) fields.set("chat", "1");
  if (at !== null) fields.set("at", at);
  lanes.forEach(({ source, engine, tokens, text }, index) => {
    const n = LANES[index];
    fields.set(`chain${n}`, source);
    if (engine) fields.set(`engine${n}`, engine);
    if (!tokens.length) return;
    fields.set(`tokens${n}`, tokens.map(({ id }) => id).join("."));
    // Ids mean nothing to another model, so the text is kept as well.
    fields.set("model", model);
    if (text) fields.set(`text${n}`, text);
    for (const mark of MARKS) {
      const positions = tokens.flatMap((token, position) => (token[mark] ? position : []));
      if (positions.length) fields.set(mark + n, positions.join("."));
    }
    tokens.forEach(({ masked, avoided }, position) => {
      if (masked?.length) fields.append(`back${n}`, [`${position} ${masked.join(".")}`, ...avoided].join("\n"));
    });
  });
  return `#${fields}`;
}
