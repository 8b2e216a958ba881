"""Sums over a row's survivors."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import tensor

from logitsieve.backends.gpu.kernels.layout import TILE
from logitsieve.backends.gpu.kernels.numbers import INF, double, gaps, weights
from logitsieve.backends.gpu.kernels.row import Row, next_tile, start_sweep


class RowStats(NamedTuple):
    """A weight is `exp(gap)`. The sums are defined only for an op that `measures`."""

    top: tensor
    scale: tensor
    count: tensor
    """How many survive; without the sums, a bound on that."""
    total: tensor
    mean_gap: tensor
    squares: tensor
    """The sum of squared weights."""
    lowest_gap: tensor


@triton.jit(noinline=True)
def measure(row: Row, top: tensor, scale: tensor, count: tensor, wanted: tensor) -> RowStats:
    tl.debug_barrier()
    total, mean_gap, squares, lowest_gap = double(1.0), double(0.0), double(1.0), double(0.0)
    if wanted & (count > 1):
        counts, totals = tl.zeros((TILE,), tl.int32), tl.zeros((TILE,), tl.float64)
        moments, squared, lowest = totals, totals, totals
        sweep = start_sweep()
        while sweep.more:
            x, _, sweep = next_tile(row, sweep, double(-INF))
            gap = gaps(x, top, scale)
            weight = weights(gap, row.source.logits)
            counts += tl.sum((x > -INF).to(tl.int32), 1)
            totals += tl.sum(weight, 1)
            moments += tl.sum(weight * gap, 1)
            squared += tl.sum(weight * weight, 1)
            lowest = tl.minimum(lowest, tl.min(tl.where(x > -INF, gap, 0.0), 1))
        count, total, squares = tl.sum(counts), tl.sum(totals), tl.sum(squared)
        mean_gap, lowest_gap = tl.sum(moments) / total, tl.min(lowest)
    return RowStats(top, scale, count, total, mean_gap, squares, lowest_gap)


@triton.jit
def entropy(now: RowStats) -> tensor:
    return tl.log(now.total) - now.mean_gap


@triton.jit
def log_probability(now: RowStats, x: tensor) -> tensor:
    return tl.where(x > -INF, gaps(x, now.top, now.scale) - tl.log(now.total), -INF)


@triton.jit(noinline=True)
def deviation(row: Row, now: RowStats) -> tensor:
    """The gaps' standard deviation, in units of the lowest gap so that squares stay in range."""
    tl.debug_barrier()
    sums = tl.zeros((TILE,), tl.float64)
    squares, sweep = sums, start_sweep()
    while sweep.more:
        x, _, sweep = next_tile(row, sweep, double(-INF))
        share = tl.where(x > -INF, gaps(x, now.top, now.scale) / now.lowest_gap, 0.0)
        sums += tl.sum(share, 1)
        squares += tl.sum(share * share, 1)
    mean = tl.sum(sums) / now.count
    return tl.sqrt(tl.maximum(tl.sum(squares) / now.count - mean * mean, 0.0))


@triton.jit(noinline=True)
def count_likely(row: Row, now: RowStats, least: tensor, strict: tensor) -> tensor:
    """How many tokens have a probability of at least `least`, or with `strict`, above it."""
    tl.debug_barrier()
    floor = now.top + (tl.log(least * now.total) - 1e-3) / now.scale
    counts, sweep = tl.zeros((TILE,), tl.int32), start_sweep()
    while sweep.more:
        x, _, sweep = next_tile(row, sweep, floor)
        p = weights(gaps(x, now.top, now.scale), row.source.logits) / now.total
        counts += tl.sum(((x > -INF) & ((p > least) | (~strict & (p == least)))).to(tl.int32), 1)
    return tl.sum(counts)
