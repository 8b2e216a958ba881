"""The random stream of stream.py."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import tensor

from logitsieve import stream as definition
from logitsieve.backends.gpu.kernels.layout import BLOCK

BLOCK_NOISE, TOKEN_NOISE, GATE = map(
    tl.constexpr, (definition.BLOCK_NOISE, definition.TOKEN_NOISE, definition.GATE)
)


class Stream(NamedTuple):
    seed: tensor
    step: tensor
    lane: tensor


@triton.jit
def _words(stream: Stream, index: tensor, purpose: tl.constexpr) -> tuple[tensor, tensor]:
    zero = index * 0
    w0, w1, _, _ = tl.philox(
        stream.seed, index, zero + stream.step, zero + stream.lane, zero + purpose
    )
    return w0, w1


@triton.jit
def _exponential(word: tensor) -> tensor:
    """-log1p(-U(word)) in float32: a series near 0, and near 1 the complement of the word."""
    u = (word.to(tl.float32) + 0.5) * 2.0**-32
    rest = ((word ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32
    s = u / (2.0 - u)
    series = 2.0 * s * (1.0 + s * s * (1 / 3 + s * s * (1 / 5 + s * s * (1 / 7))))
    return tl.where(u < 0.25, series, -tl.log(rest))


@triton.jit
def gumbel_bound(stream: Stream, blocks: tensor) -> tensor:
    """No token of a block has a larger `gumbel` than this. The margin covers rounding."""
    word, _ = _words(stream, blocks, BLOCK_NOISE)
    return 1e-4 - tl.log(_exponential(word) / BLOCK)


@triton.jit
def gumbel(stream: Stream, blocks: tensor, ids: tensor) -> tensor:
    """-log(noise). The token with the largest sum of this and its logit is drawn."""
    word, leader = _words(stream, blocks, BLOCK_NOISE)
    own, _ = _words(stream, ids, TOKEN_NOISE)
    is_leader = ids % BLOCK == (leader % BLOCK).to(tl.int32)
    return -tl.log(_exponential(word) / BLOCK + tl.where(is_leader, 0.0, _exponential(own)))


@triton.jit
def gate(stream: Stream, nth: tensor) -> tensor:
    word, _ = _words(stream, nth, GATE)
    return (word.to(tl.float64) + 0.5) * 2.0**-32
