"""Finding where a prefix of the survivors ends, without sorting them."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import tensor

from logitsieve.backends.gpu.kernels.bits import append_chosen
from logitsieve.backends.gpu.kernels.layout import BRACKET, CHUNK, LAST_ID, TILE
from logitsieve.backends.gpu.kernels.numbers import INF, LARGEST, double, gaps, weights
from logitsieve.backends.gpu.kernels.reductions import RowStats
from logitsieve.backends.gpu.kernels.row import Row, next_tile, read_addresses, start_sweep

_GALLOPS = tl.constexpr(4)
"""A search reaches down by 3, 6, 12 and 24 before it takes in the whole row."""
_EVEN_HALVINGS = tl.constexpr(16)
"""After this many rounds it halves the keys' bits, which ends soon however they are spread."""


class Order(NamedTuple):
    """Falling keys, and rising ids among equal keys. A key is a value, or minus a distance."""

    typical: tensor
    centre: tensor
    """The gap that distances are taken from."""
    now: RowStats


class Boundary(NamedTuple):
    key: tensor
    id: tensor


class Goal(NamedTuple):
    """A prefix is long enough when it has `count` tokens and `share` of the weight `total`."""

    count: tensor
    share: tensor
    total: tensor
    strict: tensor


@triton.jit
def by_rank(now: RowStats) -> Order:
    return Order(tl.full((), 0, tl.int1), now.mean_gap, now)


@triton.jit
def by_count(count: tensor) -> Goal:
    return Goal(count, double(-1.0), double(1.0), tl.full((), 0, tl.int1))


@triton.jit
def before_all() -> Boundary:
    return Boundary(double(INF), tl.full((), -1, tl.int32))


@triton.jit
def keys_of(order: Order, x: tensor) -> tensor:
    keys = x
    if order.typical:
        distance = tl.abs(gaps(x, order.now.top, order.now.scale) - order.centre)
        keys = tl.where(x > -INF, -distance, -INF)
    return keys


@triton.jit
def is_up_to(keys: tensor, ids: tensor, offset: Boundary) -> tensor:
    return (keys > -INF) & ((keys > offset.key) | ((keys == offset.key) & (ids <= offset.id)))


@triton.jit
def floor_of(order: Order, key: tensor) -> tensor:
    """A value that no token with at least this key is under."""
    gap = (order.centre + key) * 1.000001 - 1e-6
    return tl.where(order.typical, order.now.top + gap / order.now.scale, key)


@triton.jit
def _is_met(goal: Goal, count: tensor, weight: tensor) -> tensor:
    share = weight / goal.total
    return (count >= goal.count) & ((share > goal.share) | (~goal.strict & (share == goal.share)))


@triton.jit
def _weights_of(row: Row, order: Order, x: tensor) -> tensor:
    return weights(gaps(x, order.now.top, order.now.scale), row.source.logits)


@triton.jit(noinline=True)
def _tally(
    row: Row, order: Order, offset: Boundary, weighs: tensor
) -> tuple[tensor, tensor, tensor]:
    """The count, weight and lowest key of the tokens up to a threshold."""
    tl.debug_barrier()
    counts, totals = tl.zeros((TILE,), tl.int32), tl.zeros((TILE,), tl.float64)
    lowest, sweep, floor = totals + INF, start_sweep(), floor_of(order, offset.key)
    while sweep.more:
        x, ids, sweep = next_tile(row, sweep, floor)
        keys = keys_of(order, x)
        inside = is_up_to(keys, ids, offset)
        counts += tl.sum(inside.to(tl.int32), 1)
        lowest = tl.minimum(lowest, tl.min(tl.where(inside, keys, INF), 1))
        if weighs:
            totals += tl.sum(tl.where(inside, _weights_of(row, order, x), 0.0), 1)
    return tl.sum(counts), tl.sum(totals), tl.min(lowest)


@triton.jit(noinline=True)
def gather(row: Row, order: Order, near: Boundary, far: Boundary) -> tensor:
    """List the tokens after `near` and up to `far`, and count them."""
    tl.debug_barrier()
    count, sweep, floor = 0, start_sweep(), floor_of(order, far.key)
    while sweep.more:
        x, ids, sweep = next_tile(row, sweep, floor)
        keys = keys_of(order, x)
        chosen = is_up_to(keys, ids, far) & ~is_up_to(keys, ids, near)
        count = append_chosen(chosen, sweep.blocks, row.sorted_ids, count, row.sorted_capacity)
    tl.debug_barrier()
    count, done = tl.minimum(count, row.sorted_capacity), 0
    while done < count:
        slots = done + tl.arange(0, CHUNK)
        values, tokens = read_addresses(row, tl.load(row.sorted_ids + slots, slots < count, 0))
        tl.debug_barrier()
        tl.store(row.sorted_values + slots, values, slots < count)
        tl.store(row.sorted_ids + slots, tokens, slots < count)
        done += CHUNK
    tl.debug_barrier()
    return count


