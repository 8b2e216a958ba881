"""What a call reports of a row's survivors, once the chain has run."""

import math

from logitsieve.backends.cpu.build.functions import kernel, never_inlined
from logitsieve.backends.cpu.build.memory import address_of, advance, int64s_at, raw_logits_at
from logitsieve.backends.cpu.constants import BLOCK
from logitsieve.backends.cpu.kernels import blocks, smoothed_blocks
from logitsieve.backends.cpu.kernels.boundary import BY_RANK
from logitsieve.backends.cpu.kernels.formulas import gap
from logitsieve.backends.cpu.kernels.input_row import read_block
from logitsieve.backends.cpu.kernels.prefix import count_goal, keep_prefix, swap
from logitsieve.backends.cpu.kernels.reductions import count_from, is_uncut, total_mass
from logitsieve.backends.cpu.kernels.row import (
    INF,
    block_of,
    cubic_at,
    has_smoothing,
    logit_of,
    make_sparse,
    pop_member,
    top_logit,
    top_raw,
)
from logitsieve.backends.cpu.layout import ALL_KEPT, Row
from logitsieve.backends.cpu.structs import Doubles, Int32s

SAFE_TO_DIVIDE = 1e200
"""No moderate divisor can make a logit this small overflow."""


@kernel
def normaliser(row: Row) -> tuple[float, float]:
    """The top logit and the log of the total weight, kept apart since the first can be huge."""
    top = top_logit(row)
    # On predictable text, Mirostat's threshold sinks until it removes nothing that has any weight.
    if row.uncut_mass > 0 and row.size == 0 and is_uncut(row, top_raw(row)):
        return top, math.log(row.uncut_mass)
    return top, math.log(total_mass(row, top))


@kernel
def logprob_of(value: float, top: float, log_total: float) -> float:
    return gap(value, top) - log_total if value > -INF else -INF


@kernel
def write_row(row: Row, address: int, top: float, log_total: float, exponentiate: bool) -> None:
    """Write the survivors into a row that is filled with -inf, or if `exponentiate` with 0."""
    out, raw, rate = raw_logits_at(address, row.maxima), top_raw(row), 1 / row.divisor
    shift = logprob_of(logit_of(row, raw) if raw > -INF else raw, top, log_total)
    for block in range(row.blocks):
        if row.maxima[block] >= row.low:
            count = min(BLOCK, row.vocabulary - block * BLOCK)
            into = advance(out, block * BLOCK) if count == BLOCK else row.spare
            raw_logits = block_of(row, block)
            if has_smoothing(row):
                unit, a, b, c = cubic_at(row, raw)
                smoothed_blocks.write_shifted(
                    raw_logits, into, row.low, row.high, raw, rate, shift, unit, a, b, c
                )
            else:
                blocks.write_shifted(raw_logits, into, row.low, row.high, raw, rate, shift)
            if exponentiate:
                blocks.exponentiate(into)
            for index in range(count % BLOCK):
                out[block * BLOCK + index] = into[index]
    for start in range(0, row.size, BLOCK):  # By blocks too, so that equal logits come out equal.
        count, into = min(BLOCK, row.size - start), row.spare
        for index in range(count):
            into[index] = max(logprob_of(row.values[start + index], top, log_total), row.lowest)
        if exponentiate:
            blocks.exponentiate(into)
        for index in range(count):
            out[row.ids[start + index]] = into[index]


@never_inlined
def write_logits(row: Row, out: Doubles) -> None:
    """Write every token's logit as the reference has it, with -inf for those that were removed."""
    low, high = row.low, row.high
    for block in range(row.blocks):
        into, count = advance(out, block * BLOCK), min(BLOCK, row.vocabulary - block * BLOCK)
        if row.maxima[block] < low:
            for index in range(count):
                into[index] = -INF
            continue
        raw_logits = block_of(row, block)
        for index in range(count):
            raw = raw_logits[index]
            into[index] = raw if (raw >= low) & (raw <= high) else -INF
        _, least, most = blocks.extent(raw_logits, low, high)
        if has_smoothing(row) or max(-least, most) > SAFE_TO_DIVIDE:
            for index in range(count):
                into[index] = logit_of(row, into[index]) if into[index] > -INF else -INF
            continue
        for division in range(row.divisions):
            divisor = row.divisors[division]
            for index in range(count):
                into[index] /= divisor
    for index in range(row.size):
        out[row.ids[index]] = row.values[index]


@kernel
def has_more_tokens(row: Row, count: int) -> bool:
    """Whether the caller's row has more than `count` logits above -inf. Its start usually tells."""
    for block in range(row.blocks):
        raw_logits = read_block(row, row.source, row.storage, block, row.spare)
        count -= blocks.count_from(raw_logits, row.lowest)
        if count < 0:
            return True
    return False


@never_inlined
def write_kept(row: Row, out: Int32s) -> None:
    """Write the number of survivors and then their ids, or `ALL_KEPT` if none was removed."""
    count = count_from(row, -INF)
    out[0] = count if has_more_tokens(row, count) else ALL_KEPT
    for index in range(row.size):
        out[1 + index] = row.ids[index]
    count = row.size
    for block in range(row.blocks if out[0] > count else 0):
        if row.maxima[block] >= row.low:
            first, second = blocks.members(block_of(row, block), row.low, row.high)
            while first | second:
                offset, first, second = pop_member(first, second)
                count += 1
                out[count] = block * BLOCK + offset


@kernel
def ranks_after(row: Row, i: int, j: int) -> bool:
    values = row.values
    return values[i] < values[j] or (values[i] == values[j] and row.ids[i] > row.ids[j])


@kernel
def sink(row: Row, index: int, size: int) -> None:
    """Mend a heap in the list's first `size` entries, whose root is the token that ranks last."""
    while 2 * index + 1 < size:
        child = 2 * index + 1
        child += child + 1 < size and ranks_after(row, child + 1, child)
        if not ranks_after(row, child, index):
            break
        swap(row, index, child)
        index = child


@kernel
def write_top(row: Row, out: Doubles, count: int, top: float, log_total: float) -> None:
    """Write the ids of the `count` best tokens in order, and then their log-probabilities."""
    keep_prefix(row, count_goal(BY_RANK, count, top), 0)
    make_sparse(row)
    ids, logprobs = int64s_at(address_of(out)), advance(out, count)
    for index in range(row.size // 2 - 1, -1, -1):
        sink(row, index, row.size)
    for index in range(row.size - 1, -1, -1):
        if index < count:
            ids[index] = row.ids[0]
            logprobs[index] = max(logprob_of(row.values[0], top, log_total), row.lowest)
        swap(row, 0, index)
        sink(row, 0, index)
    for index in range(row.size, count):
        ids[index], logprobs[index] = -1, -INF
