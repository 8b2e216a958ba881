"""Cuts that keep every token above a level. Equal logits stay or go together."""

import math
from abc import abstractmethod
from dataclasses import KW_ONLY
from typing import Annotated

import numpy as np

from logitsieve.chain import Context, Floats
from logitsieve.stages.base import KEEPS_TOP, Builtin, builtin, keep_only
from logitsieve.stages.op import Kind, Op, Rule
from logitsieve.stages.parameters import Flag, MinKeep, Number
from logitsieve.stages.rowmath import gaps, ranking, softmax, survivors

__all__ = ["Epsilon", "MinP", "PLess", "TopA", "TopNSigma"]


class Threshold(Builtin):
    """The top token and its ties always stay. If under `min_keep` pass, the best that many do."""

    min_keep: int

    @abstractmethod
    def level(self, x: Floats, vocabulary: int) -> float:
        """The lowest logit to keep, relative to the largest of the survivors `x`."""

    def apply(self, logits: Floats, context: Context) -> Floats:
        x = survivors(logits)
        passed = gaps(x) >= min(self.level(x, len(logits)), 0.0)
        enough = passed.sum() >= self.min_keep
        return keep_only(logits, passed if enough else ranking(x)[: self.min_keep])

    def _floor(self, rule: Rule, a: float = 0.0) -> list[Op]:
        return [Op(Kind.FLOOR, rule, a, min_keep=self.min_keep)]


def log_or_minus_inf(ratio: float) -> float:
    return math.log(ratio) if ratio > 0 else -math.inf


@builtin
class MinP(Threshold):
    """Keep the tokens whose probability is at least `p` times the largest.

    From Nguyen et al., "Turning Up the Heat: Min-p Sampling for Creative and Coherent LLM Outputs",
    arXiv 2407.01082.

    Args:
        p: The share of the largest probability, in [0, 1]. At 0, every token is kept.
        min_keep: If fewer than this many tokens pass, keep this many of the likeliest. At least 1.

    Examples:
        >>> ls.probs([4.0, 3.0, 2.0, 1.0], MinP(0.2)).round(3)
        array([0.731, 0.269, 0.   , 0.   ])
    """

    p: Annotated[float, Number(0, 1, usual=0.05)]
    _: KW_ONLY
    min_keep: MinKeep = 1

    _traits = KEEPS_TOP

    def level(self, x: Floats, vocabulary: int) -> float:
        return log_or_minus_inf(self.p)

    def lower(self) -> list[Op]:
        return self._floor(Rule.MIN_P, self.p) if self.p else []


@builtin
class TopA(Threshold):
    """Keep the tokens whose probability is at least `a` times the square of the largest.

    The top token, and any that tie with it, are always kept. From the RWKV project.

    Args:
        a: The factor, at least 0. At 0, every token is kept.
        min_keep: If fewer than this many tokens pass, keep this many of the likeliest. At least 1.

    Examples:
        >>> ls.probs([4.0, 3.0, 2.0, 1.0], TopA(0.2)).round(3)
        array([0.665, 0.245, 0.09 , 0.   ])
    """

    a: Annotated[float, Number(0, usual=0.2)]
    _: KW_ONLY
    min_keep: MinKeep = 1

    _traits = KEEPS_TOP

    def level(self, x: Floats, vocabulary: int) -> float:
        return log_or_minus_inf(self.a * softmax(x).max())

    def lower(self) -> list[Op]:
        return self._floor(Rule.TOP_A, self.a) if self.a else []


@builtin
class Epsilon(Threshold):
    """Keep the tokens whose probability is at least `e`.

    The top token, and any that tie with it, are always kept. From Hewitt et al., "Truncation
    Sampling as Language Model Desmoothing", arXiv 2210.15191.

    Args:
        e: The lowest probability to keep, in [0, 1].
        min_keep: If fewer than this many tokens pass, keep this many of the likeliest. At least 1.

    Examples:
        >>> ls.probs([4.0, 3.0, 2.0, 1.0], Epsilon(0.1)).round(3)
        array([0.731, 0.269, 0.   , 0.   ])
    """

    e: Annotated[float, Number(0, 1, usual=0.0003)]
    _: KW_ONLY
    min_keep: MinKeep = 1

    _traits = KEEPS_TOP

    def level(self, x: Floats, vocabulary: int) -> float:
        return log_or_minus_inf(self.e / softmax(x).max())

    def lower(self) -> list[Op]:
        return self._floor(Rule.EPSILON, self.e) if self.e else []


@builtin
class TopNSigma(Threshold):
    """Keep the logits within `n` standard deviations of the largest.

    The deviation is taken over the tokens that are left, dividing by their number. From Tang et
    al., "Top-n-sigma: Not All Logits Are You Need", arXiv 2411.07641.

    Args:
        n: At least 0. At 0, only the top token and any that tie with it pass.
        min_keep: If fewer than this many tokens pass, keep this many of the likeliest. At least 1.

    Examples:
        >>> ls.probs([4.0, 3.0, 2.0, 1.0], TopNSigma(1.0)).round(3)
        array([0.731, 0.269, 0.   , 0.   ])
    """

    n: Annotated[float, Number(0, usual=1.0)]
    _: KW_ONLY
    min_keep: MinKeep = 1

    _traits = KEEPS_TOP

    def level(self, x: Floats, vocabulary: int) -> float:
        below = gaps(x)
        spread = -float(below.min())  # Squares are taken in units of this, so they stay in range.
        return -self.n * float(np.std(below / spread)) * spread if spread else 0.0

    def lower(self) -> list[Op]:
        return self._floor(Rule.TOP_N_SIGMA, self.n)


@builtin
class PLess(Threshold):
    """Keep the tokens whose probability is at least L, the sum of all squared probabilities.

    From Tan et al., "p-less Sampling: A Robust Hyperparameter-Free Approach for LLM Decoding",
    arXiv 2509.23234.

    Args:
        norm: If True, lower the threshold to `(V * L - 1) / (V - 1)`, for a vocabulary of size V.
        min_keep: If fewer than this many tokens pass, keep this many of the likeliest. At least 1.

    Examples:
        >>> ls.probs([2.0, 1.9, 1.0, 0.0], PLess()).round(3)
        array([0.525, 0.475, 0.   , 0.   ])
    """

    _: KW_ONLY
    norm: Flag = False
    min_keep: MinKeep = 1

    _traits = KEEPS_TOP

    def level(self, x: Floats, vocabulary: int) -> float:
        p = softmax(x)
        least = float(np.sum(p * p))
        if self.norm and vocabulary > 1:
            least = (vocabulary * least - 1) / (vocabulary - 1)
        return log_or_minus_inf(least / p.max())

    def lower(self) -> list[Op]:
        return self._floor(Rule.P_LESS, float(self.norm))
