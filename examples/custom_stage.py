"""A stage of your own. The commands take this file too: --plugin examples/custom_stage.py"""

from dataclasses import dataclass

import numpy as np

import logitsieve as ls


@dataclass(frozen=True)
class BiggestGap(ls.Stage):
    """Cut at the widest gap between neighbours among the best `candidates` logits."""

    candidates: int = 20

    def apply(self, logits: np.ndarray, context: ls.Context) -> np.ndarray:
        best = np.sort(logits[logits > -np.inf])[::-1][: self.candidates]
        if len(best) == 1:
            return logits
        return np.where(logits >= best[np.diff(best).argmin()], logits, -np.inf)


if __name__ == "__main__":
    print(ls.explain([5.0, 4.5, 4.2, 1.0, 0.5], BiggestGap() | ls.Temperature(2), seed=7))
