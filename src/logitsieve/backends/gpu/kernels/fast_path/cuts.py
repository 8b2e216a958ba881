"""Where a top-k, a top-p or a typical set ends. A threshold whose id is negative was not found."""

import triton
import triton.language as tl
from triton.language import tensor

from logitsieve.backends.gpu.kernels.fast_path.row import (
    READ_PER_ROUND,
    Prefix,
    Row,
    Threshold,
    earlier,
    gather,
    is_before,
    is_in,
    keys_of,
    read_gathered,
    read_maxima,
    threshold_after,
    threshold_at,
    weigh,
)
from logitsieve.backends.gpu.kernels.gumbel_max import interleaved
from logitsieve.backends.gpu.kernels.layout import BLOCK, LAST_ID, FastPathChain
from logitsieve.backends.gpu.kernels.numbers import INF, double

NO_RANK = tl.constexpr(-(2**60))
_DEPTH = tl.constexpr(2.5)
"""How much further each probe reaches, in nats, until one has passed the boundary."""
_MOST_PROBES = tl.constexpr(24)


@triton.jit
def ranks_of(keys: tensor, ids: tensor) -> tensor:
    """Integers that are larger for a larger key and, among equal keys, for a lower id."""
    bits = keys.to(tl.int32, bitcast=True)
    ranks = (tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64) << 24) + (ids ^ LAST_ID)
    return tl.where(keys > -INF, ranks, NO_RANK)


@triton.jit
def _place_after_rank(rank: tensor, with_ties: tensor) -> Threshold:
    bits = (rank >> 24).to(tl.int32)
    size = tl.abs(bits).to(tl.float32, bitcast=True)
    return threshold_after(
        tl.where(bits < 0, -size, size), (~rank & LAST_ID).to(tl.int32), with_ties
    )


@triton.jit
def _kth_largest(ranks: tensor, k: tensor) -> tensor:
    """Or the smallest, if there are fewer. Each halving snaps to a rank, which skips the voids."""
    low, high = tl.min(tl.where(ranks > NO_RANK, ranks, -NO_RANK)), tl.max(ranks)
    while low < high:
        above = ranks >= (low + high + 1) >> 1
        count = tl.sum(above.to(tl.int32))
        if count >= k:
            low = tl.min(tl.where(above, ranks, high))
            high = tl.where(count == k, low, high)
        else:
            high = tl.max(tl.where(above, low, ranks))
    return low


@triton.jit
def gather_best(
    row: Row, prefix: Prefix, k: tensor, with_ties: tensor, width: tl.constexpr
) -> tensor:
    """Gather some of a prefix's tokens that include its best k. The kth maximum is their floor."""
    blocks, threshold = interleaved(READ_PER_ROUND, width), prefix.threshold
    ranks = ranks_of(
        read_maxima(row.maxima, blocks, row.source.vocabulary), blocks * BLOCK + (BLOCK - 1)
    )
    if tl.sum((ranks > NO_RANK).to(tl.int32)) >= k:
        threshold = earlier(threshold, _place_after_rank(_kth_largest(ranks, k), with_ties))
    return gather(row, Prefix(threshold, prefix.reach), threshold_at(INF, 0), width)


@triton.jit
def end_of_top_k(
    row: Row, chain: FastPathChain, width: tl.constexpr, shortlist: tl.constexpr
) -> tuple[Threshold, tensor]:
    """And the weight that a top-p after it would find."""
    everything = Prefix(threshold_at(-INF, 0), tl.full((), INF, tl.float32))
    threshold, weight, count = threshold_at(INF, -1), double(0.0), chain.k
    if count <= row.room_size:
        count = gather_best(row, everything, chain.k, chain.k_keeps_ties, width)
    if count <= row.room_size:
        values, ids = read_gathered(row, count, shortlist)
        x, gaps = values.to(tl.float32), (values - row.top).to(tl.float32)
        threshold = _place_after_rank(_kth_largest(ranks_of(x, ids), chain.k), chain.k_keeps_ties)
        inside = (x > -INF) & is_in(row, Prefix(threshold, chain.p_reach), x, gaps, ids)
        weight = tl.sum(tl.where(inside, tl.exp(gaps * chain.p_scale), 0.0)).to(tl.float64)
    return threshold, weight


@triton.jit
def is_inside(chain: FastPathChain, ahead: tensor, total: tensor) -> tensor:
    """Whether the cut by mass keeps a token that has this weight before it."""
    share = ahead / total
    return (ahead == 0) | (share < chain.p) | (chain.strict & (share == chain.p))


@triton.jit
def end_of_mass(
    row: Row,
    chain: FastPathChain,
    total: tensor,
    known: Threshold,
    limit: Threshold,
    width: tl.constexpr,
    shortlist: tl.constexpr,
) -> Threshold:
    """Where the cut by mass ends, if that is before `limit`. It keeps all that is before `known`.

    The token at `near` is kept and the one at `far` is not. Probes move one or the other until the
    tokens between them fit in the room.
    """
    # `near` and `probe` must not start as one value: Triton's compiler would then take
    # `near = probe` for no change, and not carry `near` round the loop.
    near, near_weight, near_count = known, double(0.0), 0
    far, far_count, probe, probes = limit, tl.full((), LAST_ID, tl.int32), earlier(known, limit), 0
    while (far_count - near_count > row.room_size) & (probes < _MOST_PROBES):
        weight, count = weigh(row, Prefix(probe, chain.p_reach), chain.p_scale, double(INF), width)
        is_last = ~is_before(probe.key, probe.id, limit)
        is_last |= ~row.typical & (row.top - probe.key > chain.p_reach)
        if is_inside(chain, weight, total) & ~is_last:
            near, near_weight, near_count = probe, weight, count
        else:
            far, far_count = probe, count
            near_count = tl.where(probes == 0, count, near_count)
        deeper = near.key - _DEPTH / tl.where(row.typical, 1.0, chain.p_scale)
        key = tl.where(far_count < LAST_ID, near.key * 0.5 + far.key * 0.5, deeper)
        probe, probes = earlier(threshold_at(key, LAST_ID + 1), far), probes + 1

    if far_count - near_count > row.room_size:
        far = threshold_at(INF, -1)
    elif far_count > near_count:
        count = gather(row, Prefix(far, chain.p_reach), near, width)
        values, ids = read_gathered(row, count, shortlist)
        gaps = (values - row.top).to(tl.float32)
        ranks = ranks_of(keys_of(row, values.to(tl.float32), gaps), ids)
        weights = tl.exp(gaps * chain.p_scale)
        low, high = tl.min(tl.where(ranks > NO_RANK, ranks, -NO_RANK)), tl.max(ranks)
        while low < high:
            above = ranks >= (low + high + 1) >> 1
            ahead = near_weight + tl.sum(tl.where(above, weights, 0.0)).to(tl.float64)
            if is_inside(chain, ahead, total):
                high = tl.max(tl.where(above, low, ranks))
            else:
                low = tl.min(tl.where(above, ranks, high))
        far = earlier(_place_after_rank(low, chain.p_keeps_ties), limit)
    return far
