"""The sums of `measure` over the raw logits of a smoothed row.

They have their own loops because a choice made for each block slowed other rows by a third.
"""

from logitsieve.backends.cpu.build.functions import kernel
from logitsieve.backends.cpu.kernels import smoothed_blocks
from logitsieve.backends.cpu.kernels.row import block_of, cubic_at, logit_of, top_raw
from logitsieve.backends.cpu.layout import Row
from logitsieve.backends.cpu.structs import RawLogits


@kernel
def mass_of(
    row: Row, raw_logits: RawLogits, low: float, high: float, raw: float, rate: float
) -> float:
    """The weight of one block, if `raw` weighs 1."""
    scale, a, b, c = cubic_at(row, raw)
    return float(smoothed_blocks.mass(raw_logits, low, high, raw, rate, scale, a, b, c))


@kernel
def mass(
    row: Row, start: int, stop: int, low: float, high: float, raw: float, rate: float
) -> float:
    total = 0.0
    scale, a, b, c = cubic_at(row, raw)
    for block in range(start, stop if low <= high else start):
        if row.maxima[block] >= low:
            total += smoothed_blocks.mass(
                block_of(row, block), low, high, raw, rate, scale, a, b, c
            )
    return total


@kernel
def moments(row: Row, low: float, raw: float, rate: float) -> tuple[float, float, float]:
    total = by_gap = squares = 0.0
    scale, a, b, c = cubic_at(row, raw)
    for block in range(row.blocks):
        if row.maxima[block] >= low:
            raw_logits = block_of(row, block)
            sums = smoothed_blocks.moments(raw_logits, low, row.high, raw, rate, scale, a, b, c)
            total, by_gap, squares = total + sums[0], by_gap + sums[1], squares + sums[2]
    return total, by_gap, squares


@kernel
def spread(row: Row, top: float, width: float, unit: float) -> tuple[float, float]:
    """The sums of d and d * d, where d is `(logit - top) / width`."""
    total, squares, raw = 0.0, 0.0, top_raw(row)
    origin = (top - logit_of(row, raw)) / width
    scale, a, b, c = cubic_at(row, raw)
    for block in range(row.blocks):
        if row.maxima[block] >= row.low:
            raw_logits = block_of(row, block)
            sums = smoothed_blocks.spread(
                raw_logits, row.low, row.high, raw, unit, origin, scale, a, b, c
            )
            total, squares = total + sums[0], squares + sums[1]
    return total, squares
