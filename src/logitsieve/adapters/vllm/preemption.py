"""Keeps the feedback state of requests that have left the batch, in case they were preempted.

vLLM tells a processor neither a request's id nor why it left. But a request's settings and its
tokens so far fix its state, so a digest of those finds the state again.
"""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from logitsieve.adapters.vllm.admission import Request
from logitsieve.core.arrays import Array

MOST_SAVED = 2**16
"""vLLM's default scheduler resumes a preempted request before it admits new ones, so few are
needed. This many take about 60 MB, for chains with one feedback stage and texts of any length."""
_DIGEST_SIZE = 12


class SavedStates(NamedTuple):
    """A request's states at its latest lengths, since vLLM may throw its last tokens away."""

    digests: bytes
    states: bytes

    @classmethod
    def of(cls, request: Request, tokens: Array, table: Array) -> "SavedStates":
        """Each row of `table` holds a length, or -1, and the state at that length."""
        table = table[table[:, 0] >= 0]
        table = table[table[:, 0].argsort()]
        digests = _digests(request, tokens, table[:, 0].astype(int))
        return cls(b"".join(digests), table[:, 1 : 1 + len(request.plan.initial_state)].tobytes())


class DepartedRequests:
    def __init__(self) -> None:
        self._saved: deque[SavedStates] = deque(maxlen=MOST_SAVED)

    def add(self, saved: SavedStates) -> None:
        if saved.digests:
            self._saved.append(saved)

    def find(self, request: Request, tokens: Array, others: Iterable[SavedStates]) -> Array | None:
        """The state after `tokens`. `others` are of requests whose slots have not been reused."""
        (digest,) = _digests(request, tokens, [len(tokens)])
        for source in (others, reversed(self._saved)):
            for saved in source:
                if (at := saved.digests.find(digest)) >= 0:
                    states = np.frombuffer(saved.states).reshape(
                        -1, len(request.plan.initial_state)
                    )
                    return np.array(states[at // _DIGEST_SIZE])
        return None


def _digests(request: Request, tokens: Array, lengths: Iterable[int]) -> Iterator[bytes]:
    running = hashlib.sha256(repr((request.settings, request.prompt_length)).encode())
    done = 0
    for length in lengths:
        running.update(tokens[done:length].tobytes())
        done = length
        yield running.digest()[:_DIGEST_SIZE]
