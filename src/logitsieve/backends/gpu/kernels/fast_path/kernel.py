"""One thread block for each row, which starts from the summary."""

import triton
import triton.language as tl
from triton.language import tensor

from logitsieve.backends.gpu.kernels.block_maxima import (
    LEAST_GAP,
    raw_logprob_of,
    raw_top_of,
    scale_of_sums,
    sums_of,
)
from logitsieve.backends.gpu.kernels.fast_path.cuts import end_of_mass, end_of_top_k
from logitsieve.backends.gpu.kernels.fast_path.drawing import (
    first_top,
    gumbel_max,
    key_of,
    value_of,
    write_best,
)
from logitsieve.backends.gpu.kernels.fast_path.edits import edit_list, list_edited
from logitsieve.backends.gpu.kernels.fast_path.row import (
    READ_PER_ROUND,
    STRIDE,
    Prefix,
    Row,
    read_maxima,
    threshold_after,
    threshold_at,
    weigh,
)
from logitsieve.backends.gpu.kernels.gumbel_max import interleaved
from logitsieve.backends.gpu.kernels.id_lookup import history_of
from logitsieve.backends.gpu.kernels.layout import (
    BLOCK,
    DRAW,
    SHORTLIST,
    UNDECIDED,
    FastPathChain,
    Requests,
    Results,
    Scratch,
    read_fast_path_chain,
    read_header,
)
from logitsieve.backends.gpu.kernels.noise import Stream
from logitsieve.backends.gpu.kernels.numbers import INF, double, store_logprobs, truth
from logitsieve.backends.gpu.kernels.request import (
    MaskedLogits,
    find_slot,
    program_of,
    row_start,
    stream_of,
)

MOST_TOP = tl.constexpr(64)
"""The most of the likeliest tokens that it reports. It finds them one at a time."""
_HIGHEST_EDITED = tl.constexpr(1e5)
"""Above this logit, rounding an edited value to float32 could lift a gap far over zero."""

_NUMBERS = """stride mask_stride slot_count signed_seeds history_capacity integers_stride
    list_capacity sorted_capacity mode top_count""".split()


