"""The one pass that must read the whole row, and masks."""

import math

import numpy as np

from logitsieve.backends.cpu.constants import BLOCK
from logitsieve.backends.cpu.jit.functions import kernel, never_inlined
from logitsieve.backends.cpu.jit.memory import address_of, advance, cells_at, int32s_at, uint16s_at
from logitsieve.backends.cpu.kernels import blocks, stored_blocks
from logitsieve.backends.cpu.kernels.row import (
    INF,
    block_of,
    drop_removed,
    empty_block,
    find_peak,
    open_window,
    rehome,
    top_cell,
)
from logitsieve.backends.cpu.kernels.source import last_block, whole_block
from logitsieve.backends.cpu.kernels.stored_blocks import WORD_BITS, WORDS
from logitsieve.backends.cpu.layout import BRAIN, NATIVE, UNOPENED, Row
from logitsieve.backends.cpu.structs import Int32s

SIGN_16, INFINITE_BFLOAT16, INFINITE_FLOAT16 = 0x8000, 0x7F80, 0x7C00
ALL_SET = -1


@kernel
def scan_in_place(row: Row, count: int) -> int:
    """Give `count` whole blocks homes and peaks. Like each scan, returns 0 if there is no NaN."""
    homes, peaks, nans = row.homes, row.peaks, 0
    cells = cells_at(row.source, peaks)
    for block in range(count):
        home = advance(cells, block * BLOCK)
        homes[block] = address_of(home)
        peaks[block], nan = blocks.peak_and_nan(home)
        nans |= nan
    return nans


@kernel
def scan_halves(row: Row, count: int) -> int:
    """Find the peaks among the 16-bit patterns, and widen only the peaks.

    Patterns rise with positive numbers and fall with negative ones, and a NaN's lies past inf's.
    """
    homes, halves, found = row.homes, uint16s_at(row.source), address_of(row.spare)
    most_signed = most_unsigned = 0
    for start in range(0, count, BLOCK):
        for block in range(start, min(start + BLOCK, count)):
            signed, least, most = stored_blocks.extremes(advance(halves, block * BLOCK))
            uint16s_at(found)[block - start] = signed if signed >= 0 else least
            most_signed, most_unsigned = max(most_signed, signed), max(most_unsigned, most)
            homes[block] = UNOPENED
        whole_block(found, row.storage, 0, advance(row.peaks, start))
    infinite = INFINITE_BFLOAT16 if row.storage == BRAIN else INFINITE_FLOAT16
    return int(most_signed > infinite or most_unsigned > SIGN_16 + infinite)


@kernel
def scan_closely(row: Row, count: int, weigh: bool) -> tuple[int, float, float]:
    """Apply the mask to the peaks. Also returns what the row has without it: top and weight."""
    homes, peaks, mask, source, storage = row.homes, row.peaks, row.mask, row.source, row.storage
    nans, top, total, room = 0, -INF, 0.0, row.spare
    in_place = storage == NATIVE and not address_of(mask)
    for block in range(count):
        cells = whole_block(source, storage, block, room)
        peak, nan = blocks.peak_and_nan(cells)
        nans |= nan
        if peak > top:
            top, total = peak, total * math.exp(top - peak) if weigh else 0.0
        if weigh:
            total += blocks.whole_mass(cells, top)
        if address_of(mask):
            peak = stored_blocks.peak_allowed(cells, advance(mask, block * WORDS))
        homes[block], peaks[block] = address_of(cells) if in_place else UNOPENED, peak
    return nans, top, total


@never_inlined
def summarise(row: Row, weigh: bool) -> tuple[float, float]:
    """Start a row with every allowed token in place.

    Returns the top logit before the mask, or NaN if there is one. If `weigh`, the second result is
    the total weight before the mask.
    """
    whole, masked = row.vocabulary // BLOCK, address_of(row.mask) != 0
    top, total = -INF, 0.0
    if weigh or masked:
        nans, top, total = scan_closely(row, whole, weigh)
    else:
        nans = scan_in_place(row, whole) if row.storage == NATIVE else scan_halves(row, whole)
    for block in range(row.blocks, math.ceil(row.blocks / BLOCK) * BLOCK):
        row.peaks[block] = -INF
    open_window(row)
    row.size = 0
    if whole < row.blocks:
        cells = last_block(row, row.source, row.storage, rehome(row, whole))
        peak, nan = blocks.peak_and_nan(cells)
        row.peaks[whole], nans = peak, nans | nan
        if peak > top:
            top, total = peak, total * math.exp(top - peak)
        if weigh:
            total += blocks.whole_mass(cells, top)
        if masked:
            mask_block(row, whole, row.mask, math.ceil(row.vocabulary / WORD_BITS))
    if not (weigh or masked):
        top = top_cell(row)
    return math.nan if nans else top, total


@kernel
def mask_block(row: Row, block: int, bits: Int32s, words: int) -> None:
    """Remove a block's cells whose bit is clear, or lies past the `words` words."""
    own, some, every = int32s_at(address_of(row.spare)), 0, ALL_SET
    for index in range(WORDS):
        place = block * WORDS + index
        word = np.int64(bits[place]).item() if place < words else 0
        own[index], some, every = word, some | word, every & word
    if not some:
        empty_block(row, block)
    elif every != ALL_SET:
        cells = block_of(row, block)
        stored_blocks.copy_allowed(cells, rehome(row, block), own)
        find_peak(row, block)


@kernel
def keep_allowed(row: Row, bits: Int32s, words: int) -> None:
    """The same for every survivor."""
    for block in range(row.blocks):
        if row.peaks[block] >= row.low:
            mask_block(row, block, bits, words)
    for index in range(row.size):
        place, bit = row.ids[index] // WORD_BITS, row.ids[index] % WORD_BITS
        if place >= words or not np.int64(bits[place]).item() >> bit & 1:
            row.values[index] = -INF
    drop_removed(row)
