"""The model's logits for any point of any text. Recent ones are kept, for the sliders."""

import threading

from cachetools import LRUCache

from logitsieve.core.arrays import FLOAT32, Array, read_logits, widen
from logitsieve.generation import Continuation, Model

Ids = tuple[int, ...]

_ROW_BYTES = 2**29
_CONTINUATIONS = 8  # Two tabs of two chains, each with a negative prompt.


class LogitsCache:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._rows = LRUCache[tuple[Ids, Ids], Array](_ROW_BYTES, lambda row: row.nbytes)
        self._continuations = LRUCache[tuple[Ids, Ids], Continuation](_CONTINUATIONS)
        # Two locks, so that a slider need not wait while the model writes for another tab.
        self._looking, self._running = threading.Lock(), threading.Lock()

    def after(self, prompt: Ids, tokens: Ids) -> Array:
        if (row := self._known(prompt, tokens)) is not None:
            return row
        with self._running:
            if (row := self._known(prompt, tokens)) is None:
                row = self._run(prompt, tokens)
                with self._looking:
                    self._rows[prompt, tokens] = row
        return row

    def _known(self, prompt: Ids, tokens: Ids) -> Array | None:
        with self._looking:
            return self._rows.get((prompt, tokens))

    def _run(self, prompt: Ids, tokens: Ids) -> Array:
        continuation = self._continuations.pop((prompt, tokens[:-1]), None) if tokens else None
        if continuation is None:
            continuation = Continuation(self._model, [*prompt, *tokens])
        else:
            continuation.add(tokens[-1])
        row = widen(read_logits(continuation.logits())[0], FLOAT32).copy()
        self._continuations[prompt, tokens] = continuation
        return row
