"""What is done to 128 logits as the caller stores them: in 16 bits, or beside a packed mask."""

import math
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import float64, int64

from logitsieve.backends.cpu.build.vectors import (
    INT32,
    INT64,
    SINGLE,
    Block,
    Vector,
    largest,
    on_block,
)
from logitsieve.backends.cpu.constants import BLOCK

WORD_BITS = 32
WORDS = BLOCK // WORD_BITS
"""How many words of a mask go with a block."""


def _allowed(block: Block, words: Block) -> Iterator[Vector]:
    """The values whose bit is set, and -inf for the others."""
    for start, x in zip(range(0, BLOCK, block.level.lanes), block, strict=True):
        index, shift = divmod(start, WORD_BITS)
        word = Vector.filled(block.builder, words.scalar(index))
        bits = Vector(block.builder, word.value.type([1 << shift + i for i in range(x.lanes)]))
        yield x.like(-math.inf).where((word & bits).integer_equals(0), x)


@on_block()
def copy_allowed(block: Block, out: Block, words: Block) -> None:
    out.store(_allowed(block, words))


@on_block(float64)
def max_allowed(block: Block, words: Block) -> Any:
    return largest(_allowed(block, words))


@on_block(int64, int64, int64)
def extremes(halves: Block) -> Any:
    """Of 16-bit patterns: the largest read as signed, and the least and largest as unsigned."""
    builder = halves.builder
    unsigned = (builder.zext(halves.reduce(name), INT64) for name in ("umin", "umax"))
    return builder.sext(halves.reduce("smax"), INT64), *unsigned


@on_block()
def widen_bfloat16(halves: Block, out: Block) -> None:
    out.store((h.convert("zext", INT32) << 16).convert("bitcast", SINGLE) for h in halves)


def _widen_in_steps(half: Vector) -> Vector:
    bits = half.convert("zext", INT32)
    moved = (bits & 0x7FFF) << 13
    normal = moved.integer_add(112 << 23)
    special = moved | 0x7F800000
    tiny = ((bits & 0x3FF).convert("sitofp", SINGLE) * 2.0**-24).convert("bitcast", INT32)
    exponent = bits & 0x7C00
    size = tiny.where(
        exponent.integer_equals(0), special.where(exponent.integer_equals(0x7C00), normal)
    )
    return (size | (bits & 0x8000) << 16).convert("bitcast", SINGLE)


@on_block()
def widen_float16(halves: Block, out: Block) -> None:
    if out.level.converts_float16:  # With no instruction for it, LLVM calls a missing library.
        out.store(h.convert("bitcast", ir.HalfType()).convert("fpext", SINGLE) for h in halves)
    else:
        out.store(map(_widen_in_steps, halves))
