"""Stores what a release makes. Run it once, with that release's code, and never edit its files.

TRITON_INTERPRET=1 PYTHONPATH=RELEASE/src python tests/release/pin.py tests/release/vN

`address.txt` is copied from the address bar of that release's playground.
"""

import contextlib
import json
import pickle
import sys
import tempfile
from pathlib import Path

import scenes


def pin(folder):
    def store(name, value):
        lines = (f"{json.dumps(key)}: {json.dumps(item)}" for key, item in value.items())
        (folder / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")

    samplers, values = scenes.samplers(), scenes.values()
    for name, value in (("samplers", samplers), ("values", values)):
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))
    store("samplers", {name: scenes.going_on(*pair) for name, pair in samplers.items()})
    store("values", {name: list(map(scenes.described, group)) for name, group in values.items()})
    store(
        "tokens",
        {
            chain: {dtype: scenes.tokens_of(chain, dtype, "auto") for dtype in scenes.DTYPES}
            for chain in scenes.CHAINS
        },
    )
    store("names", scenes.names())
    store("flags", scenes.flags())
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        outputs = {json.dumps(words): scenes.output_of(words) for words in scenes.COMMANDS}
        store("outputs", outputs)
        store("comparison", scenes.comparison("HuggingFaceTB/SmolLM2-135M-Instruct"))


if __name__ == "__main__":
    pin(Path(sys.argv[1]).resolve())
