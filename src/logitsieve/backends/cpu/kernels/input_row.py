"""Reading blocks out of the caller's row, whatever its storage."""

import math

from logitsieve.backends.cpu.build.functions import kernel, never_inlined
from logitsieve.backends.cpu.build.memory import address_of, advance, raw_logits_at, uint16s_at
from logitsieve.backends.cpu.constants import BLOCK
from logitsieve.backends.cpu.kernels import packed_blocks
from logitsieve.backends.cpu.kernels.packed_blocks import WORDS
from logitsieve.backends.cpu.layout import BF16, NATIVE, Row
from logitsieve.backends.cpu.structs import RawLogits


@kernel
def whole_block(source: int, storage: int, block: int, room: RawLogits) -> RawLogits:
    """A block of the logits at `source`: as it lies there, or else decoded into `room`."""
    if storage == NATIVE:
        raw_logits: RawLogits = advance(raw_logits_at(source, room), block * BLOCK)
        return raw_logits
    halves = advance(uint16s_at(source), block * BLOCK)
    if storage == BF16:
        packed_blocks.widen_bfloat16(halves, room)
    else:
        packed_blocks.widen_float16(halves, room)
    return room


@never_inlined
def last_block(row: Row, source: int, storage: int, room: RawLogits) -> RawLogits:
    """A short block, padded in `room`. A whole block's load would run past the caller's memory."""
    count = row.vocabulary % BLOCK
    start = row.vocabulary - count
    if storage == NATIVE:
        for offset in range(count):
            room[offset] = raw_logits_at(source, room)[start + offset]
    else:
        padded = address_of(advance(row.spare, BLOCK))
        for offset in range(count):
            uint16s_at(padded)[offset] = uint16s_at(source)[start + offset]
        whole_block(padded, storage, 0, room)
    for offset in range(count, BLOCK):
        room[offset] = -math.inf
    return room


@kernel
def read_block(row: Row, source: int, storage: int, block: int, room: RawLogits) -> RawLogits:
    if block < row.vocabulary // BLOCK:
        return whole_block(source, storage, block, room)
    return last_block(row, source, storage, room)


@never_inlined
def open_block(row: Row, block: int) -> None:
    """Widen and mask a whole block into scratch memory, and make that its address."""
    address = advance(row.scratch, block * BLOCK)
    raw_logits = whole_block(row.source, row.storage, block, address)
    if address_of(row.mask):
        packed_blocks.copy_allowed(raw_logits, address, advance(row.mask, block * WORDS))
    row.block_addresses[block] = address_of(address)
