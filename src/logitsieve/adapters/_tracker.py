"""Keeps a sampler in step with an engine that owns the tokens."""

from typing import Any

import numpy as np

from logitsieve.core.arrays import Array, to_numpy
from logitsieve.sampler import Sampler


class TokenTracker:
    """A sampler, and the engine's tokens that its steps stand for.

    An engine can write another token than the one drawn, such as padding or a draft, and can go
    back to an earlier length. Lengths here are the engine's, and so count the prompt.

    Args:
        sampler: A sampler that has taken no step.
        context: The engine's ids at the first step, for one sequence or for each row of a batch.
    """

    def __init__(self, sampler: Sampler, context: Array) -> None:
        self.sampler = sampler
        self.prompt_length = self.length = int(context.shape[-1])
        self._ids = np.array(context)
        self._replaced: dict[int, tuple[Array, Any]] = {}
        """By index, a draw that other tokens have replaced, and the feedback state after it."""

    @property
    def newest(self) -> Array:
        """The last token of each row."""
        return self._ids[..., self.length - 1].copy()

    def is_continued_by(self, context: Array) -> bool:
        """Whether `context` is the one last drawn for, followed by at least one token."""
        known = self.length - 1
        return context.shape[-1] > known and np.array_equal(
            context[..., :known], self._ids[..., :known]
        )

    def draw(self, logits: Any, *, mask: Any = None, negative: Any = None) -> Any:
        tokens = self.sampler(logits, mask=mask, negative=negative)
        self._replaced.pop(self.length, None)
        self._append(tokens if isinstance(tokens, int) else to_numpy(tokens, "token"))
        return tokens

    def rewind_to(self, length: int) -> None:
        if length != self.length:
            self.sampler.rewind(self.length - length)
            self.length = length
            self._replaced = {at: draw for at, draw in self._replaced.items() if at < length}

    def follow(self, length: int, tokens: Any) -> None:
        """Go to the engine's text of this length, which is known up to its last `tokens`.

        A step that keeps none of the tokens drawn leaves the feedback state as it was.
        """
        state = None
        if length <= self.length:
            self.rewind_to(length)
            if np.array_equal(tokens, self.newest):
                return
            drawn, after = self._replaced.get(length - 1, (self.newest, self.sampler.state))
            self.rewind_to(length - 1)
            self._replaced[length - 1] = drawn, after
            # A batch has one step for all rows, and padding in some must not hold back the others.
            state = after if np.any(tokens == drawn) else None
        self.sampler.accept(tokens, state=state)
        self._append(tokens)

    def change_sampler(self, sampler: Sampler) -> None:
        """Go on with a new sampler, which is given the tokens so far."""
        for index in range(self.prompt_length, self.length):
            sampler.accept(self._ids[..., index])
        self.sampler, self._replaced = sampler, {}

    def _append(self, tokens: Any) -> None:
        if self.length == self._ids.shape[-1]:
            room = np.zeros_like(self._ids, shape=(*self._ids.shape[:-1], self.length + 64))
            self._ids = np.concatenate([self._ids, room], -1)
        self._ids[..., self.length] = tokens
        self.length += 1
