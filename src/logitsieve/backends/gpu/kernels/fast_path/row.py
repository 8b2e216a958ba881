"""A row in the fast path, and the two sweeps that read the tokens before a threshold.

Edited tokens are listed in float64, and the summary has left them out of its maxima and sums. They
rank by their values in float32, but their gaps are taken before that rounding.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import tensor

from logitsieve.backends.gpu.kernels.bits import append_chosen
from logitsieve.backends.gpu.kernels.gumbel_max import interleaved, take_best
from logitsieve.backends.gpu.kernels.layout import BLOCK, LAST_ID
from logitsieve.backends.gpu.kernels.numbers import INF
from logitsieve.backends.gpu.kernels.request import MaskedLogits, read_blocks, read_logits

READ_PER_ROUND = tl.constexpr(32)
"""How many blocks are read in a round that needs no noise."""
STRIDE = tl.constexpr(256)
"""How many entries of a list are read at once: one for each thread."""


class Row(NamedTuple):
    source: MaskedLogits
    maxima: tensor
    list_ids: tensor
    list_values: tensor
    list_size: tensor
    room: tensor
    """Where `gather` writes."""
    room_size: tensor
    top: tensor
    typical: tensor
    """Whether the order is by distance from `centre`, and not by value."""
    p_scale: tensor
    centre: tensor


class Threshold(NamedTuple):
    """Before it are the tokens with a larger key, and those with this key and a lower id."""

    key: tensor
    id: tensor


class Prefix(NamedTuple):
    """The tokens before a threshold that are within `reach` of the top."""

    threshold: Threshold
    reach: tensor


@triton.jit
def threshold_at(key: tensor, id: tensor) -> Threshold:
    return Threshold(tl.cast(key, tl.float32), tl.cast(id, tl.int32))


@triton.jit
def threshold_after(key: tensor, id: tensor, with_ties: tensor) -> Threshold:
    return threshold_at(key, tl.where(with_ties, LAST_ID, id) + 1)


@triton.jit
def is_before(keys: tensor, ids: tensor, threshold: Threshold) -> tensor:
    return (keys > threshold.key) | ((keys == threshold.key) & (ids < threshold.id))


@triton.jit
def earlier(one: Threshold, other: Threshold) -> Threshold:
    is_first = is_before(one.key, one.id, other)
    return Threshold(tl.where(is_first, one.key, other.key), tl.where(is_first, one.id, other.id))


@triton.jit
def keys_of(row: Row, x: tensor, gaps: tensor) -> tensor:
    keys = x
    if row.typical:
        keys = -tl.abs(gaps * row.p_scale - row.centre)
    return keys


@triton.jit
def is_in(row: Row, prefix: Prefix, x: tensor, gaps: tensor, ids: tensor) -> tensor:
    return is_before(keys_of(row, x, gaps), ids, prefix.threshold) & (row.top - x <= prefix.reach)


@triton.jit
def read_maxima(maxima_at: tensor, blocks: tensor, vocabulary: tensor) -> tensor:
    return tl.load(maxima_at + blocks, blocks * BLOCK < vocabulary, -INF)


@triton.jit
def open_maxima(row: Row, prefix: Prefix, blocks: tensor) -> tensor:
    """The blocks' maxima, with -inf for those that can have no token in the prefix."""
    maxima = read_maxima(row.maxima, blocks, row.source.vocabulary)
    most = tl.where(
        row.typical, tl.minimum((maxima - row.top) * row.p_scale - row.centre, 0.0), maxima
    )
    is_open = is_before(most, blocks * BLOCK, prefix.threshold) & (row.top - maxima <= prefix.reach)
    return tl.where(is_open, maxima, -INF)


@triton.jit
def read_list(row: Row, slots: tensor) -> tuple[tensor, tensor, tensor]:
    """The values, gaps and ids of some edited tokens."""
    values = tl.load(row.list_values + slots, slots < row.list_size, -INF)
    ids = tl.load(row.list_ids + slots, slots < row.list_size, 0)
    return values.to(tl.float32), (values - row.top).to(tl.float32), ids


@triton.jit
def weigh(
    row: Row, prefix: Prefix, scale: tensor, enough: tensor, width: tl.constexpr
) -> tuple[tensor, tensor]:
    """A prefix's weight and its number of tokens. It stops once the weight is past `enough`."""
    total, done = tl.zeros((), tl.float64), 0
    listed = tl.zeros((STRIDE,), tl.int32)
    while done < row.list_size:
        x, gaps, ids = read_list(row, done + tl.arange(0, STRIDE))
        inside = is_in(row, prefix, x, gaps, ids)
        total += tl.sum(tl.where(inside, tl.exp(gaps * scale), 0.0)).to(tl.float64)
        listed += inside.to(tl.int32)
        done += STRIDE
    blocks, counts = interleaved(READ_PER_ROUND, width), tl.zeros((READ_PER_ROUND,), tl.int32)
    block_max, block, maxima = take_best(open_maxima(row, prefix, blocks), blocks)
    while (tl.max(block_max) > -INF) & (total <= enough):
        x, ids = read_blocks(row.source, block, block_max > -INF)
        inside = is_in(row, prefix, x, x - row.top, ids)
        total += tl.sum(tl.where(inside, tl.exp((x - row.top) * scale), 0.0)).to(tl.float64)
        counts += tl.sum(inside.to(tl.int32), 1)
        block_max, block, maxima = take_best(maxima, blocks)
    return total, tl.sum(listed) + tl.sum(counts)


@triton.jit
def gather(row: Row, prefix: Prefix, near: Threshold, width: tl.constexpr) -> tensor:
    """Note where a prefix's tokens from `near` on are, and count them until they overflow the room.

    An edited token is noted as the complement of its slot in the list.
    """
    tl.debug_barrier()
    count, done = 0, 0
    while done < row.list_size:
        slots = done + tl.arange(0, STRIDE)
        x, gaps, ids = read_list(row, slots)
        chosen = is_in(row, prefix, x, gaps, ids) & ~is_before(keys_of(row, x, gaps), ids, near)
        offsets = count + tl.cumsum(chosen.to(tl.int32), 0) - 1
        tl.store(row.room + offsets, ~slots, chosen & (offsets < row.room_size))
        count = tl.max(offsets) + 1
        done += STRIDE
    blocks = interleaved(READ_PER_ROUND, width)
    block_max, block, maxima = take_best(open_maxima(row, prefix, blocks), blocks)
    while (tl.max(block_max) > -INF) & (count <= row.room_size):
        x, ids = read_blocks(row.source, block, block_max > -INF)
        chosen = is_in(row, prefix, x, x - row.top, ids)
        chosen &= ~is_before(keys_of(row, x, x - row.top), ids, near)
        count = append_chosen(chosen, block, row.room, count, row.room_size)
        block_max, block, maxima = take_best(maxima, blocks)
    tl.debug_barrier()
    return count


@triton.jit
def read_gathered(row: Row, count: tensor, shortlist: tl.constexpr) -> tuple[tensor, tensor]:
    """Their values in float64, and their ids."""
    slots = tl.arange(0, shortlist)
    notes = tl.load(row.room + slots, slots < count, 0)
    is_listed = notes < 0
    dense = read_logits(row.source.logits, notes, (slots < count) & ~is_listed)
    values = tl.where(is_listed, tl.load(row.list_values + ~notes, is_listed, 0.0), dense)
    return values, tl.where(is_listed, tl.load(row.list_ids + ~notes, is_listed, 0), notes)
