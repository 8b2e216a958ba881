"""Stages that sharpen or flatten the whole distribution."""

import math
import sys
from typing import Annotated

import numpy as np

from logitsieve.chain import Context, Floats
from logitsieve.stages.base import KEEPS_TOP, Builtin, Traits, builtin
from logitsieve.stages.op import Kind, Op, Rule
from logitsieve.stages.parameters import Number
from logitsieve.stages.rank import Greedy
from logitsieve.stages.rowmath import LARGEST, affine, entropy, gaps, replaced, softmax, survivors

__all__ = ["DynamicTemperature", "Smoothing", "Temperature"]

LARGEST_TOP = 1e300
"""No temperature takes the top logit past this, where softmax has long since reached its limit."""
COLDEST = 1e-30
"""An entropy that rounds to 0 must not turn DynamicTemperature into a cut."""
LEAD, LEAST_LEAD = 2.0**-50, sys.float_info.min
"""An order-keeping Smoothing leaves the top logit ahead by this share of itself, and this much."""


@builtin
class Temperature(Builtin):
    """Divide the logits by `t`. At 0, keep only the top token.

    From Ackley, Hinton and Sejnowski, "A Learning Algorithm for Boltzmann Machines" (1985).

    Args:
        t: The temperature, at least 0. At 0, a tie for the top goes to the lowest id.

    Examples:
        >>> ls.probs([2.0, 1.0, 0.0], Temperature(0.5)).round(3)
        array([0.867, 0.117, 0.016])
    """

    t: Annotated[float, Number(0, usual=0.8)]

    _traits = KEEPS_TOP

    def apply(self, logits: Floats, context: Context) -> Floats:
        if self.t == 0:
            return Greedy().apply(logits, context)
        coldest = min(abs(float(logits.max())) / LARGEST_TOP, 1.0)
        return affine(logits, over=max(self.t, coldest))

    def lower(self) -> list[Op]:
        if self.t == 0:
            return Greedy().lower()
        return [] if self.t == 1 else [Op(Kind.SCALE, Rule.TEMPERATURE, self.t)]


@builtin
class DynamicTemperature(Builtin):
    """Use a temperature between `low` and `high` that rises with the entropy.

    If the n tokens left have entropy H, the temperature is
    `low + (high - low) * (H / ln n) ** exponent`. The rule is llama.cpp's "dynatemp".

    Args:
        low: The temperature when one token is all but certain, at least 0.
        high: The temperature when all tokens are equally likely, at least `low`.
        exponent: At least 0. A larger value keeps the temperature nearer to `low`.

    Examples:
        >>> ls.probs([2.0, 1.0, 0.0], DynamicTemperature(0.5, 1.5)).round(3)
        array([0.604, 0.273, 0.123])
    """

    low: Annotated[float, Number(0, usual=0.5)]
    high: Annotated[float, Number(0, usual=1.5)]
    exponent: Annotated[float, Number(0)] = 1.0

    _traits = KEEPS_TOP

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.high < self.low:
            raise ValueError(
                f"DynamicTemperature: high must be at least low ({self.low}), not {self.high}"
            )

    def _temperature(self, logits: Floats) -> float:
        x = survivors(logits)
        if len(x) == 1:
            return 1.0
        flatness = min(entropy(x, softmax(x)) / math.log(len(x)), 1.0)
        temperature = self.low + (self.high - self.low) * math.pow(flatness, self.exponent)
        return max(temperature, min(self.high, COLDEST))

    def apply(self, logits: Floats, context: Context) -> Floats:
        return Temperature(self._temperature(logits)).apply(logits, context)

    def note(self, logits: Floats, context: Context) -> str:
        return f"temperature {self._temperature(logits):.4g}"

    def lower(self) -> list[Op]:
        return [Op(Kind.SCALE, Rule.DYNAMIC, self.low, self.high, values=(self.exponent,))]


@builtin
class Smoothing(Builtin):
    """Draw the logits near the top closer together, and push the distant ones further down.

    With `d = logit - top`, where `top` is the largest logit left, each logit becomes
    `top - factor * (3 - curve) / 2 * d**2 + factor * (curve - 1) / 2 * d**3`. The rule is
    text-generation-webui's "quadratic sampling".

    A `curve` from 1 to 3 keeps the tokens' order. Logits very near the top can round to a tie with
    each other, but never with the top. Above 3, tokens a little under the top overtake it. Below 1,
    tokens far under the top overtake it, so put a cut such as `MinP` first.

    Args:
        factor: At least 0. A larger value sharpens the distribution, but 0 turns the stage off.
        curve: Any finite number. At 1 the curve is a parabola. A larger value is flatter near the
            top and steeper far from it.

    Examples:
        >>> ls.probs([2.0, 1.0, -1.0], Smoothing(0.3)).round(3)
        array([0.553, 0.41 , 0.037])
    """

    factor: Annotated[float, Number(0, usual=0.3)]
    curve: Annotated[float, Number()] = 1.0

    @property
    def _keeps_order(self) -> bool:
        return 1 <= self.curve <= 3

    def _own_traits(self) -> Traits:
        # A cube loses a gap of 1e-5 in rounding, so even a curve that keeps the order makes ties.
        return Traits(keeps_top=self._keeps_order, can_empty=False) if self.factor else KEEPS_TOP

    def apply(self, logits: Floats, context: Context) -> Floats:
        if self.factor == 0:
            return logits
        ids = np.flatnonzero(logits > -np.inf)
        top, d = float(logits.max()), gaps(logits[ids])
        square = affine(affine(d, times=self.factor), times=d)
        shape = affine(d, times=(self.curve - 1) / 2, plus=(self.curve - 3) / 2)
        x = affine(square, times=shape, plus=top)
        if self._keeps_order:  # Rounding must not hand a later Greedy to a lower id.
            behind = max(top - max(abs(top) * LEAD, LEAST_LEAD), -LARGEST)
            x = np.where(d < 0, np.minimum(x, behind), top)
        return replaced(logits, ids, x)

    def lower(self) -> list[Op]:
        return [Op(Kind.CURVE, Rule.SMOOTHING, self.factor, self.curve)] if self.factor else []
