"""A script's variables, as far as its own text gives their values."""

import re
from dataclasses import dataclass, field

from logitsieve.settings.readers.commands.shell import Part, Word
from logitsieve.settings.readers.source import MOST_NOTES

_REFERENCE = re.compile(
    r"\$(?:env:)?(\w+)|\$\{(?:env:)?(\w+)(?:\[[@*]\]|(?P<fallback>:?[-=?].+))?\}|%(\w+)%|!(\w+)!",
    re.IGNORECASE,
)


@dataclass
class Scope:
    variables: dict[str, Word] = field(default_factory=dict)
    arrays: dict[str, list[Word]] = field(default_factory=dict)
    doubts: list[str] = field(default_factory=list)
    """What may have put more into the environment."""
    used: set[str] = field(default_factory=set)
    exported: set[str] = field(default_factory=set)

    def for_a_program(self) -> "Scope":
        """What a program that is started here sees. People often leave `export` out of a paste."""
        seen = {k: v for k, v in self.variables.items() if k in self.exported or "LLAMA_ARG_" in k}
        return Scope(seen, {}, self.doubts[:MOST_NOTES], self.used, set(seen))

    def forget(self, cause: str) -> None:
        """Something that is not in the text may have set any variable."""
        self.variables = {k: v for k, v in self.variables.items() if k.startswith("LLAMA_ARG_")}
        self.arrays = {}
        self.doubts.append(cause)

    def _values(self, reference: str) -> list[Word] | None:
        found = _REFERENCE.fullmatch(reference)
        if not found:
            return None
        name = found[1] or found[2] or found[4] or found[5]
        self.used.add(name)
        if name in self.arrays:
            return self.arrays[name] if "[" in reference else self.arrays[name][:1]
        value = self.variables.get(name)
        # A fallback acts if the variable is unset, which the text alone cannot show.
        return None if value is None or (found["fallback"] and not value) else [value]

    def expand(self, parts: list[Part], limit: int, splits: bool = True) -> list[Word]:
        """The words that one word becomes. They may hold no more than `limit` characters."""
        words: list[list[Word]] = [[]]
        for text, expands, is_quoted in parts:
            values = self._values(text) if expands else [Word(text)]
            if values is None:
                values = [Word.holding(text, text)]
            elif expands and splits and not is_quoted:
                values = [word for value in values for word in _split(value)]
            elif not splits or "[*]" in text:
                values = [joined(values, " ")]
            if (limit := limit - sum(map(len, values))) < 0:
                raise ValueError("the variables expand to more than the limit of 16 MB")
            words[-1] += values[:1]
            words += [[value] for value in values[1:]]
        is_quoted = any(part.is_quoted and not part.expands for part in parts)
        is_array = any("[@]" in part.text for part in parts if part.expands)
        kept = (joined(pieces, "") for pieces in words)
        return [word for word in kept if word or not splits or (is_quoted and not is_array)]


def joined(words: list[Word], between: str) -> Word:
    unknown = next((word.unknown for word in words if word.unknown), "")
    return Word.holding(between.join(words), unknown)


def _split(value: Word) -> list[Word]:
    """At white space. A shell takes no notice of quotes in a variable's value."""
    pieces = re.split(r"\s+", value)
    if not value.unknown:
        return list(map(Word, pieces))
    first = value.unknown.split()[0]
    return [Word.holding(p, value.unknown) if first in p else Word.from_template(p) for p in pieces]
