"""A reply's answer so far: where it stops, what it must not hold, and how much of it is final."""

import bisect
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from logitsieve.generation.detokenizer import Detokenizer
from logitsieve.generation.phrases import Match, SearchResult, StopStrings
from logitsieve.generation.request import GenerationRequest
from logitsieve.generation.response_formats import ANSWER
from logitsieve.generation.response_splitter import ResponseSplitter
from logitsieve.support.sequences import shared_length

_WORD_START = re.compile(r"\s|[^\w\ufffd]+\w")


class _Special(NamedTuple):
    """A special token. The text leaves it out, but a stop string can name it."""

    position: int
    offset: int
    """The index in the text at which it would stand."""
    spelling: str


class _Pending(NamedTuple):
    open_from: int
    """The first character at which a stop string or a phrase could still start."""
    final: int
    """How many tokens can be neither cut off nor taken back."""
    specials: tuple[_Special, ...] = ()
    """Those that could still be part of a stop string."""


class OutputProcessor:
    def __init__(
        self, request: GenerationRequest, masked_at: Callable[[int], Iterable[int]]
    ) -> None:
        """`masked_at` gives the tokens that were taken back at a position."""
        model, form, self._hidden = request.model, request.format, request.hidden_tokens
        self.splitter = ResponseSplitter(request, form) if form else None
        skips_all = len(self._hidden) == len(model.special_tokens)
        self.detokenizer = self.splitter or Detokenizer(
            model.texts, request.prompts[0], skips_all, () if skips_all else self._hidden
        )
        self._hidden = self.splitter.hidden if self.splitter else self._hidden
        self._model, self._masked_at = model, masked_at
        self._stops, self._phrases = request.stops, request.phrases
        self._pending = [_Pending(0, 0)]
        """One for each number of tokens, so that they rewind too."""
        self._let_be: int | None = None
        """The position of the token that ends a phrase which `go_to` has let be."""
        self.text = ""
        """All of it, up to any stop string."""
        self.is_stopped = False

    @property
    def final(self) -> int:
        return self._pending[-1].final

    def add(self, token: int | None, has_ended: bool, is_cut_off: bool = False) -> Match | None:
        """Take a token, or None for one with no text. Give the first phrase that it completes."""
        (start, _, specials), match, splitter = self._pending[-1], None, self.splitter
        if token is not None:
            self.detokenizer.add(token)
        is_answer = not splitter or splitter.now.field == ANSWER
        if self._stops and is_answer and token in self._hidden:
            spelling = self._model.special_tokens[token]
            specials += (_Special(len(self._pending) - 1, len(self.detokenizer.text), spelling),)
        if splitter and has_ended:
            splitter.finish(is_cut_off)
        self.text = self.detokenizer.text + self.detokenizer.unfinished * has_ended
        # No stop string or phrase reaches across reasoning or a tool call.
        has_ended = has_ended or not is_answer or bool(splitter and splitter.is_complete)
        open_from, self.is_stopped = len(self.text), False
        if self._stops:
            (stop, open_from), specials = _find_stop(self._stops, self.text, start, specials)
            # One that starts sooner wins, so that it does not matter where the tokens end.
            if stop and (has_ended or stop.start <= open_from):
                self.text, self.is_stopped = self.text[: stop.start], True
        if has_ended := has_ended or self.is_stopped:
            open_from, specials = len(self.text), ()
        if self._phrases:  # What may yet prove to be a stop string is not searched.
            text, gaps = self.text[:open_from], self._gaps(start)
            match, open_from = self._phrases.search(text, start, has_ended, gaps)
        final = min([self.detokenizer.token_at(open_from), *(one.position for one in specials[:1])])
        # Going back to a token also reopens whatever was open before that token.
        if self._phrases and final < len(self._pending):
            final = self._pending[final].final
        self._pending.append(_Pending(open_from, final, specials))
        return match

    def _gaps(self, start: int) -> list[int]:
        """Where a token that began a word was taken back, so the next may lack only its space."""
        lengths = self.detokenizer.lengths
        return [
            lengths[position]
            for position in range(bisect.bisect_left(lengths, start), len(lengths))
            if any(map(self._begins_a_word, self._masked_at(position)))
        ]

    def _begins_a_word(self, token: int) -> bool:
        is_special = token in self._model.special_tokens
        return not is_special and bool(_WORD_START.match(self._model.texts.text_of(token)))

    def go_to(self, tokens: list[int], midword: bool) -> None:
        """Take a text that cannot change. A phrase that is already whole in it is let be.

        With `midword`, its last word is known to go on, so a phrase that it ends in is not whole.
        """
        # A phrase that was let be at the end of the last such text must be looked at afresh.
        self.rewind_to(kept := shared_length(self.detokenizer.tokens[: self._let_be], tokens))
        for token in tokens[kept:]:
            self.add(token, has_ended=False)
        self._let_be = None
        if not midword and self.ends_in_a_phrase(len(tokens)):
            self._pending[-1], self._let_be = _Pending(len(self.text), len(tokens)), len(tokens) - 1

    def ends_in_a_phrase(self, count: int) -> bool:
        """Whether the text would, if it were to end after this many tokens."""
        if self._phrases is None or count >= len(self.detokenizer.lengths):
            return False
        text, start = self.text[: self.detokenizer.lengths[count]], self._pending[count].open_from
        return self._phrases.search(text, start, has_ended=True).match is not None

    def rewind_to(self, count: int) -> None:
        self.detokenizer.rewind_to(count)
        del self._pending[count + 1 :]
        self.text, self.is_stopped = self.detokenizer.text, False


def _find_stop(
    stops: StopStrings, text: str, start: int, specials: tuple[_Special, ...]
) -> tuple[SearchResult, tuple[_Special, ...]]:
    """Search the text with and without its special tokens, and give those that stay open."""
    found = stops.search(text, start)
    if not specials:
        return found, ()
    start = min(start, specials[0].offset)
    raw, offsets, starts, inside = "", list[int](), list[int](), set[int]()
    for special in specials:
        raw += text[start : special.offset]
        offsets += [*range(start, special.offset), *[special.offset] * len(special.spelling)]
        starts.append(len(raw))
        inside.update(range(len(raw) + 1, len(raw := raw + special.spelling)))
        start = special.offset
    offsets += range(start, len(text) + 1)
    # "start" must not end the text at "<|im_start|>".
    match, open_from = stops.search(raw + text[start:], 0, inside)
    needed_from = min(match.start, open_from) if match else open_from
    match = match and match._replace(start=offsets[match.start])
    first = min(filter(None, (found.match, match)), default=None)
    still_open = specials[bisect.bisect_left(starts, needed_from) :]
    return SearchResult(first, min(found.open_from, offsets[open_from])), still_open
