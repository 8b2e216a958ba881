"""The model's logits for any point of any text. Recent ones are kept, for the sliders."""

import threading

from cachetools import LRUCache

from logitsieve.core.arrays import FLOAT32, Array, read_logits, widen
from logitsieve.generation.cache_pool import CachePool
from logitsieve.generation.model import LoadedModel
from logitsieve.generation.runner import MAIN

Ids = tuple[int, ...]

_ROW_BYTES = 2**29
_KV_BYTES = 2**32


class LogitsCache:
    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self._rows = LRUCache[tuple[Ids, Ids], Array](_ROW_BYTES, lambda row: row.nbytes)
        self._pool = CachePool(_KV_BYTES)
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
        ids = [*prompt, *tokens]
        with self._pool.lent(ids) as caches:
            if MAIN not in caches:
                caches[MAIN] = self._model.new_cache()
            logits = caches[MAIN].logits(ids, prompt_length=len(prompt))
        return widen(read_logits(logits[0])[0], FLOAT32).copy()