@triton.jit
def _ordinal(key: tensor) -> tensor:
    bits = key.to(tl.int64, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFFFFFFFFFF), bits)


@triton.jit
def _between(low: tensor, high: tensor, by_bits: tensor) -> tensor:
    """A key from `low` to `high`, near the middle."""
    ordinal = (_ordinal(low) >> 1) + (_ordinal(high) >> 1)
    size = tl.abs(ordinal).to(tl.float64, bitcast=True)
    middle = tl.where(by_bits, tl.where(ordinal < 0, -size, size), low * 0.5 + high * 0.5)
    return tl.minimum(tl.maximum(middle, low), high)


@triton.jit(noinline=True)
def find_boundary(row: Row, order: Order, goal: Goal) -> Boundary:
    """The last threshold of the shortest prefix that meets the goal, or of all the survivors.

    The prefix up to `near` falls short and that up to `far` does not. Sweeps move one or the
    other until few tokens lie between them.
    """
    tl.debug_barrier()
    high = tl.where(order.typical, 0.0, order.now.top)
    near_key, near_id, near_count, near_weight = double(INF), -1, 0, double(0.0)
    far_key, far_id, far_count = double(-INF), tl.full((), LAST_ID, tl.int32), order.now.count
    rounds, stalled = 0, tl.full((), 0, tl.int1)
    while far_count - near_count > BRACKET:
        key, id = far_key, tl.full((), LAST_ID, tl.int32)
        if near_key == far_key:  # Only a tie is left.
            id = (near_id + tl.minimum(far_id, row.source.vocabulary) + 1) >> 1
        elif far_key == -INF:
            key = tl.where(rounds < _GALLOPS, high - (3 << tl.minimum(rounds, _GALLOPS)), -LARGEST)
        else:
            key = _between(far_key, tl.minimum(near_key, high), rounds >= _EVEN_HALVINGS)
            if stalled | (key == far_key) | (key == near_key):
                key, id = far_key, tl.full((), -1, tl.int32)  # All that is above a possible tie.
        count, weight, lowest = _tally(row, order, Boundary(key, id), goal.share >= 0)
        stalled = (count == near_count) & (id == LAST_ID)
        is_everything = (far_key == -INF) & (rounds >= _GALLOPS)
        if _is_met(goal, count, weight) | (count == far_count) | is_everything:
            far_key, far_id, far_count = lowest, tl.where(lowest == key, id, LAST_ID), count
            if ~_is_met(goal, count, weight):
                near_count = count
        else:
            near_key, near_id, near_count, near_weight = key, id, count, weight
        rounds += 1
    if far_count > near_count:
        near, far = Boundary(near_key, near_id), Boundary(far_key, far_id)
        far_key, far_id = _settle(row, order, goal, near, far, near_count, near_weight)
    return Boundary(far_key, far_id)


@triton.jit
def count_before_tie(row: Row, order: Order, nth: tensor) -> tensor:
    """How many tokens come before the nth, from 1, and do not tie with it."""
    key = find_boundary(row, order, by_count(nth)).key
    count, _, _ = _tally(row, order, Boundary(key, before_all().id), tl.full((), 0, tl.int1))
    return count


@triton.jit
def _settle(
    row: Row, order: Order, goal: Goal, near: Boundary, far: Boundary, count: tensor, weight: tensor
) -> tuple[tensor, tensor]:
    slots = tl.arange(0, BRACKET)
    live = slots < gather(row, order, near, far)
    x, ids = (
        tl.load(row.sorted_values + slots, live, -INF),
        tl.load(row.sorted_ids + slots, live, 0),
    )
    keys = keys_of(order, x)
    up_to = is_up_to(keys[None, :], ids[None, :], Boundary(keys[:, None], ids[:, None]))
    counts = count + tl.sum(up_to.to(tl.int32), 1)
    totals = weight + tl.sum(tl.where(up_to, _weights_of(row, order, x)[None, :], 0.0), 1)
    ends = live & _is_met(goal, counts, totals)
    key = tl.max(tl.where(ends, keys, -INF))
    id = tl.min(tl.where(ends & (keys == key), ids, LAST_ID))
    # Rounding, or a goal beyond the survivors, can leave it unmet.
    return tl.where(key > -INF, key, far.key), tl.where(key > -INF, id, far.id)
