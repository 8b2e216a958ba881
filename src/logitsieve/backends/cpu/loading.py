"""Getting a kernel into this process: from the cache, or else from the compiler."""

import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from logitsieve.backends.cpu.jit import cache, child, linking
from logitsieve.core.arrays import FLOAT32, FLOAT64
from logitsieve.support import background

PRECISIONS: tuple[np.dtype[Any], ...] = (FLOAT32, FLOAT64)
"""There is a kernel for each. The one for float32 takes 16-bit logits too."""


class Kernel(NamedTuple):
    run: Any
    key: str
    code: bytes


_outcomes: dict[np.dtype[Any], Kernel | str] = {}
"""A kernel, or the reason why there is none."""
_locks: dict[np.dtype[Any], threading.Lock] = {}

if hasattr(os, "register_at_fork"):  # The threads that hold them are not in the child.
    os.register_at_fork(after_in_child=_locks.clear)


class KernelError(RuntimeError):
    """The kernel cannot be built or loaded."""


def loaded_kernel(precision: np.dtype[Any]) -> Kernel:
    if precision not in _outcomes:
        start_loading(precision)()
    if isinstance(outcome := _outcomes[precision], str):
        raise KernelError(f"the CPU backend cannot run: {outcome}")
    return outcome


def start_loading(precision: np.dtype[Any] = FLOAT32) -> Callable[[], None]:
    """Load or compile a kernel in the background. Returns a function that waits for it."""
    return background.start(functools.partial(_load, precision))


def _load(precision: np.dtype[Any]) -> None:
    with _locks.setdefault(precision, threading.Lock()):
        if precision in _outcomes:
            return
        try:
            with background.no_fork:  # This imports and calls llvmlite.
                key = cache.key_for(precision)
            code = stored[0] if (stored := cache.read(key)) else child.compiled(precision, key)
            with background.no_fork:
                _outcomes[precision] = Kernel(linking.link(code), key, code)
        except BaseException as error:  # Whatever it is, some thread is waiting to be told.
            _outcomes[precision] = str(error) or type(error).__name__


def fill_cache() -> list[Path]:
    """Make sure that every kernel loads and is stored, and give their files."""
    for wait in list(map(start_loading, PRECISIONS)):
        wait()
    # A first use ignores a write that fails. Trying it again gives the reason.
    return [
        stored[1] if (stored := cache.read(key)) else cache.write(key, code)
        for _, key, code in map(loaded_kernel, PRECISIONS)
    ]
