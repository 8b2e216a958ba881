"""The formulas that give each token a new logit. Each is the twin of a stage's definition."""

import triton
import triton.language as tl
from triton.language import tensor

from logitsieve.backends.gpu.kernels.layout import Instruction
from logitsieve.stages import feedback
from logitsieve.stages.op import Rule

ADAPTIVE_P = tl.constexpr(int(Rule.ADAPTIVE_P))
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
    else:
        known = ~known
    return result, known
