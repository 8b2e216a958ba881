"""The YAML file of `vllm serve --config`, whose keys are the command's flags."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from logitsieve.settings.readers import leftovers
from logitsieve.settings.readers.commands import servers
from logitsieve.settings.readers.commands.programs import Program
from logitsieve.settings.readers.commands.shell import Word
from logitsieve.settings.readers.source import Source

_ONLY_VLLMS = set(
    """override-generation-config max-model-len gpu-memory-utilization max-num-seqs enforce-eager
    max-num-batched-tokens enable-prefix-caching enable-auto-tool-choice uvicorn-log-level
    enable-chunked-prefill swap-space""".split()
)
_SHARED = {"tensor-parallel-size", "served-model-name", "generation-config"}  # With `model`.
_SGLANGS = {"model-path", "mem-fraction-static", "tp-size", "context-length"}


def is_document(data: Any, engine: str | None) -> bool:
    if not isinstance(data, Mapping) or engine not in (None, "vllm"):
        return False
    flags = {str(key).replace("_", "-") for key in data}
    marks = flags & (_ONLY_VLLMS | _SHARED if "model" in flags or engine else _ONLY_VLLMS)
    if isinstance(data.get("generation_config", data.get("generation-config")), Mapping):
        return False  # vLLM takes a name there.
    if flags & {"messages", "prompt", *_SGLANGS}:
        return False
    if data.keys() & leftovers.known_names() - {"seed", "logits_processors"}:
        # Other programs' files mix vLLM's Python arguments with a request's settings.
        return bool(marks & data.keys())
    return bool(marks or (engine and flags & {"model", "host", "port"}))


def read_document(data: Mapping[Any, Any]) -> Source:
    source = servers.read(Program("vllm", [], "vllm", list(_words(data))))
    source.reason, source.parent_key = (
        "it is a config file for vllm serve",
        "override-generation-config",
    )
    return source


def _words(data: Mapping[Any, Any]) -> Iterator[Word]:
    """The flags that vLLM makes of it."""
    for key, value in data.items():
        if value is True:
            yield Word(f"--{key}")
        elif isinstance(value, list):
            yield from [Word(f"--{key}")] * bool(value)
            yield from (Word.from_template(str(item)) for item in value)
        elif isinstance(value, Mapping):
            yield Word.from_template(f"--{key}={_json(key, value)}")
        elif value is not False and value is not None:
            yield Word.from_template(f"--{key}={value}")


def _json(key: Any, value: Mapping[Any, Any]) -> str:
    try:
        return json.dumps(value)
    except (TypeError, ValueError):
        raise ValueError(f"{str(key)[:80]} must hold only what JSON can hold") from None
