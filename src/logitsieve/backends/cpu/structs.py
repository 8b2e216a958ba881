"""C-like structs and pointers, as Python declares them. `build/memory.py` teaches them to Numba."""

from typing import ClassVar, Generic, TypeVar

_T = TypeVar("_T")

FIELD_BYTES = 8


class Pointer(Generic[_T]):
    """Stands for a C pointer in annotations."""

    element: ClassVar[str]

    def __getitem__(self, index: int) -> _T:
        raise NotImplementedError

    def __setitem__(self, index: int, value: _T) -> None:
        raise NotImplementedError


class RawLogits(Pointer[float]):
    """Logits at the row's working precision: float64 for float64 input, else float32."""


class Singles(Pointer[float]):
    element = "float32"


class Doubles(Pointer[float]):
    element = "float64"


class UInt16s(Pointer[int]):
    element = "uint16"


class Int32s(Pointer[int]):
    element = "int32"


class Int64s(Pointer[int]):
    element = "int64"


class Struct:
    """Base of a struct. Every annotated field takes 8 bytes, in the order written."""

    @classmethod
    def names(cls) -> tuple[str, ...]:
        return tuple(cls.__annotations__)

    @classmethod
    def format(cls) -> str:
        """The layout, as the `struct` module writes it."""
        return "".join("d" if kind is float else "q" for kind in cls.__annotations__.values())

    @classmethod
    def size_in_bytes(cls) -> int:
        return FIELD_BYTES * len(cls.__annotations__)
