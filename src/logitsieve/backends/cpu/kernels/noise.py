"""The random stream of `logitsieve.stream`, for kernels."""

import math

import numpy as np

from logitsieve.backends.cpu.build.functions import kernel
from logitsieve.backends.cpu.build.memory import advance
from logitsieve.backends.cpu.build.vectors import INT32, SINGLE, Block, Vector, on_block
from logitsieve.backends.cpu.constants import (
    BLOCK,
    BLOCK_NOISE,
    GATE,
    KEY_STEPS,
    MULTIPLIERS,
    ROUNDS,
    TOKEN_NOISE,
    WORD,
)
from logitsieve.backends.cpu.kernels import blocks
from logitsieve.backends.cpu.layout import Row, RowJob

u32, u64 = np.uint32, np.uint64

LN_2 = math.log(2)
# The float32 bias, 31 bits of the word and the block's 1/128; and slack that covers every rounding.
_LOG2_OFFSET = 127 + 31 + 7 + 0.002


@kernel
def philox(seed: int, index: int, step: int, lane: int, purpose: int) -> tuple[int, int]:
    """The first two output words."""
    c0, c1, c2, c3 = u32(index), u32(step), u32(lane), u32(purpose)
    k0, k1 = u32(seed), u32(seed >> 32)
    for _ in range(ROUNDS):
        first, second = u64(c0) * u64(MULTIPLIERS[0]), u64(c2) * u64(MULTIPLIERS[1])
        c0, c2 = u32(u32(second >> u64(32)) ^ c1 ^ k0), u32(u32(first >> u64(32)) ^ c3 ^ k1)
        c1, c3 = u32(second), u32(first)
        k0, k1 = u32(k0 + u32(KEY_STEPS[0])), u32(k1 + u32(KEY_STEPS[1]))
    return np.int64(c0).item(), np.int64(c1).item()


@kernel
def uniform(word: int) -> float:
    return (word + 0.5) / 2.0**32


@kernel
def gate(job: RowJob, nth: int) -> float:
    return uniform(philox(job.seed, nth, job.step, job.lane, GATE)[0])


@kernel
def block_noise(job: RowJob, block: int) -> tuple[float, int]:
    """The least noise in a block, and the token that has it."""
    w0, w1 = philox(job.seed, block, job.step, job.lane, BLOCK_NOISE)
    return -math.log1p(-uniform(w0)) / BLOCK, block * BLOCK + w1 % BLOCK


@kernel
def own_uniform(job: RowJob, token: int) -> float:
    return uniform(philox(job.seed, token, job.step, job.lane, TOKEN_NOISE)[0])


@on_block()
def _write_noise_bounds(
    out: Block, first: Vector, seed: Vector, step: Vector, lane: Vector
) -> None:
    """Philox for 128 blocks. Words sit in 64-bit lanes, whose upper halves may hold anything."""

    def reach(index: Vector) -> Vector:
        c0, c1, c2, c3 = index, step, lane, index.like(BLOCK_NOISE)
        k0, k1 = seed, seed >> 32
        for _ in range(ROUNDS):
            a, b = ((c & WORD).integer_times(m) for c, m in zip((c0, c2), MULTIPLIERS, strict=True))
            c0, c1, c2, c3 = (b >> 32) ^ c1 ^ k0, b, (a >> 32) ^ c3 ^ k1, a
            k0, k1 = k0.integer_add(KEY_STEPS[0]), k1.integer_add(KEY_STEPS[1])
        half = (c0.convert("trunc", INT32) >> 1).convert("sitofp", SINGLE) + 0.25
        log2 = half.convert("bitcast", INT32).convert("sitofp", SINGLE)
        return log2.times_plus(-LN_2 * 2.0**-23, LN_2 * _LOG2_OFFSET)

    out.store(reach(first.integer_add(first.counting(at))) for at in range(0, BLOCK, first.lanes))


@kernel
def find_noise_bounds(row: Row, job: RowJob) -> None:
    """Bound `-log(noise)` from above in every block that may win, without a logarithm.

    E(w) is at least U(w), and a float's bits, read as an integer, bound its log2 from below.
    """
    for start in range(0, row.blocks, BLOCK):
        if row.size or blocks.maximum(advance(row.maxima, start)) >= row.low:
            _write_noise_bounds(
                advance(row.noise_bounds, start), start, job.seed, job.step, job.lane
            )
