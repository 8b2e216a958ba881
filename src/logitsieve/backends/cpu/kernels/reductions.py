"""Counts and sums over a row's survivors. A *weight* is `exp(logit - top)`."""

import math

from logitsieve.backends.cpu.build.functions import kernel, never_inlined
from logitsieve.backends.cpu.constants import BLOCK, LARGEST
from logitsieve.backends.cpu.kernels import blocks, smoothed_sums
from logitsieve.backends.cpu.kernels.formulas import gap
from logitsieve.backends.cpu.kernels.input_row import read_block
from logitsieve.backends.cpu.kernels.row import (
    INF,
    block_of,
    has_smoothing,
    logit_of,
    make_sparse,
    raw_range,
    round_up,
    top_raw,
)
from logitsieve.backends.cpu.layout import Row

LOG2_E = 1 / math.log(2)


@kernel
def significant_depth(row: Row) -> float:
    """The gap below which a whole vocabulary's weight is lost in rounding."""
    return (60.0 if row.single else 100.0) / LOG2_E


@kernel
def least_significant(row: Row, raw: float, divisor: float) -> float:
    """The raw logit at that depth under `raw`."""
    return round_up(row, max(raw - significant_depth(row) * divisor, -LARGEST))


@kernel
def dense_weights(row: Row, top: float) -> tuple[float, float, float, float]:
    """What `blocks.mass` needs: the low end, the top raw logit, the rate; and that top's weight."""
    raw = top_raw(row)
    weight = math.exp(logit_of(row, raw) - top) if raw > -INF else 0.0
    low = max(row.low, least_significant(row, raw, row.divisor)) if weight > 0 else INF
    if weight > 0 and has_smoothing(row):
        low = raw_range(row, logit_of(row, raw) - significant_depth(row), INF)[0]
    return low, raw, LOG2_E / row.divisor, weight


@kernel
def weigh_list(row: Row, top: float) -> float:
    """Fill `row.weights`, and return their sum."""
    values, weights, total = row.values, row.weights, 0.0
    for index in range(row.size):
        weights[index] = math.exp(values[index] - top)
        total += weights[index]
    return total


@kernel
def sum_blocks(
    row: Row, start: int, stop: int, low: float, high: float, raw: float, rate: float
) -> float:
    if has_smoothing(row):
        return smoothed_sums.mass(row, start, stop, low, high, raw, rate)
    total, maxima = 0.0, row.maxima
    for block in range(start, stop if low <= high else start):
        if maxima[block] >= low:
            total += blocks.mass(block_of(row, block), low, high, raw, rate)
    return total


@kernel
def is_uncut(row: Row, raw: float) -> bool:
    """Whether the range holds every raw logit whose weight shows beside the top one, `raw`."""
    is_whole = row.low < least_significant(row, raw, row.divisor) and row.high == -row.lowest
    return is_whole and not has_smoothing(row)


@never_inlined
def total_mass(row: Row, top: float) -> float:
    """The sum of all weights. Leaves the list weighed."""
    low, raw, rate, weight = dense_weights(row, top)
    total = 0.0
    if weight > 0 and is_uncut(row, raw):
        maxima, least = row.maxima, -significant_depth(row) * row.divisor
        for block in range(row.blocks):
            if maxima[block] >= low:
                total += blocks.whole_mass(block_of(row, block), raw, rate, least)
        row.uncut_mass = 0.0 if row.size else total
    else:
        total = sum_blocks(row, 0, row.blocks, low, row.high, raw, rate)
    return weigh_list(row, top) + weight * total


@never_inlined
def input_mass(row: Row, source: int, storage: int, top: float) -> float:
    """The sum of the weights of a row as the caller stores it, with no mask."""
    total, least = 0.0, -significant_depth(row)
    for block in range(row.blocks):
        raw_logits = read_block(row, source, storage, block, row.spare)
        total += blocks.whole_mass(raw_logits, top, LOG2_E, least)
    return total


