"""Splitting a reply into its answer, its reasoning and its tool calls, as it is generated."""

import bisect
import functools
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from logitsieve.generation.detokenizer import UNFINISHED, Detokenizer
from logitsieve.generation.messages import call_arguments
from logitsieve.generation.request import GenerationRequest
from logitsieve.generation.response_formats import ANSWER, BREAK, CALLS, REASONING, ResponseFormat
from logitsieve.generation.tool_schemas import for_parser, unquoted

ToolCall = dict[str, Any]

_BLANK = f" \t\r\n{UNFINISHED}"
"""A forced end of the reasoning can fall inside a character, and leave a part on each side."""
_SHORTEST_MARKER = 3


class Progress(NamedTuple):
    """How far the split has come after some tokens."""

    field: str = ANSWER
    cursor: int = 0
    """The index in the raw text up to which all has been given out or dropped."""
    is_contiguous: bool = False
    """No marker has come since the last chunk."""
    follows_span: bool = False
    """The answer would begin with the blank line that only sets it off from the reasoning."""
    gap: str = ""
    """Whitespace that joins the reasoning only if more of that follows."""
    answer: int = 0
    reasoning: int = 0
    """The lengths of the two texts."""
    calls: int = 0
    reasoning_tokens: int = 0
    reasoning_end: int = 0
    """The position after the last token of the reasoning."""


