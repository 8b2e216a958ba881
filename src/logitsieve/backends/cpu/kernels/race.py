"""The draw: the token with the best score `logit - log(noise)`, opening few blocks."""

import math

import numpy as np

from logitsieve.backends.cpu.constants import BLOCK
from logitsieve.backends.cpu.jit.functions import kernel
from logitsieve.backends.cpu.jit.memory import advance
from logitsieve.backends.cpu.kernels import bent_sums, blocks
from logitsieve.backends.cpu.kernels.measure import (
    count_between,
    in_place_weights,
    mass_between,
    weigh_list,
)
from logitsieve.backends.cpu.kernels.noise import block_noise, find_reaches, own_uniform
from logitsieve.backends.cpu.kernels.row import (
    INF,
    above,
    best_token,
    block_of,
    is_bent,
    logit_of,
    pop_member,
    round_up,
    top_cell,
    window,
)
from logitsieve.backends.cpu.layout import Instruction, Job, Row

FEW = 64
"""For a list this short, bounding every block's noise costs more than it saves."""
MOST_REACH = 28.0
"""No noise adds more to a score: the least is 2**-33 / 128."""


@kernel
def score_of(job: Job, token: int, gap: float, least: float, leader: int, best: float) -> float:
    """The token's score, or -inf if a bound shows that it cannot beat `best`."""
    if token == leader:
        return gap - math.log(least)
    own = own_uniform(job, token)
    if gap - math.log(least + own) < best:  # Its own noise is at least this uniform number.
        return -INF
    return gap - math.log(least - math.log1p(-own))


@kernel
def race(
    row: Row, job: Job, favourite: int, top: float, temperature: float, floor: float, floor_id: int
) -> tuple[int, float]:
    """The winner, and its logit, among the tokens ranked before `floor_id` with logit `floor`."""
    least, leader = block_noise(job, favourite // BLOCK)
    best = score_of(job, favourite, 0.0, least, leader, -INF)
    winner, winning, reaches, cell = favourite, top, row.reaches, top_cell(row)
    bounded = cell > -INF or row.size > FEW

    for index in range(row.size):
        token, value = row.ids[index], row.values[index]
        gap = (value - top) / temperature
        if bounded and gap + reaches[token // BLOCK] < best:
            continue
        if value > floor or (value == floor and token < floor_id):
            least, leader = block_noise(job, token // BLOCK)
            score = score_of(job, token, gap, least, leader, best)
            if score > best:
                best, winner, winning = score, token, value
    if cell == -INF:
        return winner, winning

    low, peaks = window(row, floor, INF)[0], row.peaks
    bent = is_bent(row)
    per_cell = 0.0 if bent else 1 / (row.divisor * temperature)
    if bent:  # No line bounds its logits closely, so each block's peak is worked out below.
        low = max(low, window(row, top + (best - MOST_REACH) * temperature, INF)[0])
    start = (logit_of(row, cell) - top) / temperature
    for block in range(row.blocks):
        if (peaks[block] - cell) * per_cell + reaches[block] < best - start or peaks[block] < low:
            continue
        if bent:
            gap = (logit_of(row, np.float64(peaks[block])) - top) / temperature
            if gap + reaches[block] < best:
                continue
        cells = block_of(row, block)
        least, leader = block_noise(job, block)
        reach = -math.log(least)
        # Rounding this to the nearest cell cannot pass over a cell that is above it.
        needed = low if bent else max(low, cell + (best - start - reaches[block]) / per_cell)
        first, second = blocks.members(cells, needed, row.high)
        # The leader goes first: on a flat row, it rules out all the others.
        place, is_due = leader % BLOCK, low <= cells[leader % BLOCK] <= row.high
        while is_due or first | second:
            if not is_due:
                place, first, second = pop_member(first, second)
            token, value = block * BLOCK + place, logit_of(row, np.float64(cells[place]))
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
    low, high = window(row, value, value)
    for place in range(token % BLOCK):
        count += low <= block_of(row, block)[place] <= high
    for index in range(row.size):
        count += row.values[index] == value and block * BLOCK <= row.ids[index] < token
    return count


@kernel
def is_in_nucleus(row: Row, op: Instruction, token: int, value: float, top: float) -> bool:
    """Whether the tokens ranked before this one fall short of top-p's mass.

    The total weight lies between bounds that come from the peaks of the blocks not yet read.
    Blocks are read from the highest down, until the bounds agree on the answer.
    """
    listed = weigh_list(row, top)
    ahead = mass_between(row, above(value), INF, 0, row.blocks, top)
    ahead += math.exp(value - top) * ties_before(row, token, value)
    low, cell, rate, weight = in_place_weights(row, top)
    level, read_from, read, stride = window(row, value, INF)[0], INF, 0.0, 2 * row.divisor
    bent, high = is_bent(row), row.high
    if bent:  # Its window starts at inf if no cell reaches the value.
        level, stride = min(level, cell), 1 / row.bend_scale
    while True:
        level, unread = max(level, low), 0.0
        for block in range(row.blocks):
            if level <= row.peaks[block] < read_from:
                cells = block_of(row, block)
                if bent:
                    read += bent_sums.mass_of(row, cells, low, high, cell, rate)
                else:
                    read += blocks.mass(cells, low, high, cell, rate)
        under = -round_up(row, above(-level))
        for start in range(0, row.blocks if level > low else 0, BLOCK):
            peaks = advance(row.peaks, start)
            if bent:
                unread += bent_sums.mass_of(row, peaks, low, under, cell, rate)
            else:
                unread += blocks.mass(peaks, low, under, cell, rate)
        most = ahead / (listed + weight * (read + unread))
        least = ahead / (listed + weight * (read + BLOCK * unread))
        if most < op.a or (op.strict and most == op.a):
            return True
        if least > op.a or unread == 0:
            return False
        read_from, level, stride = level, level - stride, 1.5 * stride


@kernel
def draw_token(row: Row, job: Job, top_p: Instruction, tested: bool) -> int:
    """Draw from the survivors. If `tested`, first apply `top_p` and the temperatures after it."""
    favourite, top = best_token(row)
    if top_cell(row) > -INF or row.size > FEW:
        find_reaches(row, job)
    elif row.size == 1:
        return favourite
    temperature = job.program.final_temperature if tested else 1.0
    winner, value = 0, -INF
    while True:
        # Whatever ranks at or after a rejected winner is outside the nucleus too.
        winner, value = race(row, job, favourite, top, temperature, value, winner)
        if not tested or winner == favourite or is_in_nucleus(row, top_p, winner, value, top):
            return winner
