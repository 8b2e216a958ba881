"""The ops that scale or cut. Each rule is the twin of a stage's definition."""

import math

from logitsieve.backends.cpu.build.functions import kernel
from logitsieve.backends.cpu.constants import (
    BLOCK,
    COLDEST,
    FLAT_CURVE,
    LARGEST_TOP,
    STEEPEST_DROP,
    ZIPF_SAMPLE,
    Kind,
    Rule,
)
from logitsieve.backends.cpu.kernels import blocks
from logitsieve.backends.cpu.kernels.boundary import BY_RANK, Goal
from logitsieve.backends.cpu.kernels.formulas import gap
from logitsieve.backends.cpu.kernels.history_matching import is_listed_alone
from logitsieve.backends.cpu.kernels.nucleus import keep_small_nucleus
from logitsieve.backends.cpu.kernels.prefix import count_goal, keep_best, keep_prefix, list_best
from logitsieve.backends.cpu.kernels.reductions import (
    count_between,
    count_from,
    deviation,
    moments,
    total_mass,
)
from logitsieve.backends.cpu.kernels.row import (
    INF,
    above,
    block_of,
    divide,
    drop_removed,
    has_smoothing,
    keep_between,
    move_to_list,
    narrow_range,
    pop_member,
    raw_range,
    top_logit,
)
from logitsieve.backends.cpu.layout import Instruction, Row

TEMPERATURE, DYNAMIC = int(Rule.TEMPERATURE), int(Rule.DYNAMIC)
TOP_K, TOP_P, TYPICAL = int(Rule.TOP_K), int(Rule.TOP_P), int(Rule.TYPICAL)
TAIL_FREE, TOP_H = int(Rule.TAIL_FREE), int(Rule.TOP_H)
MIROSTAT_1, MIROSTAT_2 = int(Rule.MIROSTAT_1), int(Rule.MIROSTAT_2)
MIN_P, TOP_A, EPSILON = int(Rule.MIN_P), int(Rule.TOP_A), int(Rule.EPSILON)
ETA, P_LESS, TOP_N_SIGMA = int(Rule.ETA), int(Rule.P_LESS), int(Rule.TOP_N_SIGMA)
XTC = int(Rule.XTC)

LN_2 = math.log(2)
FLOOR = int(Kind.FLOOR)


@kernel
def scale(row: Row, op: Instruction) -> bool:
    """Like every op, this returns whether it knew the rule."""
    temperature = op.a
    if op.rule == DYNAMIC:
        count = count_from(row, -INF)
        if count == 1:
            return True
        total, mean_gap, _ = moments(row, top_logit(row), False)
        flatness = max(0.0, min((math.log(total) - mean_gap) / math.log(count), 1.0))
        temperature = op.a + (op.b - op.a) * math.pow(flatness, op.values[0])
        temperature = max(temperature, min(op.b, COLDEST))
    elif op.rule != TEMPERATURE:
        return False
    if temperature == 0:
        keep_best(row)
    else:
        divide(row, max(temperature, min(abs(top_logit(row)) / LARGEST_TOP, 1.0)))
    return True


@kernel
def floor_offset(row: Row, op: Instruction, top: float, state: float) -> float:
    """The lowest logit that a threshold keeps, relative to the top. NaN for an unknown rule."""
    if op.rule == MIN_P:
        return math.log(op.a)
    if op.rule == TOP_N_SIGMA:
        return -op.a * deviation(row)
    if op.rule == ETA or op.rule == P_LESS:
        total, mean_gap, least = moments(row, top, op.rule == P_LESS)
        if op.rule == ETA:
            least = min(op.a, math.sqrt(op.a) * math.exp(mean_gap) / total)
        elif op.a and row.vocabulary > 1:
            least = max((row.vocabulary * least - 1) / (row.vocabulary - 1), 0.0)
        return math.log(least * total)
    total = total_mass(row, top)
    if op.rule == TOP_A:
        return math.log(op.a / total)
    if op.rule == EPSILON:
        return math.log(op.a * total)
    if op.rule == MIROSTAT_2:
        return math.log(total) - state * LN_2
    return math.nan


@kernel
def level_at(top: float, offset: float) -> float:
    """The least logit whose gap from `top` is at least `offset`, even if `top` dwarfs it."""
    level = top + offset
    return above(level) if level - top < offset else level


@kernel
def cut(row: Row, op: Instruction, state: float) -> bool:
    """Run a FLOOR or PREFIX op. A floor that too few tokens reach becomes a prefix."""
    top, count, centre = top_logit(row), op.k, BY_RANK
    if op.kind == FLOOR:
        offset = floor_offset(row, op, top, state)
        if math.isnan(offset):
            return False
        level = level_at(top, min(offset, 0.0))
        none_pass = op.rule == MIROSTAT_2 and offset > 0  # It keeps one token then, not a tie.
        if not none_pass and (op.min_keep == 1 or count_from(row, level) >= op.min_keep):
            keep_between(row, level, INF)
            return True
    elif op.rule == TOP_P or op.rule == TYPICAL:
        total = 0.0
        if op.rule == TYPICAL:
            total, mean_gap, _ = moments(row, top, False)
            centre = top + mean_gap
            if op.k:
                keep_prefix(row, count_goal(centre, op.k, top), op.keep_ties)
                top = top_logit(row)
        if op.a < 1:
            if op.rule == TOP_P and not has_smoothing(row):
                total = keep_small_nucleus(row, op, top)
                if total == 0:
                    return True
            elif op.rule == TOP_P or op.k:
                total = total_mass(row, top)
            keep_prefix(row, Goal(centre, op.min_keep, op.a, op.strict, total, top), op.keep_ties)
        return True
    elif op.rule == TAIL_FREE:
        count = tail_free_count(row, op, top)
    elif op.rule == TOP_H:
        count = top_h_count(row, op, top)
    elif op.rule == MIROSTAT_1:
        count = zipf_count(row, state)
    elif op.rule != TOP_K:
        return False

    count = max(count, op.min_keep)
    if count == 1 and not op.keep_ties:
        keep_best(row)
    elif count < row.vocabulary:
        keep_prefix(row, count_goal(centre, count, top), op.keep_ties)
    return True


