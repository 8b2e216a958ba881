"""Chunks of positions that are scored together, each small enough to need little memory."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from logitsieve.backends.dispatch import backend_for
from logitsieve.chain import Ids
from logitsieve.core.arguments import State
from logitsieve.core.arrays import FLOAT64, is_tensor, read_logits, widen
from logitsieve.core.errors import ErrorCode, row_error
from logitsieve.core.request import Request
from logitsieve.plan import Plan, plan_for
from logitsieve.plan.gradients import temperatures
from logitsieve.plan.kept_sets import KeptPlan
from logitsieve.scoring import array_ops, kept_sets
from logitsieve.scoring.kept_sets import Kept
from logitsieve.scoring.sequence_batch import SequenceBatch
from logitsieve.scoring.teacher_forcing import TeacherForcing

_BYTES_PER_LOGIT = 320
"""A chunk's tables take some 30 bytes for each logit, and may take a tenth of the logits' size."""
_FEWEST_LOGITS, _MOST_ON_A_CPU, _MOST_ON_A_GPU = 2**14, 2**20, 2**26


class LogprobTable(NamedTuple):
    logprobs: Any
    """A row for each position."""
    ids: Ids | None = None
    """The token of each entry, or -1. None if an entry's column is its token."""


class ScoringPlan(NamedTuple):
    """The plan that stands for the rollout's, or for one branch of it."""

    plan: Plan
    kept_plan: KeptPlan | None
    gathers: bool
    """Whether the kept logits are all that a score needs."""


