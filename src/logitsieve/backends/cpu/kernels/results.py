"""What a call reports of a row's survivors, once the chain has run."""

import math

from logitsieve.backends.cpu.constants import BLOCK
from logitsieve.backends.cpu.jit.functions import kernel
from logitsieve.backends.cpu.jit.memory import address_of, advance, cells_at, int64s_at
from logitsieve.backends.cpu.kernels import bent_blocks, blocks
from logitsieve.backends.cpu.kernels.bracket import BY_RANK
from logitsieve.backends.cpu.kernels.formulas import gap
from logitsieve.backends.cpu.kernels.measure import total_mass
from logitsieve.backends.cpu.kernels.prefix import count_goal, keep_prefix, swap
from logitsieve.backends.cpu.kernels.row import (
    INF,
    block_of,
    cubic_at,
    is_bent,
    logit_of,
    spill,
    top_cell,
    top_logit,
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
    out, cell, rate = cells_at(address, row.peaks), top_cell(row), 1 / row.divisor
    shift = logprob_of(logit_of(row, cell) if cell > -INF else cell, top, log_total)
    for block in range(row.blocks):
        if row.peaks[block] >= row.low:
            count = min(BLOCK, row.vocabulary - block * BLOCK)
            into = advance(out, block * BLOCK) if count == BLOCK else row.spare
            cells = block_of(row, block)
            if is_bent(row):
                unit, a, b, c = cubic_at(row, cell)
                bent_blocks.write_shifted(
                    cells, into, row.low, row.high, cell, rate, shift, unit, a, b, c
                )
            else:
                blocks.write_shifted(cells, into, row.low, row.high, cell, rate, shift)
            if exponentiate:
                blocks.exponentiate(into)
            for place in range(count % BLOCK):
                out[block * BLOCK + place] = into[place]
    for start in range(0, row.size, BLOCK):  # By blocks too, so that equal logits come out equal.
        count, into = min(BLOCK, row.size - start), row.spare
        for place in range(count):
            into[place] = max(logprob_of(row.values[start + place], top, log_total), row.lowest)
        if exponentiate:
            blocks.exponentiate(into)
        for place in range(count):
            out[row.ids[start + place]] = into[place]


@kernel
def ranks_after(row: Row, i: int, j: int) -> bool:
    values = row.values
    return values[i] < values[j] or (values[i] == values[j] and row.ids[i] > row.ids[j])


@kernel
def sink(row: Row, place: int, size: int) -> None:
    """Mend a heap in the list's first `size` places, whose root is the token that ranks last."""
    while 2 * place + 1 < size:
        child = 2 * place + 1
        child += child + 1 < size and ranks_after(row, child + 1, child)
        if not ranks_after(row, child, place):
            break
        swap(row, place, child)
        place = child


@kernel
def write_top(row: Row, out: Doubles, count: int, top: float, log_total: float) -> None:
    """Write the ids of the `count` best tokens in order, and then their log-probabilities."""
    keep_prefix(row, count_goal(BY_RANK, count, top), 0)
    spill(row)
    ids, logprobs = int64s_at(address_of(out)), advance(out, count)
    for place in range(row.size // 2 - 1, -1, -1):
        sink(row, place, row.size)
    for place in range(row.size - 1, -1, -1):
        if place < count:
            ids[place] = row.ids[0]
            logprobs[place] = max(logprob_of(row.values[0], top, log_total), row.lowest)
        swap(row, 0, place)
        sink(row, 0, place)
    for place in range(row.size, count):
        ids[place], logprobs[place] = -1, -INF
