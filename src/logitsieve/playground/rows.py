"""The model's logits for any point of any text. Recent ones are kept, for the sliders."""

import threading

from cachetools import LRUCache

from logitsieve.core.arrays import FLOAT32, Array, read_logits, widen
from logitsieve.generation.cache import Cache
from logitsieve.generation.model import Runner

Ids = tuple[int, ...]

_ROW_BYTES = 2**29
_CACHES = 8  # Two tabs of two chains, each with a negative prompt.


class LogitsCache:
    def __init__(self, model: Runner) -> None:
        self._model = model
        self._rows = LRUCache[tuple[Ids, Ids], Array](_ROW_BYTES, lambda row: row.nbytes)
        self._caches = LRUCache[tuple[Ids, Ids], Cache](_CACHES)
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
        cache = self._caches.pop((prompt, tokens[:-1]), None) or self._nearest([*prompt, *tokens])
        logits = cache.logits([*prompt, *tokens], prompt_length=len(prompt))
        row = widen(read_logits(logits[0])[0], FLOAT32).copy()
        self._caches[prompt, tokens] = cache
        return row

    def _nearest(self, ids: list[int]) -> Cache:
        """A copy, since the text that it is taken from may go on too."""
        best = max(self._caches.values(), key=lambda cache: cache.reusable(ids), default=None)
        is_near = best is not None and 2 * best.reusable(ids) > len(ids)
        return best.copy() if best and is_near else self._model.new_cache()
