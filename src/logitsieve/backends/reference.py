"""The float64 reference, which defines every result. It just applies the stages in turn."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from logitsieve import stream
from logitsieve.backends.protocol import RANDOM_GATES
from logitsieve.chain import Context, Floats, Ids
from logitsieve.core.arguments import of_row
from logitsieve.core.arrays import Array, widen
from logitsieve.core.batch import Batch
from logitsieve.core.errors import ErrorCode, error_token
from logitsieve.core.results import Outputs, RowResults
from logitsieve.plan import PlannedStage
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
    raw = _frozen(widen(row.logits[0]))
    _check(raw, ErrorCode.NAN, ErrorCode.INFINITE)
    if not (raw > -np.inf).any():
        raise InvalidRowError(ErrorCode.ALL_MASKED)
    logits = raw
    if row.mask is not None:
        ids = np.arange(len(raw))
        logits = _frozen(np.where((row.mask[0, ids // 32] >> (ids % 32)) & 1, raw, -np.inf))
        if logits.max() == -np.inf:
            raise InvalidRowError(ErrorCode.MASK_LEFT_NONE)
    prompt, generated = _frozen(of_row(row.prompt, 0)), _frozen(of_row(row.generated, 0))
    negative = None if row.negative is None else _frozen(widen(row.negative[0]))
    yield StageRun(None, Context(prompt, generated, negative), raw, logits)

    for planned in row.plans[0].stages:
        state = row.state[0][planned.slot] if row.state and planned.slot >= 0 else None
        context = Context(prompt, generated, negative, state)
        if planned.needs_negative and negative is not None:
            _check(negative, ErrorCode.NEGATIVE_NAN, ErrorCode.NEGATIVE_INFINITE)
        acts = _acts(planned, gates, row)
        after = _apply(planned, logits, context) if acts else logits
        yield StageRun(planned, context, logits, after, acts)
        logits = after


def _frozen(array: Array) -> Array:
    """A read-only view that a user's stage cannot make writable by accident."""
    return np.asarray(memoryview(array).toreadonly())  # type: ignore[arg-type]


def _check(logits: Floats, nan: ErrorCode, infinite: ErrorCode) -> None:
    if np.isnan(logits).any():
        raise InvalidRowError(nan)
    if np.isposinf(logits).any():
        raise InvalidRowError(infinite)


def _counters(row: Batch) -> tuple[int, int, int]:
    return int(row.seed), int(row.step), int(row.lane)


def _acts(planned: PlannedStage, gates: int, row: Batch) -> bool:
    if not planned.is_random:
        return planned.chance == 1
    if gates == RANDOM_GATES:
        return stream.gate(planned.gate, *_counters(row)) < planned.chance
    return bool(gates >> planned.gate & 1)


def _apply(planned: PlannedStage, logits: Floats, context: Context) -> Floats:
    after, index = planned.stage.apply(logits, context), planned.position
    if planned.ops is None:  # No kernel's tests have held it to these rules.
        if np.shape(after) != logits.shape or np.asarray(after).dtype.kind not in "fiu":
            found = f"{np.asarray(after).dtype} values of shape {np.shape(after)}"
            raise ValueError(
                f"{planned.name}.apply must return a row of {len(logits)} logits, "
                f"not {'None' if after is None else found}"
            )
        # No stage brings back a removed token: a grammar's mask must hold whatever follows it.
        after = np.where(logits > -np.inf, np.asarray(after, np.float64), -np.inf)
        if not (after < np.inf).all():
            raise InvalidRowError(ErrorCode.STAGE_GAVE_NAN, index)
    if after.max() == -np.inf:
        raise InvalidRowError(ErrorCode.STAGE_LEFT_NONE, index)
    return _frozen(after)


def pick(batch: Batch) -> Ids:
    return score(batch, None, RANDOM_GATES, Outputs()).token


def score(batch: Batch, tokens: Ids | None, gates: int, outputs: Outputs) -> RowResults:
    size, top = batch.size, outputs.top
    scores = RowResults(
        np.zeros(size, np.int64),
        np.full(size, -np.inf),
        np.full(size, -np.inf),
        np.full((size, top), -1, np.int64),
        np.full((size, top), -np.inf),
        list(batch.state or [()] * size),
        [None for _ in range(size * outputs.kept)],
    )
    for index in range(size):
        row, watched = batch.row(index), {}
        try:
            for step in trace(row, gates):
                if step.planned and step.planned.slot >= 0:
                    is_after = getattr(step.planned.stage, "learns_from_output", False)
                    watched[step.planned.slot] = step.after if is_after else step.before
        except InvalidRowError as invalid:
            scores.token[index] = invalid.token
            continue
        final, raw = step.after, widen(row.logits[0])
        logprobs, counters = log_softmax(final), _counters(row)
        token = stream.gumbel_max(softmax(final), *counters) if tokens is None else tokens[index]
        scores.token[index], scores.logprob[index] = token, logprobs[token]
        if outputs.raw:
            scores.raw_logprob[index] = log_softmax(raw)[token]
        if watched and final[token] > -np.inf:
            learned = {slot: float(log_softmax(x)[token]) for slot, x in watched.items()}
            scores.state[index] = row.plans[0].next_state(scores.state[index], learned)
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
