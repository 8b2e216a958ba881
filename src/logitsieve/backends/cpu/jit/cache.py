"""The store of compiled kernels: one file for each key, with a checksum, written atomically."""

import contextlib
import enum
import hashlib
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from logitsieve.backends.cpu import constants, layout

TARGET_VARIABLES = ("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NUMBA_ENABLE_AVX")
"""Numba's ways of compiling for something other than this very processor."""
MOST_FILES = 32
"""Upgrades leave old kernels behind, so a folder keeps only this many of the newest."""

_BACKEND = Path(__file__).parents[1]
_SOURCES = ("kernels/*.py", "jit/*.py", "layout.py", "structs.py")
_DIGEST_BYTES = hashlib.sha256().digest_size


def key_for(precision: np.dtype[Any]) -> str:
    """A name for all that a kernel is made from. Finding it does not import Numba."""
    paths = [path for pattern in _SOURCES for path in sorted(_BACKEND.glob(pattern))]
    digest = hashlib.sha256(repr((_values(), _compiler(), _target())).encode())
    for path in paths:
        digest.update(path.read_bytes())
    return f"kernel-{precision.name}-{digest.hexdigest()[:32]}"


def _values() -> list[Any]:
    values = [getattr(constants, name) for name in constants.__all__]
    # The structs are those that this process will fill in, even if the files have since changed.
    structs = layout.Instruction, layout.Program, layout.RowJob, layout.BatchHeader, layout.Row
    return [
        *(list(value) if isinstance(value, enum.EnumType) else value for value in values),
        *(struct.names() for struct in structs),
    ]


def _compiler() -> tuple[Any, ...]:
    import llvmlite

    if (numba := importlib.util.find_spec("numba")) is None:
        raise ModuleNotFoundError("No module named 'numba'")
    # Asking `importlib.metadata` for its version would take longer than loading the kernel.
    stamps = [path.read_bytes() for path in Path(numba.origin or "").parent.glob("_version.py")]
    return sys.implementation.cache_tag, llvmlite.__version__, stamps


def _target() -> tuple[Any, ...]:
    from llvmlite import binding as llvm

    name, features, _ = chosen = tuple(map(os.environ.get, TARGET_VARIABLES))
    if name is not None and (features is not None or name.lower() == "generic"):
        return llvm.get_process_triple(), chosen  # Nothing of this processor goes into the code.
    host = llvm.get_host_cpu_name()
    with contextlib.suppress(RuntimeError):  # On some systems LLVM knows only the name.
        host += llvm.get_host_cpu_features().flatten()
    return llvm.get_process_triple(), chosen, host


def folders() -> list[Path]:
    if not (_BACKEND / "layout.py").is_file():  # In a zip or a frozen program, say.
        raise FileNotFoundError(
            "logitsieve is installed without the source files that key its cache"
        )
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen, "logitsieve")]
    address = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    # With no home folder the path stays relative, and is no place for machine code.
    return [_BACKEND / "__pycache__", *[Path(address, "logitsieve")] * Path(address).is_absolute()]


def sealed(key: str, code: bytes) -> bytes:
    """The checksum covers the key too, so one kernel's bytes can never pass for another's."""
    return hashlib.sha256(key.encode() + code).digest() + code


def unsealed(key: str, data: bytes) -> bytes | None:
    code = data[_DIGEST_BYTES:]
    return code if sealed(key, code) == data else None


def read(key: str) -> tuple[bytes, Path] | None:
    """The code and its file. One that is damaged or unreadable counts as missing."""
    with contextlib.suppress(FileNotFoundError):
        for path in (folder / key for folder in folders()):
            with contextlib.suppress(OSError):
                if code := unsealed(key, path.read_bytes()):
                    return code, path
    return None


def write(key: str, code: bytes) -> Path:
    """Store the code in the first folder that takes it. If none does, raise the last error."""
    *earlier, last = folders()
    for folder in earlier:
        with contextlib.suppress(OSError):
            return _write_in(folder, key, code)
    return _write_in(last, key, code)


def _write_in(folder: Path, key: str, code: bytes) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    # Not `tempfile`, whose files only their owner can read: an image is often built by root.
    draft = folder / f"{key}.{os.urandom(8).hex()}"
    try:
        draft.write_bytes(sealed(key, code))
        path = draft.replace(folder / key)
    finally:
        draft.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # Another process may be clearing up too.
        others = sorted(set(folder.glob("kernel-float*")) - {path}, key=os.path.getmtime)
        for old in others[: 1 - MOST_FILES]:
            old.unlink()
    return path
