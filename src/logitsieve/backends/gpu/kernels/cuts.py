"""Ops that remove tokens. Each finds a level or a boundary, and one sweep applies it."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import tensor

from logitsieve.backends.gpu.kernels.bits import as_words
from logitsieve.backends.gpu.kernels.boundary import (
    Boundary,
    Goal,
    Order,
    before_all,
    count_before_tie,
    find_boundary,
    floor_of,
    is_up_to,
    keys_of,
)
from logitsieve.backends.gpu.kernels.id_lookup import find
from logitsieve.backends.gpu.kernels.layout import (
    BLOCK,
    EPSILON,
    ETA,
    LAST_ID,
    MIN_P,
    MIROSTAT_1,
    MIROSTAT_2,
    P_LESS,
    TAIL_FREE,
    TILE,
    TOP_A,
    TOP_H,
    TOP_K,
    TOP_N_SIGMA,
    TOP_P,
    TYPICAL,
    XTC,
    Instruction,
)
from logitsieve.backends.gpu.kernels.numbers import INF, LN2, double, gaps
from logitsieve.backends.gpu.kernels.ranking import count_by_shape
from logitsieve.backends.gpu.kernels.reductions import RowStats, count_likely, deviation, entropy
from logitsieve.backends.gpu.kernels.request import read_blocks
from logitsieve.backends.gpu.kernels.row import (
    Row,
    has_blocks,
    list_slots,
    next_blocks,
    read_list,
    replace_maxima,
    start_sweep,
    write_list,
)


class Selection(NamedTuple):
    """Keep the tokens up to `last`, and those whose gap is at least `level`. XTC keeps the rest."""

    order: Order
    last: Boundary
    level: tensor


@triton.jit(noinline=True)
def cut(row: Row, op: Instruction, now: RowStats, order: Order, state: tensor) -> tensor:
    """Apply a cut, and count the survivors. -1 means that the rule is unknown."""
    tl.debug_barrier()
    level, share = double(INF), double(-1.0)
    count, acts = op.min_keep, now.count > op.min_keep
    if acts:
        if op.rule == TOP_K:
            count = tl.maximum(count, op.k)
        elif (op.rule == TOP_P) | (op.rule == TYPICAL):
            share = op.a
        elif op.rule == XTC:
            count = count_likely(row, now, op.a, op.strict) - 1
            if op.keep_ties & (count > 0):
                count = count_before_tie(row, order, count + 1)
            acts = (count > 0) & (now.count - count >= op.min_keep)
        elif (op.rule == TAIL_FREE) | (op.rule == TOP_H) | (op.rule == MIROSTAT_1):
            count = tl.maximum(count, count_by_shape(row, op, now, state))
        else:
            level = _level(row, op, now, state)
            count = tl.where((level <= 0) & (count == 1), 0, count)
    left = tl.where(level == level, now.count, -1)
    if acts & (count < left):
        last = before_all()
        if count > 0:
            last = find_boundary(row, order, Goal(count, share, now.total, op.strict))
        last = Boundary(last.key, tl.where(op.keep_ties, LAST_ID, last.id))
        left = _apply(row, op, now, Selection(order, last, level))
    return left


@triton.jit
def _level(row: Row, op: Instruction, now: RowStats, state: tensor) -> tensor:
    """The lowest gap that a threshold keeps. Only Mirostat's can be above the top.

    It is NaN for an unknown rule.
    """
    ratio = double(-1.0)
    if op.rule == MIN_P:
        ratio = op.a
    elif op.rule == TOP_A:
        ratio = op.a / now.total
    elif op.rule == EPSILON:
        ratio = op.a * now.total
    elif op.rule == ETA:
        ratio = tl.minimum(op.a, tl.sqrt(op.a) * tl.exp(-entropy(now))) * now.total
    elif op.rule == P_LESS:
        ratio, size = now.squares / now.total, row.source.vocabulary.to(tl.float64)
        if op.a > 0:
            ratio = tl.maximum((size * ratio - now.total) / (size - 1), 0.0)
    level = tl.log(tl.minimum(ratio, 1.0))
    if op.rule == MIROSTAT_2:
        level = tl.log(now.total) - state * LN2
    elif op.rule == TOP_N_SIGMA:
        level = double(0.0)
        if now.lowest_gap < 0:
            level = op.a * deviation(row, now) * now.lowest_gap
    return level


@triton.jit
def _keeps(op: Instruction, now: RowStats, selection: Selection, x: tensor, ids: tensor) -> tensor:
    kept = is_up_to(keys_of(selection.order, x), ids, selection.last)
    if op.rule == XTC:
        _, exempt = find(op.table, op.entries, ids)
        kept = ~kept | exempt
    elif selection.level <= 0:
        kept |= gaps(x, now.top, now.scale) >= selection.level
    return kept & (x > -INF)


@triton.jit(noinline=True)
def _apply(row: Row, op: Instruction, now: RowStats, selection: Selection) -> tensor:
    tl.debug_barrier()
    counts, done = tl.zeros((TILE,), tl.int32), 0
    while done < row.list_size:
        x, ids = read_list(row, list_slots(done))
        kept = _keeps(op, now, selection, x, ids)
        counts += tl.sum(kept.to(tl.int32), 1)
        write_list(row, list_slots(done), tl.where(kept, x, -INF))
        done += TILE * BLOCK

    by_level = now.top + (selection.level * 1.000001 - 1e-6) / now.scale
    floor = tl.minimum(floor_of(selection.order, selection.last.key), by_level)
    tl.debug_barrier()
    replace_maxima(row, tl.where(op.rule == XTC, -INF, floor.to(tl.float32)), -INF)
    cursor = start_sweep().cursor
    while has_blocks(row, cursor):
        blocks, live, cursor = next_blocks(row, cursor, -INF)
        logits, ids = read_blocks(row.source, blocks, live)
        kept = _keeps(op, now, selection, logits.to(tl.float64), ids)
        counts += tl.sum(kept.to(tl.int32), 1)
        words = blocks[:, None] * (BLOCK // 32) + tl.arange(0, BLOCK // 32)[None, :]
        tl.debug_barrier()
        tl.store(row.source.bits + words, as_words(kept), live[:, None])
        tl.store(row.maxima + blocks, tl.max(tl.where(kept, logits, -INF), 1), live)
    tl.debug_barrier()
    return tl.sum(counts)
