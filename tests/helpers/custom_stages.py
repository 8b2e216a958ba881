"""A stage such as a user would write."""

from dataclasses import dataclass

import numpy as np

import logitsieve as ls


@dataclass(frozen=True)
class NotAgain(ls.Stage):
    last: int = 1

    def apply(self, logits, context):
        result = logits.copy()
        result[np.concatenate([context.prompt, context.generated])[-self.last :]] = -np.inf
        return result
