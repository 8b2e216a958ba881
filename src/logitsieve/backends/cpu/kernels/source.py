"""Reading blocks out of the caller's row, whatever its storage."""

import math

from logitsieve.backends.cpu.constants import BLOCK
from logitsieve.backends.cpu.jit.functions import kernel, never_inlined
from logitsieve.backends.cpu.jit.memory import address_of, advance, cells_at, uint16s_at
from logitsieve.backends.cpu.kernels import stored_blocks
from logitsieve.backends.cpu.kernels.stored_blocks import WORDS
from logitsieve.backends.cpu.layout import BRAIN, NATIVE, Row
from logitsieve.backends.cpu.structs import Cells


@kernel
def whole_block(source: int, storage: int, block: int, room: Cells) -> Cells:
    """A block of the logits at `source`: in place if it can be, or else decoded into `room`."""
    if storage == NATIVE:
        cells: Cells = advance(cells_at(source, room), block * BLOCK)
        return cells
    halves = advance(uint16s_at(source), block * BLOCK)
    if storage == BRAIN:
        stored_blocks.widen_bfloat16(halves, room)
    else:
        stored_blocks.widen_float16(halves, room)
    return room


@never_inlined
def last_block(row: Row, source: int, storage: int, room: Cells) -> Cells:
    """A short block, padded in `room`. A whole block's load would run past the caller's memory."""
    count = row.vocabulary % BLOCK
    start = row.vocabulary - count
    if storage == NATIVE:
        for place in range(count):
            room[place] = cells_at(source, room)[start + place]
    else:
        padded = address_of(advance(row.spare, BLOCK))
        for place in range(count):
            uint16s_at(padded)[place] = uint16s_at(source)[start + place]
        whole_block(padded, storage, 0, room)
    for place in range(count, BLOCK):
        room[place] = -math.inf
    return room


@kernel
def read_block(row: Row, source: int, storage: int, block: int, room: Cells) -> Cells:
    if block < row.vocabulary // BLOCK:
        return whole_block(source, storage, block, room)
    return last_block(row, source, storage, room)


@never_inlined
def open_block(row: Row, block: int) -> None:
    """Widen and mask a whole block into scratch memory, and make that its home."""
    home = advance(row.scratch, block * BLOCK)
    cells = whole_block(row.source, row.storage, block, home)
    if address_of(row.mask):
        stored_blocks.copy_allowed(cells, home, advance(row.mask, block * WORDS))
    row.homes[block] = address_of(home)