@kernel
def tail_free_count(row: Row, op: Instruction, top: float) -> int:
    """Sort ever more of the best tokens, until the rest can no longer move the boundary."""
    weights, depth, total = row.weights, 64, 0.0
    while not row.overflowed:
        listed = list_best(row, depth)
        complete = listed < depth
        if listed <= 2:
            break
        for index in range(listed):
            weights[index] = math.exp(weights[index] - top)
        # Second differences further down add up to at most twice the weight where they start.
        unseen = 0.0 if complete else 2 * weights[listed - 2]
        curvature = 0.0
        for index in range(listed - 2):
            second_difference = (
                weights[index + 2] - weights[index + 1] - (weights[index + 1] - weights[index])
            )
            curvature += abs(second_difference)
            weights[index] = curvature

        # No weight exceeds 1, so the vocabulary bounds their total and a pass is seldom needed.
        if total == 0 and curvature <= FLAT_CURVE * row.vocabulary:
            total = total_mass(row, top)
            continue  # That pass wrote over the list.
        if curvature + unseen <= FLAT_CURVE * total:
            ranks = count_from(row, -INF) - 2
            offset = int(op.a * ranks)
            offset += (offset + 1) / ranks <= op.a
            offset -= offset / ranks > op.a
            return offset if max(offset, op.min_keep) < ranks else row.vocabulary
        if curvature > FLAT_CURVE * total:
            earliest = latest = 0
            for index in range(listed - 2):
                earliest += weights[index] / curvature <= op.a
                latest += weights[index] / (curvature + unseen) <= op.a
            if earliest == latest and max(latest, op.min_keep) < listed - 2:
                return latest
            if complete:
                break
        depth *= 4
    return row.vocabulary


@kernel
def top_h_count(row: Row, op: Instruction, top: float) -> int:
    best, listed = row.weights, list_best(row, op.k)
    total = running = 0.0
    for index in range(listed):
        total += math.exp(best[index] - top)
    for index in range(listed):
        logprob = gap(best[index], top) - math.log(total)
        running -= math.exp(logprob) * logprob
        best[index] = running
    count = 0
    for index in range(listed):
        count += (best[index] / running if running > 0 else 1.0) <= op.a
    return count


@kernel
def zipf_count(row: Row, mu: float) -> int:
    best, listed = row.weights, list_best(row, ZIPF_SAMPLE)
    if listed == 1:
        return 1
    products = squares = 0.0
    for index in range(1, listed):
        span = math.log(index + 1) - math.log(index)
        products += span * min(best[index - 1] - best[index], STEEPEST_DROP)
        squares += span * span
    s, log_v = products / squares, math.log(row.vocabulary)
    factor = (s - 1) / -math.expm1((1 - s) * log_v) if s != 1 else 1 / log_v
    log_power = mu * LN_2 + math.log(factor)
    if log_power <= 0:
        return 1
    return row.vocabulary if log_power >= s * log_v else int(math.exp(log_power / s))


@kernel
def highest_id_at(row: Row, value: float) -> int:
    token = -1
    low, high = raw_range(row, value, value)
    for block in range(row.blocks - 1, -1, -1):
        if token < 0 and row.maxima[block] >= low:
            first, second = blocks.members(block_of(row, block), low, high)
            while first | second:
                offset, first, second = pop_member(first, second)
                token = block * BLOCK + offset
    for index in range(row.size):
        if row.values[index] == value:
            token = max(token, row.ids[index])
    return token


@kernel
def cut_top(row: Row, op: Instruction) -> bool:
    """Run a CEILING op."""
    if op.rule != XTC:
        return False
    top = top_logit(row)
    offset = math.log(op.a * total_mass(row, top))
    level = level_at(top, offset)
    if op.strict:  # Above a threshold of 0 means any weight that does not underflow.
        level = top + math.log(5e-324) if op.a == 0 else level
        level = level if level - top > offset else above(level)
    group, lowest, _ = count_between(row, level, INF, 0, row.blocks)
    if op.keep_ties:  # The tokens to remove are then those above the lowest.
        lowest = above(lowest)
        group = count_from(row, lowest) + 1
    if group < 2 or (op.min_keep > 1 and count_from(row, -INF) - (group - 1) < op.min_keep):
        return True
    last = -1
    if not op.keep_ties:
        last = highest_id_at(row, lowest)
        move_to_list(row, last)
    for index in range(op.sequences):
        move_to_list(row, op.ids[index])
    low, high = raw_range(row, -INF, -above(-lowest))
    narrow_range(row, low, high)
    for index in range(row.size):
        token = row.ids[index]
        if row.values[index] >= lowest and token != last and not is_listed_alone(op, token):
            row.values[index] = -INF
    drop_removed(row)
    return True