@triton.jit(do_not_specialize=_NUMBERS, do_not_specialize_on_alignment=["mask"])
def run_fast_path(
    logits: tensor,
    stride: tensor,
    vocabulary: tensor,
    mask: tensor,
    mask_stride: tensor,
    requests: Requests,
    slot_count: tensor,
    signed_seeds: tensor,
    history_capacity: tensor,
    scratch: Scratch,
    integers_stride: tensor,
    list_capacity: tensor,
    sorted_capacity: tensor,
    results: Results,
    mode: tensor,
    top_count: tensor,
    aligned: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """`width` is a power of two that covers the blocks."""
    index = tl.program_id(0).to(tl.int64)
    slot, found = find_slot(requests, index, slot_count)
    stream, valid = stream_of(requests, slot, signed_seeds)
    program = program_of(requests, slot)
    chain, header = read_fast_path_chain(program), read_header(program, logits)
    history, fits = history_of(requests, slot, history_capacity, header)
    raw_top = raw_top_of(scratch, index, vocabulary)
    token = tl.full((), UNDECIDED, tl.int32)
    can_report = (top_count == 0) | (~chain.typical & (top_count <= MOST_TOP))
    if chain.applies & found & valid & fits & (raw_top < INF) & can_report:
        start, blocks = row_start(logits, index, stride, aligned), tl.cdiv(vocabulary, BLOCK)
        bits, has_bits = mask + index * mask_stride, truth(mask_stride >= 0)
        room, room_size = (
            scratch.integers + index * integers_stride,
            tl.full((), SHORTLIST, tl.int32),
        )
        list_ids = room + blocks * (BLOCK // 32)
        list_values = scratch.floats + index * (list_capacity + sorted_capacity)
        size, listed_top = 0, -INF
        if chain.edits > 0:
            size = list_edited(MaskedLogits(start, vocabulary, bits, has_bits), room, list_ids)
            bits, has_bits = room, tl.full((), 1, tl.int1)
            room, room_size = list_ids + list_capacity, room_size // 2
            listed_top = edit_list(
                program, chain.edits, history, start, list_ids, list_values, size, room
            )
        maxima_at = scratch.maxima + index * blocks
        top = tl.maximum(
            tl.max(read_maxima(maxima_at, interleaved(READ_PER_ROUND, width), vocabulary)),
            listed_top,
        )
        highest = tl.abs(top) * tl.maximum(chain.scale, chain.p_scale)
        if (top > -INF) & ((size == 0) | (highest < _HIGHEST_EDITED)):
            total, centre = double(1.0), 0.0
            scale = scale_of_sums(chain, mode)
            if scale > 0:
                total, moment = sums_of(scratch, index, vocabulary, top, scale)
                total, moment = _with_list(list_values, size, top, scale, total, moment)
                centre = (moment / total).to(tl.float32)
            row = Row(
                MaskedLogits(start, vocabulary, bits, has_bits), maxima_at, list_ids, list_values,
                size, room, room_size, top, chain.typical, chain.p_scale, centre,
            )  # fmt: skip
            logprobs_at = results.logprobs + index * (2 + top_count)
            token = _serve(
                row, chain, stream, total, listed_top < top, mode, top_count, logprobs_at,
                results.top_tokens + index * top_count, width,
            )  # fmt: skip
            if (mode == DRAW) & (token >= 0):
                raw = raw_logprob_of(scratch, index, start, vocabulary, raw_top, token)
                store_logprobs(logprobs_at + 1, raw, True)
    tl.store(results.tokens + index, token)


@triton.jit
def _with_list(
    values_at: tensor, size: tensor, top: tensor, scale: tensor, total: tensor, moment: tensor
) -> tuple[tensor, tensor]:
    done = 0
    while done < size:
        slots = done + tl.arange(0, STRIDE)
        gaps = (tl.load(values_at + slots, slots < size, -INF) - top).to(tl.float32) * scale
        total += tl.sum(tl.exp(gaps)).to(tl.float64)
        moment += tl.sum(tl.exp(gaps) * tl.maximum(gaps, LEAST_GAP)).to(tl.float64)
        done += STRIDE
    return total, moment


@triton.jit
def _serve(
    row: Row,
    chain: FastPathChain,
    stream: Stream,
    total: tensor,
    is_top_dense: tensor,
    mode: tensor,
    top_count: tensor,
    logprobs_at: tensor,
    top_tokens_at: tensor,
    width: tl.constexpr,
) -> tensor:
    """`total` is the whole row's weight, if the chain has a use for that."""
    threshold, token = threshold_at(-INF, 0), tl.full((), UNDECIDED, tl.int32)
    if (chain.k == 1) & ~chain.k_keeps_ties & is_top_dense:
        token = first_top(row, width)
        threshold = threshold_at(row.top, token + 1)
    else:
        if chain.k > 0:
            threshold, weight = end_of_top_k(row, chain, width, SHORTLIST)
            total = tl.where(chain.k_is_first, weight, total)
        if threshold.id >= 0:
            if (chain.p < 1) & ~chain.weighs_all & ~chain.k_is_first:
                near_top = Prefix(threshold_at(-INF, 0), chain.p_reach)
                total, _ = weigh(row, near_top, chain.p_scale, double(INF), width)
            token = gumbel_max(row, chain, stream, threshold, total, width)

    if (mode == DRAW) & (token >= 0):
        value = value_of(row, token)
        if chain.p < 1:
            known = threshold_after(key_of(row, value), token, chain.p_keeps_ties)
            threshold = end_of_mass(row, chain, total, known, threshold, width, SHORTLIST)
        token = tl.where(threshold.id >= 0, token, UNDECIDED)
        if threshold.id >= 0:
            kept = Prefix(threshold, chain.reach)
            if ~chain.keeps_all:
                total, _ = weigh(row, kept, chain.scale, double(INF), width)
            logprob = (value - row.top) * chain.scale - tl.log(total)
            store_logprobs(logprobs_at, logprob, True)
            if top_count > 0:
                is_written = write_best(
                    row, kept, chain.scale, tl.log(total), top_count, logprobs_at + 2,
                    top_tokens_at, width, SHORTLIST,
                )  # fmt: skip
                token = tl.where(is_written, token, UNDECIDED)
    return token
