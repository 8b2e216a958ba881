"""The ops that change every logit. They write the raw logits to scratch memory."""

import math

import numpy as np

from logitsieve.backends.cpu.build.functions import kernel
from logitsieve.backends.cpu.build.memory import advance
from logitsieve.backends.cpu.constants import BLOCK, ErrorCode, Kind, Rule
from logitsieve.backends.cpu.kernels import blocks
from logitsieve.backends.cpu.kernels.block_maxima import keep_allowed
from logitsieve.backends.cpu.kernels.formulas import affine, gap
from logitsieve.backends.cpu.kernels.history_matching import instruction
from logitsieve.backends.cpu.kernels.input_row import read_block
from logitsieve.backends.cpu.kernels.reductions import (
    dense_weights,
    input_mass,
    total_mass,
    weigh_list,
)
from logitsieve.backends.cpu.kernels.row import (
    INF,
    block_of,
    copy_to_list,
    empty_block,
    has_smoothing,
    logit_of,
    make_sparse,
    move_to_scratch,
    pop_member,
    reset_range,
    top_logit,
    top_raw,
)
from logitsieve.backends.cpu.kernels.smoothing import SMOOTHING
from logitsieve.backends.cpu.kernels.sparse_edits import is_repetition
from logitsieve.backends.cpu.layout import Instruction, Row, RowJob
from logitsieve.backends.cpu.structs import RawLogits

ALLOW, GUIDANCE, ADAPTIVE_P = int(Rule.ALLOW), int(Rule.GUIDANCE), int(Rule.ADAPTIVE_P)
NEGATIVE_NAN, NEGATIVE_INFINITE = int(ErrorCode.NEGATIVE_NAN), int(ErrorCode.NEGATIVE_INFINITE)
UNKNOWN_RULE = int(ErrorCode.UNKNOWN_RULE)

# A new logit outside these bounds would lose too much in float32, so it goes to the list.
LOWEST_RAW, HIGHEST_RAW = -1e30, 64.0
COLDEST_FOR_DENSE = 0.1
"""A lower temperature would blow a guided raw logit's rounding up past the bound on exactness."""
SCALE = int(Kind.SCALE)


@kernel
def make_sparse_if_better(row: Row, rounding_shows: bool) -> None:
    """Rewrite in the list's float64 if few survive, or if a later op would show the rounding."""
    # A rewrite cannot read raw logits through a Smoothing.
    count, must = 0, rounding_shows or has_smoothing(row)
    for block in range(0 if must else row.blocks):
        if count <= row.short and row.maxima[block] >= row.low:
            count += blocks.extent(block_of(row, block), row.low, row.high)[0]
    if count <= row.short:
        make_sparse(row)


@kernel
def keep_or_list(row: Row, block: int, result: RawLogits, least: float, most: float) -> None:
    """Make `result` the block, or list the block's old logits if it has lost too much."""
    if least > LOWEST_RAW and most < HIGHEST_RAW:
        blocks.copy(result, move_to_scratch(row, block))
        row.maxima[block] = most
    else:
        copy_to_list(row, block, block + 1, row.low, row.high, INF, -INF)
        empty_block(row, block)


@kernel
def negative_block(row: Row, job: RowJob, block: int) -> RawLogits:
    return read_block(row, job.negative, job.negative_storage, block, row.spare)


@kernel
def survey_negative(row: Row, job: RowJob) -> tuple[int, float, bool]:
    """An error code or 0, the top of the negative logits, and whether any of them is masked."""
    top, nans, masked = -INF, 0, 0
    for block in range(row.blocks):
        raw_logits = negative_block(row, job, block)
        block_max, nan = blocks.max_and_nan(raw_logits)
        top, nans = max(top, block_max), nans | nan
        first, second = blocks.members(raw_logits, -INF, -INF)
        while first | second and not masked:
            offset, first, second = pop_member(first, second)
            masked = block * BLOCK + offset < row.vocabulary
    return NEGATIVE_NAN if nans else NEGATIVE_INFINITE if top == INF else 0, top, masked > 0


