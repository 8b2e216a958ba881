"""The draw: the token with the best score `logit - log(noise)`, opening few blocks."""

import math

import numpy as np

from logitsieve.backends.cpu.build.functions import kernel
from logitsieve.backends.cpu.build.memory import advance
from logitsieve.backends.cpu.constants import BLOCK
from logitsieve.backends.cpu.kernels import blocks, smoothed_sums
from logitsieve.backends.cpu.kernels.noise import block_noise, find_noise_bounds, own_uniform
from logitsieve.backends.cpu.kernels.reductions import (
    count_between,
    dense_weights,
    mass_between,
    weigh_list,
)
from logitsieve.backends.cpu.kernels.row import (
    INF,
    above,
    best_token,
    block_of,
    has_smoothing,
    logit_of,
    pop_member,
    raw_range,
    round_up,
    top_raw,
)
from logitsieve.backends.cpu.layout import Instruction, Row, RowJob

FEW = 64
"""For a list this short, bounding every block's noise costs more than it saves."""
MAX_NOISE = 28.0
"""No noise adds more to a score: the least is 2**-33 / 128."""


@kernel
def score_of(job: RowJob, token: int, gap: float, least: float, leader: int, best: float) -> float:
    """The token's score, or -inf if a bound shows that it cannot beat `best`."""
    if token == leader:
        return gap - math.log(least)
    own = own_uniform(job, token)
    if gap - math.log(least + own) < best:  # Its own noise is at least this uniform number.
        return -INF
    return gap - math.log(least - math.log1p(-own))


@kernel
def gumbel_max(
    row: Row, job: RowJob, argmax: int, top: float, temperature: float, floor: float, floor_id: int
) -> tuple[int, float]:
    """The winner, and its logit, among the tokens ranked before `floor_id` with logit `floor`."""
    least, leader = block_noise(job, argmax // BLOCK)
    best = score_of(job, argmax, 0.0, least, leader, -INF)
    winner, winning, noise_bounds, raw = argmax, top, row.noise_bounds, top_raw(row)
    bounded = raw > -INF or row.size > FEW

    for index in range(row.size):
        token, value = row.ids[index], row.values[index]
        gap = (value - top) / temperature
        if bounded and gap + noise_bounds[token // BLOCK] < best:
            continue
        if value > floor or (value == floor and token < floor_id):
            least, leader = block_noise(job, token // BLOCK)
            score = score_of(job, token, gap, least, leader, best)
            if score > best:
                best, winner, winning = score, token, value
    if raw == -INF:
        return winner, winning

    low, maxima = raw_range(row, floor, INF)[0], row.maxima
    is_smoothed = has_smoothing(row)
    per_raw = 0.0 if is_smoothed else 1 / (row.divisor * temperature)
    if is_smoothed:  # No line bounds its logits closely, so each block's maximum is worked out.
        low = max(low, raw_range(row, top + (best - MAX_NOISE) * temperature, INF)[0])
    start = (logit_of(row, raw) - top) / temperature
    for block in range(row.blocks):
        bound = (maxima[block] - raw) * per_raw + noise_bounds[block]
        if bound < best - start or maxima[block] < low:
            continue
        if is_smoothed:
            gap = (logit_of(row, np.float64(maxima[block])) - top) / temperature
            if gap + noise_bounds[block] < best:
                continue
        raw_logits = block_of(row, block)
        least, leader = block_noise(job, block)
        reach = -math.log(least)
        # Rounding this to the nearest raw logit cannot pass over a raw logit that is above it.
        needed = (
            low if is_smoothed else max(low, raw + (best - start - noise_bounds[block]) / per_raw)
        )
        first, second = blocks.members(raw_logits, needed, row.high)
        # The leader goes first: on a flat row, it rules out all the others.
        offset, is_due = leader % BLOCK, low <= raw_logits[leader % BLOCK] <= row.high
        while is_due or first | second:
            if not is_due:
                offset, first, second = pop_member(first, second)
            token, value = block * BLOCK + offset, logit_of(row, np.float64(raw_logits[offset]))
            gap, is_due = (value - top) / temperature, False
            if gap + reach > best and (value > floor or (value == floor and token < floor_id)):
                score = score_of(job, token, gap, least, leader, best)
                if score > best:
                    best, winner, winning = score, token, value
    return winner, winning


@kernel
def ties_before(row: Row, token: int, value: float) -> int:
    """How many tokens have this logit and a lower id."""
    block = token // BLOCK
    count = count_between(row, value, value, 0, block)[0]
    low, high = raw_range(row, value, value)
    for offset in range(token % BLOCK):
        count += low <= block_of(row, block)[offset] <= high
    for index in range(row.size):
        count += row.values[index] == value and block * BLOCK <= row.ids[index] < token
    return count


@kernel
def is_in_nucleus(row: Row, op: Instruction, token: int, value: float, top: float) -> bool:
    """Whether the tokens ranked before this one fall short of top-p's mass.

    The total weight lies between bounds that come from the maxima of the blocks not yet read.
    Blocks are read from the highest down, until the bounds agree on the answer.
    """
    listed = weigh_list(row, top)
    ahead = mass_between(row, above(value), INF, 0, row.blocks, top)
    ahead += math.exp(value - top) * ties_before(row, token, value)
    low, raw, rate, weight = dense_weights(row, top)
    level, read_from, read, stride = raw_range(row, value, INF)[0], INF, 0.0, 2 * row.divisor
    is_smoothed, high = has_smoothing(row), row.high
    if is_smoothed:  # Its range starts at inf if no raw logit reaches the value.
        level, stride = min(level, raw), 1 / row.smoothing_scale
    while True:
        level, unread = max(level, low), 0.0
        for block in range(row.blocks):
            if level <= row.maxima[block] < read_from:
                raw_logits = block_of(row, block)
                if is_smoothed:
                    read += smoothed_sums.mass_of(row, raw_logits, low, high, raw, rate)
                else:
                    read += blocks.mass(raw_logits, low, high, raw, rate)
        under = -round_up(row, above(-level))
        for start in range(0, row.blocks if level > low else 0, BLOCK):
            maxima = advance(row.maxima, start)
            if is_smoothed:
                unread += smoothed_sums.mass_of(row, maxima, low, under, raw, rate)
            else:
                unread += blocks.mass(maxima, low, under, raw, rate)
        most = ahead / (listed + weight * (read + unread))
        least = ahead / (listed + weight * (read + BLOCK * unread))
        if most < op.a or (op.strict and most == op.a):
            return True
        if least > op.a or unread == 0:
            return False
        read_from, level, stride = level, level - stride, 1.5 * stride


@kernel
def draw_token(row: Row, job: RowJob, top_p: Instruction, rejects: bool) -> int:
    """Draw from the survivors. If `rejects`, first apply `top_p` and the temperatures after it."""
    argmax, top = best_token(row)
    if top_raw(row) > -INF or row.size > FEW:
        find_noise_bounds(row, job)
    elif row.size == 1:
        return argmax
    temperature = job.program.final_temperature if rejects else 1.0
    winner, value = 0, -INF
    while True:
        # Whatever ranks at or after a rejected winner is outside the nucleus too.
        winner, value = gumbel_max(row, job, argmax, top, temperature, value, winner)
        if not rejects or winner == argmax or is_in_nucleus(row, top_p, winner, value, top):
            return winner
