"""Everything that is done to 128 logits at once.

`low` and `high` bound a range, ends included, and must be exact at the block's precision.
Logits outside it count as removed.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import float64, int64

from logitsieve.backends.cpu.build.vectors import (
    DOUBLE,
    INT32,
    INT64,
    SINGLE,
    Block,
    Vector,
    by_case,
    largest,
    loop,
    on_block,
)
from logitsieve.backends.cpu.constants import BLOCK, LARGEST
from logitsieve.backends.cpu.kernels.curves import CURVES, CurveInput

Gap = Callable[[Vector], Vector]
"""Gives each raw logit's distance from some level."""


@on_block(float64, int64)
def max_and_nan(block: Block) -> Any:
    """The largest value, and something other than 0 if there is a NaN."""
    vectors, maxima, nans = iter(block), [], []
    for a, b in zip(vectors, vectors, strict=True):
        maxima.append(a.max(b))
        nans.append(a.either_is_nan(b).convert("sext", INT32))
    return largest(maxima), functools.reduce(operator.or_, nans).is_negative().bits()


@on_block(float64)
def maximum(block: Block) -> Any:
    return largest(block)


@on_block(int64)
def count_from(block: Block, low: Vector) -> Any:
    flags = ((x >= low).convert("zext", INT32) for x in block)
    counts = functools.reduce(Vector.integer_add, flags).convert("sitofp", SINGLE)
    return block.builder.fptosi(counts.reduce("fadd"), INT64)


@on_block(float64)
def max_up_to(block: Block, high: Vector) -> Any:
    return largest(x.where(x <= high, -math.inf) for x in block)


@on_block(int64, float64, float64)
def extent(block: Block, low: Vector, high: Vector) -> Any:
    """How many values are in the range, the least of them and the most."""

    def step(x: Vector, count: Vector, least: Vector, most: Vector) -> tuple[Vector, ...]:
        inside = x.within(low, high)
        return (
            count + x.like(1.0).where(inside, 0.0),
            least.min(x.where(inside, math.inf)),
            most.max(x.where(inside, -math.inf)),
        )

    count, least, most = block.fold(step, *map(block.filled, (0.0, math.inf, -math.inf)))
    whole = block.builder.fptosi(count.reduce("fadd"), INT64)
    return whole, least.reduce("fmin"), most.reduce("fmax")


@on_block(int64, int64)
def members(block: Block, low: Vector, high: Vector) -> Any:
    """A bit for each value in the range: the first 64, and the rest."""
    builder, words = block.builder, [INT64(0), INT64(0)]
    for index, x in enumerate(block):
        word, shift = divmod(index * x.lanes, 64)
        bits = builder.shl(x.within(low, high).bits(), INT64(shift))
        words[word] = builder.or_(words[word], bits)
    return words


def sum_mass(block: Block, low: Vector, high: Vector, gap_of: Gap, rate: Vector) -> Any:
    def step(x: Vector, total: Vector) -> tuple[Vector, ...]:
        return (total + gap_of(x).exp2(rate).where(x.within(low, high), 0.0),)

    return block.fold(step, block.filled(0.0))[0].reduce("fadd")


def sum_moments(block: Block, low: Vector, high: Vector, gap_of: Gap, rate: Vector) -> Any:
    def step(x: Vector, total: Vector, by_gap: Vector, squares: Vector) -> tuple[Vector, ...]:
        inside = x.within(low, high)
        gap = gap_of(x).where(inside, 0.0)
        w = gap.exp2(rate).where(inside, 0.0)
        return total + w, w.times_plus(gap, by_gap), w.times_plus(w, squares)

    return [sums.reduce("fadd") for sums in block.fold(step, *[block.filled(0.0)] * 3)]


@on_block(float64)
def mass(block: Block, low: Vector, high: Vector, top: Vector, rate: Vector) -> Any:
    """The sum of the weights `2 ** ((x - top) * rate)`. The range must keep them over 2**-120."""
    return sum_mass(block, low, high, lambda x: x - top, rate)


