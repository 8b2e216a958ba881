"""Compiling in a child process.

The caller's process then never imports Numba. It keeps its GIL and its memory, a fork finds no
lock of the compiler's held, and a crash in LLVM is only an error.
"""

import atexit
import contextlib
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from logitsieve.backends.cpu.jit import cache
from logitsieve.support.background import no_fork

_running: dict[subprocess.Popen[bytes], int] = {}
"""Each compiler, and the id of the process that started it, since a fork copies this."""


def compiled(precision: np.dtype[Any], key: str) -> bytes:
    """Compile a kernel, and store it if that can be done."""
    with contextlib.suppress(AttributeError, OSError, ValueError):  # Programs replace stderr.
        if sys.stderr.isatty():
            print(f"logitsieve: compiling the {precision} sampler, once", file=sys.stderr)
    with no_fork:  # A fork now would keep the pipes open, and we would wait for it to end.
        if (process := _start(precision, key)) is None:
            return _compile_here(precision, key)
        _running[process] = os.getpid()
    output, errors = process.communicate()
    del _running[process]
    # Python's start-up files may have printed something before the key.
    if code := cache.unsealed(key, output.partition(key.encode())[2]):
        return code
    lines = errors.decode(errors="replace").strip().splitlines()
    raise RuntimeError(lines[-1] if lines else f"the compiler ended with {process.returncode}")


def _start(precision: np.dtype[Any], key: str) -> subprocess.Popen[bytes] | None:
    """None if there is no Python to start, as in a frozen program or one that embeds it."""
    if hasattr(sys, "frozen") or not Path(sys.executable or "").name.lower().startswith("python"):
        return None
    # Numba's other settings would change the code, and are no part of its key.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("NUMBA_") or name in cache.TARGET_VARIABLES
    }
    if folder := os.environ.get("NUMBA_CACHE_DIR"):
        environment["NUMBA_CACHE_DIR"] = str(Path(folder).absolute())
    places = []
    for place in (*sys.path, str(Path(__file__).parents[4])):
        with contextlib.suppress(OSError, TypeError):  # What `import` passes over too.
            places.append(Path(place).absolute())
    program = f"import sys; sys.path[:] = sys.argv[3:]; import {__name__} as child; child.main()"
    try:
        return subprocess.Popen(
            [sys.executable, "-W", "ignore", "-P", "-c", program, precision.name, key, *places],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=environment,
            cwd=Path(__file__).parent,  # Numba would read settings from the current folder too.
            start_new_session=True,  # Ctrl-C in a notebook or a prompt need not waste its work.
        )
    except OSError:
        return None


def _compile_here(precision: np.dtype[Any], key: str) -> bytes:
    from logitsieve.backends.cpu.jit.compiler import object_code

    code = object_code(precision)
    if cache.key_for(precision) != key:
        raise RuntimeError("logitsieve or Numba has changed on disk since this program started")
    with contextlib.suppress(OSError):  # The next process will have to compile it again.
        cache.write(key, code)
    return code


@atexit.register
def _stop() -> None:
    with no_fork:
        for process, parent in list(_running.items()):
            if parent == os.getpid():
                process.kill()


def main() -> None:
    """The child's side."""
    precision, key = sys.argv[1:3]
    sys.stdout.buffer.write(
        key.encode() + cache.sealed(key, _compile_here(np.dtype(precision), key))
    )
