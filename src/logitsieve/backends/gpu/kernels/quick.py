"""The second kernel: temperature, top-k, top-p and min-p, from a row's peaks held in registers.

It may leave any row `UNDECIDED`, and the general kernel then takes it.
"""

import triton
import triton.language as tl
from triton.language import tensor

from logitsieve.backends.gpu.kernels.bits import append_chosen
from logitsieve.backends.gpu.kernels.layout import (
    BLOCK,
    LAST_ID,
    UNDECIDED,
    QuickChain,
    Requests,
    Scratch,
    read_quick_chain,
)
from logitsieve.backends.gpu.kernels.noise import Stream, gumbel, gumbel_bound
from logitsieve.backends.gpu.kernels.numbers import INF
from logitsieve.backends.gpu.kernels.race import RUNNERS, dealt, race_blocks, take_best
from logitsieve.backends.gpu.kernels.request import (
    MaskedLogits,
    find_slot,
    program_of,
    read_blocks,
    read_logits,
    read_tokens,
    row_start,
    stream_of,
)
from logitsieve.backends.gpu.kernels.summary import raw_top_of, total_of

READERS = tl.constexpr(64)
"""How many blocks are read in a round that needs no noise."""
_NO_KEY = tl.constexpr(-(2**60))


@triton.jit(
    do_not_specialize=["stride", "mask_stride", "slot_count", "signed_seeds", "integers_stride"],
    do_not_specialize_on_alignment=["mask"],
)
def pick_quickly(
    logits: tensor,
    stride: tensor,
    vocabulary: tensor,
    mask: tensor,
    mask_stride: tensor,
    requests: Requests,
    slot_count: tensor,
    signed_seeds: tensor,
    scratch: Scratch,
    integers_stride: tensor,
    tokens: tensor,
    aligned: tl.constexpr,
    has_mask: tl.constexpr,
    width: tl.constexpr,
    shortlist: tl.constexpr,
) -> None:
    """`width` is a power of two that covers the blocks. A top-k may look at `shortlist` tokens."""
    index = tl.program_id(0).to(tl.int64)
    slot, found = find_slot(requests, index, slot_count)
    stream, valid = stream_of(requests, slot, signed_seeds)
    chain = read_quick_chain(program_of(requests, slot))
    start = row_start(logits, index, stride, aligned)
    source = MaskedLogits(start, vocabulary, mask + index * mask_stride, has_mask)
    peaks_at = scratch.peaks + index * tl.cdiv(vocabulary, BLOCK)
    blocks = dealt(RUNNERS, width)
    peaks = _peaks(peaks_at, blocks, vocabulary)
    top = tl.max(peaks)

    token = tl.full((), UNDECIDED, tl.int32)
    is_sound = (raw_top_of(scratch, index, vocabulary) < INF) & (top > -INF)
    if chain.applies & found & valid & is_sound:
        if (chain.k == 1) & ~chain.k_keeps_ties:
            ids = tl.min(tl.where(peaks == top, blocks, LAST_ID)) * BLOCK + tl.arange(0, BLOCK)
            x = read_tokens(source, ids, ids < vocabulary)
            token = tl.min(tl.where(x == top, ids, LAST_ID))
        elif chain.k > 0:
            room = scratch.integers + index * integers_stride
            count = _list_contenders(source, chain, blocks, peaks, room, shortlist)
            if count <= shortlist:
                token = _race_list(source, stream, chain, top, room, count, shortlist)
        else:
            total = tl.zeros((), tl.float64)
            if chain.p_reach < INF:
                total = _weigh(source, peaks_at, chain, top, -INF, 0, INF, width)
            elif chain.p < 1:
                total = total_of(scratch, index, vocabulary, top, chain.p_scale)
            token = _race_row(source, stream, chain, peaks_at, blocks, peaks, top, total, width)
    tl.store(tokens + index, token)


@triton.jit
def _peaks(peaks_at: tensor, blocks: tensor, vocabulary: tensor) -> tensor:
    return tl.load(peaks_at + blocks, blocks * BLOCK < vocabulary, -INF)


@triton.jit
def _is_inside(chain: QuickChain, ahead: tensor, total: tensor) -> tensor:
    """Whether top-p keeps a token that has this weight ranked before it."""
    share = ahead / total
    return (ahead == 0) | (share < chain.p) | (chain.strict & (share == chain.p))


@triton.jit
def _race_row(
    source: MaskedLogits,
    stream: Stream,
    chain: QuickChain,
    peaks_at: tensor,
    blocks: tensor,
    peaks: tensor,
    top: tensor,
    total: tensor,
    width: tl.constexpr,
) -> tensor:
    """Race without the top-p. If the winner is outside it, so is all that ranks after it."""
    bounds = (peaks - top) * chain.scale + gumbel_bound(stream, blocks)
    bounds = tl.where(top - peaks <= chain.reach, bounds, -INF)
    floor, floor_id, token = -INF, 0, -1
    while token < 0:
        open_bounds = tl.where(peaks >= floor, bounds, -INF)
        _, token = race_blocks(
            source, stream, blocks, open_bounds, top, chain.scale, chain.reach,
            floor, floor_id, -INF, 0,
        )  # fmt: skip
        if chain.p < 1:
            floor = read_logits(source.logits, token, True)
            floor_id = tl.where(chain.p_keeps_ties, 0, token)
            enough = chain.p * total * 1.000001
            ahead = _weigh(source, peaks_at, chain, top, floor, floor_id, enough, width)
            token = tl.where(_is_inside(chain, ahead, total), token, -1)
    return token


