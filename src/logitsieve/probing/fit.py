"""Likelihood intervals for a temperature and cuts, from draws and their log-probabilities.

Only the listed alternatives are known at each step. So the likelihood is that of the token given
that it is one of them, which is exact whatever the rest of the vocabulary holds.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Interval = tuple[float, float]

CUTS = ("top_k", "top_p", "min_p")
TEMPERATURES = np.geomspace(0.02, 5, 72)
DETECTED = 6.0
"""The gain in log-likelihood that shows an effect. Chance gives it less than 1 time in 400."""
# How far under its maximum the log-likelihood may be, for about 99% coverage. The estimate of a cut
# lies on a boundary, so its drop is exponential, and not half a chi-square.
_DROP = {"temperature": 3.3, "top_k": 5.0, "top_p": 5.0, "min_p": 5.0}

# The cuts that are tried, as steps away from the tightest one that keeps every drawn token.
_MORE_TOKENS = np.array([0, 1, 2, 3, 5, 8])
_MORE_MASS = np.array([1e-9, 0.012, 0.03, 0.06, 0.1, 0.17, 0.28, 0.5, np.inf])
_LOWER_LOG_RATIO = np.array([1e-9, 0.025, 0.05, 0.09, 0.14, 0.2, 0.3, 0.45, 0.7, 1.2, 2.2, np.inf])


@dataclass(frozen=True)
class Draws:
    """A row for each step, and a column for each alternative, best first."""

    logprobs: Floats
    rank: NDArray[np.intp]
    """The drawn token's column, or the number of columns if it was not among them."""
    logprob: Floats
    counted: NDArray[np.bool_]
    """The alternatives that the likelihood compares."""
    tail: Floats
    """The mass that the alternatives leave."""

    @property
    def width(self) -> int:
        return int(self.logprobs.shape[1])

    def select(self, rows: NDArray[np.bool_]) -> "Draws":
        return Draws(*(array[rows] for array in vars(self).values()))

    def with_penalty(self, amount: float) -> "Draws":
        """As the cuts would see the steps, if the uncounted alternatives lost this much."""
        lowered = self.logprobs - amount * ~self.counted
        order = np.argsort(-lowered, axis=1, kind="stable")
        lowered = np.take_along_axis(lowered, order, 1)
        total = np.exp(lowered).sum(1) + self.tail
        logprob, counted = self.logprob - np.log(total), np.take_along_axis(self.counted, order, 1)
        lowered = lowered - np.log(total)[:, None]
        is_listed = self.rank < self.width
        # A drawn token that was not listed is behind the counted ones, and perhaps no others.
        rank = np.where(is_listed, (lowered > logprob[:, None]).sum(1), counted.sum(1))
        return Draws(lowered, rank, logprob, counted & is_listed[:, None], self.tail / total)


class Fit(NamedTuple):
    intervals: dict[str, Interval]
    """For every parameter, including a cut that the draws do not show."""
    detected: frozenset[str]
    has_cut: bool
    kept: NDArray[np.bool_]
    """The alternatives that the likeliest cuts keep."""
    top_p_is_last: bool


def scored_rows(draws: Draws) -> NDArray[np.bool_]:
    """The steps whose token is a counted alternative."""
    is_drawn = draws.counted & (draws.logprobs == draws.logprob[:, None])
    return np.asarray(is_drawn.any(1))


def temperature_likelihood(
    draws: Draws, kept: NDArray[np.bool_], bonus: Floats | float = 0
) -> Floats:
    """The log-likelihood of each scored row at each of `TEMPERATURES`, with a bonus on logits."""
    rows = scored_rows(draws)
    logits = draws.logprobs + bonus
    drawn = logits[rows, draws.rank[rows]]
    gaps = np.where(kept & draws.counted, logits, -np.inf)[rows] - drawn[:, None]
    scaled = np.minimum(gaps / TEMPERATURES[:, None, None], 80).astype(np.float32)
    return np.asarray(-np.log(np.maximum(np.exp(scaled).sum(2), 1)), np.float64)


