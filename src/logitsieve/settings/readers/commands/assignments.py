"""Commands that only set variables, in sh, cmd and PowerShell."""

import re
from typing import NamedTuple

from logitsieve.settings.readers.commands.shell import Command, Part

_DECLARATIONS = {"export", "local", "readonly", "declare", "typeset"}
_NAME = re.compile(r"(?:\$(?:env:)?)?([A-Za-z_]\w*+)(\+?)=", re.IGNORECASE)


class Assignment(NamedTuple):
    name: str
    appends: bool
    value: list[Part] | None
    """None if the variable is only exported."""
    items: list[list[Part]] | None = None
    """An array's words."""
    exports: bool = False


def text_of(word: list[Part]) -> str:
    return "".join(part.text for part in word)


def in_command(command: Command) -> list[Assignment] | None:
    """None if the command does something else. An assignment with no name could set anything."""
    words = command.words
    first, second = [*(text_of(word) for word in words[:2]), ""][:2]
    if first.startswith("$") and second in ("=", "+="):
        words = [[Part(first + second), *_spaced(words[2:])]]
    elif first.lower() == "set" and "=" in second:
        words = [_spaced(words[1:])]
    elif first.lower() in _DECLARATIONS:
        words = words[1 + second.startswith("-") :]
    if words and text_of(words[0]).endswith("=(") and (array := _split(words[0])):
        return [array._replace(value=[], items=words[1:])]
    if first.lower() not in _DECLARATIONS:
        found = list(map(_split, words))
        exports = first.lower() == "set" or first.lower().startswith(
            "$env:"
        )  # In cmd, and in PowerShell.
        return [one._replace(exports=exports) for one in found if one] if all(found) else None
    exports = first == "export" or (second.startswith("-") and "x" in second)
    declared = [Assignment("", False, word) if word[0].expands else _split(word) for word in words]
    named = (Assignment(text_of(word), False, None) for word in words if exports)
    return [one._replace(exports=exports) for one in (*declared, *named) if one]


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
