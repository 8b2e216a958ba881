"""Stages that steer by the tokens they have already produced."""

import math
from typing import Annotated

import numpy as np

from logitsieve.chain import Context, Floats
from logitsieve.stages.base import KEEPS_TOP, MOVES_TOP, Feedback, builtin, keep_only
from logitsieve.stages.op import Kind, Op, Rule
from logitsieve.stages.parameters import Count, Number
from logitsieve.stages.rowmath import LARGEST, log_softmax, ranking, softmax, survivors

__all__ = ["AdaptiveP", "Mirostat"]

ZIPF_SAMPLE = 100
"""How many of the best tokens Mirostat 1 fits its power law to."""
STEEPEST_DROP = 1e300
"""Drops between logits are capped here so that their sum is finite."""

PEAK, SHARPNESS, WIDTH = 5.0, 10.0, 0.3
"""The shape of AdaptiveP's bump."""


@builtin
class Mirostat(Feedback):
    """Cut so that the mean surprise of the text stays near `tau` bits.

    The stage's state is a limit on surprise, mu, which starts at `2 * tau`. After a token whose
    surprise after the cut is s, mu falls by `eta * (s - tau)`. The top token is always kept. From
    Basu et al., "Mirostat: A Neural Text Decoding Algorithm that Directly Controls Perplexity",
    arXiv 2007.14966.

    Args:
        tau: The target for the surprise, `-log2 p`, at least 0.
        eta: The learning rate of mu, at least 0.
        version: 2 keeps the tokens whose surprise is at most mu. 1 fits Zipf's law to the 100
            likeliest tokens, and keeps the top k that the fit gives for mu.

    Examples:
        >>> ls.probs([4.0, 3.0, 2.0, 1.0], Mirostat(1.5)).round(3)
        array([0.731, 0.269, 0.   , 0.   ])
    """

    tau: Annotated[float, Number(0, usual=5.0)]
    eta: Annotated[float, Number(0)] = 0.1
    version: Annotated[int, Count(1, 2)] = 2

    _traits = KEEPS_TOP
    learns_from_output = True

    @property
    def initial_state(self) -> float:
        return min(2 * self.tau, LARGEST)

    def update(self, state: float, logprob: float) -> float:
        surprise = min(-logprob / math.log(2), LARGEST)
        return max(-LARGEST, min(state - self.eta * (surprise - self.tau), LARGEST))

    def apply(self, logits: Floats, context: Context) -> Floats:
        x, mu = survivors(logits), self.current(context)
        order = ranking(x)
        if self.version == 1:
            count = _zipf_count(x[order], mu, len(logits))
        else:
            count = int(np.sum(-log_softmax(x) <= mu * math.log(2)))
        return keep_only(logits, order[: max(count, 1)])

    def note(self, logits: Floats, context: Context) -> str:
        return f"mu {self.current(context):.4g}"

    def lower(self) -> list[Op]:
        op = Op(Kind.FLOOR, Rule.MIROSTAT_2, self.tau, self.eta)
        return [op._replace(kind=Kind.PREFIX, rule=Rule.MIROSTAT_1) if self.version == 1 else op]


def _zipf_count(ranked: Floats, mu: float, vocabulary: int) -> int:
    """The paper's k = (e * 2**mu / (1 - V**-e)) ** (1 / s), in logs, where e = s - 1."""
    if len(ranked) == 1:
        return 1
    with np.errstate(over="ignore"):
        drops = np.minimum(-np.diff(ranked[:ZIPF_SAMPLE]), STEEPEST_DROP)
    spans = np.diff(np.log(np.arange(1, len(drops) + 2)))
    s = float(np.sum(spans * drops) / np.sum(spans * spans))
    log_v = math.log(vocabulary)
    factor = (s - 1) / -math.expm1((1 - s) * log_v) if s != 1 else 1 / log_v
    log_power = mu * math.log(2) + math.log(factor)
    if log_power <= 0:
        return 1
    return len(ranked) if log_power >= s * log_v else int(math.exp(log_power / s))


@builtin
class AdaptiveP(Feedback):
    """Favour tokens whose probability is near `target`, making up for recent misses.

    The stage's state is a moving average of the probabilities that the chosen tokens had on
    reaching it. The average starts at `target`, and the aim is `2 * target - average`, within [0,
    1]. With `u = |p - aim| / 0.3` each logit becomes `5 - 10 * u**2 / (1 + u)`. All unlikely tokens
    get about the same weight, so put a cut such as `MinP` first. The rule is llama.cpp's.

    Args:
        target: The probability that chosen tokens should have on average, in [0, 1].
        decay: The weight that the old average keeps at each step, in [0, 0.99].

    Examples:
        >>> ls.probs([4.0, 3.0, 2.0, 1.0], AdaptiveP(0.25)).round(3)
        array([0.   , 0.834, 0.126, 0.04 ])
    """

    target: Annotated[float, Number(0, 1, usual=0.5)]
    decay: Annotated[float, Number(0, 0.99)] = 0.9

    _traits = MOVES_TOP
    learns_from_output = False

    @property
    def initial_state(self) -> float:
        return self.target

    def update(self, state: float, logprob: float) -> float:
        return self.decay * state + (1 - self.decay) * math.exp(logprob)

    def _aim(self, context: Context) -> float:
        return max(0.0, min(2 * self.target - self.current(context), 1.0))

    def apply(self, logits: Floats, context: Context) -> Floats:
        u = np.abs(softmax(logits) - self._aim(context)) / WIDTH
        return np.where(logits > -np.inf, PEAK - SHARPNESS * u * u / (1 + u), -np.inf)

    def note(self, logits: Floats, context: Context) -> str:
        return f"aim {self._aim(context):.4g}"

    def lower(self) -> list[Op]:
        return [Op(Kind.CURVE, Rule.ADAPTIVE_P, self.target, self.decay)]
