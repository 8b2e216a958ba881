"""Writes values in an engine's own format."""

import json
import math
import shlex
from collections.abc import Iterator, Mapping
from typing import Any, TypedDict

from logitsieve.settings.profile import Profile
from logitsieve.settings.readers import sillytavern
from logitsieve.settings.readers.commands import flags
from logitsieve.settings.readers.source import Format
from logitsieve.support.terminal import inert

_PROGRAMS = {"llama.cpp": "llama-cli", "llama.cpp-2024": "./main"}
_FLAG_OF = {name: flag for flag, name in reversed(flags.SAMPLING.items())}
_SWITCH_OF = {pair: flag for flag, pair in flags.SWITCHES.items() if pair[1]}
_NO_INFINITY = -1e30
"""JSON cannot write -inf. No token overcomes this either."""


class Spelling(TypedDict):
    """How a change is made to some source."""

    parent_key: str
    """The flag or key inside which it goes."""
    is_python: bool
    written: dict[str, str]
    """The source's names for its settings. A second name would not replace the first."""
    inherited: tuple[str, ...]
    """Settings that may have a value beneath the source, so that removing them is not enough."""


PLAIN = Spelling(parent_key="", is_python=False, written={}, inherited=())
_OF_OPENAI = ("temperature", "top_p", "frequency_penalty", "presence_penalty", "logit_bias", "seed")


def write(profile: Profile, values: Mapping[str, Any]) -> str:
    if profile.family in _PROGRAMS and not needs_a_request(profile, values):
        options = [option for name, value in values.items() for option in _options(name, value)]
        return " \\\n  ".join([_PROGRAMS[profile.family], *options])
    if profile.family == "ollama":
        return "\n".join(f"PARAMETER {name} {value}" for name, value in values.items())
    signature = {name: value for name, value in profile.signature.items() if name not in values}
    fields = (f"  {request_field(profile, *pair)}" for pair in {**values, **signature}.items())
    return "{\n" + ",\n".join(fields) + "\n}"


def needs_a_request(profile: Profile, values: Mapping[str, Any]) -> bool:
    """Whether these are settings of llama.cpp's that its flags cannot give."""
    has_text = any(isinstance(token, str) for token, _ in values.get("logit_bias", ()))
    lacks_a_flag = values.get("min_keep", 0) > 1 or values.get("newline_id") is not None
    return profile.family in _PROGRAMS and (has_text or lacks_a_flag)


def spell_changes(
    profile: Profile, changes: Mapping[str, Any], form: str, spelling: Spelling
) -> list[str]:
    """Each change as the user would make it in their own kind of source."""
    lines, engine = [], profile.family
    as_flags = form in (Format.COMMAND_LINE, Format.ENVIRONMENT, Format.GGUF, Format.PRESETS)
    for name, value in changes.items():
        options = list(_options(name, value)) if as_flags and engine in _PROGRAMS else None
        if options == [] or (value in (None, []) and name not in spelling["inherited"]):
            lines.append(f"remove {spelling['written'].get(name, name)}")
        elif options:
            is_ini = form == Format.PRESETS
            lines += [one[2:].replace(" ", " = ", 1) if is_ini else one for one in options]
        elif form == Format.MODELFILE:
            lines.append(f"PARAMETER {name} {value}")
        elif form == Format.COMMAND_LINE and engine == "mlx-lm":
            lines.append(f"--{name.replace('_', '-')} {value}")
        elif form == Format.SILLYTAVERN:
            lines += sillytavern.spell_change(name, value)
        else:
            lines.append(_argument(profile, name, value, spelling))
    return lines


def _argument(profile: Profile, name: str, value: Any, spelling: Spelling) -> str:
    parent_key, alias = spelling["parent_key"], spelling["written"].get(name)
    if (
        parent_key == "extra_body" and name in _OF_OPENAI
    ):  # OpenAI's client has arguments for these.
        parent_key = ""
    if spelling["is_python"]:
        # transformers refuses an empty list, and takes None to turn the model's value off.
        value = None if value == [] and profile.family == "transformers" else value
        line = f'"{alias or name}": {value!r}' if parent_key else f"{alias or name}={value!r}"
    else:
        line = request_field(profile, name, value, alias)
    return f"{line}  (inside {parent_key})" if parent_key else line


def request_field(profile: Profile, name: str, value: Any, alias: str | None = None) -> str:
    if name == "logit_bias" and profile.family in _PROGRAMS:
        value = [
            [token if isinstance(token, str) else token[-1], amount > -math.inf and amount]
            for token, amount in value
        ]
    elif name == "logit_bias":
        least = max(profile.settings[name].clamp.low, _NO_INFINITY)
        value = {t if isinstance(t, str) else str(t[-1]): max(bias, least) for t, bias in value}
    elif name == "sequence_bias":
        value = [[ids, max(amount, _NO_INFINITY)] for ids, amount in value]
    elif name == "custom_token_bans":
        value = ",".join(map(str, value))
    elif name == "dry_sequence_breakers" and profile.family == "text-generation-webui":
        value = json.dumps(value)
    shown = "temperature" if name == "temp" else name  # mlx-lm's server spells it out.
    return f'"{alias or shown}": {json.dumps(value, default=repr)}'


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
    elif name == "cfg_negative_prompt":
        words = [value if value.isprintable() else _escaped(value)]
    else:
        words = [";".join(value) if name == "samplers" else inert(str(value))]
    if name in _FLAG_OF:
        yield from (f"{_FLAG_OF[name]} {shlex.quote(word)}" for word in words)


def _escaped(text: str) -> str:
    """Text in llama.cpp's escapes, so that no control character reaches the terminal."""
    text = text.replace("\\", "\\\\").replace("\n", "\\n").replace("\t", "\\t")
    text = "\\x6eone" if text == "none" else text  # That word alone would empty the list.
    return "".join(
        c if c.isprintable() else "".join(f"\\x{b:02x}" for b in c.encode(errors="replace"))
        for c in text
    )
