"""Ollama's Modelfile."""

import re

from logitsieve.settings.findings import Topic
from logitsieve.settings.readers.request import NOT_SAMPLING
from logitsieve.settings.readers.source import Source, number

_OTHER_INSTRUCTIONS = {"from", "template", "system", "message", "adapter", "license"}
_OTHER_INSTRUCTIONS |= {"requires", "renderer", "parser"}

_START = re.compile(
    r'^[ \t]*(?:parameter[ \t]+\S|from[ \t]+\S+[ \t]*$|(?:template|system|license)[ \t]+")',
    re.IGNORECASE | re.MULTILINE,
)
# A quoted value can span lines, and the word PARAMETER inside it means nothing.
_INSTRUCTION = re.compile(
    r'''\s*+(?: \#.* | (?P<word>\S++) [ \t]*+
        (?: (?<=[ \t]) (?P<name>\w++) [ \t]++ )?
        (?: """(?P<long>(?s:.*?))(?P<closed>"""|\Z)
          | "(?P<quoted>[^"]*+)"[ \t]*$
          | (?P<plain>.*) ) )
    ''',
    re.VERBOSE | re.MULTILINE,
)


def start(text: str) -> int | None:
    found = _START.search(text)
    return found.start() if found else None


def read(text: str, start: int, engine: str | None) -> Source:
    source, place = Source("Modelfile", "ollama", "it is a Modelfile"), 0
    while found := _INSTRUCTION.match(text, place):
        place, word = found.end(), (found["word"] or "").lower()
        if found["closed"] == "":
            raise ValueError(f'{_line(text, found)} opens """ and nothing closes it')
        if word == "parameter":
            if not found["name"]:
                raise ValueError(f"{_line(text, found)} should read: PARAMETER name value")
            value = found["long"] or found["quoted"] or found["plain"] or ""
            if (name := found["name"].lower()) not in NOT_SAMPLING:
                source.set(name, number(value.strip()))
        elif word and word not in _OTHER_INSTRUCTIONS and not word.startswith("```"):
            source.note(Topic.UNKNOWN, found[0].strip(), "a Modelfile has no such instruction")
    return source


def _line(text: str, found: re.Match[str]) -> str:
    number = text.count("\n", 0, found.start("word")) + 1
    return f"line {number}, {found[0].strip()[:50]!r},"
