"""The compiled entry point, and its cache on disk."""

import contextlib
import functools
import hashlib
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

from logitsieve.backends.cpu.compiling import ENTRY_OPTIONS
from logitsieve.backends.cpu.interpreter import run_row
from logitsieve.backends.cpu.layout import CALL_BYTES, JOB_BYTES, call_at, job_at
from logitsieve.backends.cpu.memory import fetch_and_increment, int64s_at
from logitsieve.backends.cpu.row import row_at

DONE = -1
"""As the row to start from: take the next free one. As the result: no rows are left."""

Entry = Callable[[Any, int, int, int], int]


class _Cache(FunctionCache):
    def _index_key(self, signature: Any, codegen: Any) -> Any:
        """Numba looks only at the entry point's own file, so add all that kernels are made from."""
        package = Path(__file__).parents[2]
        patterns = ("backends/cpu/*.py", "backends/outcome.py", "stages/*.py", "stream.py")
        paths = sorted(path for pattern in patterns for path in package.glob(pattern))
        digest = hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
        return super()._index_key(signature, codegen), digest

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba would first import all its compiler, which takes half a second for nothing."""
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)


def _define(precision: np.dtype[Any]) -> Entry:
    cell = precision.type

    def run_rows(first_row: Any, table: int, workspace: int, index: int) -> int:
        """Run rows until none is left, or return the one that needs a larger workspace."""
        call, row = call_at(table), row_at(workspace, cell(0))
        first_byte = np.int64(first_row.ctypes.data).item()
        while True:
            if index == DONE:
                index = fetch_and_increment(int64s_at(table))
            if index >= call.rows:
                return DONE
            job = job_at(table + CALL_BYTES + index * JOB_BYTES)
            row.out_of_room = 0
            token = run_row(row, call, job, first_byte + index * call.stride)
            if row.out_of_room:
                return index
            job.token, index = token, DONE

    return run_rows


class _CompileNotice(event.Listener):
    """Numba raises this event only when its cache has nothing."""

    said = False

    def on_start(self, _: Any) -> None:
        if not self.said and sys.stderr is not None and sys.stderr.isatty():
            print("logitsieve: compiling the sampler for this processor, once", file=sys.stderr)
        self.said = True

    def on_end(self, _: Any) -> None:
        pass


_compiling = threading.Lock()


@functools.cache
def _compile(precision: np.dtype[Any]) -> tuple[Entry, Any]:
    """The compiled function, and the dispatcher that keeps its code alive."""
    dispatcher = numba.njit(nogil=True, **ENTRY_OPTIONS)(_define(precision))
    with contextlib.suppress(
        RuntimeError
    ):  # Nowhere is writable, not even the user's cache folder.
        dispatcher._cache = _Cache(dispatcher.py_func)
    row_bytes = types.Array(types.uint8, 1, "C", readonly=True)
    with event.install_listener("numba:compile", _CompileNotice()):
        return dispatcher.compile((row_bytes, types.int64, types.int64, types.int64)), dispatcher


def entry_for(precision: np.dtype[Any]) -> Entry:
    """Calling this goes past Numba's type checks, so the first argument must be a uint8 row."""
    with _compiling:
        return _compile(precision)[0]
