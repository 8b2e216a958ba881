"""The proof: what is certain after each stage, for all logits with one maximum and any history.

A stage with no traits leaves nothing certain, so a new stage can make a verdict "unknown", but
never wrong. The rules here add what follows from a known stage's parameters.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from logitsieve.chain import Stage
from logitsieve.stages.base import is_builtin, traits_of
from logitsieve.stages.edit import Allow, Ban, Guidance, LogitBias
from logitsieve.stages.entropy import Eta, TopH, Typical
from logitsieve.stages.feedback import Mirostat
from logitsieve.stages.history import (
    DRY,
    FrequencyPenalty,
    NoRepeatNGram,
    PresencePenalty,
    RepetitionPenalty,
)
from logitsieve.stages.rank import XTC, Greedy, TailFree, TopK, TopP
from logitsieve.stages.scale import DynamicTemperature, Smoothing, Temperature
from logitsieve.stages.threshold import Epsilon, MinP, PLess, TopA, TopNSigma
from logitsieve.support.limits import MAX_VOCABULARY

BLURRING = 1e6
"""Past this temperature, unequal logits can round to equal probabilities."""


@dataclass(frozen=True)
class Bounds:
    leads: bool = True
    """The model's top token survives, and is ahead of all others."""
    most: int = MAX_VOCABULARY
    """No more tokens survive. So the largest probability is at least 1 / most."""
    by_chance: bool = False
    """A random gate, or a tie that a stage made, may have decided which tokens survive."""
    may_fail: bool = False
    """The last token may have been removed."""
    heat: float = 1.0
    """The logits have been divided by no more than this."""

    @property
    def is_argmax(self) -> bool:
        return self.leads and self.most == 1 and not self.may_fail

    @property
    def is_deterministic(self) -> bool:
        return self.most == 1 and not self.by_chance


def carry(stages: Iterable[Stage], ties: bool = True) -> list[Bounds]:
    """The bounds before the first stage and after each. Without `ties`, no two logits are equal."""
    trail = [Bounds()]
    for stage in stages:
        trail.append(_after(stage, trail[-1], ties))
    return trail


def is_neutral(stage: Stage) -> bool:
    """Whether its parameters make it do nothing."""
    if not is_builtin(stage):
        return False
    match stage:
        case FrequencyPenalty() | PresencePenalty() | DRY() | NoRepeatNGram() if stage.window == 0:
            return True
        case RepetitionPenalty(window=0, decay=0) | Smoothing(0):
            return True
        case RepetitionPenalty(1) | FrequencyPenalty(0) | PresencePenalty(0):
            return True
        case DRY(0) | Ban(()) | Ban(until=0) | XTC(probability=0) | DynamicTemperature(1, 1):
            return True
        case Temperature(1) | TopP(1) | Typical(1, None) | TailFree(1):
            return True
        case MinP(0) | TopA(0) | Epsilon(0) | Eta(0):
            return True
        case LogitBias(bias):
            return not any(bias.values())
    return isinstance(stage, XTC) and stage.threshold > 0.5  # Two tokens cannot both reach it.


def _after(stage: Stage, before: Bounds, ties: bool) -> Bounds:
    if is_neutral(stage):
        return before
    traits = traits_of(stage)
    # A stage that keeps the top token ahead can tie only others, and one token ties with none.
    if traits.can_tie and (traits.can_empty or (before.most > 1 and not traits.keeps_top)):
        before = replace(before, by_chance=True)
    if traits.can_empty:
        most = min(before.most, len(list(stage.ids))) if type(stage) is Allow else before.most
        may_fail = before.may_fail or before.most == 1
        return replace(before, leads=False, most=most, may_fail=may_fail)
    if before.most == 1:
        return before
    sharp = before.heat < BLURRING and (before.leads or not ties)
    most = max(_most_kept(stage, before.most, sharp), getattr(stage, "min_keep", 1))
    spared = _spares_top(stage, before, sharp)
    only_the_top = most == 1 and spared and before.leads
    if ties and getattr(stage, "ties", "") == "keep" and not only_the_top:
        most = before.most  # Any number of tokens can tie with the last one kept.
    heat = before.heat * getattr(stage, "t", getattr(stage, "high", 1.0))
    if isinstance(stage, Smoothing):  # It squares the gaps, so small ones vanish in rounding.
        heat = math.inf
    tossed = isinstance(stage, XTC) and stage.probability < 1 and not spared
    return Bounds(
        before.leads and spared,
        min(most, before.most),
        before.by_chance or tossed,
        before.may_fail,
        heat,
    )


def _spares_top(stage: Stage, before: Bounds, sharp: bool) -> bool:
    n = before.most
    match stage:
        case Typical(mass, top_k):
            # Of two tokens the likelier is the more typical, and no others hold 1 - 1/n together.
            if (n == 2 and sharp) or ((top_k or n) >= n and stage.min_keep >= n):
                return True
            return (top_k or n) >= n and mass > 1 - 1 / n
        case XTC(threshold):
            return stage.min_keep >= n or (threshold == 0.5 and (sharp or stage.strict))
        case Guidance(scale):
            return scale == 1
    return traits_of(stage).keeps_top


def _enough_of(n: int, mass: float, strict: bool) -> int:
    """The best j of n tokens hold at least j / n."""
    j = max(math.floor(mass * n) - 1, 1)
    while j < n and (j / n <= mass if strict else j / n < mass):
        j += 1
    return j


def _most_kept(stage: Stage, n: int, sharp: bool) -> int:
    """How many of at most n tokens it can keep. If `sharp`, one is likelier than the rest."""
    match stage:
        case Greedy() | Temperature(0) | DynamicTemperature(0, 0):
            return 1
        case TopK(k):
            return k
        case TopP(p):
            return _enough_of(n, p, stage.strict)
        case TopH(h, candidates):
            # The second token's term is the largest after the first, of n - 1.
            n = min(n, candidates)
            return n if h == 1 else 1 if n <= 2 or h < 1 / (n - 1) else n - 1
        case Typical(mass, top_k):
            if mass == 0 and not stage.strict:
                return 1
            return 1 if n == 2 and sharp and mass <= 0.5 else top_k or n
        case XTC(0, 1) if stage.min_keep == 1 and not stage.strict:
            return 1 + len(list(stage.exempt))
        case Mirostat(tau, eta, 2) if tau == 0 or (eta == 0 and tau < 0.5):
            return 1  # Its mu never rises to 1 bit, which a second token would need.
    return _most_above_threshold(stage, n) if sharp else n


def _most_above_threshold(stage: Stage, n: int) -> int:
    match stage:
        case MinP(1) | TopNSigma(0):
            return 1
        case Epsilon(e):
            return (
                max(math.ceil(min(1 / e, n + 1)) - 1, 1) if e >= 0.5 else math.floor(min(1 / e, n))
            )
        case TopA(a) if a >= n:
            return 1
        case TopNSigma(sigmas) if sigmas < 2:
            return n - 1  # The deviation is at most half the range, so the lowest goes.
        case PLess(norm=False):
            return n - 1
    return n
