"""A sorted list of the best tokens, and the cuts that go by the shape of that list."""

import triton
import triton.language as tl
from triton.language import tensor

from logitsieve.backends.gpu.kernels.boundary import (
    Boundary,
    before_all,
    by_count,
    by_rank,
    find_boundary,
    gather,
    is_up_to,
)
from logitsieve.backends.gpu.kernels.layout import CHUNK, TAIL_FREE, TOP_H, Instruction
from logitsieve.backends.gpu.kernels.numbers import INF, LN2, double, gaps
from logitsieve.backends.gpu.kernels.reductions import RowStats
from logitsieve.backends.gpu.kernels.row import Row
from logitsieve.stages import feedback, rank

FLAT_CURVE = tl.constexpr(rank.FLAT_CURVE)
STEEPEST_DROP = tl.constexpr(feedback.STEEPEST_DROP)
_FIRST_LOOK = tl.constexpr(128)


@triton.jit(noinline=True)
def sort_best(row: Row, now: RowStats, count: tensor) -> tensor:
    """List the best `count` tokens in rank order, and say how many there are."""
    tl.debug_barrier()
    last = find_boundary(row, by_rank(now), by_count(count))
    count = gather(row, by_rank(now), before_all(), last)
    # A bitonic sort whose every exchange points the same way, so the list needs no padding.
    size = 1
    while size < count:
        stride, partner = size, 2 * size - 1
        while stride > 0:
            _exchange(row, count, stride, partner)
            stride >>= 1
            partner = stride
        size *= 2
    return count


@triton.jit
def _exchange(row: Row, count: tensor, stride: tensor, partner: tensor) -> None:
    done = 0
    while done + (done & -stride) < count:
        pairs = tl.arange(0, CHUNK) + done
        first = pairs + (pairs & -stride)
        second = first ^ partner
        live = second < count
        x, ids = (
            tl.load(row.sorted_values + first, live, 0),
            tl.load(row.sorted_ids + first, live, 0),
        )
        rival = tl.load(row.sorted_values + second, live, 0)
        rival_ids = tl.load(row.sorted_ids + second, live, 0)
        swaps = live & is_up_to(rival, rival_ids, Boundary(x, ids))
        tl.debug_barrier()
        tl.store(row.sorted_values + first, rival, swaps)
        tl.store(row.sorted_ids + first, rival_ids, swaps)
        tl.store(row.sorted_values + second, x, swaps)
        tl.store(row.sorted_ids + second, ids, swaps)
        done += CHUNK
    tl.debug_barrier()


@triton.jit(noinline=True)
def count_by_shape(row: Row, op: Instruction, now: RowStats, state: tensor) -> tensor:
    """How many tokens TailFree, TopH or Mirostat 1 keeps."""
    tl.debug_barrier()
    kept, depth = -1, tl.where(op.rule == TAIL_FREE, _FIRST_LOOK, op.k)
    while kept < 0:
        listed = sort_best(row, now, depth)
        if op.rule == TAIL_FREE:
            kept = _tail_free(row, op, now, listed)
        elif op.rule == TOP_H:
            kept = _top_h(row, op, now, listed)
        else:
            kept = _zipf_count(row, now, listed, state)
        depth = tl.minimum(depth, now.count) * 8
    return kept


@triton.jit
def _listed_gaps(row: Row, now: RowStats, slots: tensor, listed: tensor) -> tensor:
    return gaps(tl.load(row.sorted_values + slots, slots < listed, -INF), now.top, now.scale)


@triton.jit
def _curvatures(row: Row, now: RowStats, slots: tensor, listed: tensor) -> tensor:
    first = tl.exp(_listed_gaps(row, now, slots, listed))
    second = tl.exp(_listed_gaps(row, now, slots + 1, listed))
    third = tl.exp(_listed_gaps(row, now, slots + 2, listed))
    return tl.where(slots + 2 < listed, tl.abs((third - second) - (second - first)), 0.0)


