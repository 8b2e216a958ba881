"""From tokens to text, a token at a time."""

import bisect
from collections.abc import Container, Sequence
from typing import NamedTuple

from logitsieve.core.tokenizer import TokenTexts

UNFINISHED = "\ufffd"
"""What a tokenizer decodes part of a character to."""
_MOST_CONTEXT = 8


class _Window(NamedTuple):
    """The tokens that are decoded together, since a token's text depends on its neighbours."""

    start: int
    next_start: int
    """The latest token that began at the start of a character."""
    taken: int
    """How many of the window's characters are context, or in the text already."""
    unfinished: str


class Detokenizer:
    """The text of the tokens after a prompt. It holds only whole characters, and can rewind."""

    def __init__(
        self,
        texts: TokenTexts,
        prompt: Sequence[int],
        skip_special: bool = True,
        hidden: Container[int] = (),
    ) -> None:
        """`hidden` are tokens to leave out, where only some special ones should be."""
        self._texts, self._skip_special, self._hidden = texts, skip_special, hidden
        tails = (list(prompt[-n:]) for n in range(1, _MOST_CONTEXT + 1))
        whole = (ids for ids in tails if not self._decode(ids).startswith(UNFINISHED))
        self._ids = next(whole, list(prompt[-1:]))
        self._first, self.text = len(self._ids), ""
        self._windows = [_Window(0, self._first, len(self._decode(self._ids)), "")]
        self.lengths = [0]
        """The text's length after each number of tokens."""
        self._reaches: list[int] = []

    def _decode(self, ids: list[int]) -> str:
        options = {"skip_special_tokens": self._skip_special, "clean_up_tokenization_spaces": False}
        size = self._texts.size  # Logits can be padded.
        known = [token for token in ids if token < size and token not in self._hidden]
        return str(self._texts.tokenizer.decode(known, **options))

    def add(self, token: int) -> str:
        """Give the characters that this token completes."""
        start, next_start, taken, _ = self._windows[-1]
        self._ids.append(token)
        new = self._decode(self._ids[start:])[taken:]
        piece = new.rstrip(UNFINISHED)
        if piece and piece == new:
            taken = len(self._decode(self._ids[next_start:]))
            self._windows.append(_Window(next_start, len(self._ids), taken, ""))
        else:
            self._windows.append(_Window(start, next_start, taken + len(piece), new[len(piece) :]))
        self.text += piece
        self.lengths.append(len(self.text))
        self._reaches.append(len(self.text) + (piece != new))
        return piece

    def rewind_to(self, count: int) -> None:
        del self._ids[self._first + count :], self._reaches[count:]
        del self._windows[count + 1 :], self.lengths[count + 1 :]
        self.text = self.text[: self.lengths[-1]]

    @property
    def tokens(self) -> list[int]:
        return self._ids[self._first :]

    @property
    def unfinished(self) -> str:
        """What stands for the bytes after the text, if no token comes to complete them."""
        return self._windows[-1].unfinished

    def token_at(self, index: int) -> int:
        """The position of the token in which a character begins, or of the next token to come."""
        if index > len(self.text):  # Among the bytes that are left over.
            return len(self._reaches) - 1
        return bisect.bisect_right(self._reaches, index)
