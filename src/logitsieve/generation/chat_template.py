"""From messages to tokens, such that only the template's own text yields special tokens."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from logitsieve.core.tokenizer import TokenTexts
from logitsieve.stages.parameters import brief
from logitsieve.support.extras import require

Message = dict[str, Any]
Render = Callable[[list[Message], bool], str]
"""Takes the messages and `add_generation_prompt`."""

_BREAK = "\ud800"
"""No token may reach across this mark. It is a lone surrogate, so no valid text holds it."""
_CONTENT, _REASONING = "zqcontentqz", "zqreasoningqz"
_QUESTION = {"role": "user", "content": "Hi"}
# Tokenizers split after a word anyway, so a break there leaves the tokens as in any other text.
_FIRST_WORD = re.compile(r".*?[^\W\d_](?=[\W_])", re.DOTALL)


class _Spellings:
    """Finds the spellings of some tokens in text."""

    def __init__(self, spellings: Iterable[str]) -> None:
        self._automaton = require("ahocorasick", "hf").Automaton()
        for spelling in spellings:
            self._automaton.add_word(spelling, spelling)
        self._automaton.make_automaton()
        self._after_firsts = {ord(one[0]): one[0] + _BREAK for one in self._automaton}

    def found(self, text: str) -> list[tuple[int, str]]:
        """The start of each, overlaps included."""
        matches = self._automaton.iter(text) if self._automaton else ()
        return [(last + 1 - len(spelling), spelling) for last, spelling in matches]

    def broken(self, text: str) -> str:
        """With a break inside each spelling."""
        cuts = sorted({start + _cut_in(spelling) for start, spelling in self.found(text)})
        return _BREAK.join(text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))

    def broken_everywhere(self, text: str) -> str:
        """With a break after each character that could begin a spelling."""
        return text.translate(self._after_firsts)


def _cut_in(spelling: str) -> int:
    return word.end() if (word := _FIRST_WORD.match(spelling)) else 1


class ChatTemplate:
    def __init__(
        self,
        render: Render,
        source: str,
        texts: TokenTexts,
        special_tokens: Mapping[int, str],
        added_tokens: Iterable[str],
        unknown_token: int | None,
    ) -> None:
        self._render, self._texts, self._special_tokens = render, texts, special_tokens
        self._specials, self._unknown = _Spellings(special_tokens.values()), unknown_token
        # Some models' turns begin with tokens that are not marked as special, as DeepSeek's do.
        markers = (one for one in added_tokens if re.search(r"[^\w\s]", one) and one in source)
        self._markers = _Spellings([*special_tokens.values(), *markers])

    def text(self, messages: list[Message], add_generation_prompt: bool = True) -> str:
        if self._needs_parts:
            messages = list(map(_with_parts, messages))
        try:
            return self._render(messages, add_generation_prompt)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise ValueError(f"this model's chat template refuses the messages: {error}") from error

    def encode(self, messages: list[Message], text: str) -> list[int]:
        """`text` is what the template makes of the messages."""
        self._check_roles(messages, text)
        if (broken := self._each_string(messages, _Spellings.broken)) != messages:
            text = self.text(broken)
        # A template can also join or edit strings so that they come to spell a token.
        if (safest := self._each_string(messages, _Spellings.broken_everywhere)) != messages:
            safe_text = self.text(safest)
            if len(self._specials.found(safe_text)) < len(self._specials.found(text)):
                text = safe_text
        first, *rest = text.split(_BREAK)
        ids = self._texts.encode(first)
        for piece in rest:
            ids += self._encode_continuation(piece)
        for token in (self._special_tokens.keys() & ids) - {self._unknown}:
            if ids.count(token) > text.count(spelling := self._special_tokens[token]):
                raise ValueError(f"a message has text that this tokenizer turns into {spelling!r}")
        return ids

    @functools.cached_property
    def end_token(self) -> int | None:
        """The special token that ends the assistant's turn."""
        reply = {"role": "assistant", "content": _CONTENT}
        thinking = dict.fromkeys(("thinking", "reasoning", "reasoning_content"), _REASONING)
        token = self._token_after(_CONTENT, reply)
        # gpt-oss closes its reasoning with the token that closes its earlier answers.
        return None if token == self._token_after(_REASONING, reply | thinking) else token

    def _token_after(self, word: str, reply: Message) -> int | None:
        try:
            _, is_written, after = self.text([_QUESTION, reply], False).rpartition(word)
        except ValueError:
            return None
        tokens = {
            len(spelling): token
            for token, spelling in self._special_tokens.items()
            if is_written and after.startswith(spelling)
        }
        return tokens[max(tokens)] if tokens else None

    @functools.cached_property
    def _needs_parts(self) -> bool:
        """Some vision models' templates take only a list of parts, and drop a string."""

        def shows(message: Message) -> bool:
            try:
                return _CONTENT in self._render([message], True)
            except Exception:
                return False

        message = _QUESTION | {"content": _CONTENT}
        return not shows(message) and shows(_with_parts(message))

    def _check_roles(self, messages: list[Message], text: str) -> None:
        """Many templates pass over a role that they do not know."""
        unusual = (one for one in messages if one["role"] not in ("user", "assistant"))
        lost = (one["role"] for one in unusual if one["content"].strip() not in text)
        for role in dict.fromkeys(lost):
            rest = [one for one in messages if one["role"] != role]
            if not rest or self.text(rest) == text:
                raise ValueError(f"this model's chat template leaves out {brief(role)} messages")

    def _each_string(
        self, messages: list[Message], change: Callable[[_Spellings, str], str]
    ) -> list[Message]:
        def changed(value: Any, spellings: _Spellings) -> Any:
            if isinstance(value, Mapping):
                return {key: changed(item, spellings) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return [changed(item, spellings) for item in value]
            return change(spellings, value) if isinstance(value, str) else value

        # The assistant writes markers such as `</think>` itself, and templates look for them.
        return [
            changed(one, self._specials if one["role"] == "assistant" else self._markers)
            for one in messages
        ]

    def _encode_continuation(self, text: str) -> list[int]:
        """Alone, SentencePiece would put a space before the text."""
        for lead in ("a", "\n", "0"):
            start, ids = self._texts.encode(lead), self._texts.encode(lead + text)
            if ids[: len(start)] == start:
                return ids[len(start) :]
        return self._texts.encode(text)


def _with_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}
