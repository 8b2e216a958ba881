"""The random stream, written for clarity. It is frozen: users store the tokens of a seed.

docs/stream.md defines it and says why it has this shape.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from logitsieve.chain import Floats

BLOCK = 128
BLOCK_NOISE, TOKEN_NOISE, GATE = 0, 1, 2  # The counter's "purpose" word.

ROUNDS = 10
MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
WORD = 0xFFFFFFFF

Words = NDArray[np.uint64]


def philox(seed: int, index: ArrayLike, step: int, lane: int, purpose: int) -> list[Words]:
    """The four 32-bit outputs of Philox4x32-10 for each index."""
    counter: list[Any] = [np.asarray(word, np.uint64) for word in (index, step, lane, purpose)]
    c0, c1, c2, c3 = counter
    k0, k1 = seed & WORD, seed >> 32
    for _ in range(ROUNDS):
        first, second = c0 * MULTIPLIERS[0], c2 * MULTIPLIERS[1]
        c0, c2 = (second >> 32) ^ c1 ^ k0, (first >> 32) ^ c3 ^ k1
        c1, c3 = second & WORD, first & WORD
        k0, k1 = (k0 + KEY_STEPS[0]) & WORD, (k1 + KEY_STEPS[1]) & WORD
    return [c0, c1, c2, c3]


def uniform(word: Words) -> Floats:
    return (word.astype(np.float64) + 0.5) / 2**32


def exponential(word: Words) -> Floats:
    return -np.log1p(-uniform(word))


def noise(ids: NDArray[np.intp], seed: int, step: int, lane: int) -> Floats:
    """An independent Exp(1) value for each token id."""
    w0, w1, _, _ = philox(seed, ids // BLOCK, step, lane, BLOCK_NOISE)
    least = exponential(w0) / BLOCK
    is_leader = ids % BLOCK == w1 % BLOCK
    own = exponential(philox(seed, ids, step, lane, TOKEN_NOISE)[0])
    return least + np.where(is_leader, 0.0, own)


def gate(nth: int, seed: int, step: int, lane: int) -> float:
    """The uniform number that decides whether the chain's nth XTC fires."""
    return float(uniform(philox(seed, nth, step, lane, GATE)[0]))


def gumbel_max(probs: Floats, seed: int, step: int, lane: int) -> int:
    """The token with the largest `prob / noise`, which is an exact draw from `probs`."""
    ids = np.flatnonzero(probs)
    return int(ids[np.argmax(probs[ids] / noise(ids, seed, step, lane))])