@on_block(float64)
def whole_mass(block: Block, top: Vector, rate: Vector, least: Vector) -> Any:
    """`mass` with no range to test, which is quicker. Gaps under `least` are raised to it."""

    def step(x: Vector, total: Vector) -> tuple[Vector, ...]:
        return (total + (x - top).max(least).exp2(rate),)

    return block.fold(step, block.filled(0.0))[0].reduce("fadd")


@on_block(float64, float64)
def whole_moments(block: Block, top: Vector, rate: Vector, least: Vector) -> Any:
    """The same for the first two of `moments`. A raised gap would show beside tiny real ones."""

    def step(x: Vector, total: Vector, by_gap: Vector) -> tuple[Vector, ...]:
        gap = (x - top).max(least)
        w = gap.exp2(rate)
        return total + w, w.times_plus(gap.where(gap > least, 0.0), by_gap)

    return [sums.reduce("fadd") for sums in block.fold(step, *[block.filled(0.0)] * 2)]


@on_block(float64, float64, float64)
def moments(block: Block, low: Vector, high: Vector, top: Vector, rate: Vector) -> Any:
    """The sums of w, w * (x - top) and w * w, for the weights w of `mass`."""
    return sum_moments(block, low, high, lambda x: x - top, rate)


def sum_spread(block: Block, low: Vector, high: Vector, gap_of: Gap) -> Any:
    def step(x: Vector, total: Vector, squares: Vector) -> tuple[Vector, ...]:
        wide = x.to(DOUBLE)
        d = gap_of(wide).where(wide.within(low, high), 0.0)
        return total + d, d.times_plus(d, squares)

    return [sums.reduce("fadd") for sums in block.fold(step, *[low.like(0.0)] * 2)]


@on_block(float64, float64)
def spread(block: Block, low: Vector, high: Vector, unit: Vector, origin: Vector) -> Any:
    """The sums of d and d * d in float64, where d is `x * unit - origin`."""
    return sum_spread(block, low, high, lambda x: x * unit - origin)


def _after_last(conditions: Iterable[Vector]) -> Any:
    """How many positions follow the last at which a condition holds; `BLOCK` if there is none."""
    wide = ir.IntType(BLOCK)
    bits = wide(0)
    for index, condition in enumerate(conditions):
        builder = condition.builder
        part = builder.shl(builder.zext(condition.bits(), wide), wide(index * condition.lanes))
        bits = builder.or_(bits, part)
    return builder.trunc(builder.ctlz(bits, ir.IntType(1)(0)), INT64)


@on_block(int64)
def since_pair(ids: Block, earlier_ids: Block, token: Vector, earlier_token: Vector) -> Any:
    """How many ids follow the last position at which both blocks hold their token."""
    pairs = zip(ids, earlier_ids, strict=True)
    return _after_last(a.integer_equals(token) & b.integer_equals(earlier_token) for a, b in pairs)


@on_block(int64)
def since_difference(ids: Block, others: Block) -> Any:
    """How many ids the two blocks share at their ends."""
    return _after_last(a.integer_equals(b) ^ True for a, b in zip(ids, others, strict=True))


@on_block()
def copy(block: Block, out: Block) -> None:
    out.store(block)


@on_block()
def copy_within(block: Block, out: Block, low: Vector, high: Vector) -> None:
    out.store(x.where(x.within(low, high), -math.inf) for x in block)


@on_block()
def exponentiate(block: Block) -> None:
    """Turn log-probabilities into probabilities, to the last digit and down to the subnormals."""
    terms, least = (9, -104.0) if block.element == SINGLE else (14, -746.0)

    def step(index: Any, unused: Vector) -> tuple[Vector, ...]:
        x = block.load(index)
        # Many processors are slow to round a result to zero, so those lanes are cleared first.
        raised = x.to(DOUBLE).exp2(math.log2(math.e), terms, 64).where(x > least, 0.0)
        block.put(index, raised * 2.0**-64)
        return (unused,)

    loop(step, block.filled(0.0))


