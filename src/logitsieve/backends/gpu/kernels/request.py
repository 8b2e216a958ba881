"""Finding a row's request, and reading its logits."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import tensor

from logitsieve.backends.gpu.kernels.layout import BLOCK, Requests
from logitsieve.backends.gpu.kernels.noise import Stream
from logitsieve.backends.gpu.kernels.numbers import INF


class MaskedLogits(NamedTuple):
    """A row of logits, and which of them count."""

    logits: tensor
    vocabulary: tensor
    bits: tensor
    has_bits: tensor


@triton.jit
def find_slot(requests: Requests, index: tensor, slot_count: tensor) -> tuple[tensor, tensor]:
    """A slot that is safe to read, and whether it is the row's. 0 slots means one for each row."""
    given = tl.load(requests.slots + index, slot_count > 0, 0)
    found = (given >= 0) & (given < slot_count)
    return tl.where(slot_count > 0, tl.where(found, given, 0), index), found | (slot_count == 0)


@triton.jit
def program_of(requests: Requests, slot: tensor) -> tensor:
    return requests.programs + tl.load(requests.starts + slot)


@triton.jit
def stream_of(requests: Requests, slot: tensor, signed_seeds: tensor) -> tuple[Stream, tensor]:
    """The request's stream, and whether its arguments are in range."""
    seed = tl.load(requests.seeds + slot)
    step, lane = tl.load(requests.steps + slot), tl.load(requests.lanes + slot)
    valid = ((step | lane) >> 32 == 0) & ((seed >= 0) | (signed_seeds == 0))
    valid &= tl.load(requests.prompt_lengths + slot) >= 0
    return Stream(seed, step.to(tl.int32), lane.to(tl.int32)), valid


@triton.jit
def row_start(logits: tensor, index: tensor, stride: tensor, aligned: tl.constexpr) -> tensor:
    """Triton would pick vector widths, and so the order of sums, by each call's strides.

    The host's promise depends on the vocabulary alone, which keeps a row's result the same in
    any batch.
    """
    offset = index * stride
    if aligned:
        offset = tl.multiple_of(offset, 16)
    return logits + offset


@triton.jit
def read_logits(logits: tensor, ids: tensor, live: tensor) -> tensor:
    """Logits as float32, or float64 if they are that; -inf where not `live`."""
    if logits.dtype.element_ty == tl.int16:  # bfloat16, which the interpreter widens inexactly.
        # Triton miscompiles a negative fill for 16-bit integers: its sign spills into a neighbour.
        bits = tl.load(logits + ids, live, 0).to(tl.int32) << 16
        values = tl.where(live, bits.to(tl.float32, bitcast=True), -INF)
    elif logits.dtype.element_ty == tl.float16:
        values = tl.load(logits + ids, live, -INF).to(tl.float32)
    else:
        values = tl.load(logits + ids, live, -INF)
    return values


@triton.jit
def read_tokens(source: MaskedLogits, ids: tensor, live: tensor) -> tensor:
    words = tl.load(source.bits + (ids >> 5), live & source.has_bits, -1)
    return tl.where((words >> (ids & 31)) & 1 != 0, read_logits(source.logits, ids, live), -INF)


@triton.jit
def masked(x: tensor, source: MaskedLogits, blocks: tensor, live: tensor) -> tensor:
    """Apply the bits to whole blocks. A load for each token would transpose the tile's layout."""
    offsets = blocks[:, None] * (BLOCK // 32) + tl.arange(0, BLOCK // 32)[None, :]
    words = tl.load(source.bits + offsets, live[:, None] & (offsets * 32 < source.vocabulary), 0)
    words = tl.reshape(tl.broadcast_to(words[:, :, None], (x.shape[0], BLOCK // 32, 32)), x.shape)
    return tl.where((words >> (tl.arange(0, BLOCK) & 31)[None, :]) & 1 != 0, x, -INF)


@triton.jit
def read_blocks(source: MaskedLogits, blocks: tensor, live: tensor) -> tuple[tensor, tensor]:
    """The logits and ids of some blocks, one in each line."""
    ids = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    x = read_logits(source.logits, ids, live[:, None] & (ids < source.vocabulary))
    if source.has_bits:
        x = masked(x, source, blocks, live)
    return x, ids
