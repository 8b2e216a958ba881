"""What a call reports of a row's survivors, once the chain has run."""

import math

from logitsieve.backends.cpu.build.functions import kernel
from logitsieve.backends.cpu.build.memory import address_of, advance, int64s_at, raw_logits_at
from logitsieve.backends.cpu.constants import BLOCK
from logitsieve.backends.cpu.kernels import blocks, smoothed_blocks
from logitsieve.backends.cpu.kernels.boundary import BY_RANK
from logitsieve.backends.cpu.kernels.formulas import gap
from logitsieve.backends.cpu.kernels.prefix import count_goal, keep_prefix, swap
from logitsieve.backends.cpu.kernels.reductions import total_mass
from logitsieve.backends.cpu.kernels.row import (
    INF,
    block_of,
    cubic_at,
    has_smoothing,
    logit_of,
    make_sparse,
    top_logit,
    top_raw,
)
from logitsieve.backends.cpu.layout import Row
from logitsieve.backends.cpu.structs import Doubles


@kernel
def normaliser(row: Row) -> tuple[float, float]:
    """The top logit and the log of the total weight, kept apart since the first can be huge."""
    top = top_logit(row)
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
