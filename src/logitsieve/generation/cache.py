"""What a model has read of one text."""

import itertools
import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self


def shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    """How many tokens two texts begin with in common."""
    most = min(len(one), len(other))
    if one[:most] == other[:most]:  # This is usual, and many times quicker to find out.
        return most
    return sum(itertools.takewhile(bool, map(operator.eq, one, other)))


class Cache(ABC):
    """It is always given the whole text, and reads only from where that differs from the last."""

    def __init__(self, can_rewind: bool) -> None:
        self.ids: list[int] = []
        self.can_rewind = can_rewind
        """If not, going back costs a reading of the whole text."""

    def reusable(self, ids: list[int]) -> int:
        """How many of a text's tokens will not be read again."""
        kept = min(shared_length(self.ids, ids), len(ids) - 1)
        return kept if self.can_rewind or kept == len(self.ids) else 0

    def logits(self, ids: list[int], rows: int = 1) -> Any:
        """The logits after each of the last `rows` ids."""
        known, kept = len(self.ids), min(shared_length(self.ids, ids), len(ids) - rows)
        self.ids = []  # A pass that is interrupted leaves nothing to trust.
        if 0 < kept < known and not (self.can_rewind and self._rewind(kept, known)):
            self.can_rewind, kept = False, 0
        logits = self._read(ids, kept, rows)
        self.ids = list(ids)
        return logits

    @abstractmethod
    def _rewind(self, kept: int, known: int) -> bool:
        """Forget all but the first tokens, and say if that could be done."""

    @abstractmethod
    def _read(self, ids: list[int], kept: int, rows: int) -> Any:
        """Read the ids after the first `kept`. If that is 0, what the cache held is void."""

    @abstractmethod
    def copy(self) -> Self: ...

    @property
    @abstractmethod
    def nbytes(self) -> int: ...