@triton.jit
def _weigh(
    source: MaskedLogits,
    peaks_at: tensor,
    chain: QuickChain,
    top: tensor,
    floor: tensor,
    floor_id: tensor,
    enough: tensor,
    width: tl.constexpr,
) -> tensor:
    """The weight ranked before (`floor`, `floor_id`). It stops once that is past `enough`."""
    blocks = dealt(READERS, width)
    peaks = _peaks(peaks_at, blocks, source.vocabulary)
    peaks = tl.where((peaks >= floor) & (top - peaks <= chain.p_reach), peaks, -INF)
    total = tl.zeros((), tl.float64)
    peak, block, peaks = take_best(peaks, blocks)
    while (tl.max(peak) > -INF) & (total <= enough):
        x, ids = read_blocks(source, block, peak > -INF)
        counts = (top - x <= chain.p_reach) & ((x > floor) | ((x == floor) & (ids < floor_id)))
        total += tl.sum(tl.where(counts, tl.exp((x - top) * chain.p_scale), 0.0)).to(tl.float64)
        peak, block, peaks = take_best(peaks, blocks)
    return total


@triton.jit
def _rank_keys(x: tensor, ids: tensor) -> tensor:
    """Integers that are larger for a larger logit and, among equal logits, for a lower id."""
    bits = x.to(tl.int32, bitcast=True)
    keys = (tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64) << 24) + (ids ^ LAST_ID)
    return tl.where(x > -INF, keys, _NO_KEY)


@triton.jit
def _kth_largest(keys: tensor, k: tensor) -> tensor:
    """Or the smallest, if there are fewer. Each halving snaps to a key, which skips the voids."""
    low, high = tl.min(tl.where(keys > _NO_KEY, keys, -_NO_KEY)), tl.max(keys)
    while low < high:
        above = keys >= (low + high + 1) >> 1
        if tl.sum(above.to(tl.int32)) >= k:
            low = tl.min(tl.where(above, keys, high))
        else:
            high = tl.max(tl.where(above, low, keys))
    return low


@triton.jit
def _with_ties(key: tensor, keeps_ties: tensor) -> tensor:
    return tl.where(keeps_ties, key >> 24 << 24, key)


@triton.jit
def _list_contenders(
    source: MaskedLogits,
    chain: QuickChain,
    blocks: tensor,
    peaks: tensor,
    room: tensor,
    shortlist: tl.constexpr,
) -> tensor:
    """List some tokens that include the best k, and count them. The kth peak is their floor."""
    keys = _rank_keys(peaks, blocks * BLOCK + (BLOCK - 1))
    floor = _with_ties(_kth_largest(keys, chain.k), chain.k_keeps_ties)
    if tl.sum((keys > _NO_KEY).to(tl.int32)) < chain.k:
        floor = tl.full((), _NO_KEY + 1, tl.int64)
    chosen = tl.reshape(keys >= floor, (blocks.numel,))
    places = tl.cumsum(chosen.to(tl.int32), 0) - 1
    block_count = tl.max(places) + 1
    tl.store(
        room + shortlist + places,
        tl.reshape(blocks, (blocks.numel,)),
        chosen & (places < shortlist // 2),
    )
    tl.debug_barrier()

    count, done = tl.where(block_count > shortlist // 2, shortlist + 1, 0), 0
    while (done < block_count) & (count <= shortlist):
        lines = done + tl.arange(0, READERS)
        live = lines < block_count
        opened = tl.load(room + shortlist + lines, live, 0)
        x, ids = read_blocks(source, opened, live)
        count = append_chosen(_rank_keys(x, ids) >= floor, opened, room, count, shortlist)
        done += READERS
    tl.debug_barrier()
    return count


@triton.jit
def _race_list(
    source: MaskedLogits,
    stream: Stream,
    chain: QuickChain,
    top: tensor,
    room: tensor,
    count: tensor,
    shortlist: tl.constexpr,
) -> tensor:
    slots = tl.arange(0, shortlist)
    ids = tl.load(room + slots, slots < count, 0)
    x = read_logits(source.logits, ids, slots < count)
    keys = _rank_keys(x, ids)
    kept = keys >= _with_ties(_kth_largest(keys, chain.k), chain.k_keeps_ties)
    weight = tl.where(kept & (top - x <= chain.p_reach), tl.exp((x - top) * chain.p_scale), 0.0)
    total = tl.sum(weight).to(tl.float64)
    scores = (x - top) * chain.scale + gumbel(stream, ids // BLOCK, ids)
    scores = tl.where(kept & (top - x <= chain.reach), scores, -INF)
    token = -1
    while token < 0:
        key = tl.max(tl.where(scores == tl.max(scores), keys, _NO_KEY))
        token = (~key & LAST_ID).to(tl.int32)
        if chain.p < 1:
            before = keys > tl.where(chain.p_keeps_ties, key | LAST_ID, key)
            ahead = tl.sum(tl.where(before, weight, 0.0)).to(tl.float64)
            token = tl.where(_is_inside(chain, ahead, total), token, -1)
            scores = tl.where(before, scores, -INF)
    return token
