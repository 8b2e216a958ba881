"""A row in the general kernel, and the sweep by which every op reads it.

Most tokens are *dense*: they stay in the caller's logits, with a bit for each that survives and an
exact maximum for each block. Those that an op may edit are in a sparse list, by id and in float64.
A logit is its stored value times the row's `scale`, so a temperature touches no memory.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import tensor

from logitsieve.backends.gpu.kernels.id_lookup import find
from logitsieve.backends.gpu.kernels.layout import BLOCK, CHUNK, LAST_ID, TILE
from logitsieve.backends.gpu.kernels.numbers import INF, double
from logitsieve.backends.gpu.kernels.request import (
    MaskedLogits,
    read_blocks,
    read_logits,
    read_tokens,
)

_LOOK_AHEAD = tl.constexpr(64)
_LIST_ADDRESS = tl.constexpr(2**24)


class Row(NamedTuple):
    source: MaskedLogits
    maxima: tensor
    blocks: tensor
    list_ids: tensor
    list_values: tensor
    list_size: tensor
    marks: tensor
    """A number for each token of the list, for one op's own use."""
    sorted_ids: tensor
    sorted_values: tensor
    sorted_capacity: tensor


class Sweep(NamedTuple):
    """A position in a pass over the survivors."""

    cursor: tensor
    """For each of `TILE` queues of blocks, the last block that it has dealt with."""
    list_done: tensor
    more: tensor
    blocks: tensor
    """Those of the last tile. The list counts as blocks that follow the largest vocabulary."""


@triton.jit
def start_sweep() -> Sweep:
    cursor = tl.arange(0, TILE) - TILE
    return Sweep(cursor, tl.full((), 0, tl.int32), tl.full((), 1, tl.int1), cursor)


@triton.jit
def next_blocks(row: Row, cursor: tensor, floor: tensor) -> tuple[tensor, tensor, tensor]:
    """Each queue's next block that reaches `floor`, whether it has one, and the new cursor."""
    coming = cursor[:, None] + (1 + tl.arange(0, _LOOK_AHEAD))[None, :] * TILE
    maxima = tl.load(row.maxima + coming, coming < row.blocks, -INF)
    is_open = (maxima >= floor) & (maxima > -INF)
    count = tl.sum(is_open.to(tl.int32), 1)
    blocks = tl.min(tl.where(is_open, coming, LAST_ID // BLOCK), 1)
    return blocks, count > 0, tl.where(count > 1, blocks, cursor + TILE * _LOOK_AHEAD)


@triton.jit
def has_blocks(row: Row, cursor: tensor) -> tensor:
    return tl.min(cursor) + TILE < row.blocks


@triton.jit
def list_slots(done: tensor) -> tensor:
    return done + tl.arange(0, TILE)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]


@triton.jit
def read_list(row: Row, slots: tensor) -> tuple[tensor, tensor]:
    live = slots < row.list_size
    return tl.load(row.list_values + slots, live, -INF), tl.load(row.list_ids + slots, live, 0)


@triton.jit
def write_list(row: Row, slots: tensor, values: tensor) -> None:
    tl.debug_barrier()
    tl.store(row.list_values + slots, values, slots < row.list_size)
    tl.debug_barrier()


@triton.jit
def next_tile(row: Row, sweep: Sweep, floor: tensor) -> tuple[tensor, tensor, Sweep]:
    """Some values, -inf for no token, and their ids. A sweep misses none at or above `floor`."""
    cursor, list_done = sweep.cursor, sweep.list_done
    if list_done < row.list_size:
        x, ids = read_list(row, list_slots(list_done))
        blocks = (list_done + _LIST_ADDRESS) // BLOCK + tl.arange(0, TILE)
        list_done += TILE * BLOCK
    else:
        blocks, live, cursor = next_blocks(row, cursor, floor.to(tl.float32))
        logits, ids = read_blocks(row.source, blocks, live)
        x = logits.to(tl.float64)
    return x, ids, Sweep(cursor, list_done, has_blocks(row, cursor), blocks)


@triton.jit
def read_addresses(row: Row, addresses: tensor) -> tuple[tensor, tensor]:
    """The values and ids at some positions in the blocks that a sweep has named."""
    is_listed, slots = addresses >= _LIST_ADDRESS, addresses - _LIST_ADDRESS
    values, ids = read_list(row, tl.where(is_listed, slots, row.list_size))
    logits = read_logits(row.source.logits, addresses, ~is_listed).to(tl.float64)
    return tl.where(is_listed, values, logits), tl.where(is_listed, ids, addresses)


@triton.jit(noinline=True)
def top_of(row: Row) -> tensor:
    tl.debug_barrier()
    top, done = double(-INF), 0
    while done < tl.maximum(row.blocks, row.list_size):
        slots = done + tl.arange(0, CHUNK)
        maxima = tl.load(row.maxima + slots, slots < row.blocks, -INF).to(tl.float64)
        values = tl.load(row.list_values + slots, slots < row.list_size, -INF)
        top = tl.maximum(top, tl.max(tl.maximum(maxima, values)))
        done += CHUNK
    return top


@triton.jit
def value_of(row: Row, token: tensor) -> tensor:
    """A token's stored value, or -inf if it is gone."""
    slot, is_listed = find(row.list_ids, row.list_size, token)
    is_dense = tl.load(row.maxima + token // BLOCK) > -INF
    logit = read_tokens(row.source, token, is_dense).to(tl.float64)
    return tl.where(is_listed, tl.load(row.list_values + slot, is_listed, 0.0), logit)


@triton.jit
def replace_maxima(row: Row, under: tensor, value: tl.constexpr) -> None:
    """Set each maximum that is below `under` to `value`."""
    done = 0
    while done < row.blocks:
        blocks = done + tl.arange(0, CHUNK)
        low = tl.load(row.maxima + blocks, blocks < row.blocks, INF) < under
        tl.debug_barrier()
        tl.store(row.maxima + blocks, value, low)
        done += CHUNK
    tl.debug_barrier()
