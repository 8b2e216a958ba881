"""Cuts that go by the entropy of the survivors."""

import math
from dataclasses import KW_ONLY
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from logitsieve.chain import Context, Floats
from logitsieve.stages.base import KEEPS_TOP, MOVES_TOP, Selection, Truncation, builtin
from logitsieve.stages.op import Kind, Op, Rule
from logitsieve.stages.parameters import Count, Flag, MinKeep, Number, Ties
from logitsieve.stages.rowmath import (
    entropy,
    gaps,
    log_softmax,
    mean_gap,
    ranking,
    shortest_prefix,
    softmax,
)
from logitsieve.stages.threshold import Threshold, log_or_minus_inf

__all__ = ["Eta", "TopH", "Typical"]


@builtin
class Typical(Truncation):
    """Keep the tokens whose surprise is nearest the entropy, until they hold `mass`.

    A token's surprise is `-log p`. The likeliest token can be removed. From Meister et al.,
    "Locally Typical Sampling", arXiv 2202.00666.

    Args:
        mass: The probability mass to keep, in [0, 1].
        top_k: If given, first keep this many of the most typical tokens, at least 1. `mass` is then
            a share of their probability, and they are not ranked again.
        min_keep: The fewest tokens to keep, at least 1. It cannot undo the cut made by `top_k`.
        ties: If tokens at either cut are equally typical, "split" prefers the lower ids, and "keep"
            keeps them all, as transformers does.
        strict: If True, the tokens kept must hold more than `mass`, as in llama.cpp.

    Examples:
        >>> ls.probs([4.0, 3.0, 2.0, 1.0, 0.0], Typical(0.2))
        array([0., 1., 0., 0., 0.])
    """

    mass: Annotated[float, Number(0, 1, usual=0.95)]
    top_k: Annotated[int | None, Count(1, optional=True)] = None
    _: KW_ONLY
    min_keep: MinKeep = 1
    ties: Ties = "split"
    strict: Flag = False

    _traits = MOVES_TOP

    def keeps(self, x: Floats, context: Context) -> Selection:
        # |-log p - H| equals |x - E[x]|, which stays accurate at any temperature.
        distance = np.abs(gaps(x) - mean_gap(x, softmax(x)))
        pool = np.arange(len(x)) if self.top_k is None else self._most_typical(distance, self.top_k)
        chosen = shortest_prefix(
            distance[pool],
            mass=self.mass,
            logits=x[pool],
            count=self.min_keep,
            strict=self.strict,
            keep_ties=self.ties == "keep",
        )
        return pool[chosen]

    def _most_typical(self, distance: Floats, count: int) -> NDArray[np.intp]:
        return shortest_prefix(distance, count=count, keep_ties=self.ties == "keep")

    def lower(self) -> list[Op]:
        if self.mass == 1 and self.top_k is None:
            return []
        op = Op(Kind.PREFIX, Rule.TYPICAL, self.mass, k=self.top_k or 0, min_keep=self.min_keep)
        return [op._replace(keep_ties=self.ties == "keep", strict=self.strict)]


@builtin
class Eta(Threshold):
    """Keep the tokens whose probability is at least `min(e, sqrt(e) * exp(-entropy))`.

    The entropy is in nats. From Hewitt et al., "Truncation Sampling as Language Model Desmoothing",
    arXiv 2210.15191.

    Args:
        e: The highest that the threshold can be, in [0, 1]. At 0, every token is kept.
        min_keep: If fewer than this many tokens pass, keep this many of the likeliest. At least 1.

    Examples:
        >>> ls.probs([4.0, 3.0, 2.0, 1.0], Eta(0.05)).round(3)
        array([0.665, 0.245, 0.09 , 0.   ])
    """

    e: Annotated[float, Number(0, 1, usual=0.0003)]
    _: KW_ONLY
    min_keep: MinKeep = 1

    _traits = KEEPS_TOP

    def level(self, x: Floats, vocabulary: int) -> float:
        p = softmax(x)
        least = min(self.e, math.sqrt(self.e) * math.exp(-entropy(x, p)))
        return log_or_minus_inf(least / p.max())

    def lower(self) -> list[Op]:
        return self._floor(Rule.ETA, self.e) if self.e else []


@builtin
class TopH(Truncation):
    """Of the best `candidates`, keep the most whose `-p log p` sum to at most `h` of the total.

    Tokens are taken from the likeliest down, and equal logits rank by lower id. This is
    transformers' rule. The paper bounds the entropy of the renormalised prefix instead: Baghaei
    Potraghloo et al., "Top-H Decoding", arXiv 2509.02510.

    Args:
        h: The share of the candidates' entropy to keep, in (0, 1].
        candidates: How many tokens to consider, at least 1. Their probabilities are renormalised.
        min_keep: The fewest tokens to keep, at least 1. It may exceed `candidates`.

    Examples:
        >>> ls.probs([4.0, 3.0, 2.0, 1.0], TopH(0.7)).round(3)
        array([0.731, 0.269, 0.   , 0.   ])
    """

    h: Annotated[float, Number(0, 1, above_low=True, usual=0.4)]
    candidates: Annotated[int, Count(1)] = 100
    _: KW_ONLY
    min_keep: MinKeep = 1

    _traits = KEEPS_TOP

    def keeps(self, x: Floats, context: Context) -> Selection:
        order = ranking(x)
        best = x[order[: self.candidates]]
        running = np.cumsum(-softmax(best) * log_softmax(best))
        # One certain token has no entropy to share out; only h = 1 then keeps the others.
        share = running / running[-1] if running[-1] > 0 else np.ones_like(running)
        return order[: max(int(np.sum(share <= self.h)), self.min_keep)]

    def lower(self) -> list[Op]:
        return [Op(Kind.PREFIX, Rule.TOP_H, self.h, k=self.candidates, min_keep=self.min_keep)]
