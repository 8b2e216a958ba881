"""The ops that change every logit. They write the tail to scratch memory."""

import math

import numpy as np

from logitsieve.backends.cpu.constants import BLOCK, PEAK, SHARPNESS, WIDTH, Fault, Kind, Rule
from logitsieve.backends.cpu.jit.functions import kernel
from logitsieve.backends.cpu.jit.memory import advance
from logitsieve.backends.cpu.kernels import blocks
from logitsieve.backends.cpu.kernels.edits import REPETITION
from logitsieve.backends.cpu.kernels.measure import LOG2_E, least_weighty, tail_weights, total_mass
from logitsieve.backends.cpu.kernels.row import (
    INF,
    affine,
    block_of,
    copy_to_head,
    empty_block,
    gap,
    logit_of,
    open_window,
    pop_member,
    rehome,
    spill,
    top_cell,
    top_logit,
)
from logitsieve.backends.cpu.kernels.sequences import instruction
from logitsieve.backends.cpu.kernels.summary import keep_allowed, read_block
from logitsieve.backends.cpu.layout import Instruction, Job, Row
from logitsieve.backends.cpu.structs import Cells

ALLOW, GUIDANCE, ADAPTIVE_P = int(Rule.ALLOW), int(Rule.GUIDANCE), int(Rule.ADAPTIVE_P)
NEGATIVE_NAN, NEGATIVE_INFINITE = int(Fault.NEGATIVE_NAN), int(Fault.NEGATIVE_INFINITE)
UNKNOWN_RULE = int(Fault.UNKNOWN_RULE)

# A guided logit outside these bounds would lose too much in float32, so it goes to the head.
LOWEST_CELL, HIGHEST_CELL = -1e30, 64.0
COLDEST_FOR_CELLS = 0.1
"""A lower temperature would blow a guided cell's rounding up past the bound on exactness."""
SCALE = int(Kind.SCALE)


@kernel
def spill_if_better(row: Row, rounding_shows: bool) -> None:
    """Rewrite in the head's float64 if few survive, or if a later op would show the rounding."""
    count = 0
    for block in range(0 if rounding_shows else row.blocks):
        if count <= row.short and row.peaks[block] >= row.low:
            count += blocks.extent(block_of(row, block), row.low, row.high)[0]
    if count <= row.short:
        spill(row)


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
        least, minds_sign = min(least, product), minds_sign or later.rule == REPETITION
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
                if least > LOWEST_CELL and most < HIGHEST_CELL:
                    blocks.copy(result, rehome(row, block))
                    row.peaks[block] = most
                    continue
                copy_to_head(row, block, block + 1, row.low, row.high, INF, -INF)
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
def bump(probability: float, aim: float) -> float:
    u = abs(probability - aim) / WIDTH
    return PEAK - SHARPNESS * u * u / (1 + u)


@kernel
def adapt(row: Row, aim: float, rounding_shows: bool) -> None:
    spill_if_better(row, rounding_shows)
    top = top_logit(row)
    total = total_mass(row, top)
    _, cell, rate, weight = tail_weights(row, top)
    if cell > -INF:
        # Under this probability, the bump leaves its tangent by less than a cell's own rounding.
        straight, chance = 3e-5 if row.single else 1e-9, weight / total
        foot = cell + math.log2(straight / chance) / rate
        slope = chance * SHARPNESS * (1 - (1 + aim / WIDTH) ** -2) / WIDTH
        low, high, start = row.low, row.high, bump(0.0, aim)
        for block in range(row.blocks):
            if row.peaks[block] < low:
                empty_block(row, block)
                continue
            cells, out = block_of(row, block), rehome(row, block)
            if row.peaks[block] < foot:
                _, peak = blocks.write_tangent(cells, out, low, high, cell, rate, slope, start)
            else:
                _, peak = blocks.write_bump(cells, out, low, high, cell, rate, chance, aim)
            row.peaks[block] = peak
        open_window(row)
    for index in range(row.size):
        row.values[index] = bump(row.weights[index] / total, aim)


@kernel
def rewrite(row: Row, op: Instruction, job: Job, state: float) -> int:
    """Returns a fault, or 0."""
    if op.rule == ALLOW:
        keep_allowed(row, op.bits, op.words)
    elif op.rule == GUIDANCE:
        return guide(row, op, job)
    elif op.rule == ADAPTIVE_P:
        # In float32 the unlikely tokens all come out equal, which any later cut would notice.
        adapt(row, max(0.0, min(2 * op.a - state, 1.0)), op.index < job.program.length - 1)
    else:
        return UNKNOWN_RULE
    return 0
