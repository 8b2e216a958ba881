"""The float64 arithmetic that the definitions are written in."""

import sys

import numpy as np
from numpy.typing import ArrayLike, NDArray

from logitsieve.chain import Floats

LARGEST = sys.float_info.max

# Results past EDGE are squeezed, on a log scale, into what is left of float64's range. They keep
# their order, and any two of them are so far apart that softmax gives the formula's limit.
EDGE = 0.999 * LARGEST
SQUEEZE = (LARGEST - EDGE) / 1024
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
    alive = (x > -np.inf) & (plus > -np.inf)
    with np.errstate(all="ignore"):
        result = x * times / over + plus * repeats
        overflowed = alive & ~(np.abs(result) <= EDGE)
        if overflowed.any():
            small = x * SHRINK * (times * SHRINK / over) + plus * SHRINK * (repeats * SHRINK)
            excess = np.minimum(np.log(np.abs(small) / (EDGE * SHRINK * SHRINK)), MOST_EXCESS)
            squeezed = np.sign(small) * (EDGE + SQUEEZE * excess)
            rescued = np.where(excess > 0, squeezed, small / SHRINK / SHRINK)
            result = np.where(overflowed, rescued, result)
    return np.where(alive, result, -np.inf)


def gaps(x: Floats) -> Floats:
    """`x - max(x)`, finite for every survivor."""
    with np.errstate(over="ignore"):
        return np.where(x > -np.inf, np.maximum(x - x.max(), -LARGEST), -np.inf)


def weights(x: Floats) -> Floats:
    """Probabilities, scaled so that the largest is 1."""
    with np.errstate(under="ignore"):
        return np.exp(gaps(x))


def softmax(x: Floats) -> Floats:
    w = weights(x)
    with np.errstate(under="ignore"):
        return w / float(w.sum())


def log_softmax(x: Floats) -> Floats:
    return gaps(x) - float(np.log(weights(x).sum()))


def entropy(x: Floats) -> float:
    """The entropy in nats of the softmax of finite logits."""
    with np.errstate(under="ignore"):
        return 0.0 - float(np.sum(softmax(x) * log_softmax(x)))


def ranking(x: Floats) -> NDArray[np.intp]:
    """Positions by falling logit. The sort is stable, so equal logits rank by lower id."""
    return np.argsort(-x, kind="stable")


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
    order = np.argsort(keys, kind="stable")
    if logits is not None:
        # Dividing after the sum keeps 7 of 100 equal tokens at exactly 0.07.
        running = np.cumsum(weights(logits)[order])
        short = np.searchsorted(running / running[-1], mass, side="right" if strict else "left")
        count = max(count, len(order) if mass == 1 else int(short) + 1)
    kept = order[:count]
    return np.flatnonzero(keys <= keys[kept[-1]]) if keep_ties else kept