@kernel
def mass_between(row: Row, least: float, most: float, start: int, stop: int, top: float) -> float:
    """The weight of these blocks' logits in `[least, most]`. The list must be weighed."""
    lowest, raw, rate, weight = dense_weights(row, top)
    low, high = raw_range(row, least, most)
    total = weight * sum_blocks(row, start, stop, max(low, lowest), high, raw, rate)
    for index in range(row.size):
        if least <= row.values[index] <= most and start <= row.ids[index] // BLOCK < stop:
            total += row.weights[index]
    return total


@kernel
def count_between(
    row: Row, least: float, most: float, start: int, stop: int
) -> tuple[int, float, float]:
    """How many of these blocks' logits are in `[least, most]`, the lowest and the highest."""
    low, high = raw_range(row, least, most)
    count, lowest, highest, maxima = 0, INF, -INF, row.maxima
    for block in range(start, stop if low <= high else start):
        if maxima[block] >= low:
            found, block_lowest, block_highest = blocks.extent(block_of(row, block), low, high)
            count += found
            lowest, highest = min(lowest, block_lowest), max(highest, block_highest)
    if count:
        lowest, highest = logit_of(row, lowest), logit_of(row, highest)
    for index in range(row.size):
        value = row.values[index]
        if least <= value <= most and start <= row.ids[index] // BLOCK < stop:
            count, lowest, highest = count + 1, min(lowest, value), max(highest, value)
    return count, lowest, highest


@kernel
def count_from(row: Row, level: float) -> int:
    return count_between(row, level, INF, 0, row.blocks)[0]


@never_inlined
def moments(row: Row, top: float, with_squares: bool) -> tuple[float, float, float]:
    """The total weight, the expected `logit - top`, and if asked the sum of squared shares."""
    low, raw, rate, weight = dense_weights(row, top)
    total = by_gap = squares = 0.0
    if weight > 0:
        if has_smoothing(row):
            total, by_gap, squares = smoothed_sums.moments(row, low, raw, rate)
        elif is_uncut(row, raw) and not with_squares:
            maxima, least = row.maxima, -significant_depth(row) * row.divisor
            for block in range(row.blocks):
                if maxima[block] >= low:
                    pair = blocks.whole_moments(block_of(row, block), raw, rate, least)
                    total, by_gap = total + pair[0], by_gap + pair[1]
        else:
            for block in range(row.blocks):
                if row.maxima[block] >= low:
                    sums = blocks.moments(block_of(row, block), low, row.high, raw, rate)
                    total, by_gap, squares = total + sums[0], by_gap + sums[1], squares + sums[2]
        by_gap = weight * (by_gap / row.divisor + total * (logit_of(row, raw) - top))
        total, squares = weight * total, weight * weight * squares
    total += weigh_list(row, top)
    for index in range(row.size):
        by_gap += row.weights[index] * gap(row.values[index], top)
        squares += row.weights[index] * row.weights[index]
    return total, by_gap / total, squares / (total * total)


@kernel
def deviation(row: Row) -> float:
    """The standard deviation of the surviving logits."""
    count, lowest, top = count_between(row, -INF, INF, 0, row.blocks)
    # Squares are taken in units of the whole range, so that they cannot overflow.
    spread = -gap(lowest, top)
    if spread == 0:
        return 0.0
    unit = 1 / spread / row.divisor
    least = (
        1e-100 if has_smoothing(row) else 1e-200
    )  # Far enough down, `cubic_at` gives only a bound.
    if not least < unit < 1e200 or abs(top) > 1e6 * spread:  # The blocks' short cut would round.
        make_sparse(row)
    total = squares = 0.0
    if has_smoothing(row):
        total, squares = smoothed_sums.spread(row, top, spread, unit)
    else:
        for block in range(row.blocks):
            if row.maxima[block] >= row.low:
                sums = blocks.spread(block_of(row, block), row.low, row.high, unit, top / spread)
                total, squares = total + sums[0], squares + sums[1]
    for index in range(row.size):
        distance = gap(row.values[index], top) / spread
        total, squares = total + distance, squares + distance * distance
    mean = total / count
    return math.sqrt(max(squares / count - mean * mean, 0.0)) * spread
