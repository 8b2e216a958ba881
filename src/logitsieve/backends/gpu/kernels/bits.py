"""Sets of tokens as bits. Listing them from bits is far cheaper than a prefix sum over a tile."""

import triton
import triton.language as tl
from triton.language import tensor

from logitsieve.backends.gpu.kernels.layout import BLOCK, CHUNK


@triton.jit
def as_words(chosen: tensor) -> tensor:
    """A tile of booleans as four words for each line."""
    bits = chosen.to(tl.int32) << (tl.arange(0, BLOCK) & 31)[None, :]
    return tl.sum(tl.reshape(bits, (chosen.shape[0], BLOCK // 32, 32)), 2)


@triton.jit
def _count_bits(words: tensor) -> tensor:
    words = (words & 0x55555555) + ((words >> 1) & 0x55555555)
    words = (words & 0x33333333) + ((words >> 2) & 0x33333333)
    return (((words + (words >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24


@triton.jit
def append_bits(
    words: tensor, firsts: tensor, listed: tensor, size: tensor, room: tensor
) -> tensor:
    """Append `first + n` for each word's set bits n, while there is room. Give the size needed."""
    counts = _count_bits(words)
    slots, rounds = size + tl.cumsum(counts, 0) - counts, tl.max(counts)
    while rounds > 0:
        lowest = words & -words
        tl.store(listed + slots, firsts + _count_bits(lowest - 1), (words != 0) & (slots < room))
        words, slots, rounds = words ^ lowest, slots + 1, rounds - 1
    return size + tl.sum(counts)


@triton.jit
def append_chosen(
    chosen: tensor, blocks: tensor, listed: tensor, size: tensor, room: tensor
) -> tensor:
    """Like `append_bits`, for the ids of a tile's chosen tokens."""
    firsts = blocks[:, None] * BLOCK + tl.arange(0, BLOCK // 32)[None, :] * 32
    words = tl.reshape(as_words(chosen), (firsts.numel,))
    return append_bits(words, tl.reshape(firsts, (firsts.numel,)), listed, size, room)


@triton.jit(do_not_specialize=["stride", "vocabulary"], do_not_specialize_on_alignment=["allowed"])
def pack_mask(allowed: tensor, stride: tensor, vocabulary: tensor, bits: tensor) -> None:
    """Booleans to bits, which torch could do only with a copy the size of the mask."""
    index, width = tl.program_id(0).to(tl.int64), tl.cdiv(vocabulary, 32)
    words = tl.program_id(1) * (CHUNK // 8) + tl.arange(0, CHUNK // 8)
    ids = words[:, None] * 32 + tl.arange(0, 32)[None, :]
    ones = (tl.load(allowed + index * stride + ids, ids < vocabulary, 0) != 0).to(tl.int32)
    tl.store(bits + index * width + words, tl.sum(ones << (ids & 31), 1), words < width)
