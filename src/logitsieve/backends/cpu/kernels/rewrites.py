"""The ops that change every logit. They write the cells to scratch memory."""

import math

import numpy as np

from logitsieve.backends.cpu.constants import BLOCK, Fault, Kind, Rule
from logitsieve.backends.cpu.jit.functions import kernel
from logitsieve.backends.cpu.jit.memory import advance
from logitsieve.backends.cpu.kernels import blocks
from logitsieve.backends.cpu.kernels.edits import is_repetition
from logitsieve.backends.cpu.kernels.formulas import affine, gap
from logitsieve.backends.cpu.kernels.measure import (
    LOG2_E,
    in_place_weights,
    least_weighty,
    total_mass,
    weigh_list,
)
from logitsieve.backends.cpu.kernels.row import (
    INF,
    block_of,
    copy_to_list,
    empty_block,
    is_bent,
    logit_of,
    open_window,
    pop_member,
    rehome,
    spill,
    top_cell,
    top_logit,
)
from logitsieve.backends.cpu.kernels.sequences import instruction
from logitsieve.backends.cpu.kernels.smoothing import SMOOTHING
from logitsieve.backends.cpu.kernels.source import read_block
from logitsieve.backends.cpu.kernels.summary import keep_allowed
from logitsieve.backends.cpu.layout import Instruction, Job, Row
from logitsieve.backends.cpu.structs import Cells

ALLOW, GUIDANCE, ADAPTIVE_P = int(Rule.ALLOW), int(Rule.GUIDANCE), int(Rule.ADAPTIVE_P)
NEGATIVE_NAN, NEGATIVE_INFINITE = int(Fault.NEGATIVE_NAN), int(Fault.NEGATIVE_INFINITE)
UNKNOWN_RULE = int(Fault.UNKNOWN_RULE)

# A new logit outside these bounds would lose too much in float32, so it goes to the list.
LOWEST_CELL, HIGHEST_CELL = -1e30, 64.0
COLDEST_FOR_CELLS = 0.1
"""A lower temperature would blow a guided cell's rounding up past the bound on exactness."""
SCALE = int(Kind.SCALE)


@kernel
def spill_if_better(row: Row, rounding_shows: bool) -> None:
    """Rewrite in the list's float64 if few survive, or if a later op would show the rounding."""
    count, must = 0, rounding_shows or is_bent(row)  # A rewrite cannot read cells through a bend.
    for block in range(0 if must else row.blocks):
        if count <= row.short and row.peaks[block] >= row.low:
            count += blocks.extent(block_of(row, block), row.low, row.high)[0]
    if count <= row.short:
        spill(row)


@kernel
def keep_or_list(row: Row, block: int, result: Cells, least: float, most: float) -> None:
    """Make `result` the block, or list the block's old logits if it has lost too much."""
    if least > LOWEST_CELL and most < HIGHEST_CELL:
        blocks.copy(result, rehome(row, block))
        row.peaks[block] = most
    else:
        copy_to_list(row, block, block + 1, row.low, row.high, INF, -INF)
        empty_block(row, block)


@kernel
def negative_block(row: Row, job: Job, block: int) -> Cells:
    return read_block(row, job.negative, job.negative_storage, block, row.spare)


@kernel
def survey_negative(row: Row, job: Job) -> tuple[int, float, bool]:
    """A fault or 0, the top of the negative logits, and whether any of them is masked."""
    top, nans, masked = -INF, 0, 0
    for block in range(row.blocks):
        cells = negative_block(row, job, block)
        peak, nan = blocks.peak_and_nan(cells)
        top, nans = max(top, peak), nans | nan
        first, second = blocks.members(cells, -INF, -INF)
        while first | second and not masked:
            place, first, second = pop_member(first, second)
            masked = block * BLOCK + place < row.vocabulary
    return NEGATIVE_NAN if nans else NEGATIVE_INFINITE if top == INF else 0, top, masked > 0


@kernel
def negative_mass(row: Row, job: Job, top: float) -> float:
    low, total = least_weighty(row, top, 1.0), 0.0
    for block in range(row.blocks):
        cells = negative_block(row, job, block)
        total += blocks.mass(cells, low, top, top, LOG2_E)
    return total


@kernel
def look_ahead(job: Job, op: Instruction) -> tuple[float, bool]:
    """The least that the later ops can divide by, and whether any minds the logits' sign."""
    product, least, minds_sign = 1.0, 1.0, False
    for index in range(op.index + 1, job.program.length):
        later = instruction(job, index)
        product *= later.a if later.kind == SCALE else 1.0
        if later.rule == SMOOTHING:  # Its steep tail magnifies rounding as a cold temperature does.
            product = 0.0
        least, minds_sign = min(least, product), minds_sign or is_repetition(later)
    return least, minds_sign


