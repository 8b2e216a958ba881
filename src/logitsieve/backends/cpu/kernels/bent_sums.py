"""The sums of `measure` over the cells of a bent row.

They have their own loops because a choice made for each block slowed straight rows by a third.
"""

from logitsieve.backends.cpu.jit.functions import kernel
from logitsieve.backends.cpu.kernels import bent_blocks
from logitsieve.backends.cpu.kernels.row import block_of, cubic_at, logit_of, top_cell
from logitsieve.backends.cpu.layout import Row
from logitsieve.backends.cpu.structs import Cells


@kernel
def mass_of(row: Row, cells: Cells, low: float, high: float, cell: float, rate: float) -> float:
    """The weight of one block, if `cell` weighs 1."""
    scale, a, b, c = cubic_at(row, cell)
    return float(bent_blocks.mass(cells, low, high, cell, rate, scale, a, b, c))


@kernel
def mass(
    row: Row, start: int, stop: int, low: float, high: float, cell: float, rate: float
) -> float:
    total = 0.0
    scale, a, b, c = cubic_at(row, cell)
    for block in range(start, stop if low <= high else start):
        if row.peaks[block] >= low:
            total += bent_blocks.mass(block_of(row, block), low, high, cell, rate, scale, a, b, c)
    return total


@kernel
def moments(row: Row, low: float, cell: float, rate: float) -> tuple[float, float, float]:
    total = by_gap = squares = 0.0
    scale, a, b, c = cubic_at(row, cell)
    for block in range(row.blocks):
        if row.peaks[block] >= low:
            cells = block_of(row, block)
            sums = bent_blocks.moments(cells, low, row.high, cell, rate, scale, a, b, c)
            total, by_gap, squares = total + sums[0], by_gap + sums[1], squares + sums[2]
    return total, by_gap, squares


@kernel
def spread(row: Row, top: float, width: float, unit: float) -> tuple[float, float]:
    """The sums of d and d * d, where d is `(logit - top) / width`."""
    total, squares, cell = 0.0, 0.0, top_cell(row)
    origin = (top - logit_of(row, cell)) / width
    scale, a, b, c = cubic_at(row, cell)
    for block in range(row.blocks):
        if row.peaks[block] >= row.low:
            cells = block_of(row, block)
            sums = bent_blocks.spread(cells, row.low, row.high, cell, unit, origin, scale, a, b, c)
            total, squares = total + sums[0], squares + sums[1]
    return total, squares
