"""Arithmetic that the kernels share. `affine` and `gaps` follow stages/rowmath.py."""

import math

import triton
import triton.language as tl
from triton.language import tensor

from logitsieve.stages import rowmath

EXACT = {"enable_fp_fusion": False}
"""For every launch. A fused multiply-add would round two spellings of one value apart."""

INF = tl.constexpr(math.inf)
_LOWEST_FLOAT32 = tl.constexpr(-(2.0**128) + 2.0**104)
LN2, LOG2E = tl.constexpr(math.log(2)), tl.constexpr(1 / math.log(2))
LARGEST, EDGE, SQUEEZE, MOST_EXCESS, SHRINK = map(
    tl.constexpr,
    (rowmath.LARGEST, rowmath.EDGE, rowmath.SQUEEZE, rowmath.MOST_EXCESS, rowmath.SHRINK),
)


@triton.jit
def double(value: tl.constexpr) -> tensor:
    """A bare literal would be rounded to float32 wherever it is assigned or passed on."""
    return tl.full((), value, tl.float64)


@triton.jit
def truth(condition: tensor) -> tensor:
    """For a scalar comparison that joins a mask, which the interpreter would spread as a number."""
    return tl.where(condition, True, False)


@triton.jit
def store_logprobs(at: tensor, logprobs: tensor, live: tensor) -> None:
    """A token that is kept stays finite, however unlikely."""
    if at.dtype.element_ty == tl.float32:
        held = tl.maximum(logprobs, double(_LOWEST_FLOAT32))
        logprobs = tl.where(logprobs > -INF, held, -INF)
    tl.store(at, logprobs, live)


@triton.jit
def gaps(x: tensor, top: tensor, scale: tensor) -> tensor:
    """Each logit less the top one, finite even for a token that is gone."""
    return tl.maximum((x - top) * scale, double(-LARGEST))


@triton.jit
def weights(gap: tensor, logits: tensor) -> tensor:
    """`exp(gap)` in float64, as precise as the type of `logits` calls for.

    Most cards are slow at float64, so float32 does the fraction, and only the range is kept.
    """
    if logits.dtype.element_ty == tl.float64:
        result = tl.exp(gap)
    else:
        power = tl.maximum(gap * LOG2E, -1023.0)
        whole = power.to(tl.int32)
        fraction = tl.exp2((power - whole.to(tl.float64)).to(tl.float32))
        result = fraction * ((whole + 1023).to(tl.int64) << 52).to(tl.float64, bitcast=True)
    return result


@triton.jit
def affine(x: tensor, times: tensor, over: tensor, plus: tensor, repeats: tensor) -> tensor:
    """`x * times / over + plus * repeats` without overflow. A removed token stays removed."""
    result = x * times / over + plus * repeats
    removed = (x == -INF) | (plus == -INF)
    edge = tl.maximum(tl.abs(x), double(EDGE))
    overflowed = ~(removed | (tl.abs(result) <= edge))
    if tl.max(overflowed.to(tl.int32)) > 0:
        shrink = double(SHRINK)
        small = x * shrink * (times * shrink / over) + plus * shrink * (repeats * shrink)
        excess = tl.minimum(tl.log(tl.abs(small) / (edge * shrink * shrink)), MOST_EXCESS)
        squeezed = edge + (double(LARGEST) - edge) * SQUEEZE * excess
        squeezed = tl.where(small < 0, -squeezed, squeezed)
        rescued = tl.where(excess > 0, squeezed, small / shrink / shrink)
        result = tl.where(overflowed, rescued, result)
    return tl.where(removed, -INF, result)
