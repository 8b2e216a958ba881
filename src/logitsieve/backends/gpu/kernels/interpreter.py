"""Running a program's ops on a row, and drawing from what is left."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import tensor

from logitsieve.backends.gpu.kernels.boundary import Order
from logitsieve.backends.gpu.kernels.curves import ADAPTIVE_P
from logitsieve.backends.gpu.kernels.cuts import cut
from logitsieve.backends.gpu.kernels.edits import EditInputs, edit
from logitsieve.backends.gpu.kernels.gumbel_max import (
    DRAWN_PER_ROUND,
    better,
    gumbel_max_of_blocks,
    interleaved,
)
from logitsieve.backends.gpu.kernels.layout import (
    BLOCK,
    BY_RANK,
    BY_SAME_DISTANCE,
    CHUNK,
    CURVE,
    DYNAMIC,
    EDIT,
    LEARN,
    MASK_LEFT_NONE,
    PER_STAGE,
    REWRITE,
    SCALE,
    STAGE_LEFT_NONE,
    TEMPERATURE,
    UNKNOWN_RULE,
    Instruction,
    read_instruction,
)
from logitsieve.backends.gpu.kernels.noise import Stream, gumbel, gumbel_bound
from logitsieve.backends.gpu.kernels.numbers import INF, LARGEST, LN2, double, gaps
from logitsieve.backends.gpu.kernels.reductions import RowStats, entropy, log_probability, measure
from logitsieve.backends.gpu.kernels.row import Row, read_list, top_of, value_of
from logitsieve.stages import scale

COLDEST = tl.constexpr(scale.COLDEST)
_BLOCKS_AT_ONCE = tl.constexpr(2048)


class Run(NamedTuple):
    """One pass through a program."""

    program: tensor
    ops: tensor
    whole: tensor
    gates: tensor
    """A bit for each gate that is open."""
    state: tensor
    next_state: tensor
    watched: tensor
    """The token that feedback is to learn from, or -1."""


@triton.jit
def execute(row: Row, run: Run, inputs: EditInputs) -> tuple[tensor, tensor, tensor, tensor]:
    """Give the error code or 0, the top value, the scale and a bound on the number of survivors."""
    top, divisor, count = top_of(row), double(1.0), row.source.vocabulary
    error_code, index = tl.where(top > -INF, 0, MASK_LEFT_NONE), 0
    earlier_top, centre = top, double(0.0)
    while (index < run.ops) & (error_code == 0):
        op = read_instruction(run.program, index)
        learns = (run.watched >= 0) & ((op.rule == ADAPTIVE_P) | (op.rule == LEARN))
        fires = (op.gate < 0) | ((run.gates >> tl.maximum(op.gate, 0)) & 1 != 0)
        if (fires & (op.rule != LEARN)) | learns:
            goes_on = op.order == BY_SAME_DISTANCE
            earlier_top = tl.where(goes_on, earlier_top, top)
            now = measure(row, earlier_top, 1 / divisor, count, op.measures)
            centre = tl.where(goes_on, centre, now.mean_gap)
            number, count = tl.load(run.state + op.slot, op.slot >= 0, 0.0), now.count
            if learns:
                logprob = log_probability(now, value_of(row, run.watched))
                tl.store(run.next_state + op.slot, advance(op, number, logprob))
            is_scale = (op.rule == TEMPERATURE) | (op.rule == DYNAMIC)
            if is_scale:
                number = _temperature(op, now)
            is_edit = (op.kind == EDIT) | (op.kind == REWRITE) | (op.kind == CURVE)
            if (op.kind == SCALE) & ~is_scale:
                error_code = op.stage * PER_STAGE + UNKNOWN_RULE
            elif is_scale & ~run.whole:
                divisor *= number
            elif is_scale | is_edit:
                error_code = edit(row, op, now, inputs, divisor, number)
                top = top_of(row)
            elif op.rule != LEARN:
                count = cut(row, op, now, Order(op.order != BY_RANK, centre, now), number)
                top, error_code = (
                    top_of(row),
                    tl.where(count < 0, op.stage * PER_STAGE + UNKNOWN_RULE, 0),
                )
            if (error_code == 0) & (top == -INF):
                error_code = op.stage * PER_STAGE + STAGE_LEFT_NONE
        index += 1
    return error_code, top, 1 / divisor, count


@triton.jit
def _temperature(op: Instruction, now: RowStats) -> tensor:
    temperature = op.a
    if op.rule == DYNAMIC:
        flatness = tl.minimum(entropy(now) / tl.log(now.count.to(tl.float64)), 1.0)
        raised = tl.where(op.c == 0, 1.0, tl.exp(op.c * tl.log(flatness)))
        temperature = op.a + (op.b - op.a) * raised
        temperature = tl.maximum(temperature, tl.minimum(op.b, double(COLDEST)))
        temperature = tl.where(now.count == 1, 1.0, temperature)
    return temperature


@triton.jit
def advance(op: Instruction, state: tensor, logprob: tensor) -> tensor:
    """A feedback stage's next state. `a` and `b` are tau and eta, or the target and the decay."""
    largest = double(LARGEST)
    mu = state - op.b * (tl.minimum(-logprob / LN2, largest) - op.a)
    average = op.b * state + (1 - op.b) * tl.exp(logprob)
    return tl.where(op.rule == ADAPTIVE_P, average, tl.maximum(-largest, tl.minimum(mu, largest)))


@triton.jit(noinline=True)
def gumbel_max(row: Row, stream: Stream, top: tensor, scale: tensor) -> tensor:
    tl.debug_barrier()
    best, token, done = -INF, 0, 0
    while done < row.list_size:
        x, ids = read_list(row, done + tl.arange(0, CHUNK))
        if (tl.max(x) - top) * scale > -64:  # The noise cannot make up for more.
            scores = gaps(x, top, scale).to(tl.float32) + gumbel(stream, ids // BLOCK, ids)
            best, token = better(scores, ids, best, token)
        done += CHUNK
    done = 0
    while done < row.blocks:
        blocks = done + interleaved(DRAWN_PER_ROUND, _BLOCKS_AT_ONCE)
        maxima = tl.load(row.maxima + blocks, blocks < row.blocks, -INF)
        if tl.max(maxima) > -INF:
            bounds = ((maxima - top) * scale).to(tl.float32) + gumbel_bound(stream, blocks)
            best, token = gumbel_max_of_blocks(
                row.source, stream, blocks, bounds, top, scale, best, token
            )
        done += _BLOCKS_AT_ONCE
    return token
