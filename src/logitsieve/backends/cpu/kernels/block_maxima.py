"""The one pass that must read the whole row, and masks."""

import math

import numpy as np

from logitsieve.backends.cpu.build.functions import kernel, never_inlined
from logitsieve.backends.cpu.build.memory import (
    address_of,
    advance,
    int32s_at,
    raw_logits_at,
    uint16s_at,
)
from logitsieve.backends.cpu.constants import BLOCK
from logitsieve.backends.cpu.kernels import blocks, packed_blocks
from logitsieve.backends.cpu.kernels.input_row import last_block, whole_block
from logitsieve.backends.cpu.kernels.packed_blocks import WORD_BITS, WORDS
from logitsieve.backends.cpu.kernels.row import (
    INF,
    block_of,
    drop_removed,
    empty_block,
    find_block_max,
    move_to_scratch,
    reset_range,
    top_raw,
)
from logitsieve.backends.cpu.layout import BF16, NATIVE, UNOPENED, Row
from logitsieve.backends.cpu.structs import Int32s

SIGN_16, INFINITE_BFLOAT16, INFINITE_FLOAT16 = 0x8000, 0x7F80, 0x7C00
ALL_SET = -1


@kernel
def scan_native(row: Row, count: int) -> int:
    """Give `count` whole blocks addresses and maxima. Each scan returns 0 if it meets no NaN."""
    block_addresses, maxima, nans = row.block_addresses, row.maxima, 0
    raw_logits = raw_logits_at(row.source, maxima)
    for block in range(count):
        address = advance(raw_logits, block * BLOCK)
        block_addresses[block] = address_of(address)
        maxima[block], nan = blocks.max_and_nan(address)
        nans |= nan
    return nans


@kernel
def scan_halves(row: Row, count: int) -> int:
    """Find the maxima among the 16-bit patterns, and widen only the maxima.

    Patterns rise with positive numbers and fall with negative ones, and a NaN's lies past inf's.
    """
    block_addresses, halves, found = (
        row.block_addresses,
        uint16s_at(row.source),
        address_of(row.spare),
    )
    most_signed = most_unsigned = 0
    for start in range(0, count, BLOCK):
        for block in range(start, min(start + BLOCK, count)):
            signed, least, most = packed_blocks.extremes(advance(halves, block * BLOCK))
            uint16s_at(found)[block - start] = signed if signed >= 0 else least
            most_signed, most_unsigned = max(most_signed, signed), max(most_unsigned, most)
            block_addresses[block] = UNOPENED
        whole_block(found, row.storage, 0, advance(row.maxima, start))
    infinite = INFINITE_BFLOAT16 if row.storage == BF16 else INFINITE_FLOAT16
    return int(most_signed > infinite or most_unsigned > SIGN_16 + infinite)


@kernel
def scan_masked(row: Row, count: int) -> tuple[int, float]:
    """Apply the mask to the maxima. Also returns the top that the row has without it."""
    addresses, maxima, mask = row.block_addresses, row.maxima, row.mask
    source, storage, room, nans, top = row.source, row.storage, row.spare, 0, -INF
    for block in range(count):
        raw_logits = whole_block(source, storage, block, room)
        block_max, nan = blocks.max_and_nan(raw_logits)
        nans, top = nans | nan, max(top, block_max)
        maxima[block] = packed_blocks.max_allowed(raw_logits, advance(mask, block * WORDS))
        addresses[block] = UNOPENED
    return nans, top


@never_inlined
def summarise(row: Row) -> float:
    """Start a row with every allowed token dense. Returns the top logit before the mask, or NaN."""
    whole, masked, top = row.vocabulary // BLOCK, address_of(row.mask) != 0, -INF
    if masked:
        nans, top = scan_masked(row, whole)
    else:
        nans = scan_native(row, whole) if row.storage == NATIVE else scan_halves(row, whole)
    for block in range(row.blocks, math.ceil(row.blocks / BLOCK) * BLOCK):
        row.maxima[block] = -INF
    reset_range(row)
    row.size = 0
    if whole < row.blocks:
        raw_logits = last_block(row, row.source, row.storage, move_to_scratch(row, whole))
        block_max, nan = blocks.max_and_nan(raw_logits)
        row.maxima[whole], nans, top = block_max, nans | nan, max(top, block_max)
        if masked:
            mask_block(row, whole, row.mask, math.ceil(row.vocabulary / WORD_BITS))
    return math.nan if nans else top if masked else top_raw(row)


@kernel
def mask_block(row: Row, block: int, bits: Int32s, words: int) -> None:
    """Remove a block's raw logits whose bit is clear, or lies past the `words` words."""
    own, some, every = int32s_at(address_of(row.spare)), 0, ALL_SET
    for index in range(WORDS):
        word_index = block * WORDS + index
        word = np.int64(bits[word_index]).item() if word_index < words else 0
        own[index], some, every = word, some | word, every & word
    if not some:
        empty_block(row, block)
    elif every != ALL_SET:
        raw_logits = block_of(row, block)
        packed_blocks.copy_allowed(raw_logits, move_to_scratch(row, block), own)
        find_block_max(row, block)


@kernel
def keep_allowed(row: Row, bits: Int32s, words: int) -> None:
    """The same for every survivor."""
    for block in range(row.blocks):
        if row.maxima[block] >= row.low:
            mask_block(row, block, bits, words)
    for index in range(row.size):
        word_index, bit = row.ids[index] // WORD_BITS, row.ids[index] % WORD_BITS
        if word_index >= words or not np.int64(bits[word_index]).item() >> bit & 1:
            row.values[index] = -INF
    drop_removed(row)
