"""The first kernel, and for most chains the only pass over the logits. It splits each row."""

import triton
import triton.language as tl
from triton.language import tensor

from logitsieve.backends.gpu.kernels.layout import (
    BLOCK,
    DRAW,
    TILE,
    Requests,
    Scratch,
    read_quick_chain,
)
from logitsieve.backends.gpu.kernels.numbers import INF
from logitsieve.backends.gpu.kernels.request import (
    MaskedLogits,
    find_slot,
    masked,
    program_of,
    read_logits,
    row_start,
)

_TILES_AT_ONCE = tl.constexpr(128)


@triton.jit(
    do_not_specialize=["stride", "mask_stride", "slot_count", "mode"],
    do_not_specialize_on_alignment=["mask"],
)
def summarise(
    logits: tensor,
    stride: tensor,
    vocabulary: tensor,
    mask: tensor,
    mask_stride: tensor,
    requests: Requests,
    slot_count: tensor,
    scratch: Scratch,
    mode: tensor,
    aligned: tl.constexpr,
    has_mask: tl.constexpr,
) -> None:
    """Write a tile's peaks, and the weight that a top-p or the raw log-probability needs."""
    tiles, tile = tl.cdiv(vocabulary, TILE * BLOCK), tl.program_id(0)
    index = (tile // tiles).to(tl.int64)
    blocks = tile % tiles * TILE + tl.arange(0, TILE)
    ids = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    raw = read_logits(row_start(logits, index, stride, aligned), ids, ids < vocabulary)
    raw = tl.where(raw < INF, raw, INF)  # A maximum would drop NaN. This way it shows.
    slot, _ = find_slot(requests, index, slot_count)
    scale = read_quick_chain(program_of(requests, slot)).p_scale

    x, peaks = raw, tl.max(raw, 1)
    raw_top = tl.max(peaks)
    top = raw_top
    if has_mask:
        source = MaskedLogits(logits, vocabulary, mask + index * mask_stride, True)
        x = masked(raw, source, blocks, blocks >= 0)
        peaks = tl.max(x, 1)
        top = tl.max(peaks)
    block_count = tl.cdiv(vocabulary, BLOCK)
    tl.store(scratch.peaks + index * block_count + blocks, peaks, blocks < block_count)

    if mode == DRAW:
        x, top, scale = raw, raw_top, 1.0
    total = tl.zeros_like(top)
    if (scale > 0) & (top > -INF):
        total = tl.sum(tl.exp((x - top) * scale))
    at = scratch.tiles + tile.to(tl.int64) * 3
    tl.store(at, raw_top)
    tl.store(at + 1, top)
    tl.store(at + 2, total)


@triton.jit
def raw_top_of(scratch: Scratch, index: tensor, vocabulary: tensor) -> tensor:
    """The row's largest logit before the mask; +inf if it holds NaN."""
    count, done = tl.cdiv(vocabulary, TILE * BLOCK), 0
    top = tl.full((), -INF, scratch.tiles.dtype.element_ty)
    while done < count:
        tiles = done + tl.arange(0, _TILES_AT_ONCE)
        tops = tl.load(scratch.tiles + (index * count + tiles) * 3, tiles < count, -INF)
        top = tl.maximum(top, tl.max(tops))
        done += _TILES_AT_ONCE
    return top


@triton.jit
def total_of(
    scratch: Scratch, index: tensor, vocabulary: tensor, top: tensor, scale: tensor
) -> tensor:
    """The row's sum of weights, relative to `top`."""
    count, done = tl.cdiv(vocabulary, TILE * BLOCK), 0
    total = tl.zeros((), tl.float64)
    while done < count:
        tiles = done + tl.arange(0, _TILES_AT_ONCE)
        at = scratch.tiles + (index * count + tiles) * 3
        factors = tl.exp((tl.load(at + 1, tiles < count, -INF) - top) * scale)
        total += tl.sum((tl.load(at + 2, tiles < count, 0.0) * factors).to(tl.float64))
        done += _TILES_AT_ONCE
    return total
