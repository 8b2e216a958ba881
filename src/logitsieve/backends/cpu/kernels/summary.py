"""The one pass that must read the whole row, and masks."""

import math

import numpy as np

from logitsieve.backends.cpu.constants import BLOCK
from logitsieve.backends.cpu.jit.functions import kernel
from logitsieve.backends.cpu.jit.memory import address_of, advance, cells_at, uint16s_at
from logitsieve.backends.cpu.kernels import blocks
from logitsieve.backends.cpu.kernels.row import (
    INF,
    block_of,
    drop_removed,
    empty_block,
    find_peak,
    open_window,
    rehome,
)
from logitsieve.backends.cpu.layout import BRAIN, NATIVE, Row
from logitsieve.backends.cpu.structs import Cells, UInt16s

BITS = 16
"""Masks are read 16 bits at a time, which on a little-endian processor keeps the bits in order."""
ALL_SET = 2**BITS - 1


@kernel
def read_block(row: Row, source: int, storage: int, block: int, room: Cells) -> Cells:
    """A block of the logits at `source`: in place if it can be, or else decoded into `room`."""
    start = block * BLOCK
    count = min(BLOCK, row.vocabulary - start)
    if storage == NATIVE:
        cells: Cells = advance(cells_at(source, room), start)
        if count == BLOCK:
            return cells
        for place in range(count):
            room[place] = cells[place]
    else:
        halves = advance(uint16s_at(source), start)
        if count < BLOCK:  # A whole block's load would run past the caller's memory.
            padded = uint16s_at(address_of(advance(row.spare, BLOCK)))
            for place in range(count):
                padded[place] = halves[place]
            halves = padded
        if storage == BRAIN:
            blocks.widen_bfloat16(halves, room)
        else:
            blocks.widen_float16(halves, room)
    for place in range(count, BLOCK):
        room[place] = -INF
    return room


@kernel
def summarise(row: Row, source: int, storage: int) -> bool:
    """Start a row with every token in place. Returns whether it holds a NaN."""
    homes, peaks, nans = row.homes, row.peaks, 0
    in_place = row.vocabulary // BLOCK if storage == NATIVE else 0
    cells = cells_at(source, peaks)
    for block in range(row.blocks):
        if block < in_place:
            home = advance(cells, block * BLOCK)
        else:
            home = read_block(row, source, storage, block, advance(row.scratch, block * BLOCK))
        homes[block] = address_of(home)
        peaks[block], nan = blocks.peak_and_nan(home)
        nans |= nan
    for block in range(row.blocks, math.ceil(row.blocks / BLOCK) * BLOCK):
        peaks[block] = -INF
    open_window(row)
    row.size = 0
    return nans != 0


@kernel
def keep_allowed(row: Row, bits: UInt16s, words: int) -> None:
    """Remove the tokens whose bit is clear, or lies past the `words` 32-bit words."""
    length, own = words * 32 // BITS, uint16s_at(address_of(row.spare))
    for block in range(row.blocks):
        if row.peaks[block] < row.low:
            continue
        some, every = 0, ALL_SET
        for index in range(BLOCK // BITS):
            place = block * (BLOCK // BITS) + index
            word = np.int64(bits[place]).item() if place < length else 0
            own[index], some, every = word, some | word, every & word
        if not some:
            empty_block(row, block)
        elif every != ALL_SET:
            cells = block_of(row, block)
            blocks.copy_allowed(cells, rehome(row, block), own)
            find_peak(row, block)
    for index in range(row.size):
        place, bit = row.ids[index] // BITS, row.ids[index] % BITS
        if place >= length or not np.int64(bits[place]).item() >> bit & 1:
            row.values[index] = -INF
    drop_removed(row)