def write(
    block: Block, out: Block, low: Vector, high: Vector, formula: Callable[[Vector, Any], Vector]
) -> Any:
    """Write `formula(x, index)`, kept finite, for the range's values and -inf for the others.

    Returns the least and the most that were written for the range.
    """
    lowest = float(np.finfo(np.float32 if out.element == SINGLE else np.float64).min)

    def step(index: Any, least: Vector, most: Vector) -> tuple[Vector, ...]:
        x = block.load(index)
        y, inside = formula(x, index).to(out.element).max(lowest), x.within(low, high)
        out.put(index, written := y.where(inside, -math.inf))
        return least.min(y.where(inside, math.inf)), most.max(written)

    least, most = loop(step, out.filled(math.inf), out.filled(-math.inf))
    return least.reduce("fmin"), most.reduce("fmax")


@on_block(float64, float64)
def write_shifted(
    block: Block, out: Block, low: Vector, high: Vector, top: Vector, scale: Vector, shift: Vector
) -> Any:
    """Write `(x - top) * scale + shift`, worked out in float64."""
    return write(block, out, low, high, lambda x, _: (x.to(DOUBLE) - top).times_plus(scale, shift))


@on_block(float64, float64)
def write_guided(
    block: Block,
    negative: Block,
    out: Block,
    low: Vector,
    high: Vector,
    top: Vector,
    scale: Vector,
    shift: Vector,
    negative_top: Vector,
    negative_shift: Vector,
    guidance: Vector,
) -> Any:
    """Guidance in float64. The shifts turn gaps from the tops into log-probabilities."""
    against = guidance.like(1.0) - guidance
    slope, offset = guidance * scale, guidance * shift + against * negative_shift

    def guide(x: Vector, index: Any) -> Vector:
        other = negative.load(index)
        pull = (other.to(DOUBLE) - negative_top).times_plus(against, offset)
        guided = (x.to(DOUBLE) - top).times_plus(slope, pull).to(x.element)
        return guided.where(other > -math.inf, (x - top).times_plus(scale, shift))

    return write(block, out, low, high, guide)


def _curve(token: CurveInput, rule: Vector, *numbers: Vector) -> Vector:
    """NaN for an unknown rule."""
    cases = {key: functools.partial(formula, token, *numbers) for key, formula in CURVES.items()}
    return by_case(rule, cases, token.gap.like(math.nan))


@on_block(float64, float64)
def write_curve(
    block: Block,
    out: Block,
    low: Vector,
    high: Vector,
    raw: Vector,
    scale: Vector,
    raw_gap: Vector,
    raw_probability: Vector,
    top: Vector,
    rule: Vector,
    a: Vector,
    b: Vector,
    state: Vector,
) -> Any:
    """A curve's new logits, given the gap and the probability of the top raw logit."""

    def curve(x: Vector, _: Any) -> Vector:
        below = (x - raw) * scale
        probability = (below * math.log2(math.e)).max(-60.0).exp2(1.0) * raw_probability
        return _curve(CurveInput(below + raw_gap, x.like(top), probability), rule, a, b, state)

    return write(block, out, low, high, curve)


@on_block()
def curve_listed(
    values: Block,
    weights: Block,
    top: Vector,
    total: Vector,
    rule: Vector,
    a: Vector,
    b: Vector,
    state: Vector,
) -> None:
    """The same for the sparse list."""

    def step(index: Any, unused: Vector) -> tuple[Vector, ...]:
        token = CurveInput(
            (values.load(index) - top).max(-LARGEST), top, weights.load(index) / total
        )
        curved = _curve(token, rule, a, b, state)
        values.put(index, curved.like(-LARGEST).max(curved))  # In this order, a NaN stays.
        return (unused,)

    loop(step, top)


@on_block(float64, float64)
def write_line(
    block: Block,
    out: Block,
    low: Vector,
    high: Vector,
    top: Vector,
    rate: Vector,
    slope: Vector,
    start: Vector,
) -> Any:
    """Write `start + slope * weight`: the foot of a curve of the probability, at half the cost."""

    def line(x: Vector, _: Any) -> Vector:
        return ((x - top) * rate).max(-60.0).exp2(1.0).times_plus(slope, start)

    return write(block, out, low, high, line)
