"""Ollama's Modelfile."""

import re

from logitsieve.settings.findings import Topic, unread_in
from logitsieve.settings.readers import leftovers
from logitsieve.settings.readers.fields import NOT_SAMPLING
from logitsieve.settings.readers.source import (
    Format,
    NotThisFormatError,
    ReadOptions,
    Source,
    number,
)

_OTHER_INSTRUCTIONS = {"from", "template", "system", "message", "adapter", "license"}
_OTHER_INSTRUCTIONS |= {"requires", "renderer", "parser"}
_OF_DOCKER = {"RUN", "CMD", "ENV", "ENTRYPOINT", "COPY", "WORKDIR", "EXPOSE"}

_START = re.compile(
    r"^[ \t]*+(?:parameter[ \t]+\S|(?:from[ \t]++\S++|param\w++ \w++ [-\d.]++)[ \t]*+$"
    r'|(?:template|system|license)[ \t]+")',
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


def read(text: str, start: int, wanted: ReadOptions) -> Source:
    source, offset, bases = Source(Format.MODELFILE, "ollama", "it is a Modelfile"), start, 0
    while found := _INSTRUCTION.match(text, offset):
        offset, word = found.end(), (found["word"] or "").lower()
        if found["closed"] == "":
            raise ValueError(f'{_line(text, found)} opens """ and nothing closes it')
        if found["word"] in _OF_DOCKER:
            raise ValueError(f"{_line(text, found)} belongs in a Dockerfile, which is not read")
        if word == "parameter":
            if not found["name"]:
                raise ValueError(f"{_line(text, found)} should read: PARAMETER name value")
            take(source, found["name"], found["long"] or found["quoted"] or found["plain"] or "")
        elif word == "from":
            bases += 1
            if bases == 1:
                source.model = (found["quoted"] or found["plain"] or "").strip()
                # Any other model is in Ollama's library, with parameters of its own.
                source.is_models_own = source.model.lower().endswith(".gguf")
            if bases > 1 and source.entries:  # Before any setting, it is a projector.
                source.unread(found[0], "it begins a second model")
        elif word and word not in _OTHER_INSTRUCTIONS and not word.startswith("```"):
            line = found[0].strip()
            in_doubt = any(leftovers.mentions(line)) or re.search(r"\$|\{\{|^include", line, re.I)
            topic = Topic.UNREAD if in_doubt else Topic.UNKNOWN
            source.note(topic, line, "a Modelfile has no such instruction")
    if unread_in(source.findings) and not source.entries and text[start:].lstrip()[:5] == "From ":
        raise NotThisFormatError(str(source.findings[0]))  # It was a title.
    return source


def take(source: Source, name: str, value: str) -> None:
    if name.lower() not in NOT_SAMPLING:
        source.set(name.lower(), number(value.strip()))


def _line(text: str, found: re.Match[str]) -> str:
    number = text.count("\n", 0, found.start("word")) + 1
    return f"line {number}, {found[0].strip()[:50]!r},"
