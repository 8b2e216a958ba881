"""One call's arguments, checked and in one form. Backends trust what they find here."""

import copy
import math
import os
from typing import Any, Self, TypeVar

import numpy as np

from logitsieve.backends import arguments
from logitsieve.backends.arguments import Shape, State
from logitsieve.backends.arrays import (
    FLOAT32,
    FLOAT64,
    Array,
    is_tensor,
    read_logits,
    widen,
)
from logitsieve.backends.program import Plan, plan_for
from logitsieve.chain import NO_IDS, Ids
from logitsieve.stages.edit import NO_NEGATIVE

_T = TypeVar("_T")
KnownCounts = dict[bool, Ids]
"""By whether the prompt is counted too: `id << 32 | count` for each token of a row's history."""

NOTHING = ()
"""The default history, known by its identity."""

SHORT_LIST = 1024
"""The reference draws from a Python list with rows this short, which then waits for no compiler."""

_PER_ROW = ("plan", "prompt", "generated", "state", "counts", "seed", "step", "lane")


def fresh_seed() -> int:
    return int.from_bytes(os.urandom(8))


def of_row(value: _T | list[_T], row: int) -> _T:
    return value[row] if isinstance(value, list) else value


def read_plans(
    chain: Any, shape: Shape, vocabulary: int, has_negative: bool
) -> tuple[Plan | list[Plan], list[Plan]]:
    """The plan of all rows or of each, and the distinct ones."""
    of_rows: Plan | list[Plan]
    if isinstance(chain, list | tuple):
        of_rows = [plan_for(one) for one in arguments.one_for_each("chain", chain, shape)]
        plans = list(dict.fromkeys(of_rows))
    else:
        of_rows = plan_for(chain)
        plans = [of_rows]
    for plan in plans:
        if plan.largest_id >= vocabulary > 0:
            stage = type(plan.chain[plan.largest_id_stage]).__name__
            raise arguments.bad_id_error(f"chain: {stage}", plan.largest_id, vocabulary)
        if plan.needs_negative and not has_negative:
            raise ValueError(NO_NEGATIVE)
    return of_rows, plans


class Batch:
    """Rows of logits and what goes with them.

    A field that can differ by row holds one value for all, or else a list (for the counters, an
    array) with one for each. The defaults are on the class, since at batch 1 every assignment
    shows in the time of a call.
    """

    is_short_list = False
    prompt: Ids | list[Ids] = NO_IDS
    generated: Ids | list[Ids] = NO_IDS
    state: list[State] | None = None
    counts: list[KnownCounts] | None = None
    """What a `Sampler` already knows of the history, which saves a backend from scanning it."""
    mask: Array | None = None
    negative: Array | None = None
    seed: int | Array = 0
    step: int | Array = 0
    lane: int | Array = 0
    spoiled: tuple[int, ...] = ()
    """Rows with a bad id in a tensor, which are to be flagged. Their history is left empty."""

    def __init__(self, logits: Any, chain: Any, mask: Any = None, negative: Any = None) -> None:
        array, self.device = read_logits(logits)
        self.shape: Shape = array.shape[:-1]
        self.vocabulary: int = array.shape[-1]
        self.size = math.prod(self.shape)
        self.logits = array.reshape(self.size, self.vocabulary)
        self.result_type = FLOAT64 if array.itemsize == 8 else FLOAT32
        if self.vocabulary <= SHORT_LIST and isinstance(logits, list | tuple):
            self.is_short_list = True

        self.plan, self.plans = read_plans(chain, self.shape, self.vocabulary, negative is not None)
        for plan in self.plans:
            if plan.feedback and self.state is None:
                self.set_state(None)
        if mask is not None:
            self.mask = arguments.read_mask(mask, self.shape, self.vocabulary)
        if negative is not None:
            self._set_negative(negative)

    def _set_negative(self, negative: Any) -> None:
        table, _ = read_logits(negative, "negative")
        table = arguments.negative_rows(table, self.shape, self.vocabulary)
        if 8 in (table.itemsize, self.logits.itemsize):  # Both are read at the finer precision.
            self.logits, table = widen(self.logits), widen(table)
        self.negative = table

    def set_history(self, prompt: Any, generated: Any, flag: bool = False) -> None:
        if prompt is not NOTHING:
            self.prompt = self._history("prompt", prompt, flag)
        if generated is not NOTHING:
            self.generated = self._history("generated", generated, flag)

    def _history(self, name: str, value: Any, flag: bool) -> Ids | list[Ids]:
        history = arguments.read_history(name, value, self.shape)
        if history is NO_IDS or self.vocabulary == 0:
            return history
        rows = history if isinstance(history, list) else [history]
        for row, ids in enumerate(rows):
            if (token := arguments.first_bad_id(ids, self.vocabulary)) is None:
                continue
            if not (flag and is_tensor(value)):
                where = f"{name}[{row}]" if rows is history else name
                raise arguments.bad_id_error(where, token, self.vocabulary)
            self.spoiled += (row,) if rows is history else tuple(range(self.size))
            rows[row] = NO_IDS
        return rows if rows is history else rows[0]

    def set_state(self, state: Any) -> None:
        starts = [of_row(self.plan, row).start_state for row in range(self.size)]
        self.state = arguments.read_states(state, starts, self.shape)

    def set_stream(self, seed: Any, step: Any, lane: Any) -> None:
        """Call this after `set_history`, since the step defaults to the number generated."""
        shape = self.shape
        seed = fresh_seed() if seed is None else arguments.read_counters("seed", seed, 64, shape)
        self.seed = seed
        if step is not None:
            self.step = arguments.read_counters("step", step, 32, shape)
        elif isinstance(self.generated, list):
            self.step = np.array([len(ids) for ids in self.generated], np.uint64)
        else:
            self.step = len(self.generated)
        if lane is not None:
            self.lane = arguments.read_counters("lane", lane, 32, shape)
        elif self.size > 1 and isinstance(seed, int):
            self.lane = np.arange(self.size, dtype=np.uint64)

    def row(self, index: int) -> Self:
        """The batch that holds only this row. Its fields are single values, or lists of one."""
        one = copy.copy(self)
        one.shape, one.size, one.logits = (), 1, self.logits[index : index + 1]
        for name in _PER_ROW:
            value = getattr(self, name)
            if name in ("seed", "step", "lane"):
                setattr(one, name, value if isinstance(value, int) else int(value[index]))
            elif isinstance(value, list):
                setattr(one, name, value[index : index + 1])
        one.plans = [of_row(self.plan, index)]
        for name in ("mask", "negative"):
            if (table := getattr(self, name)) is not None and len(table) > 1:
                setattr(one, name, table[index : index + 1])
        return one
