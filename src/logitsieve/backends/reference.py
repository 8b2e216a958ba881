"""The float64 reference, which defines every result. It just applies the stages in turn."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from logitsieve import stream
from logitsieve.backends import custom_stages
from logitsieve.backends.protocol import RANDOM_GATES
from logitsieve.chain import Context, Floats, Ids
from logitsieve.core.arguments import of_row
from logitsieve.core.arrays import Array, widen
from logitsieve.core.batch import Batch
from logitsieve.core.errors import ErrorCode, error_token
from logitsieve.core.results import Outputs, RowResults
from logitsieve.plan import PlannedStage, State
from logitsieve.stages.rowmath import log_softmax, ranking, softmax


class InvalidRowError(Exception):
    def __init__(self, error_code: ErrorCode, stage: int = 0) -> None:
        self.token = error_token(error_code, stage)


class StageRun(NamedTuple):
    """What one stage was given and what it left. The mask is a step with no stage."""

    planned: PlannedStage | None
    context: Context
    before: Floats
    after: Floats
    ran: bool = True


def trace(row: Batch, gates: int = RANDOM_GATES) -> Iterator[StageRun]:
    """Run a batch of one row, step by step. The first step is the mask, even if there is none."""
    logits = raw = frozen(widen(row.logits[0]))
    check_logits(raw)
    if row.mask is not None:
        ids = np.arange(len(raw))
        logits = frozen(np.where((row.mask[0, ids // 32] >> (ids % 32)) & 1, raw, -np.inf))
        if logits.max() == -np.inf:
            raise InvalidRowError(ErrorCode.MASK_LEFT_NONE)
    context = context_of(row)
    yield StageRun(None, context, raw, logits)
    for planned in row.plans[0].stages:
        yield (step := run_stage(planned, logits, context, row, gates))
        logits = step.after


def context_of(row: Batch) -> Context:
    negative = None if row.negative is None else frozen(widen(row.negative[0]))
    return Context(frozen(of_row(row.prompt, 0)), frozen(of_row(row.generated, 0)), negative)


def check_logits(logits: Array) -> None:
    if _checked_top(logits, ErrorCode.NAN, ErrorCode.INFINITE) == -np.inf:
        raise InvalidRowError(ErrorCode.ALL_MASKED)


def run_stage(
    planned: PlannedStage, logits: Floats, context: Context, row: Batch, gates: int
) -> StageRun:
    if row.state and planned.slot >= 0:
        context = dataclasses.replace(context, state=row.state[0][planned.slot])
    if planned.needs_negative and context.negative is not None:
        _checked_top(context.negative, ErrorCode.NEGATIVE_NAN, ErrorCode.NEGATIVE_INFINITE)
    if not _acts(planned, gates, row):
        return StageRun(planned, context, logits, logits, ran=False)
    if planned.ops is None:
        after = custom_stages.apply(planned, logits, context, row.first_row)
    else:
        after = planned.apply(logits, context)
    if after is not logits:
        if not (top := after.max()) < np.inf:
            raise InvalidRowError(ErrorCode.STAGE_GAVE_NAN, planned.position)
        if top == -np.inf:
            raise InvalidRowError(ErrorCode.STAGE_LEFT_NONE, planned.position)
    return StageRun(planned, context, logits, logits if after is logits else frozen(after))


def state_after(state: State, steps: Iterable[StageRun], token: int) -> State:
    """The state once these runs of stages that have any have seen a token that survived."""
    entries = list(state)
    for planned, context, before, after, _ in steps:
        assert planned is not None
        if planned.is_feedback:
            entries[planned.slot] = planned.update(context.state, token, before, after)
        else:
            entries[planned.slot] = custom_stages.advance(planned, token, before, context)
    return tuple(entries)


def frozen(array: Array) -> Array:
    """A read-only view that a user's stage cannot make writable by accident."""
    return np.asarray(memoryview(array).toreadonly())  # type: ignore[arg-type]


def _checked_top(logits: Array, nan: ErrorCode, infinite: ErrorCode) -> float:
    if not (top := float(logits.max(initial=-np.inf))) < np.inf:
        raise InvalidRowError(infinite if top == np.inf else nan)
    return top


def _counters(row: Batch) -> tuple[int, int, int]:
    return int(row.seed), int(row.step), int(row.lane)


def _acts(planned: PlannedStage, gates: int, row: Batch) -> bool:
    if not planned.is_random:
        return planned.chance == 1
    if gates == RANDOM_GATES:
        return stream.gate(planned.gate, *_counters(row)) < planned.chance
    return bool(gates >> planned.gate & 1)


def pick(batch: Batch) -> Ids:
    return score(batch, None, RANDOM_GATES, Outputs()).token


def score(batch: Batch, tokens: Ids | None, gates: int, outputs: Outputs) -> RowResults:
    size, top, scores = batch.size, outputs.top, RowResults.blank(batch, outputs)
    for index in range(size):
        row, watched = batch.row(index), []
        try:
            for step in trace(row, gates):
                if step.planned and step.planned.slot >= 0:
                    watched.append(step)
        except InvalidRowError as invalid:
            scores.token[index] = invalid.token
            continue
        final, raw = step.after, widen(row.logits[0])
        logprobs, counters = log_softmax(final), _counters(row)
        token = stream.gumbel_max(softmax(final), *counters) if tokens is None else tokens[index]
        scores.token[index], scores.logprob[index] = token, logprobs[token]
        if outputs.raw:
            scores.raw_logprob[index] = log_softmax(raw)[token]
        if watched and gates == RANDOM_GATES and final[token] > -np.inf:
            scores.state[index] = state_after(scores.state[index], watched, int(token))
        count = np.count_nonzero(final > -np.inf)
        if outputs.kept and count < np.count_nonzero(raw > -np.inf):
            scores.kept[index] = np.flatnonzero(final > -np.inf).astype(np.int32)
        if top:
            best = ranking(final)[: min(top, count)]
            scores.top_tokens[index, : len(best)] = best
            scores.top_logprobs[index, : len(best)] = logprobs[best]
    return scores


def logprobs(batch: Batch, gates: int) -> tuple[Array, Ids]:
    result, error_codes = np.full(batch.logits.shape, -np.inf), np.zeros(batch.size, np.int64)
    for index in range(batch.size):
        try:
            for step in trace(batch.row(index), gates):
                final = step.after
            result[index] = log_softmax(final)
        except InvalidRowError as invalid:
            error_codes[index] = invalid.token
    return result, error_codes
