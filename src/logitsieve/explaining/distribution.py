"""A row between two stages, as probabilities."""

import functools

import numpy as np

from logitsieve.chain import Floats, Ids
from logitsieve.stages.rowmath import entropy, ranking, softmax, survivors


class Distribution:
    def __init__(self, logits: Floats) -> None:
        self.logits, self._survivors = logits, survivors(logits)
        self.probs = softmax(self._survivors)
        """One for each of `ids`."""
        self.entropy = entropy(self._survivors, self.probs)

    @functools.cached_property
    def ids(self) -> Ids:
        return np.flatnonzero(self.logits > -np.inf)

    def probability(self, token: int) -> float:
        alive = self.logits[token] > -np.inf
        return float(self.probs[np.searchsorted(self.ids, token)]) if alive else 0.0

    def likeliest(self, count: int) -> list[int]:
        ids, x = self.ids, self._survivors
        if 0 < count < len(ids):
            ids = ids[x >= np.partition(x, -count)[-count]]
        return list(map(int, ids[ranking(self.logits[ids])[:count]])) if count else []
