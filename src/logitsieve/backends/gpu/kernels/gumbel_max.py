"""Gumbel-max over whole blocks, most of which are never opened."""

import triton
import triton.language as tl
from triton.language import tensor

from logitsieve.backends.gpu.kernels.layout import BLOCK, LAST_ID
from logitsieve.backends.gpu.kernels.noise import Stream, gumbel
from logitsieve.backends.gpu.kernels.numbers import INF
from logitsieve.backends.gpu.kernels.request import MaskedLogits, read_blocks

DRAWN_PER_ROUND = tl.constexpr(16)
"""How many blocks are opened in a round."""


@triton.jit
def interleaved(queues: tl.constexpr, blocks: tl.constexpr) -> tensor:
    """Block numbers, dealt like cards: likely tokens crowd into neighbouring blocks."""
    return tl.arange(0, queues)[:, None] + tl.arange(0, blocks // queues)[None, :] * queues


@triton.jit
def take_best(keys: tensor, blocks: tensor) -> tuple[tensor, tensor, tensor]:
    """Each queue's largest key and its block, and the keys without it."""
    best = tl.max(keys, 1)
    block = tl.min(tl.where(keys == best[:, None], blocks, LAST_ID // BLOCK), 1)
    return best, block, tl.where(blocks == block[:, None], -INF, keys)


@triton.jit
def better(scores: tensor, ids: tensor, best: tensor, token: tensor) -> tuple[tensor, tensor]:
    """The best score so far and its token, after these."""
    score = tl.max(scores)
    rival = tl.min(tl.where(scores == score, ids, LAST_ID))
    wins = (score > best) | ((score == best) & (rival < token))
    return tl.maximum(score, best), tl.where(wins, rival, token)


@triton.jit
def gumbel_max_of_blocks(
    source: MaskedLogits,
    stream: Stream,
    blocks: tensor,
    bounds: tensor,
    top: tensor,
    scale: tensor,
    best: tensor,
    token: tensor,
    runs: tl.constexpr = None,
    candidates: tensor = None,
) -> tuple[tensor, tensor]:
    """Draw from all the tokens, or those for which `runs(candidates, x, ids)` holds.

    `bounds` has the most that each block could score. Gaps are taken in the type of `top`.
    """
    best, token = tl.cast(best, tl.float32), tl.cast(token, tl.int32)
    bound, block, bounds = take_best(bounds, blocks)
    while tl.max(bound) > best:
        x, ids = read_blocks(source, block, bound > best)
        scores = ((x - top) * scale).to(tl.float32) + gumbel(stream, block[:, None], ids)
        if runs is not None:
            scores = tl.where(runs(candidates, x, ids), scores, -INF)
        best, token = better(scores, ids, best, token)
        bound, block, bounds = take_best(bounds, blocks)
    return best, token
