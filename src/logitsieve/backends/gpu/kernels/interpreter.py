"""Running a program's steps on a row, and racing what is left."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import tensor

from logitsieve.backends.gpu.kernels.boundary import Order
from logitsieve.backends.gpu.kernels.cuts import cut
from logitsieve.backends.gpu.kernels.edits import Context, edit
from logitsieve.backends.gpu.kernels.layout import (
    ADAPTIVE_P,
    BLOCK,
    BY_RANK,
    BY_SAME_DISTANCE,
    CHUNK,
    DYNAMIC,
    LEARN,
    MASK_LEFT_NONE,
    PER_STAGE,
    STAGE_LEFT_NONE,
    TEMPERATURE,
    Step,
    read_step,
)
from logitsieve.backends.gpu.kernels.measure import Measures, entropy, log_probability, measure
from logitsieve.backends.gpu.kernels.noise import Stream, best_luck, luck
from logitsieve.backends.gpu.kernels.numbers import INF, LARGEST, LN2, double, gaps
from logitsieve.backends.gpu.kernels.race import RUNNERS, better, dealt, race_blocks
from logitsieve.backends.gpu.kernels.row import Row, read_head, top_of, value_of
from logitsieve.stages import scale

COLDEST = tl.constexpr(scale.COLDEST)
_BLOCKS_AT_ONCE = tl.constexpr(2048)


class Run(NamedTuple):
    """One pass through a program."""

    program: tensor
    steps: tensor
    whole: tensor
    coins: tensor
    """A bit for each coin that fires."""
    state: tensor
    next_state: tensor
    watched: tensor
    """The token that feedback is to learn from, or -1."""


@triton.jit
def run_steps(row: Row, run: Run, context: Context) -> tuple[tensor, tensor, tensor, tensor]:
    """Give the fault or 0, the top value, the scale and a bound on the number of survivors."""
    top, divisor, count = top_of(row), double(1.0), row.source.vocabulary
    fault, index = tl.where(top > -INF, 0, MASK_LEFT_NONE), 0
    earlier_top, centre = top, double(0.0)
    while (index < run.steps) & (fault == 0):
        step = read_step(run.program, index)
        learns = (run.watched >= 0) & ((step.rule == ADAPTIVE_P) | (step.rule == LEARN))
        fires = (step.coin < 0) | ((run.coins >> tl.maximum(step.coin, 0)) & 1 != 0)
        if (fires & (step.rule != LEARN)) | learns:
            goes_on = step.order == BY_SAME_DISTANCE
            earlier_top = tl.where(goes_on, earlier_top, top)
            now = measure(row, earlier_top, 1 / divisor, count, step.measures)
            centre = tl.where(goes_on, centre, now.mean_gap)
            number, count = tl.load(run.state + step.slot, step.slot >= 0, 0.0), now.count
            if learns:
                logprob = log_probability(now, value_of(row, run.watched))
                tl.store(run.next_state + step.slot, advance(step, number, logprob))
            is_scale = (step.rule == TEMPERATURE) | (step.rule == DYNAMIC)
            if is_scale:
                number = _temperature(step, now)
            if is_scale & ~run.whole:
                divisor *= number
            elif step.rule >= TEMPERATURE:
                fault = edit(row, step, now, context, divisor, number)
                top = top_of(row)
            elif step.rule != LEARN:
                count = cut(row, step, now, Order(step.order != BY_RANK, centre, now), number)
                top = top_of(row)
            if (fault == 0) & (top == -INF):
                fault = step.stage * PER_STAGE + STAGE_LEFT_NONE
        index += 1
    return fault, top, 1 / divisor, count


@triton.jit
def _temperature(step: Step, now: Measures) -> tensor:
    temperature = step.a
    if step.rule == DYNAMIC:
        flatness = tl.minimum(entropy(now) / tl.log(now.count.to(tl.float64)), 1.0)
        raised = tl.where(step.c == 0, 1.0, tl.exp(step.c * tl.log(flatness)))
        temperature = step.a + (step.b - step.a) * raised
        temperature = tl.maximum(temperature, tl.minimum(step.b, double(COLDEST)))
        temperature = tl.where(now.count == 1, 1.0, temperature)
    return temperature


@triton.jit
def advance(step: Step, state: tensor, logprob: tensor) -> tensor:
    """A feedback stage's next state. `a` and `b` are tau and eta, or the target and the decay."""
    largest = double(LARGEST)
    mu = state - step.b * (tl.minimum(-logprob / LN2, largest) - step.a)
    average = step.b * state + (1 - step.b) * tl.exp(logprob)
    return tl.where(step.rule == ADAPTIVE_P, average, tl.maximum(-largest, tl.minimum(mu, largest)))


@triton.jit(noinline=True)
def race(row: Row, stream: Stream, top: tensor, scale: tensor) -> tensor:
    tl.debug_barrier()
    best, token, done = -INF, 0, 0
    while done < row.head_size:
        x, ids = read_head(row, done + tl.arange(0, CHUNK))
        if (tl.max(x) - top) * scale > -64:  # The noise cannot make up for more.
            scores = gaps(x, top, scale).to(tl.float32) + luck(stream, ids // BLOCK, ids)
            best, token = better(scores, ids, best, token)
        done += CHUNK
    done = 0
    while done < row.blocks:
        blocks = done + dealt(RUNNERS, _BLOCKS_AT_ONCE)
        peaks = tl.load(row.peaks + blocks, blocks < row.blocks, -INF)
        if tl.max(peaks) > -INF:
            bounds = ((peaks - top) * scale).to(tl.float32) + best_luck(stream, blocks)
            best, token = race_blocks(
                row.source, stream, blocks, bounds, top, scale, INF, -INF, 0, best, token
            )
        done += _BLOCKS_AT_ONCE
    return token
