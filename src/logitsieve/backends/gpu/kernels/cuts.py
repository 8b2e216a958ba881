"""Steps that remove tokens. Each finds a level or a boundary, and one sweep applies it."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import tensor

from logitsieve.backends.gpu.kernels.bits import as_words
from logitsieve.backends.gpu.kernels.boundary import (
    Goal,
    Order,
    Place,
    before_all,
    find_boundary,
    floor_of,
    is_up_to,
    keys_of,
)
from logitsieve.backends.gpu.kernels.layout import (
    BLOCK,
    EPSILON,
    ETA,
    LAST_ID,
    MIROSTAT_1,
    MIROSTAT_2,
    P_LESS,
    TAIL_FREE,
    TILE,
    TOP_A,
    TOP_K,
    TOP_N_SIGMA,
    TOP_P,
    TYPICAL,
    XTC,
    Step,
)
from logitsieve.backends.gpu.kernels.measure import Measures, count_likely, deviation, entropy
from logitsieve.backends.gpu.kernels.numbers import INF, LN2, double, gaps
from logitsieve.backends.gpu.kernels.ranking import count_by_shape
from logitsieve.backends.gpu.kernels.request import read_blocks
from logitsieve.backends.gpu.kernels.row import (
    Row,
    has_blocks,
    head_slots,
    next_blocks,
    read_head,
    replace_peaks,
    start_sweep,
    write_head,
)
from logitsieve.backends.gpu.kernels.tables import find


class Verdict(NamedTuple):
    """Keep the tokens up to `last`, and those whose gap is at least `level`. XTC keeps the rest."""

    order: Order
    last: Place
    level: tensor


@triton.jit(noinline=True)
def cut(row: Row, step: Step, now: Measures, order: Order, state: tensor) -> tensor:
    """Apply a cut, and count the survivors."""
    tl.debug_barrier()
    level, share = double(INF), double(-1.0)
    count, acts = step.min_keep, now.count > step.min_keep
    if acts:
        if step.rule == TOP_K:
            count = tl.maximum(count, step.k)
        elif (step.rule == TOP_P) | (step.rule == TYPICAL):
            share = step.a
        elif step.rule == XTC:
            count = count_likely(row, now, step.a, step.strict) - 1
            acts = (count > 0) & (now.count - count >= step.min_keep)
        elif (step.rule >= TAIL_FREE) & (step.rule <= MIROSTAT_1):
            count = tl.maximum(count, count_by_shape(row, step, now, state))
        else:
            level = _level(row, step, now, state)
            count = tl.where((level <= 0) & (count == 1), 0, count)
    left = now.count
    if acts & (count < now.count):
        last = before_all()
        if count > 0:
            last = find_boundary(row, order, Goal(count, share, now.total, step.strict))
        last = Place(last.key, tl.where(step.keep_ties, LAST_ID, last.id))
        left = _apply(row, step, now, Verdict(order, last, level))
    return left


@triton.jit
def _level(row: Row, step: Step, now: Measures, state: tensor) -> tensor:
    """The lowest gap that a threshold keeps. Only Mirostat's can be above the top."""
    ratio = step.a
    if step.rule == TOP_A:
        ratio = step.a / now.total
    elif step.rule == EPSILON:
        ratio = step.a * now.total
    elif step.rule == ETA:
        ratio = tl.minimum(step.a, tl.sqrt(step.a) * tl.exp(-entropy(now))) * now.total
    elif step.rule == P_LESS:
        ratio, size = now.squares / now.total, row.source.vocabulary.to(tl.float64)
        if step.a > 0:
            ratio = tl.maximum((size * ratio - now.total) / (size - 1), 0.0)
    level = tl.minimum(tl.log(ratio), 0.0)
    if step.rule == MIROSTAT_2:
        level = tl.log(now.total) - state * LN2
    elif step.rule == TOP_N_SIGMA:
        level = double(0.0)
        if now.lowest_gap < 0:
            level = step.a * deviation(row, now) * now.lowest_gap
    return level


@triton.jit
def _keeps(step: Step, now: Measures, verdict: Verdict, x: tensor, ids: tensor) -> tensor:
    kept = is_up_to(keys_of(verdict.order, x), ids, verdict.last)
    if step.rule == XTC:
        _, exempt = find(step.table, step.entries, ids)
        kept = ~kept | exempt
    elif verdict.level <= 0:
        kept |= gaps(x, now.top, now.scale) >= verdict.level
    return kept & (x > -INF)


@triton.jit(noinline=True)
def _apply(row: Row, step: Step, now: Measures, verdict: Verdict) -> tensor:
    tl.debug_barrier()
    counts, done = tl.zeros((TILE,), tl.int32), 0
    while done < row.head_size:
        x, ids = read_head(row, head_slots(done))
        kept = _keeps(step, now, verdict, x, ids)
        counts += tl.sum(kept.to(tl.int32), 1)
        write_head(row, head_slots(done), tl.where(kept, x, -INF))
        done += TILE * BLOCK

    by_level = now.top + (verdict.level * 1.000001 - 1e-6) / now.scale
    floor = tl.minimum(floor_of(verdict.order, verdict.last.key), by_level)
    tl.debug_barrier()
    replace_peaks(row, tl.where(step.rule == XTC, -INF, floor.to(tl.float32)), -INF)
    cursor = start_sweep().cursor
    while has_blocks(row, cursor):
        blocks, live, cursor = next_blocks(row, cursor, -INF)
        logits, ids = read_blocks(row.source, blocks, live)
        kept = _keeps(step, now, verdict, logits.to(tl.float64), ids)
        counts += tl.sum(kept.to(tl.int32), 1)
        words = blocks[:, None] * (BLOCK // 32) + tl.arange(0, BLOCK // 32)[None, :]
        tl.debug_barrier()
        tl.store(row.source.bits + words, as_words(kept), live[:, None])
        tl.store(row.peaks + blocks, tl.max(tl.where(kept, logits, -INF), 1), live)
    tl.debug_barrier()
    return tl.sum(counts)
