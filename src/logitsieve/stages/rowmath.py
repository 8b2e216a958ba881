"""The float64 arithmetic that the definitions are written in."""

import math
import sys

import numpy as np
from numpy.typing import ArrayLike, NDArray

from logitsieve.chain import Floats

LARGEST = sys.float_info.max

# What a logit grows by past EDGE is squeezed, on a log scale, into the rest of float64's range.
# Those that grow alike keep their order, so far apart that softmax gives the formula's limit.
EDGE = 0.999 * LARGEST
SQUEEZE = 1 / 1024
MOST_EXCESS = 1000.0
SHRINK = 2.0**-520  # Applied twice, it brings an overflowed result back into range.


def affine(
    x: Floats,
    *,
    times: ArrayLike = 1.0,
    over: ArrayLike = 1.0,
    plus: ArrayLike = 0.0,
    repeats: ArrayLike = 1.0,
) -> Floats:
    """`x * times / over + plus * repeats` without overflow. A removed token stays removed."""
    times, over, plus, repeats = (np.asarray(v, np.float64) for v in (times, over, plus, repeats))
    removed = (x == -np.inf) | (plus == -np.inf)
    with np.errstate(all="ignore"):
        result = x * times
        result /= over
        result += plus * repeats
        overflowed = ~(removed | ((result >= -EDGE) & (result <= EDGE)))
        if overflowed.any():
            # A logit that is past the edge already is its own edge, so it is not squeezed twice.
            edge = np.maximum(np.abs(x), EDGE)
            small = x * SHRINK * (times * SHRINK / over) + plus * SHRINK * (repeats * SHRINK)
            excess = np.minimum(np.log(np.abs(small) / (edge * SHRINK * SHRINK)), MOST_EXCESS)
            squeezed = np.sign(small) * (edge + (LARGEST - edge) * SQUEEZE * excess)
            rescued = np.where(excess > 0, squeezed, small / SHRINK / SHRINK)
            result = np.where(np.abs(result) <= edge, result, rescued)
    result[removed] = -np.inf
    return result


def replaced(logits: Floats, ids: NDArray[np.intp], values: ArrayLike) -> Floats:
    result = logits.copy()
    result[ids] = values
    return result


def survivors(logits: Floats) -> Floats:
    return logits if logits.min() > -np.inf else logits[logits > -np.inf]


def gaps(x: Floats) -> Floats:
    """`x - max(x)`, finite for every survivor."""
    top = float(x.max())
    if top < 1e290:  # Too small to push any float64 over the edge.
        return x - top
    with np.errstate(over="ignore"):
        return np.where(x > -np.inf, np.maximum(x - top, -LARGEST), -np.inf)


def weights(x: Floats) -> Floats:
    """Probabilities, scaled so that the largest is 1."""
    result = gaps(x)
    with np.errstate(under="ignore"):
        return np.exp(result, out=result)


def softmax(x: Floats) -> Floats:
    result = weights(x)
    with np.errstate(under="ignore"):
        result /= result.sum()
    return result


def log_softmax(x: Floats) -> Floats:
    log_total, result = np.log(weights(x).sum()), gaps(x)
    result -= log_total
    return result


def mean_gap(x: Floats, p: Floats) -> float:
    """The expected `x - max(x)`, for finite logits and their softmax."""
    terms = gaps(x)
    with np.errstate(under="ignore"):
        terms *= p
    return float(terms.sum())


def entropy(x: Floats, p: Floats) -> float:
    """The entropy in nats, for finite logits and their softmax."""
    return 0.0 - math.log(p.max()) - mean_gap(x, p)


def rising(keys: Floats) -> NDArray[np.intp]:
    """Positions by rising key, and the lower position first among equal keys."""
    # This equals a stable argsort, which NumPy does not vectorise and takes thrice as long over.
    order = np.argsort(keys)
    ordered = keys[order]
    order[1:] += np.cumsum(ordered[1:] != ordered[:-1]) << 32
    order.sort()
    return order & (2**32 - 1)


def ranking(x: Floats) -> NDArray[np.intp]:
    """Positions by falling logit. Equal logits rank by lower id."""
    return rising(-x)


def shortest_prefix(
    keys: Floats,
    *,
    count: int = 1,
    mass: float = 0.0,
    logits: Floats | None = None,
    strict: bool = False,
    keep_ties: bool = False,
) -> NDArray[np.intp]:
    """Positions by rising key, until they hold `count` tokens and `mass` of softmax(`logits`)."""
    order = rising(keys)
    if logits is not None:
        # Dividing after the sum keeps 7 of 100 equal tokens at exactly 0.07.
        running = np.cumsum(weights(logits)[order])
        short = np.searchsorted(running / running[-1], mass, side="right" if strict else "left")
        count = max(count, len(order) if mass == 1 else int(short) + 1)
    kept = order[:count]
    return np.flatnonzero(keys <= keys[kept[-1]]) if keep_ties else kept
