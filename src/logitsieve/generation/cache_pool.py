"""KV caches, kept between requests for a text that may go on."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from logitsieve.generation.runner import MAIN, KVCaches
from logitsieve.support.sequences import shared_length

MAX_KEPT = 16
_COPYING_PAYS = 20
"""Prefilling a token takes at least as long as copying the cache of this many."""


class _Kept(NamedTuple):
    caches: KVCaches
    prompt_length: int
    nbytes: int


class CachePool:
    """Use it from one thread at a time."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._kept: list[_Kept] = []
        """The least recently used is first."""

    @property
    def nbytes(self) -> int:
        return sum(kept.nbytes for kept in self._kept)

    @contextlib.contextmanager
    def lent(self, prompt: list[int]) -> Iterator[KVCaches]:
        caches = self._take(prompt)
        try:
            yield caches
        finally:  # A client that has left may well ask again.
            size = sum(cache.nbytes for cache in caches.values())
            if MAIN in caches and caches[MAIN].ids and size <= self._most_bytes:
                self._kept.append(_Kept(caches, min(len(prompt), len(caches[MAIN].ids)), size))
            while len(self._kept) > MAX_KEPT or self.nbytes > self._most_bytes:
                del self._kept[0]

    def _take(self, prompt: list[int]) -> KVCaches:
        shares = [shared_length(kept.caches[MAIN].ids, prompt) for kept in self._kept]
        if not any(shares):
            return {}
        shared, index = max(zip(shares, range(len(shares)), strict=True))
        if shared >= self._kept[index].prompt_length:  # Its next turn, or its last one again.
            return self._kept.pop(index).caches
        # Another conversation, which begins in the same way and may yet go on.
        cache = self._kept[index].caches[MAIN]
        pays = cache.reusable(prompt) * _COPYING_PAYS >= len(cache.ids)
        return {MAIN: cache.copy()} if pays else {}
