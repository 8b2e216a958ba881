"""The random stream of `logitsieve.stream`, for kernels."""

import math

import numpy as np

from logitsieve.backends.cpu.compiling import kernel
from logitsieve.backends.cpu.layout import Job
from logitsieve.backends.cpu.row import Row
from logitsieve.stream import (
    BLOCK,
    BLOCK_NOISE,
    COIN,
    KEY_STEPS,
    MULTIPLIERS,
    ROUNDS,
    TOKEN_NOISE,
)

u32, u64, f32 = np.uint32, np.uint64, np.float32

LN_2 = math.log(2)
# The float32 bias, U's 2**-32 and the block's 1/128; and slack that covers every rounding.
_LOG2_OFFSET = 127 + 32 + 7 + 0.002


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
    return np.int64(c0), np.int64(c1)


@kernel
def uniform(word: int) -> float:
    return (word + 0.5) / 2.0**32


@kernel
def coin(job: Job, nth: int) -> float:
    return uniform(philox(job.seed, nth, job.step, job.lane, COIN)[0])


@kernel
def block_noise(job: Job, block: int) -> tuple[float, int]:
    """The least noise in a block, and the token that has it."""
    w0, w1 = philox(job.seed, block, job.step, job.lane, BLOCK_NOISE)
    return -math.log1p(-uniform(w0)) / BLOCK, block * BLOCK + w1 % BLOCK


@kernel
def own_uniform(job: Job, token: int) -> float:
    return uniform(philox(job.seed, token, job.step, job.lane, TOKEN_NOISE)[0])


@kernel
def find_reaches(row: Row, job: Job) -> None:
    """Bound `-log(noise)` from above in every block, without a logarithm.

    E(w) is at least U(w), and a float's bits, read as an integer, bound its log2 from below.
    """
    reaches, seed, step, lane = row.reaches, job.seed, job.step, job.lane
    for block in range(row.blocks):
        word = philox(seed, block, step, lane, BLOCK_NOISE)[0]
        bits = f32(f32(u32(word)) + f32(0.5)).view(np.int32)
        reaches[block] = (f32(_LOG2_OFFSET) - f32(bits) * f32(2.0**-23)) * f32(LN_2)
