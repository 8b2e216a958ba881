"""The formulas that give each token a new logit. Each is the twin of a stage's definition.

A formula is written as if for one token, whose logit is `top + gap`. It is run on vectors: of raw
logits for dense tokens, and of float64 for the sparse list. `a` and `b` are the op's numbers.
"""

from typing import NamedTuple

from logitsieve.backends.cpu.build.vectors import Vector
from logitsieve.backends.cpu.constants import PEAK, SHARPNESS, WIDTH, Rule


class CurveInput(NamedTuple):
    gap: Vector
    top: Vector
    probability: Vector


def adaptive_p(token: CurveInput, a: Vector, b: Vector, state: Vector) -> Vector:
    aim = (2 * a - state).min(1.0).max(0.0)
    u = abs(token.probability - aim) / WIDTH
    return PEAK - SHARPNESS * u * u / (1 + u)


CURVES = {Rule.ADAPTIVE_P: adaptive_p}
