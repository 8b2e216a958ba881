"""Two small public samplers, with their own signatures, built on the stages."""

import math
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitsieve.chain import Chain, Floats
from logitsieve.core.arrays import BFLOAT16, Array, read_logits, widen
from logitsieve.sampling import logprobs
from logitsieve.stages.entropy import Typical
from logitsieve.stages.parameters import Choice, Count, Number
from logitsieve.stages.rank import Greedy, TopK, TopP
from logitsieve.stages.rowmath import affine, ranking, shortest_prefix
from logitsieve.stages.scale import Temperature
from logitsieve.support.torch_tracing import eager

__all__ = ["Candidate", "distribution", "sample_with_seed", "typical_top_k_filtering"]

_POSITIVE = Number(0, above_low=True)


class Candidate(NamedTuple):
    """One token in the result of `distribution`.

    Attributes:
        token: The token, as it was given.
        probability: Its probability after the temperature and the cut, or 0 if it was removed.
        retained: Whether the cut kept it.
    """

    token: Any
    probability: float
    retained: bool


@eager
def distribution(
    candidates: Iterable[tuple[Any, float]] | Mapping[Any, float],
    strategy: str,
    *,
    temperature: float = 1.0,
    k: int = 1,
    p: float = 1.0,
) -> list[Candidate]:
    """Rank candidate tokens, and give their probabilities after a temperature and one cut.

    Args:
        candidates: `(token, logit)` pairs, or a mapping from token to logit. Logits must be finite.
        strategy: The cut to make: "greedy", "top-k" or "top-p".
        temperature: What the logits are divided by before the cut, above 0.
        k: How many tokens "top-k" keeps, at least 1.
        p: The probability mass that the tokens kept by "top-p" must reach, in (0, 1].

    Returns:
        Every candidate, from the highest logit down, with equal logits in the order given.

    Examples:
        >>> ranked = distribution({"the": 4, "a": 3, "our": 2}, "top-k", k=2)
        >>> [round(c.probability, 4) for c in ranked]
        [0.7311, 0.2689, 0.0]
    """
    cuts = {
        "greedy": Greedy(),
        "top-k": TopK(Count(1).check("k", k)),
        "top-p": TopP(Number(0, 1, above_low=True).check("p", p)),
    }
    cut = cuts[Choice(tuple(cuts)).check("strategy", strategy)]
    scale = Temperature(_POSITIVE.check("temperature", temperature))
    pairs = list(candidates.items() if isinstance(candidates, Mapping) else candidates)
    logits = np.array([Number().check(f"the logit of {token!r}", x) for token, x in pairs])
    if not pairs:
        return []
    order = ranking(logits)
    result = logprobs(logits[order], scale | cut, backend="reference").tolist()
    return [
        Candidate(pairs[index][0], math.exp(logprob), logprob > -math.inf)
        for index, logprob in zip(order, result, strict=True)
    ]


def sample_with_seed(ranked: Iterable[Candidate], seed: int) -> Any:
    """Pick a token from the result of `distribution` with one step of a toy generator.

    It is for traces that can be followed on paper, not for generating text. Nearby seeds give
    nearly the same number, so in the example seeds 0 to 999 all give "the".

    Args:
        ranked: The candidates. At least one must have a probability above 0.
        seed: An integer in `[0, 2**32)`.

    Returns:
        The `token` of the candidate picked.

    Examples:
        >>> ranked = distribution({"the": 4, "a": 3, "our": 2, "this": 1, "one": 0}, "top-k", k=3)
        >>> {sample_with_seed(ranked, seed) for seed in range(1000)}
        {'the'}
    """
    seed = Count(0, 2**32 - 1).check("seed", seed)
    shares = [
        (c.token, Number(0).check(f"the probability of {c.token!r}", c.probability)) for c in ranked
    ]
    shares = [(token, share) for token, share in shares if share > 0]
    if not shares:
        raise ValueError("no candidate has positive probability mass")
    u = (1664525 * seed + 1013904223) % 2**32 / 2**32
    total, running = sum(share for _, share in shares), 0.0
    for token, share in shares:
        running += share / total
        if running > u:
            return token
    return shares[-1][0]


@eager
def typical_top_k_filtering(
    logits: Any,
    top_k: int = 0,
    top_p: float = 0.0,
    temperature: float = 1.0,
    min_tokens_to_keep: int = 1,
    filter_value: float = -1e12,
) -> Any:
    """Divide logits by the temperature, and set all but the most typical tokens to `filter_value`.

    A token is the more typical, the nearer its surprise, `-log p`, is to the entropy.

    Args:
        logits: A NumPy array, torch tensor or list with shape `(..., V)`. It is never modified.
        top_k: Keep this many of the most typical tokens, and any that tie with the last. 0 is off.
        top_p: Of those, keep the fewest most typical that hold more than this share of their
            probability, in [0, 1]. Ties go to the lower ids. 0 is off.
        temperature: What the logits are divided by before both cuts, above 0.
        min_tokens_to_keep: The fewest tokens that `top_p` leaves. It does not raise `top_k`.
        filter_value: The logit for removed tokens. If the dtype cannot hold it, they get `-inf`.

    Returns:
        The filtered logits, with the type, shape and dtype of `logits`.

    Examples:
        >>> typical_top_k_filtering([4.0, 3.0, 2.0, 1.0, 0.0], top_p=0.2, filter_value=-99)
        [-99.0, 3.0, -99.0, -99.0, -99.0]
    """
    top_k, top_p = Count(0).check("top_k", top_k), Number(0, 1).check("top_p", top_p)
    temperature = _POSITIVE.check("temperature", temperature)
    least = max(Count(0).check("min_tokens_to_keep", min_tokens_to_keep), 1)
    if filter_value != -math.inf:
        filter_value = Number().check("filter_value", filter_value)
    cut = _TiesAtTopK(top_p or 1.0, top_k or None, min_keep=least, strict=True)

    stored, device = read_logits(logits)
    values = widen(stored)
    # A row with no token has nothing to filter, and must not stop the others.
    live = ~(values == -np.inf).all(axis=-1, keepdims=True)
    chain = Chain([Temperature(temperature), cut])
    kept = live & (logprobs(np.where(live, values, 0.0), chain, backend="reference") > -np.inf)

    largest = _largest(stored)
    divided = np.clip(affine(values, over=temperature), -largest, largest)
    result = np.where(kept, divided, filter_value if abs(filter_value) <= largest else -np.inf)
    if device is not None:
        return sys.modules["torch"].from_numpy(result).to(device, logits.dtype)
    return result.astype(logits.dtype) if hasattr(logits, "dtype") else result.tolist()


class _TiesAtTopK(Typical):
    """The original keeps ties at its top-k cut, yet splits them at its top-p cut."""

    def _most_typical(self, distance: Floats, count: int) -> NDArray[np.intp]:
        return shortest_prefix(distance, count=count, keep_ties=True)


def _largest(stored: Array) -> float:
    return 2.0**128 - 2.0**120 if stored.dtype == BFLOAT16 else float(np.finfo(stored.dtype).max)
