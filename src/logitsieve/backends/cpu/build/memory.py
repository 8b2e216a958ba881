"""C-like structs and pointers for kernels, into memory that Python keeps alive.

Numba's arrays and records would do, but they compile slowly and cannot point at each other.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import (
    intrinsic,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
)

from logitsieve.backends.cpu.structs import (
    FIELD_BYTES,
    Doubles,
    Int32s,
    Int64s,
    Pointer,
    RawLogits,
    Struct,
    UInt16s,
)

_T = TypeVar("_T")


class _StructType(types.Type):
    def __init__(self, declared: type[Struct], precision: Any) -> None:
        self.fields = {
            name: (FIELD_BYTES * location, _numba_type(kind, precision))
            for location, (name, kind) in enumerate(declared.__annotations__.items())
        }
        super().__init__(f"{declared.__name__}_{precision}")


def _numba_type(declared: Any, precision: Any) -> Any:
    if issubclass(declared, Struct):
        return _StructType(declared, precision)
    if issubclass(declared, Pointer):
        return types.CPointer(
            precision if declared is RawLogits else getattr(types, declared.element)
        )
    return {int: types.int64, float: types.float64}[declared]


register_model(_StructType)(models.OpaqueModel)


@infer_getattr
class _Fields(AttributeTemplate):
    key = _StructType

    def generic_resolve(self, struct: _StructType, name: str) -> Any:
        return struct.fields[name][1] if name in struct.fields else None


def _field(context: Any, builder: Any, struct: _StructType, base: Any, name: str) -> Any:
    offset, kind = struct.fields[name]
    location = builder.gep(base, [ir.IntType(64)(offset)])
    return builder.bitcast(location, context.get_value_type(kind).as_pointer())


@lower_getattr_generic(_StructType)
def _get_field(context: Any, builder: Any, struct: _StructType, base: Any, name: str) -> Any:
    return builder.load(_field(context, builder, struct, base, name))


@lower_setattr_generic(_StructType)
def _set_field(context: Any, builder: Any, signature: Any, args: Any, name: str) -> None:
    struct, given = signature.args
    value = context.cast(builder, args[1], given, struct.fields[name][1])
    builder.store(value, _field(context, builder, struct, args[0], name))


def _from_address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.inttoptr(args[0], context.get_value_type(signature.return_type))


def caster(declared: type[_T]) -> Callable[[int], _T]:
    """A kernel function that reads an address as a pointer or struct."""

    def at(_: Any, address: Any) -> Any:
        return _numba_type(declared, None)(types.int64), _from_address

    return cast(Callable[[int], _T], intrinsic(at))


def caster_like(declared: type[_T]) -> Callable[[int, Any], _T]:
    """Like `caster`, for types that hold `RawLogits`. It takes a sample of them too."""

    def at(_: Any, address: Any, like: Any) -> Any:
        return _numba_type(declared, getattr(like, "dtype", like))(types.int64, like), _from_address

    return cast(Callable[[int, Any], _T], intrinsic(at))


doubles_at, raw_logits_at = caster(Doubles), caster_like(RawLogits)
uint16s_at, int32s_at, int64s_at = caster(UInt16s), caster(Int32s), caster(Int64s)


def _native(typer: Callable[..., Any]) -> Callable[..., Any]:
    return cast(Callable[..., Any], intrinsic(typer))


@_native
def address_of(_: Any, pointer: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(args[0], ir.IntType(64))

    return types.int64(pointer), build


@_native
def advance(_: Any, pointer: Any, elements: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.gep(args[0], [args[1]])

    return pointer(pointer, types.int64), build


@_native
def fetch_and_increment(_: Any, counter: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], ir.IntType(64)(1), "monotonic")

    return types.int64(counter), build


@_native
def seldom(_: Any, condition: Any) -> Any:
    """The condition, with a hint that the code around it should be fastest where it is false."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bit = ir.IntType(1)
        kind = ir.FunctionType(bit, [bit, bit])
        expect = cgutils.get_or_insert_function(builder.module, kind, "llvm.expect.i1")
        return builder.call(expect, [args[0], bit(0)])

    return types.boolean(types.boolean), build


@_native
def lowest_set_bit(_: Any, bits: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(1))

    return types.int64(types.int64), build
