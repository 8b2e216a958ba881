"""The formulas that give each token a new logit. Each is the twin of a stage's definition."""

import triton
import triton.language as tl
from triton.language import tensor

from logitsieve.backends.gpu.kernels.layout import Instruction
from logitsieve.backends.gpu.kernels.numbers import LARGEST, affine, double
from logitsieve.stages import feedback, scale
from logitsieve.stages.op import Rule

ADAPTIVE_P = tl.constexpr(int(Rule.ADAPTIVE_P))
SMOOTHING = tl.constexpr(int(Rule.SMOOTHING))
LEAD, LEAST_LEAD = tl.constexpr(scale.LEAD), tl.constexpr(scale.LEAST_LEAD)
PEAK, SHARPNESS, WIDTH = map(tl.constexpr, (feedback.PEAK, feedback.SHARPNESS, feedback.WIDTH))


@triton.jit
def curve(
    op: Instruction, gap: tensor, top: tensor, probability: tensor, state: tensor
) -> tuple[tensor, tensor]:
    """The new logits of tokens whose logits are `top + gap`, and whether the rule is known."""
    result, known = gap, tl.full((), 1, tl.int1)
    if op.rule == ADAPTIVE_P:
        u = tl.abs(probability - tl.maximum(0.0, tl.minimum(2 * op.a - state, 1.0))) / WIDTH
        result = -(u * SHARPNESS * u / (1 + u)) + PEAK
    elif op.rule == SMOOTHING:
        result = _smoothed(gap, top, op.a, op.b)
    else:
        known = ~known
    return result, known


@triton.jit
def _smoothed(d: tensor, top: tensor, factor: tensor, curve: tensor) -> tensor:
    zero = tl.zeros(d.shape, tl.float64)
    one = zero + 1
    square = affine(affine(d, zero + factor, one, zero, zero), d, one, zero, zero)
    shape = affine(d, zero + (curve - 1) / 2, one, zero + (curve - 3) / 2, one)
    result = affine(square, shape, one, zero + top, one)
    if (curve >= 1) & (curve <= 3):
        lead = tl.maximum(tl.abs(top) * double(LEAD), double(LEAST_LEAD))
        result = tl.where(d < 0, tl.minimum(result, tl.maximum(top - lead, double(-LARGEST))), top)
    return result
