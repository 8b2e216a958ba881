"""Ops that change logits. Every token that they can change is in the list."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import tensor

from logitsieve.backends.gpu.kernels.curves import curve
from logitsieve.backends.gpu.kernels.id_lookup import (
    TokenHistory,
    find,
    first_seen,
    next_phrases,
    phrase_length,
    phrase_matches,
)
from logitsieve.backends.gpu.kernels.layout import (
    ALLOW,
    BIAS,
    CHUNK,
    CURVE,
    DRY,
    FADING_REPETITION,
    FREQUENCY,
    GUIDANCE,
    NEGATIVE_INFINITE,
    NEGATIVE_NAN,
    NO_REPEAT,
    PER_STAGE,
    PRESENCE,
    REPETITION,
    SCALE,
    SLOPED_REPETITION,
    UNKNOWN_RULE,
    Instruction,
)
from logitsieve.backends.gpu.kernels.numbers import (
    INF,
    LARGEST,
    affine,
    double,
    gaps,
    truth,
    weights,
)
from logitsieve.backends.gpu.kernels.reductions import RowStats, log_probability
from logitsieve.backends.gpu.kernels.repeats import mark_counts, mark_newest, mark_repeats
from logitsieve.backends.gpu.kernels.request import read_logits
from logitsieve.backends.gpu.kernels.row import Row, read_list, replace_maxima, write_list
from logitsieve.stages import scale

LARGEST_TOP = tl.constexpr(scale.LARGEST_TOP)


class EditInputs(NamedTuple):
    history: TokenHistory
    negative: tensor


@triton.jit(noinline=True)
def edit(
    row: Row, op: Instruction, now: RowStats, inputs: EditInputs, divisor: tensor, number: tensor
) -> tensor:
    """Apply an edit, and give its error code or 0. `number` is a temperature or a feedback state.

    The stored values are logits times `divisor`, so what is added to them is too.
    """
    tl.debug_barrier()
    history, rule, acts = inputs.history, op.rule, tl.full((), 1, tl.int1)
    error_code, negative_top, negative_total = 0, double(0.0), double(1.0)
    is_penalty = (rule == REPETITION) | (rule == FREQUENCY) | (rule == PRESENCE)
    is_by_age = (rule == SLOPED_REPETITION) | (rule == FADING_REPETITION)
    if is_penalty:
        mark_counts(row, op, history)
    elif is_by_age:
        mark_newest(row, op, history)
    elif (rule == DRY) | (rule == NO_REPEAT):
        acts = history.length - first_seen(history, op) > op.shortest
        mark_repeats(row, op, history)
    elif rule == BIAS:
        acts = bias_acts(op, history)
    elif rule == ALLOW:
        tl.debug_barrier()
        replace_maxima(row, INF, -INF)
    elif rule == GUIDANCE:
        error_code, negative_top, negative_total = _measure_negative(row, inputs.negative)
        acts = error_code == 0
    elif (op.kind != SCALE) & (op.kind != CURVE):
        error_code, acts = op.stage * PER_STAGE + UNKNOWN_RULE, ~acts

    done = tl.where(acts, 0, row.list_size)
    while done < row.list_size:
        slots = done + tl.arange(0, CHUNK)
        x, ids = read_list(row, slots)
        live = x > -INF
        plus = tl.zeros((CHUNK,), tl.float64)
        times, over, repeats = plus + 1, plus + 1, plus + 1
        entries, is_named = find(op.table, op.entries, ids)
        if op.kind == SCALE:
            over *= tl.maximum(number, tl.minimum(tl.abs(now.top) / LARGEST_TOP, 1.0))
        elif is_penalty:
            counts = tl.load(row.marks + slots, live & ~is_named, 0)
            times, over, plus, repeats = counted_penalty(op, x, counts)
        elif is_by_age:
            ends = tl.load(row.marks + slots, live & ~is_named, 0)
            r = _penalty_at(op, history, history.length - ends)
            times = tl.where((ends > 0) & (x <= 0), r, times)
            over = tl.where((ends > 0) & (x > 0), r, over)
        elif (rule == DRY) | (rule == NO_REPEAT):
            excess = tl.load(row.marks + slots, live, -1) - op.shortest
            others, _ = phrase_length(op, entries, is_named)
            is_repeat = (excess >= 0) & ~(is_named & (others == 0))
            plus = tl.where(is_repeat, tl.where(rule == DRY, -op.a, -INF), 0.0)
            repeats = _power(op.b, tl.where(is_repeat, excess, 0))
        elif rule == BIAS:
            plus = total_bias(op, history, entries, live & is_named, ids)
        elif rule == ALLOW:
            x = tl.where(is_named, x, -INF)
        elif rule == GUIDANCE:
            negative = read_logits(inputs.negative, ids, live).to(tl.float64)
            against = gaps(negative, negative_top, 1.0) - tl.log(negative_total)
            plus = tl.where(negative > -INF, against, 0.0)
            times = tl.where(negative > -INF, op.a, times)
            x = log_probability(now, x) - plus
        else:
            gap = tl.where(live, gaps(x, now.top, now.scale), 0.0)
            p = weights(gap, row.source.logits) / now.total
            curved, is_known = curve(op, gap, now.top * now.scale, p, number)
            x = tl.where(live, tl.maximum(curved, double(-LARGEST)), -INF)
            error_code = tl.where(is_known, 0, op.stage * PER_STAGE + UNKNOWN_RULE)
        is_changed = (times != 1) | (over != 1) | (plus * repeats != 0)
        edited = affine(x, times, over, plus * divisor, repeats)
        write_list(row, slots, tl.where(is_changed, edited, x))
        done += CHUNK
    return error_code


@triton.jit
def counted_penalty(
    op: Instruction, x: tensor, counts: tensor
) -> tuple[tensor, tensor, tensor, tensor]:
    """The arguments of `affine` for a repetition, frequency or presence penalty."""
    plus = tl.zeros(x.shape, tl.float64)
    times, over, repeats = plus + 1, plus + 1, plus + 1
    if op.rule == REPETITION:
        times = tl.where((counts > 0) & (x <= 0), op.a, times)
        over = tl.where((counts > 0) & (x > 0), op.a, over)
    else:
        plus -= op.a
        repeats = tl.where(op.rule == FREQUENCY, counts, tl.minimum(counts, 1)).to(tl.float64)
    return times, over, plus, repeats


@triton.jit
def bias_acts(op: Instruction, history: TokenHistory) -> tensor:
    counted = history.length - tl.where(op.a > 0, 0, history.prompt_length)
    return truth((op.k < 0) | (counted < op.k))


@triton.jit
def _penalty_at(op: Instruction, history: TokenHistory, ages: tensor) -> tensor:
    """`RepetitionPenalty._penalties`."""
    seen = history.length - first_seen(history, op)
    newer = tl.where(op.k >= 0, op.k, seen - seen // 2)
    older = tl.zeros(ages.shape, tl.float64) + op.b
    if op.rule == FADING_REPETITION:
        older = op.a + (1 - op.a) * ((ages - op.k).to(tl.float64) / op.b)
    return tl.where(ages < newer, op.a, older)


@triton.jit
def _power(base: tensor, exponents: tensor) -> tensor:
    """By squaring, which unlike `exp` is exact where a tie could hang on it."""
    result, largest = tl.full(exponents.shape, 1, tl.float64), tl.max(exponents)
    while largest > 0:
        result = tl.where(exponents & 1 != 0, result * base, result)
        base, exponents, largest = base * base, exponents >> 1, largest >> 1
    return result


@triton.jit
def total_bias(
    op: Instruction, history: TokenHistory, entries: tensor, live: tensor, ids: tensor
) -> tensor:
    total = tl.zeros(ids.shape, tl.float64)
    while tl.max(live.to(tl.int32)) > 0:
        matches, _ = phrase_matches(op, entries, live, history, ids * 0 + history.length, -1)
        amounts = tl.load(op.table + op.entries + entries, matches, 0.0)
        total = tl.minimum(total + amounts, double(LARGEST))
        entries, live = next_phrases(op, entries, live, ids)
    return total


@triton.jit(noinline=True)
def has_nan(logits: tensor, vocabulary: tensor) -> tensor:
    tl.debug_barrier()
    found, done = 0, 0
    while done < vocabulary:
        ids = done + tl.arange(0, CHUNK)
        x = read_logits(logits, ids, ids < vocabulary)
        found |= tl.max(tl.where(x == x, 0, 1))
        done += CHUNK
    return found > 0


@triton.jit(noinline=True)
def _measure_negative(row: Row, negative: tensor) -> tuple[tensor, tensor, tensor]:
    """The negative row's error code, top logit and sum of weights."""
    tl.debug_barrier()
    top, total, done = double(-LARGEST), double(0.0), 0
    while done < row.source.vocabulary:
        ids = done + tl.arange(0, 4 * CHUNK)
        x = read_logits(negative, ids, ids < row.source.vocabulary).to(tl.float64)
        higher = tl.maximum(top, tl.max(tl.where(x < INF, x, INF)))
        total = total * tl.exp(top - higher) + tl.sum(weights(x - higher, negative))
        top = higher
        done += 4 * CHUNK
    error_code = 0
    if top == INF:
        error_code = tl.where(
            has_nan(negative, row.source.vocabulary), NEGATIVE_NAN, NEGATIVE_INFINITE
        )
    return error_code, top, total