class SequenceToScore:
    """One text to score, and the plan for each of its positions."""

    def __init__(
        self, batch: SequenceBatch, index: int, start: Request, tokens: Ids, kept: Kept | None
    ) -> None:
        self.batch, self.index, self.tokens, self.kept = batch, index, tokens, kept
        self.forcing, whole = TeacherForcing.along(start, tokens), plan_for(start.chain)

        def for_scoring(plan: Plan) -> ScoringPlan:
            if kept is None:
                return ScoringPlan(plan, None, False)
            kept_plan = KeptPlan(plan)
            gathers = kept_plan.only_scales and batch.mask is None
            return ScoringPlan(kept_plan.plan, kept_plan, gathers)

        branches = list(map(for_scoring, whole.branches or [whole]))
        self.plans: list[ScoringPlan] = branches * batch.length
        if whole.between:
            tracker, texts = whole.tracker(), map(self.forcing.generated, range(batch.length))
            self.plans = [branches[tracker.branch(start.prompt, text)] for text in texts]

    def with_batch(self, batch: SequenceBatch, kept: Kept | None) -> Self:
        twin = copy.copy(self)
        twin.batch, twin.kept = batch, kept
        return twin

    def spans(self, whole_rows: bool = False) -> Iterator[slice]:
        """Chunks of positions that have a token, and are alike in how they are scored."""
        batch = self.batch
        most = _MOST_ON_A_GPU if getattr(batch.logits, "is_cuda", False) else _MOST_ON_A_CPU
        size = math.prod(batch.logits.shape) * batch.logits.itemsize
        budget = min(max(size // _BYTES_PER_LOGIT, _FEWEST_LOGITS), most)
        first, before, widest = 0, 0, 0
        for position in range(batch.length + 1):
            width = self._width(position, whole_rows) if position < batch.length else 0
            cost = batch.vocabulary if width < 0 else 4 * width  # A gathered logit takes more.
            is_full = max(widest, cost) * (position - first + 1) > budget
            if before and width and not whole_rows:  # State moves one position at a time.
                own = self.plans[position]
                is_full |= own is not self.plans[first] or bool(own.plan.stateful)
            if is_full or width * before <= 0:
                if before:
                    yield slice(first, position)
                first, widest = position, 0
            before, widest = width, max(widest, cost)

    def _width(self, position: int, whole_rows: bool) -> int:
        """How many kept logits are gathered there; -1 for the whole row, and 0 for nothing."""
        kept = None if self.kept is None or whole_rows else self.kept[position]
        if self.tokens[position] < 0 or (kept is not None and not len(kept)):
            return 0
        return len(kept) if kept is not None and self.plans[position].gathers else -1


@dataclass
class Chunk:
    sequence: SequenceToScore
    span: slice
    state: State

    @property
    def tokens(self) -> Ids:
        return self.sequence.tokens[self.span]

    @property
    def scoring(self) -> ScoringPlan:
        plan: ScoringPlan = self.sequence.plans[self.span.start]
        return plan

    @property
    def plan(self) -> Plan:
        return self.scoring.plan

    @property
    def logits(self) -> Any:
        batch = self.sequence.batch
        return batch.logits[(*batch.index(self.sequence.index), self.span)]

    def request(self, plan: Plan | None = None) -> Request:
        """For its own plan, or for one that is derived from it."""
        own, forcing = self.sequence, self.sequence.forcing
        plans: Any = plan or self.plan
        kept_plan = self.scoring.kept_plan
        rows = own.batch.of_sequence(own.index, self.span)
        if own.kept and kept_plan and any(ids is not None for ids in own.kept[self.span]):
            kept = own.kept[self.span]
            if kept_plan.may_cut_first:
                mask = kept_sets.as_mask(kept, own.batch.vocabulary)
                rows["mask"] = mask if rows["mask"] is None else mask & rows["mask"]
            else:
                plans = [kept_plan.with_cut(plans, ids) for ids in kept]
        request = forcing.at(self.span.start, chain=plans, **rows)._replace(state=self.state)
        if not self.plan.reads_history:
            return request._replace(prompt=(), generated=())
        positions = range(self.span.start, self.span.stop)
        return request._replace(generated=list(map(forcing.generated, positions)))

    def table(self, plan: Plan | None = None) -> LogprobTable:
        own = self.sequence
        if own.kept and self.scoring.gathers and own.kept[self.span.start] is not None:
            return self._gathered(kept_sets.as_table(own.kept[self.span]))
        request = self.request(plan)
        return LogprobTable(backend_for(request).logprobs(request, exponentiate=False))

    def _gathered(self, ids: Ids) -> LogprobTable:
        values = self.values_at(np.maximum(ids, 0))
        xp = array_ops.namespace(values)
        values = xp.where(array_ops.to_device_of(values, ids >= 0), values, -math.inf)
        if not bool((values < math.inf).all()):
            row = int((~(values < math.inf)).any(-1).nonzero()[0][0])
            raise row_error(
                row, ErrorCode.NAN if bool(xp.isnan(values[row]).any()) else ErrorCode.INFINITE
            )
        return LogprobTable(array_ops.log_softmax(values, math.prod(temperatures(self.plan))), ids)

    def values_at(self, ids: Ids) -> Any:
        """Some of each position's logits, in float64."""
        logits = self.logits
        values = array_ops.gathered(logits, array_ops.to_device_of(logits, ids))
        if is_tensor(values):  # Some devices have no float64.
            return (values if values.is_cuda else values.cpu()).double()
        return widen(read_logits(values)[0], FLOAT64)

    def columns(self, table: LogprobTable) -> tuple[Any, Any]:
        """The column of each position's token, and whether it has one."""
        tokens = self.tokens[:, None]
        if table.ids is None:
            columns, is_there = tokens, np.ones(len(tokens), bool)
        else:
            matches = table.ids == tokens
            columns, is_there = matches.argmax(1)[:, None], matches.any(1)
        return array_ops.to_device_of(table.logprobs, columns), array_ops.to_device_of(
            table.logprobs, is_there
        )

    def logprobs_in(self, table: LogprobTable) -> Any:
        columns, is_there = self.columns(table)
        found = array_ops.gathered(table.logprobs, columns)[:, 0]
        return array_ops.namespace(found).where(is_there, found, -math.inf)