@triton.jit
def _tail_free(row: Row, op: Instruction, now: RowStats, listed: tensor) -> tensor:
    """-1 if the unlisted tokens could change the answer."""
    total, done = double(0.0), 0
    while done < listed:
        total += tl.sum(_curvatures(row, now, tl.arange(0, CHUNK) + done, listed))
        done += CHUNK
    is_flat, is_whole = total / now.total <= double(FLAT_CURVE), listed >= now.count
    total = tl.where(is_flat, (listed - 2).to(tl.float64), total)
    # The later curvatures add up to at most twice the weight where they start.
    unseen = 2 * tl.exp(_listed_gaps(row, now, tl.maximum(listed - 2, 0), listed))
    unseen = tl.where(is_whole, 0.0, unseen)

    fewest, most, so_far, done = 0, 0, double(0.0), 0
    while done < listed:
        slots = tl.arange(0, CHUNK) + done
        curvatures = tl.where(is_flat, 1.0, _curvatures(row, now, slots, listed))
        running, live = so_far + tl.cumsum(curvatures, 0), slots + 2 < listed
        fewest += tl.sum((live & (running / total <= op.a)).to(tl.int32))
        most += tl.sum((live & (running / (total + unseen) <= op.a)).to(tl.int32))
        so_far += tl.sum(curvatures)
        done += CHUNK
    kept = tl.maximum(fewest, op.min_keep)
    is_known = is_whole | (~is_flat & (fewest == most) & (most < listed - 2))
    return tl.where(is_known, tl.where(kept < now.count - 2, kept, now.count), -1)


@triton.jit
def _top_h(row: Row, op: Instruction, now: RowStats, listed: tensor) -> tensor:
    total, moment, done = double(0.0), double(0.0), 0
    while done < listed:
        gap = _listed_gaps(row, now, tl.arange(0, CHUNK) + done, listed)
        total += tl.sum(tl.exp(gap))
        moment += tl.sum(tl.exp(gap) * gap)
        done += CHUNK
    entropy = tl.log(total) - moment / total

    kept, so_far, done = 0, double(0.0), 0
    while done < listed:
        slots = tl.arange(0, CHUNK) + done
        gap = _listed_gaps(row, now, slots, listed)
        terms = tl.exp(gap) / total * (tl.log(total) - gap)
        shares = tl.where(entropy > 0, (so_far + tl.cumsum(terms, 0)) / entropy, 1.0)
        kept += tl.sum(((slots < listed) & (tl.minimum(shares, 1.0) <= op.a)).to(tl.int32))
        so_far += tl.sum(terms)
        done += CHUNK
    return kept


@triton.jit
def _zipf_count(row: Row, now: RowStats, listed: tensor, mu: tensor) -> tensor:
    slots = tl.arange(0, _FIRST_LOOK)
    live = slots + 1 < listed
    drops = tl.load(row.sorted_values + slots, live, 0) - tl.load(
        row.sorted_values + slots + 1, live, 0
    )
    drops = tl.minimum(drops * now.scale, double(STEEPEST_DROP))
    ranks = (slots + 1).to(tl.float64)
    spans = tl.where(live, tl.log(ranks + 1) - tl.log(ranks), 0.0)
    s = tl.sum(spans * drops) / tl.sum(spans * spans)
    log_v = tl.log(row.source.vocabulary.to(tl.float64))
    y = (1 - s) * log_v  # Near 0, a series stands in for expm1.
    series = 1 / (log_v * (1 + y / 2 + y * y / 6))
    log_power = mu * LN2 + tl.log(tl.where(tl.abs(y) < 1e-4, series, (s - 1) / (1 - tl.exp(y))))
    kept = tl.where(log_power >= s * log_v, now.count, tl.exp(log_power / s).to(tl.int32))
    return tl.where((listed == 1) | (log_power <= 0), 1, kept)
