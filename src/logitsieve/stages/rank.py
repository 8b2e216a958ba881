"""Cuts that go by a token's rank. Equal logits rank by lower id."""

from dataclasses import KW_ONLY
from typing import Annotated

import numpy as np

from logitsieve.chain import Context, Floats
from logitsieve.stages.base import KEEPS_TOP, MOVES_TOP, Builtin, Selection, Truncation, builtin
from logitsieve.stages.op import Kind, Op, Rule
from logitsieve.stages.parameters import Count, Exempt, Flag, MinKeep, Number, Ties
from logitsieve.stages.rowmath import ranking, shortest_prefix, softmax

__all__ = ["XTC", "Greedy", "TailFree", "TopK", "TopP"]

FLAT_CURVE = 1e-6
"""TailFree treats a curve whose second differences sum to no more than this as straight."""


@builtin
class Greedy(Truncation):
    """Keep only the top token, the lowest id among equals.

    Examples:
        >>> ls.probs([1.0, 3.0, 3.0], Greedy())
        array([0., 1., 0.])
    """

    _traits = KEEPS_TOP

    def keeps(self, x: Floats, context: Context) -> Selection:
        return np.array([np.argmax(x)])

    def lower(self) -> list[Op]:
        return [Op(Kind.PREFIX, Rule.TOP_K, k=1)]


@builtin
class TopK(Truncation):
    """Keep the `k` likeliest tokens.

    From Fan et al., "Hierarchical Neural Story Generation", arXiv 1805.04833.

    Args:
        k: How many tokens to keep, at least 1.
        min_keep: The fewest tokens to keep, at least 1. It replaces `k` if it is larger.
        ties: If logits tie at the cut, "split" prefers the lower ids, and "keep" keeps them all, as
            transformers does.

    Examples:
        >>> ls.probs([2.0, 1.0, 1.0, 0.0], TopK(2)).round(3)
        array([0.731, 0.269, 0.   , 0.   ])
    """

    k: Annotated[int, Count(1, usual=40)]
    _: KW_ONLY
    min_keep: MinKeep = 1
    ties: Ties = "split"

    _traits = KEEPS_TOP

    def keeps(self, x: Floats, context: Context) -> Selection:
        return shortest_prefix(-x, count=max(self.k, self.min_keep), keep_ties=self.ties == "keep")

    def lower(self) -> list[Op]:
        keep_ties = self.ties == "keep"
        return [Op(Kind.PREFIX, Rule.TOP_K, k=self.k, min_keep=self.min_keep, keep_ties=keep_ties)]


@builtin
class TopP(Truncation):
    """Keep the fewest likeliest tokens whose probabilities sum to at least `p`.

    From Holtzman et al., "The Curious Case of Neural Text Degeneration", arXiv 1904.09751.

    Args:
        p: The probability mass to keep, in [0, 1]. At 1, every token is kept.
        min_keep: The fewest tokens to keep, at least 1.
        ties: If logits tie at the cut, "split" prefers the lower ids, and "keep" keeps them all.
        strict: If True, the sum must exceed `p`, as in SGLang.

    Examples:
        >>> ls.probs([4.0, 3.0, 2.0, 1.0, 0.0], TopP(0.8)).round(3)
        array([0.731, 0.269, 0.   , 0.   , 0.   ])
    """

    p: Annotated[float, Number(0, 1, usual=0.95)]
    _: KW_ONLY
    min_keep: MinKeep = 1
    ties: Ties = "split"
    strict: Flag = False

    _traits = KEEPS_TOP

    def keeps(self, x: Floats, context: Context) -> Selection:
        return shortest_prefix(
            -x,
            mass=self.p,
            logits=x,
            count=self.min_keep,
            strict=self.strict,
            keep_ties=self.ties == "keep",
        )

    def lower(self) -> list[Op]:
        op = Op(Kind.PREFIX, Rule.TOP_P, self.p, min_keep=self.min_keep, strict=self.strict)
        return [] if self.p == 1 else [op._replace(keep_ties=self.ties == "keep")]


