"""The reference's arithmetic for one logit, which gives the same float64 to the bit."""

import math

from logitsieve.backends.cpu.build.functions import kernel
from logitsieve.backends.cpu.constants import (
    EDGE,
    LARGEST,
    LEAD,
    LEAST_LEAD,
    MOST_EXCESS,
    SHRINK,
    SQUEEZE,
)


@kernel
def affine(x: float, times: float, over: float, plus: float, repeats: float) -> float:
    """`rowmath.affine`, for one finite logit."""
    result, edge = x * times / over + plus * repeats, max(abs(x), EDGE)
    if abs(result) <= edge:
        return result
    small = x * SHRINK * (times * SHRINK / over) + plus * SHRINK * (repeats * SHRINK)
    excess = math.log(abs(small) / (edge * SHRINK * SHRINK))
    if excess > 0:
        return math.copysign(edge + (LARGEST - edge) * SQUEEZE * min(excess, MOST_EXCESS), small)
    return small / SHRINK / SHRINK


@kernel
def gap(value: float, top: float) -> float:
    """`rowmath.gaps`, for one finite logit."""
    return max(value - top, -LARGEST)


@kernel
def smoothed(value: float, top: float, factor: float, curve: float) -> float:
    """`Smoothing.apply`, for one finite logit."""
    d, cubic, quadratic = gap(value, top), (curve - 1) / 2, (curve - 3) / 2
    square, shape = d * factor * d, d * cubic + quadratic
    result = square * shape + top
    if not abs(square) + abs(shape) + abs(result) <= EDGE:
        square = affine(affine(d, factor, 1.0, 0.0, 0.0), d, 1.0, 0.0, 0.0)
        result = affine(square, affine(d, cubic, 1.0, quadratic, 1.0), 1.0, top, 1.0)
    if 1 <= curve <= 3:
        behind = max(top - max(abs(top) * LEAD, LEAST_LEAD), -LARGEST)
        return min(result, behind) if d < 0 else top
    return result
