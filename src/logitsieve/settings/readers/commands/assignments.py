"""Commands that only set variables, in sh, cmd and PowerShell."""

import re
from typing import NamedTuple

from logitsieve.settings.readers.commands.shell import Command, Part

_EXPORTS = {"export", "set", "local", "readonly", "declare", "typeset"}
_NAME = re.compile(r"(?:\$(?:env:)?)?([A-Za-z_]\w*+)(\+?)=", re.IGNORECASE)


class Assignment(NamedTuple):
    name: str
    appends: bool
    value: list[Part]
    items: list[list[Part]] | None = None
    """An array's words."""


def text_of(word: list[Part]) -> str:
    return "".join(part.text for part in word)


def in_command(command: Command) -> list[Assignment] | None:
    """None if the command does something else. An assignment with no name could set anything."""
    words = command.words
    heads = [text_of(word) for word in words[:2]] + [""]
    is_export = heads[0].lower() in _EXPORTS
    if heads[0].startswith("$") and heads[1] in ("=", "+="):
        words = [[Part(heads[0] + heads[1]), *_spaced(words[2:])]]
    elif heads[0].lower() == "set" and "=" in heads[1]:
        words = [_spaced(words[1:])]
    elif is_export:
        options = 1 + heads[1].startswith("-")
        words = words[options:]
    if words and text_of(words[0]).endswith("=(") and (array := _split(words[0])):
        return [array._replace(value=[], items=words[1:])]
    found = list(map(_split, words))
    if not is_export:
        return [one for one in found if one] if all(found) else None
    unnamed = [
        w for w, one in zip(words, found, strict=True) if not one and any(p.expands for p in w)
    ]
    return [one for one in found if one] + [Assignment("", False, word) for word in unnamed]


def _spaced(words: list[list[Part]]) -> list[Part]:
    return [part for word in words for part in (Part(" "), *word)][1:]


def _split(word: list[Part]) -> Assignment | None:
    found = _NAME.match(text_of(word))
    if not found:
        return None
    rest, skipped = list(word), found.end()
    while skipped > 0:
        first = rest.pop(0)
        if len(first.text) > skipped:
            rest.insert(0, first._replace(text=first.text[skipped:]))
        skipped -= len(first.text)
    return Assignment(found[1], bool(found[2]), rest)
