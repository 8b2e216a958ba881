"""A chain with stages that have no ops, such as a user's. The CPU kernel runs those between them.

The row is widened to float64 first, so each such stage gets the logits that the reference would
give it.
"""

import copy

import numpy as np

from logitsieve.backends import cpu, reference
from logitsieve.backends.protocol import RANDOM_GATES
from logitsieve.backends.reference import InvalidRowError, StageRun
from logitsieve.chain import Chain, Floats, Ids
from logitsieve.core.arrays import FLOAT32, Array, widen
from logitsieve.core.batch import Batch
from logitsieve.core.errors import ERROR_CODES, ErrorCode
from logitsieve.core.results import Outputs, RowResults
from logitsieve.plan import Plan, State, plan_for

_MODEL_ALONE = Chain()


class _Pass:
    """One row, taken as far as the kernel's last segment."""

    def __init__(self, row: Batch, gates: int) -> None:
        self._row, self._gates, plan = row, gates, row.plans[0]
        logits = self.raw = reference.frozen(widen(row.logits[0]))
        self._context, self._steps = reference.context_of(row), list[StageRun]()
        self._earlier: list[Batch] = []
        mask = row.mask
        if mask is None and not plan.segments[0].program:  # Else the kernel checks them.
            reference.check_logits(row.logits[0] if row.logits.dtype == FLOAT32 else logits)
        for segment, planned in zip(plan.segments, plan.unlowered, strict=False):
            if mask is not None or segment.program:
                self._earlier.append(batch := self.batch_of(segment, logits, mask))
                rows, error_codes = cpu.logits(batch, gates)
                if error_codes[0] < 0:
                    stage, error_code = divmod(-int(error_codes[0]), ERROR_CODES)
                    raise InvalidRowError(ErrorCode(error_code), stage)
                logits, mask = reference.frozen(rows[0]), None
            self._steps.append(reference.run_stage(planned, logits, self._context, row, gates))
            logits = self._steps[-1].after
        self.last = self.batch_of(plan.segments[-1], logits)

    def batch_of(self, plan: Plan, logits: Floats, mask: Array | None = None) -> Batch:
        batch, negative = copy.copy(self._row), self._context.negative
        batch.logits, batch.mask, batch.plan, batch.plans = logits[None], mask, plan, [plan]
        batch.negative = None if negative is None else negative[None]
        if batch.state:  # The kernel reads only its own entries, but takes only numbers.
            batch.state = [tuple(0.0 if type(one) is tuple else one for one in batch.state[0])]
        return batch

    def state_after(self, token: int, from_last: State) -> State:
        entries = list(self._row.state[0] if self._row.state else ())
        for batch in [*self._earlier, self.last]:
            if stateful := batch.plans[0].stateful:
                moved = from_last
                if batch is not self.last:
                    moved = cpu.score(batch, np.array([token]), self._gates, Outputs()).state[0]
                for one in stateful:
                    entries[one.slot] = moved[one.slot]
        steps = (step for step in self._steps if step.planned and step.planned.slot >= 0)
        return reference.state_after(tuple(entries), steps, token)


def pick(row: Batch) -> Ids:
    try:
        return cpu.pick(_Pass(row, RANDOM_GATES).last)
    except InvalidRowError as invalid:
        return np.array([invalid.token])


def score(row: Batch, tokens: Ids | None, gates: int, outputs: Outputs) -> RowResults:
    blank = RowResults.blank(row, outputs)
    try:
        done = _Pass(row, gates)
    except InvalidRowError as invalid:
        return blank._replace(token=np.array([invalid.token]))
    scores = cpu.score(done.last, tokens, gates, outputs._replace(raw=False))
    if (token := int(scores.token[0])) < 0:
        return blank._replace(token=scores.token)
    if outputs.raw:
        alone = done.batch_of(plan_for(_MODEL_ALONE), done.raw)
        alone.state = None
        scores.raw_logprob[:] = cpu.score(alone, scores.token, 0, Outputs()).logprob
    if outputs.kept and scores.kept[0] is None:  # The last segment removed nothing.
        alive = done.last.logits[0] > -np.inf
        if np.count_nonzero(alive) < np.count_nonzero(done.raw > -np.inf):
            scores.kept[0] = np.flatnonzero(alive).astype(np.int32)
    moves = gates == RANDOM_GATES and scores.logprob[0] > -np.inf
    return scores._replace(
        state=[done.state_after(token, scores.state[0])] if moves else blank.state
    )


def logprobs(row: Batch, gates: int) -> tuple[Array, Ids]:
    try:
        return cpu.logprobs(_Pass(row, gates).last, gates)
    except InvalidRowError as invalid:
        return np.full(row.logits.shape, -np.inf), np.array([invalid.token])
