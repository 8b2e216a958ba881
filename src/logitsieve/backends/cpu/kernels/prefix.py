"""Keeping the first tokens of an order, without sorting."""

from logitsieve.backends.cpu.build.functions import kernel
from logitsieve.backends.cpu.build.memory import advance
from logitsieve.backends.cpu.constants import BLOCK
from logitsieve.backends.cpu.kernels import blocks
from logitsieve.backends.cpu.kernels.boundary import (
    BAND,
    BY_RANK,
    Goal,
    Span,
    bracket,
    is_enough,
    key_of,
    level_of_maxima,
    split_tie,
)
from logitsieve.backends.cpu.kernels.reductions import weigh_list
from logitsieve.backends.cpu.kernels.row import (
    INF,
    best_token,
    clear_range,
    copy_to_list,
    find_block_max,
    keep_between,
    keep_within,
    narrow_range,
    pop_member,
    push,
    raw_range,
    top_logit,
    top_raw,
)
from logitsieve.backends.cpu.kernels.sorting import sort_weights
from logitsieve.backends.cpu.layout import Row


@kernel
def keep_best(row: Row) -> None:
    token, value = best_token(row)
    clear_range(row)
    row.size = 0
    push(row, token, value)


@kernel
def swap(row: Row, i: int, j: int) -> None:
    ids, values, weights = row.ids, row.values, row.weights
    ids[i], ids[j] = ids[j], ids[i]
    values[i], values[j] = values[j], values[i]
    weights[i], weights[j] = weights[j], weights[i]


@kernel
def quickselect(row: Row, goal: Goal, start: int, count: int, mass: float, keep_ties: int) -> None:
    """Of the list from `start` on, keep the first tokens that bring `count` and `mass` to the goal.

    This is quickselect: each round finds on which side of a random token the boundary lies.
    """
    first, stop, shuffle = start, row.size, 1
    ids, values, weights = row.ids, row.values, row.weights
    while start < stop:
        shuffle = (shuffle * 48271) % 2147483647
        swap(row, start + shuffle % (stop - start), stop - 1)
        pivot_key, pivot_id = key_of(goal, values[stop - 1]), ids[stop - 1]
        middle, ahead = start, 0.0
        for index in range(start, stop - 1):
            key = key_of(goal, values[index])
            earlier = (key < pivot_key) | ((key == pivot_key) & (ids[index] < pivot_id))
            ahead += weights[index] * earlier
            swap(row, index, middle)  # Harmless if not earlier, and cheaper than a branch.
            middle += earlier
        swap(row, middle, stop - 1)
        if middle > start and is_enough(goal, count + middle - start, mass + ahead):
            stop = middle
        else:
            count, mass = count + middle - start + 1, mass + ahead + weights[middle]
            start = middle + 1
            if is_enough(goal, count, mass):
                break
    if keep_ties and start > first:
        last_key = key_of(goal, values[start - 1])
        for index in range(start, row.size):
            if key_of(goal, values[index]) == last_key:
                swap(row, index, start)
                start += 1
    row.size = start


@kernel
def keep_prefix(row: Row, goal: Goal, keep_ties: int) -> None:
    """Keep the shortest prefix that meets the goal. If weight matters, the list must be weighed."""
    inner, outer = Span(INF, -INF, 0, 0.0), Span(-INF, INF, 0, 0.0)
    start, stop = 0, row.blocks  # The blocks in which tokens between the two spans are in doubt.
    if top_raw(row) > -INF and not _list_few_best(row, goal):
        found, outer, tied = bracket(row, goal)
        if tied and keep_ties:
            keep_between(row, outer.least, outer.most)
            return
        if tied:
            start, stop, inner = split_tie(row, goal, found, outer)
        elif outer.tokens > row.short:
            inner = found
        _list_band(row, inner, outer, start, stop)
        if goal.share >= 0:
            weigh_list(row, goal.top)

    certain = kept = 0
    for index in range(row.size):
        value, block = row.values[index], row.ids[index] // BLOCK
        in_inner, in_outer = inner.least <= value <= inner.most, outer.least <= value <= outer.most
        if in_inner or (in_outer and block < stop):
            row.ids[kept], row.values[kept] = row.ids[index], value
            row.weights[kept] = row.weights[index] if goal.share >= 0 else 0.0
            if in_inner or block < start:
                swap(row, kept, certain)
                certain += 1
            kept += 1
    row.size = kept
    quickselect(row, goal, certain, inner.tokens, inner.mass, keep_ties)


@kernel
def _list_few_best(row: Row, goal: Goal) -> bool:
    """For a small top-k, list every token down to the kth block maximum, unless they are many."""
    if goal.centre != BY_RANK or goal.share >= 0 or goal.tokens > min(BLOCK, row.blocks // 2):
        return False
    size = row.size
    if size + BAND + BLOCK > row.short:
        return False
    low, high = raw_range(row, level_of_maxima(row, goal.tokens), INF)
    for start in range(0, row.blocks, BLOCK):
        first, second = blocks.members(advance(row.maxima, start), low, INF)
        while first | second and row.size <= size + BAND:
            offset, first, second = pop_member(first, second)
            copy_to_list(row, start + offset, start + offset + 1, low, high, INF, -INF)
    if goal.tokens <= row.size - size <= BAND:
        clear_range(row)
        return True
    row.size = size
    return False


@kernel
def _list_band(row: Row, inner: Span, outer: Span, start: int, stop: int) -> None:
    """Leave dense only what is sure to stay: `inner`, and `outer` before block `start`."""
    low, high = raw_range(row, outer.least, outer.most)
    inner_low, inner_high = raw_range(row, inner.least, inner.most)
    copy_to_list(row, start, stop, low, high, inner_low, inner_high)
    if start == 0:
        narrow_range(row, inner_low, inner_high)
        return
    narrow_range(row, low, high)
    for block in range(start, row.blocks):
        if row.maxima[block] >= low:
            keep_within(row, block, inner_low, inner_high)
            find_block_max(row, block)


@kernel
def count_goal(centre: float, count: int, top: float) -> Goal:
    return Goal(centre, count, -1.0, 0, 1.0, top)


@kernel
def list_best(row: Row, target: int) -> int:
    """Write the `target` largest logits to `row.weights`, falling. Returns how many there are."""
    size, least, tie, most = row.size, -INF, -INF, row.size
    if top_raw(row) > -INF:
        inner, outer, tied = bracket(row, count_goal(BY_RANK, target, top_logit(row)))
        least, tie, most = inner.least if tied else outer.least, outer.least, outer.tokens
        low, high = raw_range(row, least, INF)
        copy_to_list(row, 0, row.blocks, low, high, INF, -INF)
    best, count = row.weights, 0
    for index in range(row.size):
        best[count] = row.values[index]
        count += best[count] >= least
    row.size = size  # The copies were only borrowed.

    sort_weights(row, 0 if row.overflowed else count)
    listed = min(target, most)
    if listed > row.capacity:
        row.overflowed, listed = 1, row.capacity
    for index in range(count, listed):
        best[index] = tie
    return listed