def fit(draws: Draws) -> Fit:
    """Search a grid of top-k, top-p, min-p and temperature, with top-p before or after the last."""
    rows, width = scored_rows(draws), draws.width
    gaps = draws.logprobs - draws.logprobs[:, :1]
    drawn_gap = draws.logprob - draws.logprobs[:, 0]
    # A cut and a lower temperature look alike, so the search starts from the fit with no cuts.
    start = TEMPERATURES[temperature_likelihood(draws, draws.counted).sum(1).argmax()]
    (indices,) = np.nonzero((start / 1.5 < TEMPERATURES) & (start * 1.7 > TEMPERATURES))
    indices = np.concatenate([indices, np.arange(indices[-1] + 2, len(TEMPERATURES), 4)[:5]])
    temperatures = TEMPERATURES[indices]
    weights = np.exp(gaps / temperatures[:, None, None])
    # Each cut keeps a prefix of the row, so the normaliser of several is the least of theirs.
    log_sums = np.log(np.cumsum(weights * draws.counted, 2)[:, rows] + 1e-300).astype(np.float32)
    fitted = drawn_gap[rows].sum() / temperatures

    def normaliser(counts: NDArray[np.intp]) -> NDArray[np.float32]:
        """From counts with the axes (..., temperature, row)."""
        last = np.clip(counts[..., rows], 1, width) - 1
        each_temperature, each_row = np.ogrid[: len(temperatures), : rows.sum()]
        return np.asarray(log_sums[each_temperature, each_row, last])

    log_ratios = drawn_gap.min() - _LOWER_LOG_RATIO
    min_p_counts = (gaps >= log_ratios[:, None, None]).sum(2)
    by_min_p = normaliser(min_p_counts[:, None])
    sizes = [int(k) for k in draws.rank.max() + 1 + _MORE_TOKENS if k < width]
    # For each top-k, top-p may see only what that leaves, or some or all of the tail.
    variants = [(k, share) for k in sizes for share in (None, 1.0)]
    variants += [(width, share) for share in (0.0, 0.3, 0.6, 1.0)]
    probs = np.exp(draws.logprobs)
    # A typical token of the tail is taken to be a fifth as likely as the last alternative.
    tempered_tail = (
        draws.tail / probs[:, 0] * np.exp(np.outer(1 / temperatures - 1, gaps[:, -1] - 1.6))
    )
    orders = ((probs[None], draws.tail[None]), (weights, tempered_tail))

    shape = (2, len(variants), len(_MORE_MASS), len(_LOWER_LOG_RATIO), len(temperatures))
    likelihood, masses = np.empty(shape), np.empty(shape)
    top_p_counts = {}
    for order, (mass, tail) in enumerate(orders):
        before = np.concatenate([np.zeros_like(mass[..., :1]), mass.cumsum(2)], 2)
        for variant, (k, share) in enumerate(variants):
            total = before[..., k] if share is None else before[..., -1] + share * tail
            shares = (before / total[..., None]).astype(np.float32)
            least = shares[:, np.arange(len(gaps)), draws.rank].max(1).astype(np.float64)
            top_p = least + np.maximum(1 - least, 1e-6) * _MORE_MASS[:, None]
            bounds = top_p.astype(np.float32)[..., None, None]
            counts = top_p_counts[order, variant] = (shares[..., :k] <= bounds).sum(3)
            least_sums = np.minimum(normaliser(counts)[:, None], by_min_p)
            likelihood[order, variant] = fitted - least_sums.sum(3)
            masses[order, variant] = np.minimum(top_p, 1)[:, None]

    best = likelihood.max()
    is_near = {name: likelihood >= best - _DROP[name] for name in CUTS}
    has_top_k = np.array([k < width for k, _ in variants])
    without = {
        "top_k": likelihood[:, ~has_top_k].max(),
        "top_p": likelihood[:, :, -1].max(),
        "min_p": likelihood[:, :, :, -1].max(),
    }
    # A floor on probabilities, as Mirostat sets, must not be reported as one of our three cuts.
    floor = fitted - normaliser((draws.logprobs >= draws.logprob.min()).sum(1)[None]).sum(1)
    detected = {name for name in CUTS if best - without[name] > DETECTED and best > floor.max() + 2}

    peak = np.unravel_index(likelihood.argmax(), shape)
    order, variant, mass_index, ratio_index, index = map(int, peak)
    counts = top_p_counts[order, variant][mass_index, index * order]
    kept = np.arange(width) < np.minimum(counts, min_p_counts[ratio_index])[:, None]
    # Top-p after a temperature has no exact equal before it, so its interval covers both readings.
    top_p_is_last = bool(best - likelihood[0].max() > 1)
    is_near["top_p"][0] = likelihood[0] >= likelihood[0].max() - _DROP["top_p"]
    is_near["top_p"][1] &= top_p_is_last
    next_mass = np.concatenate([masses[:, :, 1:], masses[:, :, -1:]], 2)
    top_ks = [
        k for (k, _), near in zip(variants, is_near["top_k"].any((0, 2, 3, 4)), strict=True) if near
    ]
    low_ratio = min(np.flatnonzero(is_near["min_p"].any((0, 1, 2, 4)))[-1] + 1, len(log_ratios) - 1)
    intervals = {
        "temperature": _crossings(temperatures, np.maximum(likelihood.max((0, 1, 2, 3)), floor)),
        "top_k": (draws.rank.max() + 1, min([np.inf, *(k - 1 for k in sizes if k > max(top_ks))])),
        "top_p": (masses[is_near["top_p"]].min(), next_mass[is_near["top_p"]].max()),
        "min_p": (np.exp(log_ratios[low_ratio]), np.exp(drawn_gap.min())),
    }
    if "top_k" in detected and intervals["top_k"][1] == np.inf:
        intervals["top_k"] = (intervals["top_k"][0], width)
    has_cut = bool(best - likelihood[0, -1, -1, -1].max() > DETECTED + 2)
    return Fit(
        {name: (float(low), float(high)) for name, (low, high) in intervals.items()},
        frozenset(detected),
        has_cut,
        kept,
        top_p_is_last,
    )


