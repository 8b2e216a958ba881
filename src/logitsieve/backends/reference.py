"""The float64 reference, which defines every result. It just applies the stages in turn."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from logitsieve import stream
from logitsieve.backends.protocol import TOSS
from logitsieve.chain import Context, Floats, Ids, Stage
from logitsieve.core.arguments import of_row
from logitsieve.core.arrays import Array, widen
from logitsieve.core.batch import Batch
from logitsieve.core.faults import Fault, fault_token
from logitsieve.core.plan import Plan
from logitsieve.core.results import Scores
from logitsieve.stages.base import Feedback
from logitsieve.stages.edit import Guidance
from logitsieve.stages.rank import XTC
from logitsieve.stages.rowmath import log_softmax, ranking, softmax


class RowFaultError(Exception):
    def __init__(self, fault: Fault, stage: int = 0) -> None:
        self.token = fault_token(fault, stage)


class StageRun(NamedTuple):
    """What one stage was given and what it left. The mask is a step with no stage."""

    stage: Stage | None
    context: Context
    before: Floats
    after: Floats
    ran: bool = True


def walk(row: Batch, coins: int = TOSS) -> Iterator[StageRun]:
    """Run a batch of one row, step by step. The first step is the mask, even if there is none."""
    raw = _frozen(widen(row.logits[0]))
    _check(raw, Fault.NAN, Fault.INFINITE)
    if not (raw > -np.inf).any():
        raise RowFaultError(Fault.ALL_MASKED)
    logits = raw
    if row.mask is not None:
        ids = np.arange(len(raw))
        logits = _frozen(np.where((row.mask[0, ids // 32] >> (ids % 32)) & 1, raw, -np.inf))
        if logits.max() == -np.inf:
            raise RowFaultError(Fault.MASK_LEFT_NONE)
    prompt, generated = _frozen(of_row(row.prompt, 0)), _frozen(of_row(row.generated, 0))
    negative = None if row.negative is None else _frozen(widen(row.negative[0]))
    yield StageRun(None, Context(prompt, generated, negative), raw, logits)

    plan = row.plans[0]
    states, tosses = iter(row.state[0] if row.state else ()), 0
    for index, stage in enumerate(plan.chain):
        state = next(states) if isinstance(stage, Feedback) else None
        context = Context(prompt, generated, negative, state)
        if isinstance(stage, Guidance) and negative is not None:
            _check(negative, Fault.NEGATIVE_NAN, Fault.NEGATIVE_INFINITE)
        runs = True
        if isinstance(stage, XTC):
            runs, tosses = _fires(stage.probability, tosses, coins, row), tosses + 1
        after = _apply(plan, index, logits, context) if runs else logits
        yield StageRun(stage, context, logits, after, runs)
        logits = after


def _frozen(array: Array) -> Array:
    """A read-only view that a user's stage cannot make writable by accident."""
    return np.asarray(memoryview(array).toreadonly())  # type: ignore[arg-type]


def _check(logits: Floats, nan: Fault, infinite: Fault) -> None:
    if np.isnan(logits).any():
        raise RowFaultError(nan)
    if np.isposinf(logits).any():
        raise RowFaultError(infinite)


def _counters(row: Batch) -> tuple[int, int, int]:
    return int(row.seed), int(row.step), int(row.lane)


def _fires(chance: float, nth: int, coins: int, row: Batch) -> bool:
    if coins == TOSS or chance in (0, 1):
        return stream.coin(nth, *_counters(row)) < chance
    return bool(coins >> nth & 1)


def _apply(plan: Plan, index: int, logits: Floats, context: Context) -> Floats:
    stage = plan.chain[index]
    after = stage.apply(logits, context)
    if index in plan.unlowered:  # No kernel's tests have held it to these rules.
        if np.shape(after) != logits.shape or np.asarray(after).dtype.kind not in "fiu":
            found = f"{np.asarray(after).dtype} values of shape {np.shape(after)}"
            raise ValueError(
                f"{type(stage).__name__}.apply must return a row of {len(logits)} logits, "
                f"not {'None' if after is None else found}"
            )
        # No stage brings back a removed token: a grammar's mask must hold whatever follows it.
        after = np.where(logits > -np.inf, np.asarray(after, np.float64), -np.inf)
        if not (after < np.inf).all():
            raise RowFaultError(Fault.STAGE_GAVE_NAN, index)
    if after.max() == -np.inf:
        raise RowFaultError(Fault.STAGE_LEFT_NONE, index)
    return _frozen(after)


def pick(batch: Batch) -> Ids:
    return score(batch, 0, None, TOSS).token


def score(batch: Batch, top: int, tokens: Ids | None, coins: int, raw: bool = False) -> Scores:
    scores = Scores.blank(batch, top)
    for index in range(batch.size):
        row, watched = batch.row(index), []
        try:
            for step in walk(row, coins):
                if isinstance(step.stage, Feedback):
                    watched.append(step.after if step.stage.learns_from_output else step.before)
        except RowFaultError as fault:
            scores.token[index] = fault.token
            continue
        final = step.after
        token = stream.race(softmax(final), *_counters(row)) if tokens is None else tokens[index]
        logprobs = log_softmax(final)
        scores.token[index], scores.logprob[index] = token, logprobs[token]
        if raw:
            scores.raw_logprob[index] = log_softmax(widen(row.logits[0]))[token]
        scores.learned[index, : len(watched)] = [log_softmax(x)[token] for x in watched]
        if top:
            best = ranking(final)[: min(top, np.count_nonzero(final > -np.inf))]
            scores.top_tokens[index, : len(best)] = best
            scores.top_logprobs[index, : len(best)] = logprobs[best]
    return scores


def logprobs(batch: Batch, coins: int) -> tuple[Array, Ids]:
    result, faults = np.full(batch.logits.shape, -np.inf), np.zeros(batch.size, np.int64)
    for index in range(batch.size):
        try:
            for step in walk(batch.row(index), coins):
                final = step.after
            result[index] = log_softmax(final)
        except RowFaultError as fault:
            faults[index] = fault.token
    return result, faults
