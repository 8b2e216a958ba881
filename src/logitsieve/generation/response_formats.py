"""How each family of models marks its reasoning and its tool calls.

The fields are those of transformers' response templates, which few checkpoints bring themselves.
"""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from logitsieve.generation.messages import REASONING_KEYS, Tool
from logitsieve.support.extras import require

Field = dict[str, Any]
CallSyntax = Literal["json", "xml", "gemma", "harmony"]

BREAK = "\ud800"
"""No token or marker may reach across this. It is a lone surrogate, so no valid text holds it."""
ANSWER, REASONING, CALLS = "content", "reasoning_content", "tool_calls"
PROBE_CALL = {"name": "zqtoolqz", "arguments": {"zqkeyqz": "a b"}}

_SPACE = r"\s{0,8}"
_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_HARMONY_TYPE = r"(?: ?(?:<\|constrain\|>)? ?\w{1,16})?<\|message\|>"
_HARMONY_TOOL = r" to=(?:functions\.)?(?P<name>[^\s<]{1,128})"
_HARMONY_CHANNEL = r"<\|channel\|>(?:commentary|analysis)"


class Markers(NamedTuple):
    start: str
    end: str


THINK = Markers("<think>", "</think>")
GEMMA = Markers("<|channel>thought", "<channel|>")
HARMONY = Markers("<|channel|>analysis<|message|>", "<|end|>")

_BETWEEN_HARMONY_MESSAGES = (
    rf"<\|end\|>|<\|start\|>assistant|<\|channel\|>(?:final|commentary){_HARMONY_TYPE}"
)
_CALL_FIELDS: dict[CallSyntax, Field] = {
    "json": {
        "open_pattern": f"{_SPACE}<tool_call>",
        "close": "</tool_call>",
        "content": "json",
        "transform": {"type": "function", "function": "{content}"},
    },
    "xml": {
        "open_pattern": rf"{_SPACE}<tool_call>{_SPACE}<function=(?P<name>[^>\n]{{1,128}})>",
        "close": "</tool_call>",
        "content": "xml-inline",
        # Any other text matches without a key, which the parser refuses.
        "content_args": {
            "tag_pattern": r"\G\s*+(?:<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
            r"|(?!</function>\s*\Z)\S)"
        },
        "transform": _NAMED,
    },
    "gemma": {
        "open_pattern": rf"{_SPACE}<\|tool_call>call:(?P<name>[^{{\s]{{1,128}})(?=\{{)",
        "close": "<tool_call|>",
        "content": "json",
        "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        "transform": _NAMED,
    },
    "harmony": {
        "open_pattern": f"(?:{_HARMONY_TOOL}{_HARMONY_CHANNEL}|{_HARMONY_CHANNEL}{_HARMONY_TOOL})"
        + _HARMONY_TYPE,
        "close": ["<|call|>", "<|end|>"],
        "content": "json",
        "transform": _NAMED,
    },
}
_END_TOKENS = {"gemma": ("<|tool_response>",), "harmony": ("<|call|>", "<|return|>")}


@dataclass(frozen=True)
class ResponseFormat:
    fields: Mapping[str, Field]
    """By `ANSWER`, `REASONING` and `CALLS`. A model's own template may have others."""
    anchor: Mapping[str, Any]
    markers: Markers | None
    """Those of the reasoning, if they are fixed text."""
    syntax: CallSyntax | None
    """That of its tool calls, if we can write a grammar for it."""

    @property
    def end_tokens(self) -> tuple[str, ...]:
        """Where the model waits for a tool, which its files may not list."""
        return _END_TOKENS.get(self.syntax or "", ())

    def markers_among(self, tokens: Mapping[int, str]) -> dict[int, str]:
        """The tokens that are one of its markers, a part of one, or several in a row."""
        patterns = str(self.fields).replace("\\", "")
        found = [one for one in tokens.values() if one in patterns]
        return {t: one for t, one in tokens.items() if any(marker in one for marker in found)}

    @functools.cached_property
    def _as_text(self) -> Any:
        """A template that only finds the regions, so that a malformed one raises no error."""
        fields = {
            name: _delimiters(field) | {"transform": "{content}"}
            for name, field in self.fields.items()
        }
        load = require("transformers.utils.chat_parsing.response_templates", "hf")
        return load.load_response_template({**self.anchor, "fields": fields})

    def parser(self, prefix: str) -> Any:
        return _parsing().ResponseParser(self._as_text, prefix)

    def reasoning_in(self, prefix: str) -> Literal["open", "closed", "none"]:
        """What the template has written of the reply's reasoning."""
        events = self.parser(prefix + BREAK).initial_events
        last = [event["type"] for event in events if event["field"] == REASONING][-1:]
        return "closed" if last == ["region_close"] else "open" if last else "none"

    def call_span(self, text: str, start: int) -> tuple[int, int]:
        """Where the first tool call from an index on begins and ends, with its markers."""
        field = self._as_text.fields[CALLS]
        opening = field.open_re.search(text, start)
        closing = opening and field.close_re and field.close_re.search(text, opening.end())
        return opening.start() if opening else start, closing.end() if closing else len(text)

    def calls_in(self, text: str, tools: Sequence[Tool]) -> list[Any]:
        return _calls_in(text, self.fields[CALLS], tools)