def _crossings(temperatures: Floats, profile: Floats) -> Interval:
    """Where the likelihood falls out of the plausible range, between the points of the grid."""
    fine = np.geomspace(temperatures[0], temperatures[-1], 1000)
    # Near its maximum the drop is quadratic, so its signed root is what is linear.
    side = np.sign(temperatures - temperatures[profile.argmax()])
    roots = np.interp(fine, temperatures, side * np.sqrt(profile.max() - profile))
    (near,) = np.nonzero(roots**2 <= _DROP["temperature"])
    return fine[near[0]] if near[0] else 0.0, fine[near[-1]] if near[-1] + 1 < len(fine) else np.inf


def deep_top_k(draws: Draws, found: Fit) -> Interval | None:
    """A top-k beyond the alternatives, if deep tokens are missing that no other cut would remove.

    The tail is taken to fall as a power of the rank, with the exponent that gives it its mass. That
    is only roughly so, and the interval is wide.
    """
    width = draws.width
    if width < 9:
        return None
    edges = np.geomspace(width + 0.5, 30_000, 80)
    ranks, sizes = np.sqrt(edges[1:] * edges[:-1]), np.diff(edges)
    exponents = np.geomspace(0.5, 8, 60)
    sums = (sizes * (ranks / width) ** -exponents[:, None]).sum(1)
    last = draws.logprobs[:, -1]
    exponent = np.interp(-draws.tail / np.exp(last), -sums, exponents)
    estimates = width * np.exp(np.clip((last - draws.logprob) / exponent, 0, 20))
    deepest = float(np.where(draws.rank < width, draws.rank + 1, estimates).max())

    tail = last[:, None] - exponent[:, None] * np.log(ranks / width)
    tail_mass = np.exp(tail) * sizes
    before = 1 - draws.tail[:, None] + tail_mass.cumsum(1) - tail_mass
    drawn_before = np.where(
        draws.rank < width,
        (np.exp(draws.logprobs) * (np.arange(width) < draws.rank[:, None])).sum(1),
        1 - draws.tail + (tail_mass * (tail > draws.logprob[:, None])).sum(1),
    )
    top = draws.logprobs[:, :1]
    # What even the tightest other cuts would keep, at the lowest temperature that fits.
    kept = (tail - top >= (draws.logprob - top[:, 0]).min()) & (tail >= draws.logprob.min())
    kept &= before < drawn_before.max()
    temperature = max(found.intervals["temperature"][0], 0.02)
    weights = np.exp((tail - top) / temperature) * sizes * kept
    total = np.exp((draws.logprobs - top) / temperature).sum(1) + weights.sum(1)
    expected_beyond = (weights / total[:, None]).sum(0)[::-1].cumsum()[::-1]
    expected = np.interp(deepest, ranks, expected_beyond)
    if expected < 1.5 * DETECTED or deepest > 10 * width:
        return None
    high = ranks[np.argmax(expected_beyond < expected - _DROP["top_k"])]
    return max(float(draws.rank.max() + 1), deepest / 2), 1.3 * float(high)
