"""Closing in on the boundary of a prefix, with passes that only count and add.

Tokens are ordered by a *key*: the distance from a centre for typical sampling, and otherwise
minus the logit. Either way the first tokens of the order fill an interval of logits, a *span*.
"""

import math
from typing import NamedTuple

from logitsieve.backends.cpu.build.functions import kernel
from logitsieve.backends.cpu.build.memory import advance
from logitsieve.backends.cpu.constants import BLOCK
from logitsieve.backends.cpu.kernels import blocks
from logitsieve.backends.cpu.kernels.reductions import count_between, mass_between
from logitsieve.backends.cpu.kernels.row import INF, above, logit_of, round_up, top_raw
from logitsieve.backends.cpu.layout import Row

BY_RANK = INF
"""As a centre: order by falling logit."""

BAND = 512
"""Ordering this many tokens in the list costs about as much as one more pass."""
FIRST_BLOCKS = 16
MOST_PASSES = 64
"""Halving can stall on logits of wildly different sizes. The list then settles a wider band."""


class Goal(NamedTuple):
    """A prefix is long enough when it has so many `tokens` and the `share` of `total` weight."""

    centre: float
    tokens: int
    share: float
    """Negative if weight does not matter."""
    strict: int
    total: float
    top: float


class Span(NamedTuple):
    least: float
    most: float
    tokens: int
    mass: float


@kernel
def key_of(goal: Goal, value: float) -> float:
    return -value if goal.centre == BY_RANK else abs(value - goal.centre)


@kernel
def is_enough(goal: Goal, count: int, mass: float) -> bool:
    share = mass / goal.total
    return count >= goal.tokens and (share > goal.share if goal.strict else share >= goal.share)


@kernel
def measure(row: Row, goal: Goal, least: float, most: float, start: int, stop: int) -> Span:
    """Measure an interval of logits in some blocks, and shrink it to the tokens found."""
    count, lowest, highest = count_between(row, least, most, start, stop)
    weighed = goal.share >= 0 and count > 0
    mass = mass_between(row, least, most, start, stop, goal.top) if weighed else 0.0
    return Span(lowest, highest, count, mass)


@kernel
def level_of_maxima(row: Row, target: int) -> float:
    """A logit that the maxima of a few more than `target` blocks reach, or of all there are."""
    level, ceiling = INF, top_raw(row)
    for start in range(0, row.blocks, BLOCK):
        level = min(level, blocks.extent(advance(row.maxima, start), row.low, INF)[1])
    probe = level
    for _ in range(12):
        count = 0
        for start in range(0, row.blocks, BLOCK):
            count += blocks.count_from(advance(row.maxima, start), probe)
        if count >= target or probe == level:
            level = probe
            if count <= target + target // 4:
                break
        else:
            ceiling = probe
        probe = round_up(row, level / 2 + ceiling / 2)
    return logit_of(row, level)


@kernel
def bracket(row: Row, goal: Goal) -> tuple[Span, Span, bool]:
    """An inner span that is too short and an outer one that is enough, with few tokens between.

    The flag says that there are many between them after all, since they tie. Some token must be
    dense, and the list must be weighed if weight matters.
    """
    by_rank = goal.centre == BY_RANK
    inner, outer = Span(INF, -INF, 0, 0.0), Span(-INF, INF, -1, 0.0)
    inner_key = -goal.top if by_rank else 0.0
    opened = max(min(goal.tokens, row.blocks), 0 if goal.share < 0 else FIRST_BLOCKS)
    stalled = False
    for _ in range(MOST_PASSES):
        far_key = max(key_of(goal, outer.least), key_of(goal, outer.most))
        if outer.tokens >= 0:
            key = inner_key / 2 + far_key / 2
        elif opened < 4 * row.blocks:  # Reach down from the top, where few blocks are opened.
            level = level_of_maxima(row, opened)
            key, opened = max(inner_key, -level if by_rank else goal.centre - level), 4 * opened
        else:
            key = INF
        least, most = (-key, INF) if by_rank else (goal.centre - key, goal.centre + key)
        if stalled:  # Leave out just the farthest logit, to see if the boundary is in its tie.
            least, most = outer.least, outer.most
            least = above(least) if key_of(goal, least) == far_key else least
            most = -above(-most) if key_of(goal, most) == far_key else most
        probe = measure(row, goal, max(least, outer.least), min(most, outer.most), 0, row.blocks)

        if is_enough(goal, probe.tokens, probe.mass) or (key == INF and outer.tokens < 0):
            outer, stalled = probe, probe.tokens == outer.tokens
        elif stalled:
            return probe, outer, outer.tokens - probe.tokens > BAND
        else:
            stalled = outer.tokens >= 0 and probe.tokens == inner.tokens
            inner, inner_key = probe, key
        if outer.tokens >= 0 and outer.tokens - inner.tokens <= BAND:
            break
    return inner, outer, False


@kernel
def split_tie(row: Row, goal: Goal, inner: Span, outer: Span) -> tuple[int, int, Span]:
    """Find the few blocks in which a long tie must be broken, by lower id.

    Returns their range, and `inner` with the tied tokens of earlier blocks added to its sums.
    """
    start, stop, count, mass = 0, row.blocks, inner.tokens, inner.mass
    while stop - start > math.ceil(BAND / BLOCK):
        middle = (start + stop) // 2
        wide = measure(row, goal, outer.least, outer.most, start, middle)
        narrow = measure(row, goal, inner.least, inner.most, start, middle)
        more_count, more_mass = count + wide.tokens - narrow.tokens, mass + wide.mass - narrow.mass
        if is_enough(goal, more_count, more_mass):
            stop = middle
        else:
            start, count, mass = middle, more_count, more_mass
    return start, stop, Span(inner.least, inner.most, count, mass)
