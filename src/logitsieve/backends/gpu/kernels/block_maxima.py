"""The first kernel, and for most chains the only pass over the logits. It splits each row."""

import triton
import triton.language as tl
from triton.language import tensor

from logitsieve.backends.gpu.kernels.id_lookup import TokenHistory, first_editable, history_of
from logitsieve.backends.gpu.kernels.layout import (
    BLOCK,
    DRAW,
    TILE,
    FastPathChain,
    Header,
    Requests,
    Scratch,
    read_fast_path_chain,
    read_header,
)
from logitsieve.backends.gpu.kernels.numbers import INF, gaps, truth
from logitsieve.backends.gpu.kernels.request import (
    MaskedLogits,
    find_slot,
    masked,
    program_of,
    read_logits,
    row_start,
)

_RAW_TOP, _RAW_TOTAL, _TOP, _TOTAL, _MOMENT, TILE_WORDS = map(tl.constexpr, range(6))
"""A tile's top logit and sum of weights, raw and as the chain sees it, and its weighted gaps."""
LEAST_GAP = tl.constexpr(-1e4)
"""Stands for any lower gap, whose weight is 0, in a product that -inf would spoil."""
_AT_ONCE = tl.constexpr(128)

_NUMBERS = (
    "stride mask_stride slot_count history_capacity integers_stride mode for_fast_path".split()
)


