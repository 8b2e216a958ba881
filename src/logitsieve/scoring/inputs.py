"""The large inputs of `score`. Positions here are flat: they count through the whole batch."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from logitsieve.chain import Ids
from logitsieve.core.arrays import Array, read_logits, widen
from logitsieve.scoring import array_ops
from logitsieve.scoring.kept_sets import KeptSets
from logitsieve.scoring.sequence_batch import SequenceBatch


class LogitSource(Protocol):
    """The caller's logits, or a head that makes them as they are needed."""

    def expect(self, ranges: list[range]) -> None:
        """Learn which rows will be asked for, in which order."""

    def rows(self, positions: range) -> Any:
        """Whole rows of one sequence, which are valid until the next call."""

    def entries(self, positions: Ids, ids: Array) -> Any:
        """One logit for each pair of a position and an id."""


class GivenLogits:
    def __init__(self, batch: SequenceBatch) -> None:
        self._batch = batch

    def expect(self, ranges: list[range]) -> None:
        pass

    def rows(self, positions: range) -> Any:
        return self._batch.logits[self.index_of_rows(positions)]

    def entries(self, positions: Ids, ids: Array) -> Any:
        return self._batch.logits[self.index_of_entries(positions, ids)]

    def index_of_rows(self, positions: range) -> tuple[Any, ...]:
        sequence, first = divmod(positions.start, self._batch.length)
        return (*self._batch.index(sequence), slice(first, first + len(positions)))

    def index_of_entries(self, positions: Ids, ids: Array) -> tuple[Any, ...]:
        axes = (*np.unravel_index(positions, self._batch.positions), ids)
        return tuple(array_ops.to_device_of(self._batch.logits, axis) for axis in axes)


class Inputs(NamedTuple):
    batch: SequenceBatch
    logits: LogitSource
    kept: KeptSets | None = None
    kept_logits: Any = None
    """The logit of each of `kept.ids`, on the host, in the type of the results."""

    def with_kept(self, kept: KeptSets) -> "Inputs":
        values = np.empty(0, self.batch.result_type)
        if len(kept.ids):
            found = self.logits.entries(kept.positions(), kept.ids)
            values = widen(read_logits(found[:, None])[0], self.batch.result_type)[:, 0]
        return self._replace(kept=kept, kept_logits=values)