@builtin
class TailFree(Truncation):
    """Cut where the curve of sorted probabilities has done the share `z` of its bending.

    Each rank is weighted by the absolute second difference of the sorted probabilities. The tokens
    kept are those before the first rank at which the running share of that weight exceeds `z`.
    Equal logits rank by lower id. This is llama.cpp's 2024 form of Trenton Bricken's "Tail Free
    Sampling" (2019); some ports keep one token more.

    Args:
        z: The share of the total weight, in [0, 1]. At 1, every token is kept.
        min_keep: The fewest tokens to keep, at least 1.

    Examples:
        >>> ls.probs([4.0, 3.0, 2.0, 1.0, 0.0], TailFree(0.95)).round(3)
        array([0.731, 0.269, 0.   , 0.   , 0.   ])
    """

    z: Annotated[float, Number(0, 1, usual=0.95)]
    _: KW_ONLY
    min_keep: MinKeep = 1

    _traits = KEEPS_TOP

    def keeps(self, x: Floats, context: Context) -> Selection:
        order = ranking(x)
        if len(x) <= 2 or self.z == 1:
            return order
        curvatures = np.abs(np.diff(softmax(x)[order], n=2))
        running = np.cumsum(
            curvatures if curvatures.sum() > FLAT_CURVE else np.ones_like(curvatures)
        )
        count = max(int(np.searchsorted(running / running[-1], self.z, "right")), self.min_keep)
        return order[:count] if count < len(curvatures) else order

    def lower(self) -> list[Op]:
        return (
            [] if self.z == 1 else [Op(Kind.PREFIX, Rule.TAIL_FREE, self.z, min_keep=self.min_keep)]
        )


@builtin
class XTC(Builtin):
    """Exclude top choices: of the tokens with probability >= `threshold`, keep only the last.

    The last is the least likely of them. Tokens below the threshold are all kept. The rule is
    llama.cpp's.

    Args:
        threshold: The probability that makes a token a top choice, in [0, 1].
        probability: The chance that the stage acts at a step, in [0, 1]. The seed decides when.
        min_keep: At least 1. The stage does nothing if it would leave fewer tokens than this.
            Tokens that only `exempt` saves do not count.
        ties: If several top choices tie for last, "split" keeps the highest id, and "keep" keeps
            them all, as mlx-lm does.
        strict: If True, a top choice must be above the threshold, as in mlx-lm.
        exempt: Token ids that are never removed.

    Examples:
        >>> ls.probs([2.0, 1.5, 1.0, -1.0], XTC(0.2)).round(3)
        array([0.   , 0.592, 0.359, 0.049])
    """

    threshold: Annotated[float, Number(0, 1, usual=0.1)]
    probability: Annotated[float, Number(0, 1, usual=0.5)] = 1.0
    _: KW_ONLY
    min_keep: MinKeep = 1
    ties: Ties = "split"
    strict: Flag = False
    exempt: Exempt = ()

    _traits = MOVES_TOP
    _added_later = ("ties",)
    _has_gate = True

    def apply(self, logits: Floats, context: Context) -> Floats:
        """What happens when its random gate is open. The backend draws that."""
        alive = logits > -np.inf
        p = softmax(logits)
        group = np.flatnonzero(alive & (p > self.threshold if self.strict else p >= self.threshold))
        removed = group[ranking(logits[group])[:-1]]
        if self.ties == "keep":
            removed = removed[logits[removed] > logits[group].min(initial=np.inf)]
        result = logits.copy()
        if alive.sum() - len(removed) >= self.min_keep:
            result[np.setdiff1d(removed, list(self.exempt))] = -np.inf
        return result

    def lower(self) -> list[Op]:
        op = Op(Kind.CEILING, Rule.XTC, self.threshold, min_keep=self.min_keep, strict=self.strict)
        op = op._replace(keep_ties=self.ties == "keep")
        return [op._replace(chance=self.probability, sequences=self._sequences(self.exempt))]
