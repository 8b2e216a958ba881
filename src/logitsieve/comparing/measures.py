"""The measures, on token ids. Each pools its counts over the texts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitsieve.chain import Floats

WINDOWS, ORDERS, ZIPF_RANKS = (16, 32, 128), (1, 2, 3, 4), 5000
RESAMPLES, CONFIDENCE = 1000, 0.95
_LARGEST_LOG = 700.0  # A perplexity stays a number that JSON can hold.


class Text(NamedTuple):
    tokens: list[int]
    logprob: float
    """Of all its tokens, under the model before any stage."""


class TextMeasures(NamedTuple):
    values: dict[str, float]
    intervals: dict[str, list[float]]


def repeats(tokens: Sequence[int]) -> float:
    """How many tokens occur among the l before them, averaged over the windows l."""
    last_seen: dict[int, int] = {}
    count = 0
    for position, token in enumerate(tokens):
        if token in last_seen:
            count += sum(position - last_seen[token] <= window for window in WINDOWS)
        last_seen[token] = position
    return count / len(WINDOWS)


def n_grams(tokens: Sequence[int], n: int) -> tuple[int, int]:
    """How many are distinct, and how many there are."""
    grams = list(zip(*(tokens[shift:] for shift in range(n)), strict=False))
    return len(set(grams)), len(grams)


def ends_in_loop(tokens: Sequence[int]) -> bool:
    """Whether it ends with a phrase of two or more tokens, three times over."""
    return any(
        tokens[-1] == tokens[-1 - period] and tokens[-2 * period :] == tokens[-3 * period : -period]
        for period in range(2, len(tokens) // 3 + 1)
    )


def zipf_exponent(counts: NDArray[Any]) -> float:
    """Minus the least-squares slope of log count on log rank, over the commonest tokens."""
    ranked = np.sort(counts[counts > 0])[::-1][:ZIPF_RANKS]
    if len(ranked) < 2:
        return 0.0
    ranks = np.log(np.arange(1, len(ranked) + 1))
    ranks -= ranks.mean()
    return float(-(ranks @ np.log(ranked)) / (ranks @ ranks)) + 0.0


def _counts(tokens: list[int], logprob: float) -> list[float]:
    grams = [count for n in ORDERS for count in n_grams(tokens, n)]
    return [1, len(tokens), -logprob, repeats(tokens), ends_in_loop(tokens), *grams]


def score(texts: Sequence[Text]) -> TextMeasures:
    """Every measure, and its bootstrap interval over the texts."""
    sums = np.array([_counts(*text) for text in texts])
    _, kinds = np.unique(
        np.array([t for text in texts for t in text.tokens], int), return_inverse=True
    )
    lengths = [len(text.tokens) for text in texts]

    def measures(weights: Floats) -> dict[str, float]:
        count, tokens, surprise, repeated, loops, *grams = weights @ sums
        distinct = {f"distinct_{n}": grams[2 * n - 2] / max(grams[2 * n - 1], 1) for n in ORDERS}
        return {
            "perplexity": np.exp(min(surprise / max(tokens, 1), _LARGEST_LOG)),
            "rep": repeated / max(tokens, 1),
            "distinct": float(np.mean(list(distinct.values()))),
            **distinct,
            "zipf": zipf_exponent(np.bincount(kinds, weights.repeat(lengths))),
            "loops": loops / count,
            "length": tokens / count,
        }

    values = {name: float(value) for name, value in measures(np.ones(len(texts))).items()}
    draws = np.random.default_rng(0).multinomial(
        len(texts), [1 / len(texts)] * len(texts), RESAMPLES
    )
    resampled, intervals = [measures(weights) for weights in draws], {}
    for name, value in values.items():
        column = np.array([one[name] for one in resampled])
        if name == "zipf":  # Texts drawn twice raise all the counts, so only the spread is kept.
            column = np.maximum(column + value - np.median(column), 0)
        intervals[name] = np.quantile(column, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]).tolist()
    return TextMeasures(values, intervals)
