// The page's state as the address's fragment. People keep these links, so the names must stay.

const LANES = ["", "2"];

export function readAddress(catalogue) {
  const found = new URLSearchParams(location.hash.slice(1));
  const sameModel = found.get("model") === catalogue.model;
  const ids = (text) => (sameModel && text?.match(/\d+/g)?.map(Number)) || [];
  return {
    setup: {
      prompt: found.get("prompt") ?? "Once upon a time, there was a",
      negative: found.get("negative") ?? "",
      seed: found.get("seed") ?? "7",
      chat: found.has("chat"),
    },
    at: /^\d+$/.test(found.get("at")) ? Number(found.get("at")) : null,
    lanes: LANES.filter((n) => !n || found.has(`chain${n}`)).map((n) => ({
      source: found.get(`chain${n}`) ?? catalogue.chain,
      engine: found.get(`engine${n}`) ?? "",
      ids: ids(found.get(`tokens${n}`)),
    })),
  };
}

export function addressOf({ setup, at, lanes }, catalogue) {
  const fields = new URLSearchParams({ prompt: setup.prompt, seed: setup.seed });
  if (setup.negative) fields.set("negative", setup.negative);
  if (setup.chat) fields.set("chat", "1");
  if (at !== null) fields.set("at", at);
  lanes.forEach(({ source, engine, ids }, index) => {
    const n = LANES[index];
    fields.set(`chain${n}`, source);
    if (engine) fields.set(`engine${n}`, engine);
    if (ids.length) {
      fields.set(`tokens${n}`, ids.join("."));
      fields.set("model", catalogue.model); // Ids mean nothing to another.
    }
  });
  return `#${fields}`;
}
