"""Splitting a row into the tokens that are listed and the dense ones."""

import triton
import triton.language as tl
from triton.language import tensor

from logitsieve.backends.gpu.kernels.bits import append_bits
from logitsieve.backends.gpu.kernels.id_lookup import TokenHistory, first_editable
from logitsieve.backends.gpu.kernels.layout import BLOCK, CHUNK, Header
from logitsieve.backends.gpu.kernels.numbers import INF
from logitsieve.backends.gpu.kernels.request import MaskedLogits, read_blocks, read_tokens
from logitsieve.backends.gpu.kernels.row import (
    Row,
    has_blocks,
    next_blocks,
    replace_maxima,
    start_sweep,
)


@triton.jit(noinline=True)
def list_editable(
    header: Header, history: TokenHistory, vocabulary: tensor, bits: tensor, list_ids: tensor
) -> tensor:
    """Write the ids that the program may edit, each once and in order, and count them."""
    tl.debug_barrier()
    words = tl.cdiv(vocabulary, 32)
    start, size = first_editable(header, history), 0
    if header.whole:
        while size < vocabulary:
            ids = size + tl.arange(0, CHUNK)
            tl.store(list_ids + ids, ids, ids < vocabulary)
            size += CHUNK
        size = vocabulary
    elif (start < history.length) | (header.named_count > 0):
        done = 0
        while done < words:
            offsets = done + tl.arange(0, CHUNK)
            tl.store(bits + offsets, 0, offsets < words)
            done += CHUNK
        tl.debug_barrier()
        _set_bits(bits, history.tokens + start, history.length - start)
        _set_bits(bits, header.named, header.named_count)
        tl.debug_barrier()
        size = _write_ids(bits, words, list_ids)
    tl.debug_barrier()
    return size


@triton.jit
def _set_bits(bits: tensor, listed: tensor, count: tensor) -> None:
    done = 0
    while done < count:
        offsets = done + tl.arange(0, CHUNK)
        ids = tl.load(listed + offsets, offsets < count, 0).to(tl.int32)
        one = tl.full((CHUNK,), 1, tl.int32)
        tl.atomic_or(bits + (ids >> 5), one << (ids & 31), offsets < count, sem="relaxed")
        done += CHUNK


@triton.jit
def _write_ids(bits: tensor, words: tensor, list_ids: tensor) -> tensor:
    size, done = 0, 0
    while done < words:
        offsets = done + tl.arange(0, CHUNK)
        size = append_bits(
            tl.load(bits + offsets, offsets < words, 0), offsets * 32, list_ids, size, words * 32
        )
        done += CHUNK
    return size


@triton.jit(noinline=True)
def fill(row: Row, given: MaskedLogits, whole: tensor, is_used: tensor) -> None:
    """Make the row what the caller gave. If it `is_used`, the summary's maxima are gone."""
    tl.debug_barrier()
    done, words = 0, tl.cdiv(given.vocabulary, 32)
    while done < words:
        offsets = done + tl.arange(0, CHUNK)
        allowed = tl.load(given.bits + offsets, given.has_bits & (offsets < words), -1)
        tl.store(row.source.bits + offsets, allowed, offsets < words)
        done += CHUNK
    if is_used & ~whole:
        replace_maxima(row, INF, INF)
    tl.debug_barrier()

    done = 0
    while done < row.list_size:
        slots = done + tl.arange(0, CHUNK)
        live = slots < row.list_size
        ids = tl.load(row.list_ids + slots, live, 0)
        tl.store(row.list_values + slots, read_tokens(given, ids, live).to(tl.float64), live)
        # +inf marks a maximum to find again. A block's first listed token speaks for it.
        earlier = tl.load(row.list_ids + slots - 1, live & (slots > 0), -BLOCK)
        is_first = live & (ids >> 7 != earlier >> 7)
        tl.store(row.maxima + (ids >> 7), tl.where(whole, -INF, INF), is_first)
        others = ~(tl.full((CHUNK,), 1, tl.int32) << (ids & 31))
        tl.atomic_and(row.source.bits + (ids >> 5), others, live & ~whole, sem="relaxed")
        done += CHUNK
    tl.debug_barrier()

    if (is_used | (row.list_size > 0)) & ~whole:
        cursor = start_sweep().cursor
        while has_blocks(row, cursor):
            blocks, is_marked, cursor = next_blocks(row, cursor, INF)
            x, _ = read_blocks(row.source, blocks, is_marked)
            tl.debug_barrier()
            tl.store(row.maxima + blocks, tl.max(x, 1), is_marked)
        tl.debug_barrier()
