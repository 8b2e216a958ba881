"""A row between two stages, as probabilities."""

import numpy as np

from logitsieve.chain import Floats
from logitsieve.stages.rowmath import log_softmax, ranking


class Distribution:
    def __init__(self, logits: Floats) -> None:
        self.logits = logits.copy()  # It may be a view of the caller's row, which can change.
        self.ids = np.flatnonzero(logits > -np.inf)
        logprobs = log_softmax(logits[self.ids])
        with np.errstate(under="ignore"):
            self.probs = np.exp(logprobs)
            """One for each of `ids`."""
            self.entropy = 0.0 - float(np.sum(self.probs * logprobs))

    def probability(self, token: int) -> float:
        alive = self.logits[token] > -np.inf
        return float(self.probs[np.searchsorted(self.ids, token)]) if alive else 0.0

    def likeliest(self, count: int) -> list[int]:
        ids, x = self.ids, self.logits[self.ids]
        if 0 < count < len(ids):
            ids = ids[x >= np.partition(x, -count)[-count]]
        return list(map(int, ids[ranking(self.logits[ids])[:count]]))
