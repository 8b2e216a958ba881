"""A reply's text so far: where it stops, what it must not hold, and how much of it is final."""

from typing import NamedTuple

from logitsieve.generation.cache import shared_length
from logitsieve.generation.detokenizer import Detokenizer
from logitsieve.generation.phrases import Match
from logitsieve.generation.task import Task


class _Hold(NamedTuple):
    open_from: int
    """The first character at which a stop string or a phrase could still start."""
    final: int
    """How many tokens can be neither cut off nor taken back."""


class Transcript:
    def __init__(self, task: Task) -> None:
        self.pieces = Detokenizer(task.model.texts, task.prompts[0])
        self._stops, self._phrases = task.stops, task.phrases
        self._holds = [_Hold(0, 0)]
        """One for each number of tokens, so that they rewind too."""
        self.text = ""
        """All of it, up to any stop string."""
        self.is_stopped = False

    @property
    def final(self) -> int:
        return self._holds[-1].final

    def add(self, token: int | None, has_ended: bool) -> Match | None:
        """Take a token, or None for one with no text. Give the first phrase that it completes."""
        start, match = self._holds[-1].open_from, None
        if token is not None:
            self.pieces.add(token)
        self.text = self.pieces.text + self.pieces.unfinished * has_ended
        open_from, self.is_stopped = len(self.text), False
        if self._stops:
            stop, open_from = self._stops.search(self.text, start)
            # One that starts sooner wins, so that it does not matter where the tokens end.
            if stop and (has_ended or stop.start <= open_from):
                self.text, self.is_stopped = self.text[: stop.start], True
        if has_ended := has_ended or self.is_stopped:
            open_from = len(self.text)
        if self._phrases:  # What may yet prove to be a stop string is not searched.
            match, open_from = self._phrases.search(self.text[:open_from], start, has_ended)
        final = self.pieces.token_at(open_from)
        # Going back to a token also reopens whatever was open before that token.
        if self._phrases and final < len(self._holds):
            final = self._holds[final].final
        self._holds.append(_Hold(open_from, final))
        return match

    def go_to(self, tokens: list[int]) -> None:
        """Take a text that cannot change. A phrase that is already whole in it is let be."""
        self.rewind_to(kept := shared_length(self.pieces.tokens, tokens))
        for token in tokens[kept:]:
            self.add(token, has_ended=False)
        start = self._holds[-1].open_from
        if self._phrases and self._phrases.search(self.text, start, has_ended=True).match:
            self._holds[-1] = _Hold(len(self.text), len(tokens))

    def rewind_to(self, count: int) -> None:
        self.pieces.rewind_to(count)
        del self._holds[count + 1 :]
        self.text, self.is_stopped = self.pieces.text, False