class ResponseSplitter:
    """It stands in for a `Detokenizer`, with the answer as its text.

    transformers' parser finds the regions. This adds which tokens they came from, and rewinding.
    """

    unfinished = ""

    def __init__(self, request: GenerationRequest, form: ResponseFormat) -> None:
        model, self._start = request.model, request.reply_start
        self._request, self._format = request, form
        self._markers = form.markers_among(model.chat_template.markers)
        self.hidden = request.hidden_tokens - self._markers.keys()
        stray = "".join(form.markers or ())
        self._dropped = {
            t for t, one in self._markers.items() if t in model.special_tokens or one in stray
        }
        self._spellings = re.compile("|".join(map(re.escape, self._markers.values())) or "(?!)")
        self._longest = max(map(len, self._markers.values()), default=0)
        self._pieces = Detokenizer(model.texts, request.prompts[0], False, self.hidden)
        self.text = self.reasoning = ""
        self.tool_calls: list[ToolCall] = []
        self.lengths = [0]
        """The length of the answer that each number of tokens makes."""
        self._raw, self._ends = self._start.prefix, [len(self._start.prefix)]
        """The parser's text, and its length after each number of tokens."""
        self._ids: list[int] = []
        self._parser: Any = form.parser(self._raw)
        state = form.reasoning_in(self._raw)
        self.progress = [
            Progress(
                REASONING if state == "open" else ANSWER,
                follows_span=state == "closed" and not self._start.is_continued,
            )
        ]
        """One for each number of tokens."""
        self.now = self.progress[0]

    @property
    def tokens(self) -> list[int]:
        return list(self._ids)

    @property
    def is_complete(self) -> bool:
        """It has the one call that it may have."""
        return bool(self.tool_calls) and not self._start.tool_use.is_parallel

    def add(self, token: int) -> None:
        piece = self._pieces.add(token)
        if token in self.hidden:
            piece += BREAK  # The parser then holds nothing back from before it.
        elif token not in self._markers:
            piece = self._as_text(piece)
        self._ids.append(token)
        self._raw += piece
        self._ends.append(len(self._raw))
        self.lengths.append(len(self.text))
        self._take(self._parser.feed(piece))
        self.progress.append(self.now)

    def finish(self, is_cut_off: bool) -> None:
        """Give out what the parser holds back. Only a rewind may follow."""
        self._raw += (rest := self._pieces.unfinished)
        self._take(self._parser.feed(rest))
        parser, self._parser = self._parser, None
        self._take(parser.finalize()[1], is_cut_off)

    def rewind_to(self, count: int) -> None:
        if count == len(self._ids) and self._parser:
            return
        self._pieces.rewind_to(count)
        del self._ids[count:], self._ends[count + 1 :]
        del self.progress[count + 1 :], self.lengths[count + 1 :]
        self.now, self._raw = self.progress[count], self._raw[: self._ends[count]]
        self.text = self.text[: self.now.answer]
        self.reasoning = self.reasoning[: self.now.reasoning]
        del self.tool_calls[self.now.calls :]
        held = bisect.bisect_right(self.lengths, len(self.text))
        self.lengths[held:] = [len(self.text)] * (count + 1 - held)
        self._parser = self._format.parser(self._start.prefix)
        self._parser.feed(self._raw[self._ends[0] :])

    def token_at(self, index: int) -> int:
        """The position of the token in which a character of the answer begins, or may yet begin."""
        if index < len(self.text):
            return self._with_its_bytes(bisect.bisect_right(self.lengths, index) - 1)
        return self._with_its_bytes(max(bisect.bisect_right(self._ends, self.now.cursor) - 1, 0))

    def is_in_answer(self, position: int) -> bool:
        """Whether a token has a character of the answer, or some bytes of one."""
        last = position
        while last + 1 < len(self._ids) and self._ends[last] == self._ends[last + 1]:
            last += 1
        return self.lengths[last + 1] > self.lengths[position]

    def _with_its_bytes(self, position: int) -> int:
        """A character can have begun in the tokens before the one that completes it."""
        return min(position, self._pieces.token_at(self._pieces.lengths[position]))

    def _as_text(self, piece: str) -> str:
        """A marker that has a token of its own is plain text when several others spell it."""
        before = self._raw[-self._longest :]
        matches = self._spellings.finditer(before + piece)
        is_spelled = any(match.start() < len(before) < match.end() for match in matches)
        return BREAK * is_spelled + piece

    def _take(self, events: list[dict[str, Any]], is_cut_off: bool = False) -> None:
        for event in events:
            kind, field, now = event["type"], event["field"], self.now
            if self.is_complete:
                break
            if kind == "region_open":
                self.now = now._replace(field=field, is_contiguous=False)
            elif kind == "region_close":
                self._close(field, is_cut_off)
            # The last chunk of a text that was cut off is the start of a marker, unless it is tiny.
            elif field != CALLS and not (
                is_cut_off and len(event["text"].strip()) >= _SHORTEST_MARKER
            ):
                self._take_chunk(field, event["text"])

    def _take_chunk(self, field: str, text: str) -> None:
        cursor = self.now.cursor
        start = cursor if self.now.is_contiguous else self._raw.rfind(text, cursor)
        start = max(cursor, self._ends[0]) if start < 0 else start
        for position, piece in self._by_token(start, text):
            piece = "" if self._ids[position] in self._dropped else piece
            if field == REASONING:
                self._add_reasoning(position, piece)
            else:
                self._add_answer(position, piece)
        self._settle(cursor=start + len(text), is_contiguous=True)

    def _by_token(self, start: int, text: str) -> Iterator[tuple[int, str]]:
        """The text at an index of the raw text, without any part that is the prompt's."""
        ends, last = self._ends, len(self._ids) - 1
        for position in range(max(min(bisect.bisect_right(ends, start) - 1, last), 0), last + 1):
            stop = ends[position + 1] - start if position < last else None
            if piece := text[max(ends[position] - start, 0) : stop]:
                yield position, piece.replace(BREAK, "")

    def _add_answer(self, position: int, piece: str) -> None:
        self.text += piece.lstrip(_BLANK) if self.now.follows_span and not self.text else piece
        self.lengths[position + 1] = len(self.text)

    def _add_reasoning(self, position: int, piece: str) -> None:
        now = self.now
        is_begun = self.reasoning or (
            self._start.is_continued and self.progress[0].field == REASONING
        )
        text = now.gap + piece if is_begun else piece.lstrip(_BLANK)
        self.reasoning += (kept := text.rstrip(_BLANK))
        new = position + 1 - max(self._with_its_bytes(position), now.reasoning_end)
        self.now = now._replace(
            gap=text[len(kept) :],
            reasoning_tokens=now.reasoning_tokens + new,
            reasoning_end=position + 1,
        )

    def _close(self, field: str, is_cut_off: bool) -> None:
        if field == REASONING:
            self._settle(follows_span=True, gap="\n\n" * bool(self.reasoning))
        elif field == CALLS:
            start, end = self._format.call_span(self._raw, self.now.cursor)
            text, tools = self._raw[start:end], self._start.tool_use.tools
            if is_cut_off and tools:
                pass  # The finish reason tells of it.
            elif calls := self._calls_in(text):
                self.tool_calls += calls if self._start.tool_use.is_parallel else calls[:1]
                self._settle(follows_span=True)
            else:
                for position, piece in self._by_token(start, text):
                    self._add_answer(position, piece)
            self._settle(cursor=end)
        self._settle(field=ANSWER, is_contiguous=False)

    def _settle(self, **changes: Any) -> None:
        # A token that was held back has since added to the answer, so those after it start later.
        lengths, position = self.lengths, len(self.lengths) - 1
        while position and lengths[position] < len(self.text):
            position -= 1
        for later in range(position + 1, len(lengths)):
            lengths[later] = len(self.text)
        self.now = self.now._replace(
            **changes,
            answer=len(self.text),
            reasoning=len(self.reasoning),
            calls=len(self.tool_calls),
        )

    def _calls_in(self, text: str) -> list[ToolCall]:
        """There are none if one is malformed, or names a tool that was not offered."""
        use, calls = self._start.tool_use, list[ToolCall]()
        tools = {tool["function"]["name"]: tool for tool in use.tools}
        for found in self._format.calls_in(text, self._typed_tools) if tools else ():
            function = json.loads(json.dumps(found, ensure_ascii=False).replace(BREAK, ""))
            function = function.get("function", function) if isinstance(function, Mapping) else None
            if (
                not isinstance(function, Mapping)
                or (name := str(function.get("name"))) not in tools
            ):
                return []
            # Under another key, the arguments would be lost.
            is_elsewhere = "arguments" not in function and len(function) > 1
            if is_elsewhere or (arguments := call_arguments(function)) is None:
                return []
            if use.required and self._format.syntax == "xml":
                arguments = unquoted(arguments, tools[name])
            own = {"name": name, "arguments": arguments}
            calls.append({"id": self._call_id(len(calls)), "type": "function", "function": own})
        return calls

    @functools.cached_property
    def _typed_tools(self) -> list[dict[str, Any]]:
        return list(map(for_parser, self._start.tool_use.tools))

    def _call_id(self, index: int) -> str:
        """The same for a reply that is repeated, and another for each turn of a conversation."""
        request = self._request
        facts = (request.seed, request.lane, request.prompts[0], self._ids, index)
        return f"call_{hashlib.blake2b(repr(facts).encode(), digest_size=12).hexdigest()}"
