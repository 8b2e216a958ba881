"""Top-p where it keeps few tokens, without the whole row's weight.

A block weighs at most 128 times its maximum. So blocks are read from the highest down, until every
total that the unread ones allow puts the boundary at the same token.
"""

import math

from logitsieve.backends.cpu.build.functions import kernel
from logitsieve.backends.cpu.build.memory import advance
from logitsieve.backends.cpu.constants import BLOCK
from logitsieve.backends.cpu.kernels import blocks
from logitsieve.backends.cpu.kernels.boundary import BAND, BY_RANK, Goal, is_enough
from logitsieve.backends.cpu.kernels.prefix import quickselect
from logitsieve.backends.cpu.kernels.reductions import dense_weights, weigh_list
from logitsieve.backends.cpu.kernels.row import (
    INF,
    above,
    block_of,
    clear_range,
    copy_to_list,
    pop_member,
    raw_range,
    round_up,
)
from logitsieve.backends.cpu.layout import Instruction, Row

FIRST_DEPTH, STRIDE = 8.0, 1.0
"""How far under the top raw logit's logit the first round of reading goes, and each later one."""
MOST_DOUBT = 0.5
"""Listing begins when the unread blocks hold at most this much of what top-p may remove."""
MOST_STRIDES = 16
SLACK = 1 + 1e-6
"""Covers the rounding of a block's sum."""


@kernel
def read_blocks(
    row: Row, least: float, most: float, low: float, raw: float, rate: float
) -> tuple[float, float]:
    """The weight of the blocks with maxima in `[least, most]`, and a bound on the lower ones."""
    read, unread, under, high = 0.0, 0.0, -round_up(row, above(-least)), row.high
    for start in range(0, row.blocks, BLOCK):
        maxima = advance(row.maxima, start)
        first, second = blocks.members(maxima, least, most)
        while first | second:
            offset, first, second = pop_member(first, second)
            read += blocks.mass(block_of(row, start + offset), low, high, raw, rate)
        unread += blocks.mass(maxima, low, under, raw, rate)
    return read, BLOCK * SLACK * unread


@kernel
def list_enough(row: Row, goal: Goal) -> bool:
    """Copy the best raw logits to the weighed list until it holds the prefix, if few will do."""
    size, level, high, copied = row.size, goal.top, row.high, 0.0
    for _ in range(MOST_STRIDES):
        level -= STRIDE
        low, weighed = raw_range(row, level, INF)[0], row.size
        for start in range(0, row.blocks if low <= high else 0, BLOCK):
            first, second = blocks.members(advance(row.maxima, start), low, INF)
            while first | second and row.size <= size + BAND:
                offset, first, second = pop_member(first, second)
                copy_to_list(row, start + offset, start + offset + 1, low, high, INF, -INF)
        if row.size > size + BAND:
            break
        high = min(high, -round_up(row, above(-low)))
        for index in range(weighed, row.size):
            row.weights[index] = math.exp(row.values[index] - goal.top)
            copied += row.weights[index]
        count, mass = row.size - size, copied
        for index in range(size):
            if row.values[index] >= level:
                count, mass = count + 1, mass + row.weights[index]
        if is_enough(goal, count, mass):
            return True
    row.size = size
    return False


@kernel
def nucleus_goal(op: Instruction, total: float, top: float) -> Goal:
    return Goal(BY_RANK, op.min_keep, op.a, op.strict, total, top)


@kernel
def keep_small_nucleus(row: Row, op: Instruction, top: float) -> float:
    """Apply top-p to an unsmoothed row and return 0, or weigh the list and return the total."""
    listed = weigh_list(row, top)
    low, raw, rate, weight = dense_weights(row, top)
    if weight == 0:
        return listed
    read, most, depth, size = 0.0, INF, FIRST_DEPTH, 0
    may_list = row.size <= row.short  # Then `list_enough` has room.
    while True:
        least = max(low, round_up(row, raw - depth * row.divisor)) if may_list else low
        more, unread = read_blocks(row, least, most, low, raw, rate)
        read, most = read + more, -round_up(row, above(-least))
        total, doubt = listed + weight * read, weight * unread
        strictest = nucleus_goal(op, total + doubt, top)
        if may_list and not size and doubt <= MOST_DOUBT * (1 - op.a) * total:
            may_list = list_enough(row, strictest)
            size = row.size if may_list else 0
        if size:
            row.size, kept = size, 0.0
            quickselect(row, nucleus_goal(op, total, top), 0, 0, 0.0, op.keep_ties)
            for index in range(row.size):
                kept += row.weights[index]
            if doubt == 0 or is_enough(strictest, row.size, kept):
                clear_range(row)
                return 0.0
        elif doubt == 0:
            return total
        depth = max(depth + STRIDE, 1.1 * depth)
