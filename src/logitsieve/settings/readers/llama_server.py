"""The settings that llama-server reports as JSON: in `/props`, in `/slots` and in a reply."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from logitsieve.settings.engines import PROFILES
from logitsieve.settings.findings import Topic
from logitsieve.settings.readers import fields, leftovers
from logitsieve.settings.readers.source import Format, ReadOptions, Source

_KEYS = ("default_generation_settings", "generation_settings", "__verbose")
_BESIDE = fields.NOT_SAMPLING | set(
    """n_ctx chat_format reasoning_in_content thinking_forced_open generation_prompt grammar_lazy
    grammar_triggers preserved_tokens penalty_prompt_tokens use_penalty_prompt_tokens
    speculative""".split()
)
_AROUND = {*_KEYS, "content", "choices", "prompt", "chat_template", "completion_probabilities"}
_AROUND |= {"chat_template_tool_use", "model_path", "model_alias", "model", "tokens"}


def is_document(data: Any) -> bool:
    if isinstance(data, list):
        return bool(data) and all(isinstance(s, Mapping) and "is_processing" in s for s in data)
    if not isinstance(data, Mapping):
        return False
    return "is_processing" in data or any(isinstance(data.get(key), Mapping) for key in _KEYS)


def read_document(data: Any, wanted: ReadOptions) -> Source:
    source = Source(Format.REQUEST, "llama.cpp", "it is how llama-server reports its settings")
    source.uses_model = False  # What it reports already has the model's own.
    source.is_server = True
    if isinstance(data, list):
        used = [slot for slot in data if slot.get("params")]
        if not used:
            raise ValueError("no slot has served a request yet; /props shows the server's settings")
        is_alike = wanted.pick is None and all(slot["params"] == used[0]["params"] for slot in used)
        data = used[0 if is_alike else wanted.choose([str(s.get("id")) for s in used], "slot")]
    elif "is_processing" not in data:
        around = {key: value for key, value in data.items() if key not in _AROUND}
        for key_path in leftovers.suspects_in(around):
            source.unread(key_path, "it is beside the settings that llama-server reports")
    for key_path in ("__verbose", *_KEYS, "params"):
        data = data[key_path] if isinstance(data.get(key_path), Mapping) else data
    for name, value in data.items():
        if name in fields.CONSTRAINTS:
            if value:
                source.note(Topic.NOTE, name, "it masks tokens before the chain sees them")
        elif name == "logit_bias" and isinstance(value, list):
            source.set(name, list(map(_bias, value)))
        elif name not in _BESIDE and not str(name).startswith("speculative."):
            source.set("temperature" if name == "temp" else str(name), _shortest(value))
    if "temperature" not in source.entries:
        raise ValueError("this report of llama-server's has no sampling settings in it")
    if "logit_bias" not in source.entries:
        message = (
            "the report does not show logit_bias or DRY's breakers, so they are taken as unset"
        )
        source.note(Topic.ASSUMED, "", message)
        source.unseen = ("logit_bias",)
    name_the_version(source)
    if source.engine == "llama.cpp" and "penalize_nl" in source.entries:
        _of_late_2024(source)
    return source


def _of_late_2024(source: Source) -> None:
    """Those builds had today's stages, but always ran the penalties first."""
    offs = {"repeat_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}
    penalises = any(source.entries.get(name, off) != off for name, off in offs.items())
    if not source.entries.pop("penalize_nl") and penalises:
        message = "this build spares the newline from any penalty, and the chain does not"
        source.note(Topic.LEFT_OUT, "penalize_nl", message)
    if isinstance(order := source.entries.get("samplers"), list) and "penalties" not in order:
        source.entries["samplers"] = ["penalties", *order]


def name_the_version(source: Source, sign: str = "") -> None:
    """Take it for the llama.cpp of 2024 if it has its names, or `sign`, and no later ones."""
    old, new = (
        [n for n in source.entries if PROFILES[this].can_state(n) and not PROFILES[that].knows(n)]
        for this, that in (("llama.cpp-2024", "llama.cpp"), ("llama.cpp", "llama.cpp-2024"))
    )
    if (old or sign) and not new:
        source.engine = "llama.cpp-2024"
        source.reason = f"today's llama.cpp no longer has {old[0] if old else sign}"


def _bias(entry: Any) -> Any:
    if isinstance(entry, Mapping):
        entry = [entry.get("token"), entry.get("bias")]
    if isinstance(entry, list) and len(entry) == 2:  # JSON has no -inf, so it writes null.
        return [entry[0], False if entry[1] is None else _shortest(entry[1])]
    return entry


def _shortest(value: Any) -> Any:
    """0.95 for the float32 that is printed as 0.949999988079071."""
    if not isinstance(value, float) or not math.isfinite(value) or abs(value) > 3e38:
        return value
    return float(str(np.float32(value))) if float(np.float32(value)) == value else value
