"""The twins of `blocks.mass` and its like for a smoothed row, where a cubic stands for `x - top`.

Each takes the cubic as its last four numbers, which come from `row.cubic_at`.
"""

from typing import Any

from numba import float64

from logitsieve.backends.cpu.build.vectors import DOUBLE, SINGLE, Block, Vector, on_block
from logitsieve.backends.cpu.kernels.blocks import Gap, sum_mass, sum_moments, sum_spread, write


def _cubic(top: Vector, scale: Vector, a: Vector, b: Vector, c: Vector) -> Gap:
    def gap(x: Vector) -> Vector:
        v = (x - top) * scale
        # Kept finite, so that the top raw logit's gap is 0 and not NaN.
        first, second = (a.min(1e38), b.max(-1e38)) if x.element == SINGLE else (a, b)
        return v * v.times_plus(v.times_plus(c, second), first)

    return gap


def _weighable(gap: Gap, rate: Vector) -> Gap:
    """Far down a Smoothing, logits round so coarsely that a range cannot bound the weights."""
    least = rate.like(-120.0) / rate
    return lambda x: gap(x).max(least)


@on_block(float64)
def mass(
    block: Block, low: Vector, high: Vector, top: Vector, rate: Vector,
    scale: Vector, a: Vector, b: Vector, c: Vector,
) -> Any:  # fmt: skip
    return sum_mass(block, low, high, _weighable(_cubic(top, scale, a, b, c), rate), rate)


@on_block(float64, float64, float64)
def moments(
    block: Block, low: Vector, high: Vector, top: Vector, rate: Vector,
    scale: Vector, a: Vector, b: Vector, c: Vector,
) -> Any:  # fmt: skip
    return sum_moments(block, low, high, _weighable(_cubic(top, scale, a, b, c), rate), rate)


@on_block(float64, float64)
def spread(
    block: Block, low: Vector, high: Vector, top: Vector, unit: Vector, origin: Vector,
    scale: Vector, a: Vector, b: Vector, c: Vector,
) -> Any:  # fmt: skip
    gap = _cubic(top, scale, a, b, c)
    return sum_spread(block, low, high, lambda x: gap(x) * unit - origin)


@on_block(float64, float64)
def write_shifted(
    block: Block, out: Block, low: Vector, high: Vector, top: Vector, rate: Vector, shift: Vector,
    scale: Vector, a: Vector, b: Vector, c: Vector,
) -> Any:  # fmt: skip
    gap = _cubic(top, scale, a, b, c)
    return write(block, out, low, high, lambda x, _: gap(x.to(DOUBLE)).times_plus(rate, shift))
