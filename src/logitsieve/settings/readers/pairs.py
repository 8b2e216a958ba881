"""A plain list, such as `temperature=0.6, top_p=0.95` or a model card's "Top K: 20"."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from logitsieve.settings.engines import PROFILES, native_name
from logitsieve.settings.readers import fields, leftovers, request
from logitsieve.settings.readers.source import (
    Format,
    NotThisFormatError,
    ReadOptions,
    Source,
    number,
)
from logitsieve.support.limits import refuse_a_long_script

_PAIR = re.compile(
    r"""(?<![\w.$-]) (?P<name>[A-Za-z][\w-]{0,60}+(?:[ ][A-Za-z][\w-]{0,60}+){0,3}?) ["'`*]{0,3}
    (?: [ \t]*+[=:|][ \t*`]*+ (?P<value>"[^"\n]*+"|[^\s,;`*|)}]++)
      | [ \t]++ (?:of[ ])? (?P<bare>-?[\d.]++)(?![^\s,;]) )""",
    re.VERBOSE,
)
_WORDS = {"true": True, "false": False, "none": None, "null": None}


@functools.cache
def _spellings() -> dict[str, str]:
    names = sorted(leftovers.known_names() | fields.NOT_SAMPLING)
    return {name.replace("_", ""): name for name in names}


def _known(written: str) -> str | None:
    return _spellings().get(re.sub(r"[\s_-]", "", written).lower())


def _name(written: str) -> tuple[str, str]:
    """The words that only lead up to the name, and the name."""
    words = written.removesuffix(" of").split()
    for skipped in range(len(words)):
        lead, name = " ".join(words[:skipped]), _known("".join(words[skipped:]))
        if name and not leftovers.is_suspect(lead):
            return lead, name
    return "", "_".join(words).lower()


def _value(text: str) -> Any:
    text = text.strip('"') if text.startswith('"') else text.removesuffix(".")
    return _WORDS[text.lower()] if text.lower() in _WORDS else number(text)


def tidied(data: Mapping[Any, Any]) -> dict[Any, Any]:
    """The same for a flat mapping from YAML, which reads 1e-4 as text."""
    if not any(leftovers.is_suspect(str(key), or_misspelled=False) for key in data):
        raise NotThisFormatError("the YAML holds no sampling setting and no engine's command")
    if any(isinstance(value, str) and value.endswith(",") for value in data.values()):
        raise NotThisFormatError("the YAML has a comma after a value")
    names = [_known(str(key)) or str(key) for key in data]
    if len(set(names)) < len(names):
        return dict(data)
    numbers = (number(v) if isinstance(v, str) else v for v in data.values())
    return dict(zip(names, numbers, strict=True))


def translated(data: Mapping[Any, Any], engine: str | None) -> dict[Any, Any]:
    """With the engine's own names. A list is written for people, who use any engine's."""
    if engine is None:
        return dict(data)
    profile = PROFILES[engine]
    own = {name: native_name(name, profile) for name in data if not profile.knows(str(name))}
    names = [own.get(name) or name for name in data]
    return dict(zip(names, data.values(), strict=True) if len({*names}) == len(data) else data)


def start(text: str) -> int | None:
    """It is the last resort, and accounts for the whole text."""
    names = (_name(found["name"])[1] for found in _PAIR.finditer(text[:100_000]))
    return 0 if any(name in leftovers.known_names() for name in names) else None


def read(text: str, start: int, wanted: ReadOptions) -> Source:
    refuse_a_long_script(text, "a list of settings")
    data: dict[str, Any] = {}
    twice = []

    def take(found: re.Match[str]) -> str:
        (lead, name), value = _name(found["name"]), _value(found["value"] or found["bare"])
        if name not in _spellings().values() and not leftovers.is_suspect(name):
            return found[0]
        if data.setdefault(name, value) != value:
            twice.append(found[0])
        return lead

    rest = _PAIR.sub(take, re.sub(r"(?m)^[ \t]*+(?:#.*|\d+[.)][ ])", "", text))
    source = request.read(translated(data, wanted.engine), wanted.engine, Format.NAMES)
    for part in twice:
        source.unread(part, "the list gives it a second time, with another value")
    for line, whole in zip(rest.split("\n"), text.split("\n"), strict=True):
        # A stray number may belong to a value, and a bracket or a variable to another format.
        is_odd = line != whole and re.search(r"(?<![\w.])\d", line)
        if is_odd or re.search(r"[{}$=]|--\w", line) or any(leftovers.mentions(line)):
            source.unread(line.strip(" ,;") or whole, "it is no part of a list of names and values")
    return source
