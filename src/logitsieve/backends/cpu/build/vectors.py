"""Explicit SIMD for Numba, whose auto-vectoriser does not handle float maxima or `exp`.

`Vector` lets arithmetic be written as Python while it emits LLVM instructions, and `on_block`
turns such a function into one that kernels can call. It is built anew for each level of processor.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from logitsieve.backends.cpu.build.functions import native
from logitsieve.backends.cpu.constants import BLOCK
from logitsieve.backends.cpu.targets import Level

_UNROLL = 4
SINGLE, DOUBLE = ir.FloatType(), ir.DoubleType()
INT32, INT64 = ir.IntType(32), ir.IntType(64)

# Coefficients of 2**x on [-0.5, 0.5]. Both start at exactly 1, so equal logits weigh exactly 1.
_EXP2_SINGLE = (1.0, 0.693146978, 0.240222421, 0.0555073374, 0.00967151266, 0.00132647269)
_EXP2_DOUBLE = tuple(math.log(2) ** n / math.factorial(n) for n in range(14))


def _binary(instruction: str, *leading: str) -> Callable[["Vector", Any], "Vector"]:
    def method(self: "Vector", other: Any) -> "Vector":
        return self.emit(instruction, *leading, self.value, self.like(other).value)

    return method


class Vector:
    """As many numbers as the level has lanes, in a kernel that is being built."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value, self.element = builder, value, value.type.element
        self.lanes: int = value.type.count

    @classmethod
    def filled(cls, builder: Any, scalar: Any) -> "Vector":
        lanes = builder.module.level.lanes
        empty = ir.VectorType(scalar.type, lanes)(ir.Undefined)
        first = builder.insert_element(empty, scalar, INT32(0))
        return cls(builder, builder.shuffle_vector(first, empty, ir.VectorType(INT32, lanes)(0)))

    def emit(self, instruction: str, *operands: Any) -> "Vector":
        return Vector(self.builder, getattr(self.builder, instruction)(*operands))

    def like(self, other: Any) -> "Vector":
        """A constant or another vector, as this vector's type."""
        if isinstance(other, Vector):
            return other.to(self.element)
        return Vector.filled(self.builder, self.element(other))

    def counting(self, start: int) -> "Vector":
        """The numbers from `start` up, as this vector's type."""
        return Vector(self.builder, self.value.type(list(range(start, start + self.lanes))))

    def convert(self, instruction: str, element: Any) -> "Vector":
        return self.emit(instruction, self.value, ir.VectorType(element, self.lanes))

    def to(self, element: Any) -> "Vector":
        """Change a float's precision."""
        if element == self.element:
            return self
        return self.convert("fpext" if element == DOUBLE else "fptrunc", element)

    __add__, __sub__ = _binary("fadd"), _binary("fsub")
    __mul__ = __rmul__ = _binary("fmul")
    __radd__ = __add__
    __gt__, __ge__ = _binary("fcmp_ordered", ">"), _binary("fcmp_ordered", ">=")
    __lt__, __le__ = _binary("fcmp_ordered", "<"), _binary("fcmp_ordered", "<=")
    __and__, __or__, __lshift__ = _binary("and_"), _binary("or_"), _binary("shl")
    __xor__, __rshift__, integer_times = _binary("xor"), _binary("lshr"), _binary("mul")
    integer_add, integer_equals = _binary("add"), _binary("icmp_unsigned", "==")
    either_is_nan = _binary("fcmp_unordered", "uno")

    def __rsub__(self, other: float) -> "Vector":
        return self.like(other) - self

    def __truediv__(self, other: Any) -> "Vector":
        if self.element == SINGLE and not isinstance(other, Vector):
            return self.__mul__(1 / other)  # Quicker, and no float32 result is exact anyway.
        return self.emit("fdiv", self.value, self.like(other).value)

    def __abs__(self) -> "Vector":
        return Vector(self.builder, self._call("fabs", self.value.type, self.value))

    def is_negative(self) -> "Vector":
        return self.emit("icmp_signed", "<", self.value, self.like(0).value)

    def where(self, condition: "Vector", otherwise: Any) -> "Vector":
        return self.emit("select", condition.value, self.value, self.like(otherwise).value)

    def within(self, low: "Vector", high: "Vector") -> "Vector":
        return (self >= low) & (self <= high)

    def max(self, other: Any) -> "Vector":
        return self.where(self > other, other)

    def min(self, other: Any) -> "Vector":
        return self.where(self < other, other)

    def times_plus(self, factor: Any, term: Any) -> "Vector":
        operands = (self.value, self.like(factor).value, self.like(term).value)
        return Vector(self.builder, self._call("fmuladd", self.value.type, *operands))

    def exp2(self, rate: Any, terms: int = len(_EXP2_DOUBLE), shift: int = 0) -> "Vector":
        """2**x for x = self * rate in [-120, 0], to 2e-7 in float32. Other lanes get garbage.

        In float64, x can go down to -1020, and the series can have fewer `terms`. A `shift` is
        added to x exactly.
        """
        single = self.element == SINGLE
        fraction_bits, integer = (23, INT32) if single else (52, INT64)
        # Adding this rounds x to a whole number, which is left in the low bits.
        rounder = 1.5 * 2.0**fraction_bits + shift
        rounded = self.times_plus(rate, rounder)
        part = self.times_plus(rate, self.like(rounder) - rounded)
        *others, last = _EXP2_SINGLE if single else _EXP2_DOUBLE[:terms]
        power = self.like(last)
        for term in reversed(others):
            power = power.times_plus(part, term)
        exponent = rounded.convert("bitcast", integer) << fraction_bits
        bits = power.convert("bitcast", integer).integer_add(exponent)
        return bits.convert("bitcast", self.element)

    def _call(self, name: str, result: Any, *operands: Any, flags: tuple[str, ...] = ()) -> Any:
        kind = ir.FunctionType(result, [operand.type for operand in operands])
        name = f"llvm.{name}.v{self.lanes}{self.element.intrinsic_name}"
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, operands, fastmath=flags)

    def reduce(self, name: str) -> Any:
        """Join the lanes with "fadd", "fmax" or "fmin" into one float64."""
        start = [self.element(-0.0)] if name == "fadd" else []
        flags = ("reassoc",) if name == "fadd" else ("nnan",)
        joined = self._call(f"vector.reduce.{name}", self.element, *start, self.value, flags=flags)
        return joined if self.element == DOUBLE else self.builder.fpext(joined, DOUBLE)

    def bits(self) -> Any:
        """A condition as an int64 with a bit for each lane."""
        return self.builder.zext(self.builder.bitcast(self.value, ir.IntType(self.lanes)), INT64)


