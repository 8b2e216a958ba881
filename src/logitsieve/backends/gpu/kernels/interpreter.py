"""Running a program's ops on a row, and racing what is left."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import tensor

from logitsieve.backends.gpu.kernels.boundary import Order
from logitsieve.backends.gpu.kernels.curves import ADAPTIVE_P
from logitsieve.backends.gpu.kernels.cuts import cut
from logitsieve.backends.gpu.kernels.edits import EditInputs, edit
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
from logitsieve.backends.gpu.kernels.measure import Measures, entropy, log_probability, measure
from logitsieve.backends.gpu.kernels.noise import Stream, gumbel, gumbel_bound
from logitsieve.backends.gpu.kernels.numbers import INF, LARGEST, LN2, double, gaps
from logitsieve.backends.gpu.kernels.race import RUNNERS, better, dealt, race_blocks
from logitsieve.backends.gpu.kernels.row import Row, read_list, top_of, value_of
from logitsieve.stages import scale

COLDEST = tl.constexpr(scale.COLDEST)
_BLOCKS_AT_ONCE = tl.constexpr(2048)


class Run(NamedTuple):
    """One pass through a program."""

    program: tensor
    ops: tensor
    whole: tensor
    coins: tensor
    """A bit for each coin that fires."""
    state: tensor
    next_state: tensor
    watched: tensor
    """The token that feedback is to learn from, or -1."""


@triton.jit
def execute(row: Row, run: Run, inputs: EditInputs) -> tuple[tensor, tensor, tensor, tensor]:
    """Give the fault or 0, the top value, the scale and a bound on the number of survivors."""
    top, divisor, count = top_of(row), double(1.0), row.source.vocabulary
    fault, index = tl.where(top > -INF, 0, MASK_LEFT_NONE), 0
    earlier_top, centre = top, double(0.0)
    while (index < run.ops) & (fault == 0):
        op = read_instruction(run.program, index)
        learns = (run.watched >= 0) & ((op.rule == ADAPTIVE_P) | (op.rule == LEARN))
        fires = (op.coin < 0) | ((run.coins >> tl.maximum(op.coin, 0)) & 1 != 0)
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
                fault = op.stage * PER_STAGE + UNKNOWN_RULE
            elif is_scale & ~run.whole:
                divisor *= number
            elif is_scale | is_edit:
                fault = edit(row, op, now, inputs, divisor, number)
                top = top_of(row)
            elif op.rule != LEARN:
                count = cut(row, op, now, Order(op.order != BY_RANK, centre, now), number)
                top, fault = (
                    top_of(row),
                    tl.where(count < 0, op.stage * PER_STAGE + UNKNOWN_RULE, 0),
                )
            if (fault == 0) & (top == -INF):
                fault = op.stage * PER_STAGE + STAGE_LEFT_NONE
        index += 1
    return fault, top, 1 / divisor, count


@triton.jit
def _temperature(op: Instruction, now: Measures) -> tensor:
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
def race(row: Row, stream: Stream, top: tensor, scale: tensor) -> tensor:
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
        blocks = done + dealt(RUNNERS, _BLOCKS_AT_ONCE)
        peaks = tl.load(row.peaks + blocks, blocks < row.blocks, -INF)
        if tl.max(peaks) > -INF:
            bounds = ((peaks - top) * scale).to(tl.float32) + gumbel_bound(stream, blocks)
            best, token = race_blocks(row.source, stream, blocks, bounds, top, scale, best, token)
        done += _BLOCKS_AT_ONCE
    return token