@kernel
def look_ahead(job: RowJob, op: Instruction) -> tuple[float, bool]:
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
def guide(row: Row, op: Instruction, job: RowJob) -> int:
    guidance = op.a
    error_code, other_top, some_masked = survey_negative(row, job)
    if error_code:
        return error_code
    coldest, minds_sign = (0.0, True) if row.reports_logits else look_ahead(job, op)
    make_sparse_if_better(row, coldest < COLDEST_FOR_DENSE)
    top, raw = top_logit(row), top_raw(row)
    # Normalising the two rows takes two passes, and often just shifts every result alike.
    log_total = other_log_total = 0.0
    if minds_sign or some_masked:
        log_total = math.log(total_mass(row, top))
        other_log_total = math.log(input_mass(row, job.negative, job.negative_storage, other_top))
    if raw > -INF:
        shift, result = gap(logit_of(row, raw), top) - log_total, advance(row.spare, BLOCK)
        for block in range(row.blocks):
            if row.maxima[block] >= row.low:
                least, most = blocks.write_guided(
                    block_of(row, block), negative_block(row, job, block), result,
                    row.low, row.high, raw, 1 / row.divisor, shift,
                    other_top, -other_log_total, guidance,
                )  # fmt: skip
                keep_or_list(row, block, result, least, most)
            else:
                empty_block(row, block)
        reset_range(row)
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
    for offset in range(BLOCK):
        values[offset], weights[offset] = 0.0, probability
    blocks.curve_listed(values, weights, 0.0, 1.0, op.rule, op.a, op.b, state)
    return values[0]


@kernel
def curve(row: Row, op: Instruction, job: RowJob, state: float) -> int:
    """Run a CURVE op. Returns an error code, or 0."""
    start = curve_at(row, op, state, 0.0)
    if math.isnan(start):
        return UNKNOWN_RULE
    # In float32 many tokens can come out equal, which any later cut would notice.
    make_sparse_if_better(row, row.reports_logits != 0 or op.index < job.program.length - 1)
    top = top_logit(row)
    total = total_mass(row, top)
    _, raw, rate, weight = dense_weights(row, top)
    if raw > -INF:
        low, high, chance, foot, slope = row.low, row.high, weight / total, -INF, 0.0
        if op.rule == ADAPTIVE_P:
            # Under this probability, the curve leaves a line by less than a raw logit's rounding.
            straight = 6e-5 if row.single else 2e-9
            foot = raw + math.log2(straight / chance) / rate
            slope = chance * (curve_at(row, op, state, straight) - start) / straight
        raw_gap, result = gap(logit_of(row, raw), top), row.spare
        for block in range(row.blocks):
            raw_logits = block_of(row, block)
            if row.maxima[block] < low:
                empty_block(row, block)
            elif row.maxima[block] < foot:
                out = move_to_scratch(row, block)
                row.maxima[block] = blocks.write_line(
                    raw_logits, out, low, high, raw, rate, slope, start
                )[1]
            else:
                least, most = blocks.write_curve(
                    raw_logits, result, low, high, raw, 1 / row.divisor, raw_gap, chance,
                    top, op.rule, op.a, op.b, state,
                )  # fmt: skip
                keep_or_list(row, block, result, least, most)
        reset_range(row)
        weigh_list(row, top)
    curve_list(row, op, state, top, total)
    return 0


@kernel
def rewrite(row: Row, op: Instruction, job: RowJob) -> int:
    """Run a REWRITE op. Returns an error code, or 0."""
    if op.rule == GUIDANCE:
        return guide(row, op, job)
    if op.rule != ALLOW:
        return UNKNOWN_RULE
    keep_allowed(row, op.bits, op.words)
    return 0
