"""The token, and what `draw` reports of it."""

import triton
import triton.language as tl
from triton.language import tensor

from logitsieve.backends.gpu.kernels.fast_path.cuts import NO_RANK, gather_best, is_inside, ranks_of
from logitsieve.backends.gpu.kernels.fast_path.row import (
    STRIDE,
    Prefix,
    Row,
    Threshold,
    is_in,
    keys_of,
    open_maxima,
    read_gathered,
    read_list,
    read_maxima,
    threshold_at,
    weigh,
)
from logitsieve.backends.gpu.kernels.gumbel_max import (
    DRAWN_PER_ROUND,
    better,
    gumbel_max_of_blocks,
    interleaved,
)
from logitsieve.backends.gpu.kernels.id_lookup import find
from logitsieve.backends.gpu.kernels.layout import BLOCK, LAST_ID, FastPathChain
from logitsieve.backends.gpu.kernels.noise import Stream, gumbel, gumbel_bound
from logitsieve.backends.gpu.kernels.numbers import INF, store_logprobs
from logitsieve.backends.gpu.kernels.request import read_logits, read_tokens


@triton.jit
def value_of(row: Row, token: tensor) -> tensor:
    """In float64."""
    slot, is_listed = find(row.list_ids, row.list_size, token)
    logit = read_logits(row.source.logits, token, True).to(tl.float64)
    return tl.where(is_listed, tl.load(row.list_values + slot, is_listed, 0.0), logit)


@triton.jit
def key_of(row: Row, value: tensor) -> tensor:
    return keys_of(row, value.to(tl.float32), (value - row.top).to(tl.float32))


@triton.jit
def first_top(row: Row, width: tl.constexpr) -> tensor:
    """The lowest id that has the top value, if no edited token has it."""
    blocks = interleaved(DRAWN_PER_ROUND, width)
    is_top = read_maxima(row.maxima, blocks, row.source.vocabulary) == row.top
    ids = tl.min(tl.where(is_top, blocks, LAST_ID)) * BLOCK + tl.arange(0, BLOCK)
    x = read_tokens(row.source, ids, ids < row.source.vocabulary)
    return tl.min(tl.where(x == row.top, ids, LAST_ID))


@triton.jit
def _runs(candidates: tensor, x: tensor, ids: tensor) -> tensor:
    row, prefix = candidates  # Triton cannot read the annotation that a pair would have.
    return is_in(row, prefix, x, x - row.top, ids)


@triton.jit
def gumbel_max(
    row: Row,
    chain: FastPathChain,
    stream: Stream,
    threshold: Threshold,
    total: tensor,
    width: tl.constexpr,
) -> tensor:
    """Draw without the cut by mass. If the winner is outside it, so is all that comes after it."""
    blocks, token = interleaved(DRAWN_PER_ROUND, width), -1
    noise = gumbel_bound(stream, blocks)
    while token < 0:
        prefix, best, done = Prefix(threshold, chain.reach), -INF, 0
        while done < row.list_size:
            x, gaps, ids = read_list(row, done + tl.arange(0, STRIDE))
            scores = gaps * chain.scale + gumbel(stream, ids // BLOCK, ids)
            scores = tl.where(is_in(row, prefix, x, gaps, ids), scores, -INF)
            best, token = better(scores, ids, best, token)
            done += STRIDE
        bounds = (open_maxima(row, prefix, blocks) - row.top) * chain.scale + noise
        best, token = gumbel_max_of_blocks(
            row.source, stream, blocks, bounds, row.top, chain.scale, best, token,
            _runs, (row, prefix),
        )  # fmt: skip
        if chain.p < 1:
            threshold = threshold_at(
                key_of(row, value_of(row, token)), tl.where(chain.p_keeps_ties, 0, token)
            )
            enough = chain.p * total * 1.000001
            ahead, _ = weigh(row, Prefix(threshold, chain.p_reach), chain.p_scale, enough, width)
            token = tl.where(is_inside(chain, ahead, total), token, -1)
    return token


@triton.jit
def write_best(
    row: Row,
    kept: Prefix,
    scale: tensor,
    log_total: tensor,
    wanted: tensor,
    logprobs_at: tensor,
    tokens_at: tensor,
    width: tl.constexpr,
    shortlist: tl.constexpr,
) -> tensor:
    """Write the likeliest survivors in order, and say if that could be done."""
    count = gather_best(row, kept, wanted, tl.full((), 0, tl.int1), width)
    if count <= row.room_size:
        values, ids = read_gathered(row, count, shortlist)
        ranks, slots = ranks_of(values.to(tl.float32), ids), tl.arange(0, shortlist)
        offsets, done = tl.where(slots < count, wanted, slots), 0
        while done < tl.minimum(wanted, count):
            is_next = ranks == tl.max(ranks)
            offsets, ranks = tl.where(is_next, done, offsets), tl.where(is_next, NO_RANK, ranks)
            done += 1
        store_logprobs(
            logprobs_at + offsets, (values - row.top) * scale - log_total, offsets < wanted
        )
        tl.store(tokens_at + offsets, tl.where(slots < count, ids, -1), offsets < wanted)
    return count <= row.room_size
