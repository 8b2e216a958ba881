"""Other libraries' arrays that `np.asarray` cannot read: in bfloat16, or offering only DLPack."""

import contextlib
import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

# From dlpack.h.
_CPU, _UNSIGNED, _BFLOAT = 1, 1, 4
_TYPE_CODE_AT = {b"dltensor": 20, b"dltensor_versioned": 52}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def read_foreign(value: Any, name: str) -> tuple[NDArray[Any], bool]:
    """A view on the host if there can be one, and whether it holds the bits of bfloat16."""
    with contextlib.suppress(TypeError, BufferError):
        # mlx's own format. Its memory is the host's too, though on a Mac DLPack names the GPU.
        if (view := memoryview(value)).format == "bfloat16":
            data = view if view.c_contiguous else view.tobytes()
            return np.frombuffer(data, np.uint16).reshape(view.shape or ()), True
    try:
        array = np.from_dlpack(export := _Export(value))
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        kind = f"{type(value).__module__}.{type(value).__name__}"
        raise TypeError(f"{name} is a {kind} that cannot be read on the host: {error}") from error
    return array, export.is_bfloat16


class _Export:
    """An array's DLPack capsule, on the host, with bfloat16 renamed to a type that NumPy has."""

    def __init__(self, value: Any) -> None:
        self._value, self.is_bfloat16 = value, False

    def __dlpack__(self, **options: Any) -> Any:
        if self._value.__dlpack_device__()[0] != _CPU:
            options["dl_device"] = (_CPU, 0)
        capsule = self._value.__dlpack__(**options)
        kind = _capsule_name(capsule)
        code = ctypes.c_uint8.from_address(_capsule_pointer(capsule, kind) + _TYPE_CODE_AT[kind])
        if code.value == _BFLOAT:
            code.value, self.is_bfloat16 = _UNSIGNED, True
        return capsule
