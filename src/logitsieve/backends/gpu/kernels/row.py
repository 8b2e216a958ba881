"""A row in the general kernel, and the sweep by which every step reads it.

The *tail* is the caller's logits, with a bit for each token that survives and an exact peak for
each block. The *head* lists, in order of id and in float64, the tokens that a step may edit.
A logit is its stored value times the row's `scale`, so a temperature touches no memory.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import tensor

from logitsieve.backends.gpu.kernels.layout import BLOCK, CHUNK, LAST_ID, TILE
from logitsieve.backends.gpu.kernels.numbers import INF, double
from logitsieve.backends.gpu.kernels.request import Source, read_blocks, read_logits, read_tokens
from logitsieve.backends.gpu.kernels.tables import find

_LOOK_AHEAD = tl.constexpr(64)
_HEAD_ADDRESS = tl.constexpr(2**24)


class Row(NamedTuple):
    source: Source
    peaks: tensor
    blocks: tensor
    head_ids: tensor
    head_values: tensor
    head_size: tensor
    marks: tensor
    """A number for each token of the head, for one step's own use."""
    list_ids: tensor
    list_values: tensor
    list_room: tensor


class Sweep(NamedTuple):
    """A place in a pass over the survivors."""

    cursor: tensor
    """For each of `TILE` queues of blocks, the last block that it has dealt with."""
    head_done: tensor
    more: tensor
    blocks: tensor
    """Those of the last tile. The head counts as blocks that follow the largest vocabulary."""


@triton.jit
def start_sweep() -> Sweep:
    cursor = tl.arange(0, TILE) - TILE
    return Sweep(cursor, tl.full((), 0, tl.int32), tl.full((), 1, tl.int1), cursor)


@triton.jit
def next_blocks(row: Row, cursor: tensor, floor: tensor) -> tuple[tensor, tensor, tensor]:
    """Each queue's next block that reaches `floor`, whether it has one, and the new cursor."""
    coming = cursor[:, None] + (1 + tl.arange(0, _LOOK_AHEAD))[None, :] * TILE
    peaks = tl.load(row.peaks + coming, coming < row.blocks, -INF)
    is_open = (peaks >= floor) & (peaks > -INF)
    count = tl.sum(is_open.to(tl.int32), 1)
    blocks = tl.min(tl.where(is_open, coming, LAST_ID // BLOCK), 1)
    return blocks, count > 0, tl.where(count > 1, blocks, cursor + TILE * _LOOK_AHEAD)


@triton.jit
def has_blocks(row: Row, cursor: tensor) -> tensor:
    return tl.min(cursor) + TILE < row.blocks


@triton.jit
def head_slots(done: tensor) -> tensor:
    return done + tl.arange(0, TILE)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]


@triton.jit
def read_head(row: Row, slots: tensor) -> tuple[tensor, tensor]:
    live = slots < row.head_size
    return tl.load(row.head_values + slots, live, -INF), tl.load(row.head_ids + slots, live, 0)


@triton.jit
def write_head(row: Row, slots: tensor, values: tensor) -> None:
    tl.debug_barrier()
    tl.store(row.head_values + slots, values, slots < row.head_size)
    tl.debug_barrier()


@triton.jit
def next_tile(row: Row, sweep: Sweep, floor: tensor) -> tuple[tensor, tensor, Sweep]:
    """Some values, -inf for no token, and their ids. A sweep misses none at or above `floor`."""
    cursor, head_done = sweep.cursor, sweep.head_done
    if head_done < row.head_size:
        x, ids = read_head(row, head_slots(head_done))
        blocks = (head_done + _HEAD_ADDRESS) // BLOCK + tl.arange(0, TILE)
        head_done += TILE * BLOCK
    else:
        blocks, live, cursor = next_blocks(row, cursor, floor.to(tl.float32))
        logits, ids = read_blocks(row.source, blocks, live)
        x = logits.to(tl.float64)
    return x, ids, Sweep(cursor, head_done, has_blocks(row, cursor), blocks)


@triton.jit
def read_addresses(row: Row, addresses: tensor) -> tuple[tensor, tensor]:
    """The values and ids at some places in the blocks that a sweep has named."""
    in_head, slots = addresses >= _HEAD_ADDRESS, addresses - _HEAD_ADDRESS
    values, ids = read_head(row, tl.where(in_head, slots, row.head_size))
    logits = read_logits(row.source.logits, addresses, ~in_head).to(tl.float64)
    return tl.where(in_head, values, logits), tl.where(in_head, ids, addresses)


@triton.jit(noinline=True)
def top_of(row: Row) -> tensor:
    tl.debug_barrier()
    top, done = double(-INF), 0
    while done < tl.maximum(row.blocks, row.head_size):
        slots = done + tl.arange(0, CHUNK)
        peaks = tl.load(row.peaks + slots, slots < row.blocks, -INF).to(tl.float64)
        values = tl.load(row.head_values + slots, slots < row.head_size, -INF)
        top = tl.maximum(top, tl.max(tl.maximum(peaks, values)))
        done += CHUNK
    return top


@triton.jit
def value_of(row: Row, token: tensor) -> tensor:
    """A token's stored value, or -inf if it is gone."""
    slot, in_head = find(row.head_ids, row.head_size, token)
    in_tail = tl.load(row.peaks + token // BLOCK) > -INF
    logit = read_tokens(row.source, token, in_tail).to(tl.float64)
    return tl.where(in_head, tl.load(row.head_values + slot, in_head, 0.0), logit)


@triton.jit
def replace_peaks(row: Row, under: tensor, value: tl.constexpr) -> None:
    """Set each peak that is below `under` to `value`."""
    done = 0
    while done < row.blocks:
        blocks = done + tl.arange(0, CHUNK)
        low = tl.load(row.peaks + blocks, blocks < row.blocks, INF) < under
        tl.debug_barrier()
        tl.store(row.peaks + blocks, value, low)
        done += CHUNK
    tl.debug_barrier()
