"""A sampler that keeps in step with the `input_ids` that a logits processor is shown."""

import weakref
from collections import deque
from typing import Any

import numpy as np

from logitsieve.adapters.transformers.options import torch
from logitsieve.chain import Ids
from logitsieve.core.arrays import Array
from logitsieve.sampler import Sampler

_CHECKED = 256


def history_of(ids: Ids, real: Array | bool, scores: Any) -> Ids:
    """The prompts without their padding, or the ids outside the vocabulary that mark an image."""
    return np.where(real & (ids < scores.shape[1]), ids, -1)


class Texts:
    """One batch of prompts, and what has been written after them.

    transformers does not say when a new prompt starts, and assisted decoding goes back to earlier
    lengths. So each call's `input_ids` are compared with what has been seen, and followed.
    """

    def __init__(self, sampler: Sampler, ids: Ids) -> None:
        self.sampler, self.prompt_length = sampler, ids.shape[1]
        self.length = 0
        self._seen = ids.astype(np.int64)
        """Up to `length`: the last call's `input_ids`, and the tokens drawn for it."""
        self._draws: list[tuple[Ids, Any]] = []
        """For each step, the tokens drawn and the feedback states after them."""
        self._spare: deque[Array] = deque(maxlen=2)

    @property
    def drawn(self) -> Ids:
        """The latest step's tokens."""
        return self._draws[-1][0]

    def follow(self, input_ids: Any) -> bool:
        """Bring the sampler to `input_ids`. False if they do not continue these prompts."""
        seen, start, (rows, length) = self._seen, self.prompt_length, input_ids.shape
        if rows != len(seen) or not start < length <= self.length:
            return False
        # So that a step costs the same at any length, a long text is checked only in places.
        recent, stride = max(length - _CHECKED, 0), length // _CHECKED + 1
        for columns in (slice(0, recent, stride), slice(recent, length - 1)):
            if not np.array_equal(input_ids[:, columns].numpy(force=True), seen[:, columns]):
                return False
        newest, is_next = input_ids[:, -1].numpy(force=True), length == self.length
        drawn, states = self._draws[length - start - 1]
        # The next step may bring padding or a draft's guess. Going back ends on a token we know.
        known = np.array_equal(newest, seen[:, length - 1])
        if not (is_next or known or np.array_equal(newest, drawn)):
            return False
        self.sampler.rewind(self.length - length + (not known))
        if not known:
            self.sampler.accept(newest, state=states)
            seen[:, length - 1] = newest
        del self._draws[length - start :]
        return True

    def draw(self, scores: Any, negative: Any) -> Any:
        length = self.prompt_length + len(self._draws)
        tokens = self.sampler(scores, negative=negative)
        self._draws.append((tokens.numpy(force=True), self.sampler.state))
        if length == self._seen.shape[1]:
            self._seen = np.pad(self._seen, ((0, 0), (0, length + _CHECKED)))
        self._seen[:, length], self.length = self.drawn, length + 1
        return tokens

    def leaving_only(self, tokens: Any, scores: Any) -> Any:
        """New scores in which only these tokens are finite. `output_logits` holds the old ones."""
        return self._empty_like(scores).fill_(-np.inf).scatter_(1, tokens[:, None], 0.0)

    def _empty_like(self, scores: Any) -> Any:
        """Fresh pages can cost more than the draw, so memory that no tensor uses comes back."""
        if scores.device.type != "cpu" or scores.dtype != torch.float32:
            return torch.empty_like(scores)
        memory = self._spare.pop() if self._spare else None
        if memory is None or memory.shape != scores.shape:
            memory = np.empty(scores.shape, np.float32)
        view = memory.view()
        weakref.finalize(view, self._spare.append, memory)
        return torch.from_numpy(view)