@triton.jit(do_not_specialize=_NUMBERS, do_not_specialize_on_alignment=["mask"])
def summarise(
    logits: tensor,
    stride: tensor,
    vocabulary: tensor,
    mask: tensor,
    mask_stride: tensor,
    requests: Requests,
    slot_count: tensor,
    history_capacity: tensor,
    scratch: Scratch,
    integers_stride: tensor,
    mode: tensor,
    for_fast_path: tensor,
    aligned: tl.constexpr,
) -> None:
    """Write a tile's maxima and sums. For the fast path, they leave out what it will edit."""
    tiles, tile = tl.cdiv(vocabulary, TILE * BLOCK), tl.program_id(0)
    index, first_block = (tile // tiles).to(tl.int64), tile % tiles * TILE
    blocks = first_block + tl.arange(0, TILE)
    ids = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    x = read_logits(row_start(logits, index, stride, aligned), ids, ids < vocabulary)
    x = tl.where(x < INF, x, INF)  # A maximum would drop NaN. This way it shows.
    maxima, at = tl.max(x, 1), scratch.tiles + tile.to(tl.int64) * TILE_WORDS
    top = tl.max(maxima)
    tl.store(at + _RAW_TOP, top)
    if mode == DRAW:
        tl.store(at + _RAW_TOTAL, tl.sum(tl.exp(x - tl.where(top > -INF, top, 0.0))))

    slot, _ = find_slot(requests, index, slot_count)
    program = program_of(requests, slot)
    chain = read_fast_path_chain(program)
    bits, has_bits = mask + index * mask_stride, truth(mask_stride >= 0)
    if (for_fast_path > 0) & (chain.edits > 0):
        header, dense = read_header(program, logits), scratch.integers + index * integers_stride
        history, _ = history_of(requests, slot, history_capacity, header)
        given = MaskedLogits(logits, vocabulary, bits, has_bits)
        _take_out_editable(given, header, history, first_block * BLOCK, dense)
        bits, has_bits = dense, tl.full((), 1, tl.int1)
    if has_bits:
        x = masked(x, MaskedLogits(logits, vocabulary, bits, True), blocks, blocks >= 0)
        maxima = tl.max(x, 1)
        top = tl.max(maxima)
    block_count = tl.cdiv(vocabulary, BLOCK)
    tl.store(scratch.maxima + index * block_count + blocks, maxima, blocks < block_count)

    scale = scale_of_sums(chain, mode)
    if (for_fast_path > 0) & (scale > 0):
        scaled = (x - tl.where(top > -INF, top, 0.0)) * scale
        weights, moment = tl.exp(scaled), tl.zeros_like(top)
        if chain.typical:
            moment = tl.sum(weights * tl.maximum(scaled, LEAST_GAP))
        tl.store(at + _TOP, top)
        tl.store(at + _TOTAL, tl.sum(weights))
        tl.store(at + _MOMENT, moment)


@triton.jit
def scale_of_sums(chain: FastPathChain, mode: tensor) -> tensor:
    """One over the temperature at which the whole row's weight is needed, or 0 if it is not."""
    return tl.where(
        chain.weighs_all,
        chain.p_scale,
        tl.where(chain.keeps_all & (mode == DRAW), chain.scale, 0.0),
    )


@triton.jit
def _take_out_editable(
    given: MaskedLogits, header: Header, history: TokenHistory, first_id: tensor, bits: tensor
) -> None:
    """Write a tile's part of the mask, without the ids that the program may edit."""
    words = first_id // 32 + tl.arange(0, TILE * BLOCK // 32)
    live = words * 32 < given.vocabulary
    tl.store(bits + words, tl.load(given.bits + words, live & given.has_bits, -1), live)
    tl.debug_barrier()
    start = first_editable(header, history)
    _clear_bits(bits, first_id, history.tokens + start, history.length - start)
    _clear_bits(bits, first_id, header.named, header.named_count)
    tl.debug_barrier()


@triton.jit
def _clear_bits(bits: tensor, first_id: tensor, listed: tensor, count: tensor) -> None:
    done = 0
    while done < count:
        offsets = done + tl.arange(0, 2 * _AT_ONCE)
        ids = tl.load(listed + offsets, offsets < count, -1).to(tl.int32)
        is_here = (ids >= first_id) & (ids < first_id + TILE * BLOCK)
        others = ~(tl.full(ids.shape, 1, tl.int32) << (ids & 31))
        tl.atomic_and(bits + (ids >> 5), others, is_here, sem="relaxed")
        done += 2 * _AT_ONCE


@triton.jit
def _tiles(scratch: Scratch, index: tensor, count: tensor, done: tensor) -> tuple[tensor, tensor]:
    tiles = done + tl.arange(0, _AT_ONCE)
    return scratch.tiles + (index * count + tiles) * TILE_WORDS, tiles < count


@triton.jit
def raw_top_of(scratch: Scratch, index: tensor, vocabulary: tensor) -> tensor:
    """The row's largest logit before the mask; +inf if it holds NaN."""
    count, done = tl.cdiv(vocabulary, TILE * BLOCK), 0
    top = tl.full((), -INF, scratch.tiles.dtype.element_ty)
    while done < count:
        at, live = _tiles(scratch, index, count, done)
        top = tl.maximum(top, tl.max(tl.load(at + _RAW_TOP, live, -INF)))
        done += _AT_ONCE
    return top


@triton.jit
def raw_logprob_of(
    scratch: Scratch, index: tensor, logits: tensor, vocabulary: tensor, top: tensor, token: tensor
) -> tensor:
    count, done, total = tl.cdiv(vocabulary, TILE * BLOCK), 0, tl.zeros((), tl.float64)
    while done < count:
        at, live = _tiles(scratch, index, count, done)
        factors = tl.exp(tl.load(at + _RAW_TOP, live, -INF) - top)
        total += tl.sum((tl.load(at + _RAW_TOTAL, live, 0.0) * factors).to(tl.float64))
        done += _AT_ONCE
    return gaps(read_logits(logits, token, True).to(tl.float64), top, 1.0) - tl.log(total)


@triton.jit
def sums_of(
    scratch: Scratch, index: tensor, vocabulary: tensor, top: tensor, scale: tensor
) -> tuple[tensor, tensor]:
    """The sums of the weights and of the weighted gaps, relative to `top`, of what is dense."""
    count, done = tl.cdiv(vocabulary, TILE * BLOCK), 0
    total, moment = tl.zeros((), tl.float64), tl.zeros((), tl.float64)
    while done < count:
        at, live = _tiles(scratch, index, count, done)
        shifts = tl.maximum((tl.load(at + _TOP, live, -INF) - top) * scale, LEAST_GAP)
        totals, moments = tl.load(at + _TOTAL, live, 0.0), tl.load(at + _MOMENT, live, 0.0)
        total += tl.sum((totals * tl.exp(shifts)).to(tl.float64))
        moment += tl.sum(((moments + totals * shifts) * tl.exp(shifts)).to(tl.float64))
        done += _AT_ONCE
    return total, moment
