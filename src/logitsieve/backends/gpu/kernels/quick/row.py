"""A row in the quick kernel, and the two sweeps that read the tokens before a place.

Edited tokens are listed in float64, and the summary has left them out of its peaks and sums. They
rank by their values in float32, but their gaps are taken before that rounding.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import tensor

from logitsieve.backends.gpu.kernels.bits import append_chosen
from logitsieve.backends.gpu.kernels.layout import BLOCK, LAST_ID
from logitsieve.backends.gpu.kernels.numbers import INF
from logitsieve.backends.gpu.kernels.race import dealt, take_best
from logitsieve.backends.gpu.kernels.request import MaskedLogits, read_blocks, read_logits

READERS = tl.constexpr(32)
"""How many blocks are read in a round that needs no noise."""
STRIDE = tl.constexpr(256)
"""How many entries of a list are read at once: one for each thread."""


class Row(NamedTuple):
    source: MaskedLogits
    peaks: tensor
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


class Place(NamedTuple):
    """Before it are the tokens with a larger key, and those with this key and a lower id."""

    key: tensor
    id: tensor


class Prefix(NamedTuple):
    """The tokens before a place that are within `reach` of the top."""

    place: Place
    reach: tensor


@triton.jit
def place_at(key: tensor, id: tensor) -> Place:
    return Place(tl.cast(key, tl.float32), tl.cast(id, tl.int32))


@triton.jit
def place_after(key: tensor, id: tensor, with_ties: tensor) -> Place:
    return place_at(key, tl.where(with_ties, LAST_ID, id) + 1)


@triton.jit
def is_before(keys: tensor, ids: tensor, place: Place) -> tensor:
    return (keys > place.key) | ((keys == place.key) & (ids < place.id))


@triton.jit
def earlier(one: Place, other: Place) -> Place:
    is_first = is_before(one.key, one.id, other)
    return Place(tl.where(is_first, one.key, other.key), tl.where(is_first, one.id, other.id))


@triton.jit
def keys_of(row: Row, x: tensor, gaps: tensor) -> tensor:
    keys = x
    if row.typical:
        keys = -tl.abs(gaps * row.p_scale - row.centre)
    return keys


@triton.jit
def is_in(row: Row, prefix: Prefix, x: tensor, gaps: tensor, ids: tensor) -> tensor:
    return is_before(keys_of(row, x, gaps), ids, prefix.place) & (row.top - x <= prefix.reach)


@triton.jit
def read_peaks(peaks_at: tensor, blocks: tensor, vocabulary: tensor) -> tensor:
    return tl.load(peaks_at + blocks, blocks * BLOCK < vocabulary, -INF)


@triton.jit
def open_peaks(row: Row, prefix: Prefix, blocks: tensor) -> tensor:
    """The blocks' peaks, with -inf for those that can have no token in the prefix."""
    peaks = read_peaks(row.peaks, blocks, row.source.vocabulary)
    most = tl.where(
        row.typical, tl.minimum((peaks - row.top) * row.p_scale - row.centre, 0.0), peaks
    )
    is_open = is_before(most, blocks * BLOCK, prefix.place) & (row.top - peaks <= prefix.reach)
    return tl.where(is_open, peaks, -INF)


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
    blocks, counts = dealt(READERS, width), tl.zeros((READERS,), tl.int32)
    peak, block, peaks = take_best(open_peaks(row, prefix, blocks), blocks)
    while (tl.max(peak) > -INF) & (total <= enough):
        x, ids = read_blocks(row.source, block, peak > -INF)
        inside = is_in(row, prefix, x, x - row.top, ids)
        total += tl.sum(tl.where(inside, tl.exp((x - row.top) * scale), 0.0)).to(tl.float64)
        counts += tl.sum(inside.to(tl.int32), 1)
        peak, block, peaks = take_best(peaks, blocks)
    return total, tl.sum(listed) + tl.sum(counts)


@triton.jit
def gather(row: Row, prefix: Prefix, near: Place, width: tl.constexpr) -> tensor:
    """Note where a prefix's tokens from `near` on are, and count them until they overflow the room.

    An edited token is noted as the complement of its slot in the list.
    """
    tl.debug_barrier()
    count, done = 0, 0
    while done < row.list_size:
        slots = done + tl.arange(0, STRIDE)
        x, gaps, ids = read_list(row, slots)
        chosen = is_in(row, prefix, x, gaps, ids) & ~is_before(keys_of(row, x, gaps), ids, near)
        places = count + tl.cumsum(chosen.to(tl.int32), 0) - 1
        tl.store(row.room + places, ~slots, chosen & (places < row.room_size))
        count = tl.max(places) + 1
        done += STRIDE
    blocks = dealt(READERS, width)
    peak, block, peaks = take_best(open_peaks(row, prefix, blocks), blocks)
    while (tl.max(peak) > -INF) & (count <= row.room_size):
        x, ids = read_blocks(row.source, block, peak > -INF)
        chosen = is_in(row, prefix, x, x - row.top, ids)
        chosen &= ~is_before(keys_of(row, x, x - row.top), ids, near)
        count = append_chosen(chosen, block, row.room, count, row.room_size)
        peak, block, peaks = take_best(peaks, blocks)
    tl.debug_barrier()
    return count


@triton.jit
def read_gathered(row: Row, count: tensor, shortlist: tl.constexpr) -> tuple[tensor, tensor]:
    """Their values in float64, and their ids."""
    slots = tl.arange(0, shortlist)
    notes = tl.load(row.room + slots, slots < count, 0)
    is_listed = notes < 0
    in_place = read_logits(row.source.logits, notes, (slots < count) & ~is_listed)
    values = tl.where(is_listed, tl.load(row.list_values + ~notes, is_listed, 0.0), in_place)
    return values, tl.where(is_listed, tl.load(row.list_ids + ~notes, is_listed, 0), notes)
