"""Writes values in an engine's own format."""

import json
import math
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from logitsieve.settings.readers import flags

_PROGRAMS = {"llama.cpp": "llama-cli", "llama.cpp-2024": "./main"}
_FLAG_OF = {name: flag for flag, name in reversed(flags.SAMPLING.items())}
_SWITCH_OF = {pair: flag for flag, pair in flags.SWITCHES.items() if pair[1]}
_NO_INFINITY = -1e30
"""JSON cannot write -inf. No token overcomes this either."""


def write(engine: str, values: Mapping[str, Any]) -> str:
    if engine in _PROGRAMS:
        options = [option for name, value in values.items() for option in _options(name, value)]
        return " \\\n  ".join([_PROGRAMS[engine], *options])
    if engine == "ollama":
        return "\n".join(f"PARAMETER {name} {value}" for name, value in values.items())
    fields = (f'  "{_json_name(name)}": {_json(name, value)}' for name, value in values.items())
    return "{\n" + ",\n".join(fields) + "\n}"


def spell_changes(engine: str, changes: Mapping[str, Any], source_format: str) -> list[str]:
    """Each change as the user would make it in their own kind of source."""
    lines = []
    for name, value in changes.items():
        as_flags = engine in _PROGRAMS and source_format != "request"
        if value in (None, []) or (as_flags and not list(_options(name, value))):
            lines.append(f"remove {name}")
        elif as_flags or source_format == "Modelfile":
            lines += _options(name, value) if as_flags else [write("ollama", {name: value})]
        else:
            lines.append(f'"{_json_name(name)}": {_json(name, value)}')
    return lines


def _json_name(name: str) -> str:
    return "temperature" if name == "temp" else name  # mlx-lm's server spells it out.


def _json(name: str, value: Any) -> str:
    if name == "logit_bias":
        value = {str(ids[-1]): max(amount, _NO_INFINITY) for ids, amount in value}
    elif name == "sequence_bias":
        value = [[ids, max(amount, _NO_INFINITY)] for ids, amount in value]
    return json.dumps(value)


def _options(name: str, value: Any) -> Iterator[str]:
    """A setting as flags, quoted for sh. A setting that has no flag gives none."""
    if isinstance(value, bool):
        yield from [_SWITCH_OF[name, value]] if (name, value) in _SWITCH_OF else []
        return
    if name == "logit_bias":
        words = [
            f"{ids[-1]}{amount:+}" if amount > -math.inf else f"{ids[-1]}-inf"
            for ids, amount in value
        ]
    elif name == "dry_sequence_breakers":
        words = list(map(_escaped, value)) or ["none"]
    else:
        words = [";".join(value) if name == "samplers" else str(value)]
    if name in _FLAG_OF:
        yield from (f"{_FLAG_OF[name]} {shlex.quote(word)}" for word in words)


def _escaped(text: str) -> str:
    """A breaker in llama.cpp's escapes, so that no control character reaches the terminal."""
    text = text.replace("\\", "\\\\").replace("\n", "\\n").replace("\t", "\\t")
    text = "\\x6eone" if text == "none" else text  # That word alone would empty the list.
    return "".join(
        c if c.isprintable() else "".join(f"\\x{b:02x}" for b in c.encode(errors="replace"))
        for c in text
    )