def _parsing() -> Any:
    return require("transformers.utils.chat_parsing", "hf")


def _delimiters(field: Field) -> Field:
    return {key: value for key, value in field.items() if key.startswith(("open", "close"))}


def _calls_in(text: str, field: Field, tools: Sequence[Tool] = ()) -> list[Any]:
    """There are none if the text is malformed."""
    template = {"start_anchor_pattern": r"\A", "fields": {CALLS: field | {"repeats": True}}}
    try:
        found = _parsing().parse_response(text, template, prefix="", tools=list(tools))
    except (ValueError, KeyError, TypeError, RecursionError):
        return []
    return [call for one in found.get(CALLS, ()) for call in (one if type(one) is list else [one])]


def find_format(source: str, own: Any, written_call: Callable[[], str]) -> ResponseFormat | None:
    """From a chat template, any response template, and what the first makes of `PROBE_CALL`."""
    markers = next((one for one in (HARMONY, GEMMA) if one.start in source), None)
    markers = markers or (THINK if THINK.start in source or THINK.end in source else None)
    syntax = None
    if markers == HARMONY or "tool_call>" in source:
        text = written_call()
        text = text[max(text.rfind(PROBE_CALL["name"]) - 40, 0) :]  # type: ignore[arg-type]
        wanted = [{"type": "function", "function": PROBE_CALL}]
        syntax = next((k for k, f in _CALL_FIELDS.items() if _calls_in(text, f) == wanted), None)
    if isinstance(own, Mapping):
        return _own_format(own, markers, syntax)
    fields: dict[str, Field] = {ANSWER: {}}
    if markers:
        start, end = map(re.escape, markers)
        fields[REASONING] = {"open_pattern": _SPACE + start, "close": markers.end}
        # The answer goes on after its own closing pattern, which so drops a stray marker.
        fields[ANSWER] = {"close_pattern": _BETWEEN_HARMONY_MESSAGES if markers == HARMONY else end}
    if syntax:
        fields[CALLS] = _CALL_FIELDS[syntax]
    anchor = {"start_anchor_pattern": r"\A"}
    return ResponseFormat(fields, anchor, markers, syntax) if markers or syntax else None


def _own_format(
    own: Mapping[str, Any], markers: Markers | None, syntax: CallSyntax | None
) -> ResponseFormat:
    try:
        _parsing().ResponseParser(dict(own), "")
    except ValueError as error:
        raise ValueError(f"this model's response template cannot be used: {error}") from None
    fields = {
        REASONING if name in REASONING_KEYS else name: field
        for name, field in own["fields"].items()
    }
    start, end = (fixed_text(fields.get(REASONING, {}), side) for side in ("open", "close"))
    if start and end and not (markers and start.startswith(markers.start)):
        markers = Markers(start, end)
    anchor = {key: value for key, value in own.items() if key.startswith("start_anchor")}
    return ResponseFormat(
        fields,
        anchor,
        markers if REASONING in fields else None,
        syntax if CALLS in fields else None,
    )


def fixed_text(field: Field, side: str) -> str | None:
    """The "open" or "close" marker of a field, if it has one spelling apart from whitespace."""
    if given := field.get(side):
        return (given if isinstance(given, str) else str(given[0])).strip()
    pattern = re.sub(r"\\[sn][*+?]?", "", field.get(f"{side}_pattern", ""))
    is_fixed = re.fullmatch(r"(?:\\\W|[^\\.^$*+?{}\[\]|()])+", pattern)
    return re.sub(r"\\(.)", r"\1", pattern) if is_fixed else None