@kernel
def guide(row: Row, op: Instruction, job: Job) -> int:
    guidance = op.a
    fault, other_top, some_masked = survey_negative(row, job)
    if fault:
        return fault
    coldest, minds_sign = look_ahead(job, op)
    spill_if_better(row, coldest < COLDEST_FOR_CELLS)
    top, cell = top_logit(row), top_cell(row)
    # Normalising the two rows takes two passes, and often just shifts every result alike.
    log_total = other_log_total = 0.0
    if minds_sign or some_masked:
        log_total = math.log(total_mass(row, top))
        other_log_total = math.log(negative_mass(row, job, other_top))
    if cell > -INF:
        shift, result = gap(logit_of(row, cell), top) - log_total, advance(row.spare, BLOCK)
        for block in range(row.blocks):
            if row.peaks[block] >= row.low:
                least, most = blocks.write_guided(
                    block_of(row, block), negative_block(row, job, block), result,
                    row.low, row.high, cell, 1 / row.divisor, shift,
                    other_top, -other_log_total, guidance,
                )  # fmt: skip
                keep_or_list(row, block, result, least, most)
            else:
                empty_block(row, block)
        open_window(row)
    for index in range(row.size):
        token, value = row.ids[index], gap(row.values[index], top) - log_total
        other = np.float64(negative_block(row, job, token // BLOCK)[token % BLOCK])
        if other > -INF:
            against = gap(other, other_top) - other_log_total
            value = affine(value - against, guidance, 1.0, against, 1.0)
        row.values[index] = value
    return 0


@kernel
def curve_list(row: Row, op: Instruction, state: float, top: float, total: float) -> None:
    """The list must be weighed. Its capacity is whole blocks, so there is room past its end."""
    for start in range(0, row.size, BLOCK):
        values, weights = advance(row.values, start), advance(row.weights, start)
        blocks.curve_listed(values, weights, top, total, op.rule, op.a, op.b, state)


@kernel
def curve_at(row: Row, op: Instruction, state: float, probability: float) -> float:
    """A curve's value for the top token, were this its probability."""
    values = row.amounts
    weights = advance(values, BLOCK)
    for place in range(BLOCK):
        values[place], weights[place] = 0.0, probability
    blocks.curve_listed(values, weights, 0.0, 1.0, op.rule, op.a, op.b, state)
    return values[0]


@kernel
def curve(row: Row, op: Instruction, job: Job, state: float) -> int:
    """Run a CURVE op. Returns a fault, or 0."""
    start = curve_at(row, op, state, 0.0)
    if math.isnan(start):
        return UNKNOWN_RULE
    # In float32 many tokens can come out equal, which any later cut would notice.
    spill_if_better(row, op.index < job.program.length - 1)
    top = top_logit(row)
    total = total_mass(row, top)
    _, cell, rate, weight = in_place_weights(row, top)
    if cell > -INF:
        low, high, chance, foot, slope = row.low, row.high, weight / total, -INF, 0.0
        if op.rule == ADAPTIVE_P:
            # Under this probability, the curve leaves a line by less than a cell's own rounding.
            straight = 6e-5 if row.single else 2e-9
            foot = cell + math.log2(straight / chance) / rate
            slope = chance * (curve_at(row, op, state, straight) - start) / straight
        cell_gap, result = gap(logit_of(row, cell), top), row.spare
        for block in range(row.blocks):
            cells = block_of(row, block)
            if row.peaks[block] < low:
                empty_block(row, block)
            elif row.peaks[block] < foot:
                out = rehome(row, block)
                row.peaks[block] = blocks.write_line(
                    cells, out, low, high, cell, rate, slope, start
                )[1]
            else:
                least, most = blocks.write_curve(
                    cells, result, low, high, cell, 1 / row.divisor, cell_gap, chance,
                    top, op.rule, op.a, op.b, state,
                )  # fmt: skip
                keep_or_list(row, block, result, least, most)
        open_window(row)
        weigh_list(row, top)
    curve_list(row, op, state, top, total)
    return 0


@kernel
def rewrite(row: Row, op: Instruction, job: Job) -> int:
    """Run a REWRITE op. Returns a fault, or 0."""
    if op.rule == GUIDANCE:
        return guide(row, op, job)
    if op.rule != ALLOW:
        return UNKNOWN_RULE
    keep_allowed(row, op.bits, op.words)
    return 0
