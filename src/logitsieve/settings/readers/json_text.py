"""JSON."""

import json
import re
from typing import Any

from logitsieve.settings.findings import Topic
from logitsieve.settings.readers import documents, leftovers, python
from logitsieve.settings.readers.source import NotThisFormatError, ReadOptions, Source

# KoboldCpp logs a request after "Input:", a streamed reply comes after "data:", and transformers
# prints a config after its class.
_START = re.compile(
    r'^[^\S\n]*+(?:(?:Input:|data:|GenerationConfig)[ \t]*+)?(?=\{|\[\s*+[\[{"\d\]])', re.MULTILINE
)


def start(text: str) -> int | None:
    found = _START.search(text)
    return found.start() if found else None


def read(text: str, start: int, wanted: ReadOptions) -> Source:
    repeated: list[tuple[str, Any]] = []

    def to_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping = dict(pairs)
        if len(mapping) < len(pairs):
            repeated.extend(pair for pair in pairs if mapping[pair[0]] is not pair[1])
        return mapping

    opening = _START.match(text, start)
    assert opening
    try:
        data, end = json.JSONDecoder(object_pairs_hook=to_dict).raw_decode(text, opening.end())
    except ValueError as error:
        return _as_python(text, opening.end(), wanted, f"the JSON is broken: {error}")
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    if re.match(r'[ \t]*+[^\s`]|\s*+[,"\]}]', text[end : end + 1000]) or "{" in text[end:]:
        line = text.count("\n", 0, end) + 1
        problem = f"the JSON is broken: more follows its end on line {line}"
        raise (ValueError if isinstance(data, dict) else NotThisFormatError)(problem)
    source = documents.read(data, wanted)
    leftovers.account_for_text(source, text[end:], "it follows the JSON")
    for name, value in dict(repeated).items():
        if name in source.entries:
            source.note(Topic.NO_EFFECT, name, "it is given more than once, and the last counts")
        elif name in ("options", "extra_body", "sampling_params") and value:
            source.unread(name, "it is given twice, and servers differ in whether they merge them")
    return source


def _as_python(text: str, start: int, wanted: ReadOptions, problem: str) -> Source:
    """A Python dict begins just as JSON does."""
    try:
        return python.read(text, start, wanted)
    except NotThisFormatError:
        raise (ValueError if text[start] == "{" else NotThisFormatError)(problem) from None
    except ValueError as error:
        raise ValueError(f"{problem}. Read as Python, {error}") from None