def _do_not_unroll(module: Any) -> Any:
    hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    node = ir.MDValue(module, [hint], name=str(len(module.metadata)))
    node.operands = (node, hint)  # LLVM knows a loop's metadata by its pointing to itself.
    return node


class Block:
    """A pointer to `BLOCK` numbers in a kernel that is being built."""

    def __init__(self, builder: Any, pointer: Any, element: Any) -> None:
        self.builder, self.element, self._pointer = builder, element, pointer
        self.level: Level = builder.module.level
        self._first = builder.bitcast(
            pointer, ir.VectorType(element, self.level.lanes).as_pointer()
        )

    def __iter__(self) -> Iterator[Vector]:
        return (self.load(INT64(index)) for index in range(BLOCK // self.level.lanes))

    def filled(self, value: float) -> Vector:
        return Vector.filled(self.builder, self.element(value))

    def fold(self, step: Callable[..., tuple[Vector, ...]], *starts: Vector) -> list[Vector]:
        """Run `sums = step(vector, *sums)` over the block."""
        return loop(lambda index, *sums: step(self.load(index), *sums), *starts)

    def load(self, index: Any) -> Vector:
        address = self.builder.gep(self._first, [index])
        return Vector(self.builder, self.builder.load(address, align=1))

    def put(self, index: Any, vector: Vector) -> None:
        address = self.builder.gep(self._first, [index])
        self.builder.store(vector.to(self.element).value, address, align=1)

    def scalar(self, index: int) -> Any:
        return self.builder.load(self.builder.gep(self._pointer, [INT32(index)]), align=1)

    def reduce(self, name: str) -> Any:
        """Join a block of integers with "smax", "umax" or "umin", in full-width vectors."""
        whole = ir.VectorType(self.element, BLOCK)
        values = self.builder.load(self.builder.bitcast(self._pointer, whole.as_pointer()), align=1)
        name = f"llvm.vector.reduce.{name}.v{BLOCK}{self.element.intrinsic_name}"
        kind = ir.FunctionType(self.element, [whole])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, [values])

    def store(self, vectors: Iterable[Vector]) -> None:
        for index, vector in enumerate(vectors):
            self.put(INT64(index), vector)


def loop(step: Callable[..., tuple[Vector, ...]], *starts: Vector) -> list[Vector]:
    """Run `sums = step(index, *sums)` for each vector's index in a block.

    It is a real loop: unrolled, LLVM interleaves long steps and runs out of registers.
    """
    builder = starts[0].builder
    entry, body, end = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    firsts = (INT64(0), *(start.value for start in starts))
    index, *carried = phis = [builder.phi(first.type) for first in firsts]
    sums = tuple(Vector(builder, phi) for phi in carried)
    for offset in range(_UNROLL):
        sums = step(builder.add(index, INT64(offset)), *sums)
    laters = (builder.add(index, INT64(_UNROLL)), *(vector.value for vector in sums))
    for phi, first, later in zip(phis, firsts, laters, strict=True):
        phi.add_incoming(first, entry)
        phi.add_incoming(later, builder.block)
    more = builder.icmp_signed("<", laters[0], INT64(BLOCK // starts[0].lanes))
    builder.cbranch(more, body, end).set_metadata("llvm.loop", _do_not_unroll(builder.module))
    builder.position_at_end(end)
    return list(sums)


def by_case(number: Vector, cases: Mapping[Any, Callable[[], Vector]], otherwise: Vector) -> Vector:
    """The result of the case for an integer, which is the same in every lane."""
    builder, end = number.builder, number.builder.append_basic_block()
    outcomes = [(otherwise.value, builder.block)]
    switch = builder.switch(builder.extract_element(number.value, INT32(0)), end)
    for key, case in cases.items():
        switch.add_case(number.element(int(key)), start := builder.append_basic_block())
        builder.position_at_end(start)
        outcomes.append((otherwise.like(case()).value, builder.block))
        builder.branch(end)
    builder.position_at_end(end)
    result = builder.phi(otherwise.value.type)
    for outcome in outcomes:
        result.add_incoming(*outcome)
    return Vector(builder, result)


def largest(vectors: Iterable[Vector]) -> Any:
    return functools.reduce(Vector.max, vectors).reduce("fmax")


_declared: dict[str, Callable[[Any], None]] = {}
"""By symbol, what defines each block function that the kernels call, in a given module."""


def block_functions(level: Level) -> Any:
    module = ir.Module()
    module.level = level
    for define in _declared.values():
        define(module)
    return module


def on_block(*results: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make a function of `Block`s and `Vector`s callable from kernels, with these result types.

    A pointer argument arrives as a `Block`, and a number as a `Vector` filled with it.
    """
    returned = types.void if not results else types.Tuple(results) if results[1:] else results[0]

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            symbol = f"{function.__module__}.{function.__name__}{signature.args}"
            result = context.get_value_type(returned) if results else ir.VoidType()
            kind = ir.FunctionType(result, [value.type for value in args])

            def define(module: Any) -> None:
                defined = ir.Function(module, kind, symbol)
                defined.attributes.add("alwaysinline")
                inner = ir.IRBuilder(defined.append_basic_block())
                values = function(*(
                    Block(inner, value, context.get_value_type(given.dtype))
                    if isinstance(given, types.CPointer)
                    else Vector.filled(inner, value)
                    for given, value in zip(signature.args, defined.args, strict=True)
                ))  # fmt: skip
                if results[1:]:
                    values = context.make_tuple(inner, returned, values)
                inner.ret(values) if results else inner.ret_void()

            _declared[symbol] = define
            value = builder.call(cgutils.get_or_insert_function(builder.module, kind, symbol), args)
            return value if results else context.get_dummy_value()

        def typer(_: Any, *given: Any) -> Any:
            kinds = [
                types.float64 if kind == types.float32 else types.unliteral(kind) for kind in given
            ]
            return returned(*kinds), build

        return native(function, typer)

    return decorate
