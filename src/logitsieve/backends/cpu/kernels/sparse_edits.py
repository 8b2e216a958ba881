"""The ops that change some listed tokens.

Each first fills a table from token id to an amount (a count, a length, a penalty or a bias), moving
those tokens to the list, and then goes through the list once.
"""

import math

from logitsieve.backends.cpu.build.functions import kernel
from logitsieve.backends.cpu.build.memory import address_of, int64s_at
from logitsieve.backends.cpu.constants import LARGEST, WORD, Rule
from logitsieve.backends.cpu.kernels.formulas import affine
from logitsieve.backends.cpu.kernels.history_matching import (
    history_matches,
    is_listed_alone,
    seen_length,
    skip_to_repeat,
    token_back,
    tokens_since_breaker,
    whole_repeat,
)
from logitsieve.backends.cpu.kernels.row import INF, drop_removed, move_to_list
from logitsieve.backends.cpu.layout import Instruction, Row, RowJob

REPETITION, FREQUENCY = int(Rule.REPETITION), int(Rule.FREQUENCY)
PRESENCE, BIAS = int(Rule.PRESENCE), int(Rule.BIAS)
DRY, NO_REPEAT = int(Rule.DRY), int(Rule.NO_REPEAT)
SLOPED, FADING = int(Rule.SLOPED_REPETITION), int(Rule.FADING_REPETITION)

FREE = -1


@kernel
def is_repetition(op: Instruction) -> bool:
    return op.rule in (REPETITION, SLOPED, FADING)


@kernel
def clear_table(row: Row, most_entries: int) -> None:
    slots, keys = 2, row.keys
    while slots < 2 * min(most_entries, row.capacity):
        slots *= 2
    for slot in range(slots):
        keys[slot] = FREE
    row.slots, row.entries = slots, 0


@kernel
def slot_of(row: Row, token: int) -> int:
    """The token's slot, or the free one where it would go."""
    last = row.slots - 1
    slot = (token * 0x9E3779B97F4A7C1 >> 32) & last
    while row.keys[slot] != token and row.keys[slot] != FREE:
        slot = (slot + 1) & last
    return slot


@kernel
def enter(row: Row, token: int) -> int:
    """The token's slot. A new token starts with an amount of 0 and moves to the list."""
    slot = slot_of(row, token)
    if row.keys[slot] == FREE:
        row.amounts[slot] = 0.0
        if row.entries == row.capacity:
            row.overflowed = 1
        else:
            row.keys[slot] = token
            row.entries += 1
            move_to_list(row, token)
    return slot


@kernel
def collect_biases(row: Row, op: Instruction, job: RowJob) -> None:
    active = op.k < 0 or job.generated_length + op.a * job.prompt_length < op.k
    clear_table(row, op.sequences)
    for sequence in range(op.sequences if active else 0):
        before = op.starts[sequence + 1] - op.starts[sequence] - 1
        fits = before <= seen_length(op, job)
        if fits and history_matches(op, job, sequence, before, before - 1):
            slot = enter(row, op.ids[op.starts[sequence] + before])
            row.amounts[slot] = min(row.amounts[slot] + op.values[sequence], LARGEST)


@kernel
def collect_repeats(row: Row, op: Instruction, job: RowJob, seen: int, reach: int) -> None:
    """`stages.history.repeat_lengths`. With lengths capped, only `reach` of them need keeping."""
    if reach >= row.capacity:
        row.overflowed = 1
        return
    shared, start, end = int64s_at(address_of(row.weights)), 0, 0
    back, compared = 0, 0
    while back < seen:
        back += 1
        if back > reach and op.shortest > 0:
            back = skip_to_repeat(job, back, seen, min(op.shortest, 2))
        length = min(shared[back - start], end - back) if back < end else 0
        most = min(reach, seen - back)
        while length < most and token_back(job, length) == token_back(job, back + length):
            length += 1
        if back <= reach:
            shared[back] = length
        if back + length > end:
            start, end = back, back + length
        if length >= op.shortest:
            slot = enter(row, token_back(job, back - 1))
            row.amounts[slot] = max(row.amounts[slot], length)
        if length == reach and back > reach and back + length >= compared:
            # Inside a longer repeat, such as a loop, each position repeats an earlier one.
            compared = back + whole_repeat(job, back, seen, length)
            if compared - back >= 2 * reach:  # Enough to pay for starting afresh.
                back, start, end = compared - reach, 0, 0


@kernel
def collect_penalties(row: Row, op: Instruction, job: RowJob) -> None:
    """`RepetitionPenalty._penalties`. The oldest token goes first, so its newest use counts."""
    seen = seen_length(op, job)
    newer = op.k if op.k >= 0 else seen - seen // 2
    clear_table(row, seen)
    for age in range(seen - 1, -1, -1):
        penalty = op.a
        if age >= newer:
            penalty = op.b if op.rule == SLOPED else op.a + (1 - op.a) * ((age - op.k) / op.b)
        row.amounts[enter(row, token_back(job, age))] = penalty


@kernel
def collect_history(row: Row, op: Instruction, job: RowJob) -> None:
    seen = seen_length(op, job)
    finds_repeats = op.shortest >= 0
    reach = tokens_since_breaker(op, job, seen) if finds_repeats else seen
    may_be_known = address_of(job.counts) != 0 and op.window < 0 and op.longest <= 0
    known = job.counts[2 * op.sees_prompt + 1] if may_be_known else -1
    clear_table(row, seen if known < 0 else known)
    if reach < op.shortest or seen <= op.shortest:
        return
    if known >= 0:
        entries = int64s_at(job.counts[2 * op.sees_prompt])
        for index in range(known):
            row.amounts[enter(row, entries[index] >> 32)] = min(entries[index] & WORD, reach)
    elif finds_repeats:
        collect_repeats(row, op, job, seen, reach)
    else:
        for back in range(seen):
            row.amounts[enter(row, token_back(job, back))] += 1


@kernel
def edited(op: Instruction, value: float, amount: float) -> float:
    """A listed token's new logit. NaN for an unknown rule."""
    times, over, plus, repeats = 1.0, 1.0, -op.a, 1.0
    if is_repetition(op):
        r = op.a if op.rule == REPETITION else amount
        times, over, plus = (1.0, r, 0.0) if value > 0 else (r, 1.0, 0.0)
    elif op.rule == FREQUENCY:
        repeats = amount
    elif op.rule == DRY:
        repeats = math.pow(op.b, amount - op.shortest)
    elif op.rule == NO_REPEAT or amount == -INF:
        return -INF
    elif op.rule == BIAS:
        plus = amount
    elif op.rule != PRESENCE:
        return math.nan
    return affine(value, times, over, plus, repeats)


@kernel
def edit(row: Row, op: Instruction, job: RowJob) -> bool:
    if op.rule == BIAS:
        collect_biases(row, op, job)
    elif op.rule in (SLOPED, FADING):
        collect_penalties(row, op, job)
    else:
        collect_history(row, op, job)
    exempts = op.rule != BIAS and op.sequences > 0
    for index in range(row.size if row.entries else 0):
        token = row.ids[index]
        slot = slot_of(row, token)
        if row.keys[slot] != FREE and not (exempts and is_listed_alone(op, token)):
            row.values[index] = edited(op, row.values[index], row.amounts[slot])
            if math.isnan(row.values[index]):
                return False
    drop_removed(row)
    return True
