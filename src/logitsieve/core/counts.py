"""Running counts of a long history's tokens, so that a penalty need not scan it at every step."""

import bisect

import numpy as np

from logitsieve.chain import Ids

_ID_SHIFT = 32


class Counts:
    """A table with the entry `id << 32 | count` for each token that has occurred.

    It is sorted, so the table, and with it a backend's rounding, depends on the tokens alone.
    """

    def __init__(self, ids: Ids) -> None:
        tokens, counts = np.unique(ids, return_counts=True)
        self._size = len(tokens)
        self._entries = np.resize(tokens << _ID_SHIFT | counts, self._size + 256)

    @property
    def table(self) -> Ids:
        return self._entries[: self._size]

    def add(self, token: int) -> None:
        if self._size == len(self._entries):
            self._entries = np.resize(self._entries, 2 * self._size)
        entries, size, index = self._entries.data, self._size, self._index(token)
        if index == size or entries[index] >> _ID_SHIFT != token:
            entries[index + 1 : size + 1] = entries[index:size]
            entries[index], self._size = token << _ID_SHIFT, size + 1
        entries[index] += 1

    def remove(self, token: int) -> None:
        entries, size, index = self._entries.data, self._size, self._index(token)
        entries[index] -= 1
        if entries[index] == token << _ID_SHIFT:
            entries[index : size - 1], self._size = entries[index + 1 : size], size - 1

    def _index(self, token: int) -> int:
        return bisect.bisect_left(self._entries.data, token << _ID_SHIFT, 0, self._size)
