"""A request on the host, checked and in one form. Backends trust what they find here."""

import copy
import math
from typing import Any, Self

import numpy as np

from logitsieve.chain import NO_IDS, Ids
from logitsieve.core import arguments
from logitsieve.core.arguments import Shape, State, fresh_seed, of_row, read_plans
from logitsieve.core.arrays import FLOAT32, FLOAT64, Array, is_tensor, read_logits, widen
from logitsieve.core.history import History, KnownCounts
from logitsieve.core.request import NOTHING, Request
from logitsieve.plan import Plan

_PER_ROW = ("plan", "prompt", "generated", "state", "counts", "seed", "step", "lane")


class Batch:
    """Rows of logits and what goes with them.

    A field that can differ by row holds one value for all, or else a list (for the counters, an
    array) with one for each. The defaults are on the class, since at batch 1 every assignment
    shows in the time of a call. With a `Between`, a row's plan is the branch that runs.
    """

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
    invalid_rows: tuple[int, ...] = ()
    """Rows with a bad id in a tensor, which are to be flagged. Their history is left empty."""
    first_row = 0
    """Its index in the batch that this one was taken from."""

    def __init__(self, request: Request) -> None:
        logits, chain, name, flag, mask, negative, seed, lane, step, prompt, generated = request[
            :11
        ]
        state, history = request[11:]
        array, self.device = read_logits(logits)
        self.shape: Shape = array.shape[:-1]
        self.vocabulary: int = array.shape[-1]
        self.size = math.prod(self.shape)
        self.logits = array.reshape(self.size, self.vocabulary)
        self.result_type = FLOAT64 if array.itemsize == 8 else FLOAT32

        self.plan, self.plans = read_plans(chain, self.shape, self.vocabulary, negative is not None)
        if mask is not None:
            self.mask = arguments.read_mask(mask, self.shape, self.vocabulary)
        if negative is not None:
            self._set_negative(negative)
        if history is not None:
            self._follow(history, wants_counts=name != "reference")
        else:
            if prompt is not NOTHING:
                self.prompt = self._read_ids("prompt", prompt, flag)
            if generated is not NOTHING:
                self.generated = self._read_ids("generated", generated, flag)
            for plan in self.plans:
                if plan.initial_state or state is not None:
                    starts = [of_row(self.plan, row).initial_state for row in range(self.size)]
                    self.state = arguments.read_states(state, starts, self.shape)
                    break
        self._set_stream(seed, step, lane)
        for plan in self.plans:
            if plan.between:
                self._choose_branches(history)
                break

    def _choose_branches(self, history: History | None) -> None:
        def branch(row: int) -> Plan:
            plan = of_row(self.plan, row)
            if history is not None:
                return history.branch(row, plan)
            return plan.branch_after(of_row(self.prompt, row), of_row(self.generated, row))

        if chosen := list(map(branch, range(self.size))):
            self.plans = list(dict.fromkeys(chosen))
            self.plan = chosen if len(self.plans) > 1 else chosen[0]

    def _set_negative(self, negative: Any) -> None:
        table, _ = read_logits(negative, "negative")
        table = arguments.negative_rows(table, self.shape, self.vocabulary)
        if 8 in (table.itemsize, self.logits.itemsize):  # Both are read at the finer precision.
            self.logits, table = widen(self.logits), widen(table)
        self.negative = table

    def _follow(self, history: History, wants_counts: bool) -> None:
        history.fit(self.shape, self.vocabulary)
        rows = range(self.size)
        if self.size == 1:
            self.prompt, self.generated = history.prompts[0], history.generated(0)
        else:
            self.prompt, self.generated = history.prompt, list(map(history.generated, rows))
        for plan in self.plans:
            if plan.initial_state:
                self.state = history.states(history.steps)
            if wants_counts and plan.counted and not plan.unlowered and self.counts is None:
                self.counts = [history.counts(row, of_row(self.plan, row).counted) for row in rows]

    def _read_ids(self, name: str, value: Any, flag: bool) -> Ids | list[Ids]:
        history = arguments.read_history(name, value, self.shape)
        if history is NO_IDS or self.vocabulary == 0:
            return history
        if not (flag and is_tensor(value)):
            return arguments.check_ids(name, history, self.vocabulary)
        rows = history if isinstance(history, list) else [history]
        for row, ids in enumerate(rows):
            try:
                arguments.check_ids(name, ids, self.vocabulary)
            except ValueError:
                self.invalid_rows += (row,) if rows is history else tuple(range(self.size))
                rows[row] = NO_IDS
        return rows if rows is history else rows[0]

    def _set_stream(self, seed: Any, step: Any, lane: Any) -> None:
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
        one.first_row = self.first_row + index
        one.plans = [of_row(self.plan, index)]
        for name in ("mask", "negative"):
            if (table := getattr(self, name)) is not None and len(table) > 1:
                setattr(one, name, table[index : index + 1])
        return one
