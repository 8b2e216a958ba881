"""Finding the library that the install built, and the fastest entry point that can run here."""

import ctypes
import enum
import functools
import glob
import hashlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from logitsieve.backends.cpu import constants
from logitsieve.backends.cpu.targets import TARGETS, Level, this_platform

PRECISIONS = ("float32", "float64")
"""There is a library for each. The one for float32 takes 16-bit logits too."""
LIBRARIES = Path(__file__).with_name("lib")
_SOURCES = ("kernels/*.py", "build/*.py", "layout.py", "structs.py", "targets.py")


class KernelError(RuntimeError):
    """The kernel cannot be built or loaded."""


def _found(folder: Path, pattern: str) -> list[Path]:
    """`Path.glob` can import a module, which Ctrl-C in a first call would leave half done."""
    return [folder / name for name in glob.glob(pattern, root_dir=folder)]  # noqa: PTH207


def library_name(precision: str, platform: str) -> str:
    """It holds a digest of all that the kernel is made from, so a stale one is never found.

    A frozen program has no source to change, and there the digest is a wildcard.
    """
    values = (getattr(constants, name) for name in constants.__all__)
    plain = [{m.name: m.value for m in v} if isinstance(v, enum.EnumType) else v for v in values]  # type: ignore[var-annotated]
    files = [path for pattern in _SOURCES for path in _found(LIBRARIES.parent, pattern)]
    digest = hashlib.sha256(repr(plain).encode())
    for path in sorted(files, key=Path.as_posix):
        digest.update(path.read_bytes())
    key = digest.hexdigest()[:16] if files else "*"
    return f"kernel-{precision}-{platform}-{key}{TARGETS[platform].suffix}"


def best_level(levels: tuple[Level, ...]) -> Level:
    return next(level for level in levels if all(map(__cpu_features__.get, level.requires)))


def loaded_kernel(precision: np.dtype[Any]) -> Any:
    """The entry point. It releases the GIL, and its three arguments must each be a `c_int64`."""
    if isinstance(kernel := _load(precision), str):
        raise KernelError(f"the CPU backend cannot run: {kernel}")
    return kernel


@functools.cache
def _load(precision: np.dtype[Any]) -> Any:
    """The entry point, or the reason why there is none."""
    if (platform := this_platform()) not in TARGETS:
        return f"it has no kernel for {platform}"
    if not (found := _found(LIBRARIES, library_name(precision.name, platform))):
        is_stale = _found(LIBRARIES, f"kernel-{precision.name}-{platform}-*")
        problem = "is older than its source" if is_stale else "was not built when it was installed"
        return f"its kernel {problem}: run `logitsieve compile`"
    try:
        kernel = ctypes.CDLL(str(found[0]))[best_level(TARGETS[platform].levels).entry]
    except (OSError, AttributeError) as error:
        return f"its kernel does not load ({error}): install logitsieve again"
    kernel.restype = ctypes.c_int64  # Declaring the arguments too would slow a call.
    return kernel
