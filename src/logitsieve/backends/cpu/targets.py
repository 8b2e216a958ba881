"""The platforms that the kernels are built for. The build hook reads this file alone."""

import os
import sys
import sysconfig
from typing import NamedTuple


class Level(NamedTuple):
    """An instruction set. A library has an entry point for each of its platform's levels."""

    name: str
    cpu: str
    """With `features`, what LLVM may use."""
    features: str = ""
    requires: tuple[str, ...] = ()
    """The same in NumPy's names, which it reports only if the system supports them too."""
    lanes: int = 8
    """Without 512-bit registers, wider vectors only make LLVM spill and shuffle."""
    converts_float16: bool = True

    @property
    def entry(self) -> str:
        return f"logitsieve_run_rows_{self.name}"


# NumPy does not report these, and a virtual machine can hide them.
_UNREPORTED = "-bmi,-bmi2,-lzcnt,-movbe,-cx16,-sahf"
_AVX2 = ("SSE42", "POPCNT", "AVX", "AVX2", "FMA3", "F16C")
_AVX512 = (*_AVX2, "AVX512F", "AVX512CD", "AVX512BW", "AVX512DQ", "AVX512VL")
_X86_LEVELS = (
    Level("avx512", "x86-64-v4", _UNREPORTED, _AVX512, lanes=16),
    Level("avx2", "x86-64-v3", _UNREPORTED, _AVX2),
    Level("baseline", "x86-64", converts_float16=False),
)
_ARM_LEVELS = (Level("baseline", "generic", "+neon"),)


class Target(NamedTuple):
    triple: str
    zig: str
    """Zig's name for it, with the oldest system that the library is to load on."""
    wheel_tag: str
    suffix: str
    levels: tuple[Level, ...]
    """The fastest is first."""


TARGETS = {
    "linux-x86_64": Target(
        "x86_64-unknown-linux-gnu", "x86_64-linux-gnu.2.17", "manylinux_2_17_x86_64", ".so",
        _X86_LEVELS,
    ),
    "linux-aarch64": Target(
        "aarch64-unknown-linux-gnu", "aarch64-linux-gnu.2.17", "manylinux_2_17_aarch64", ".so",
        _ARM_LEVELS,
    ),
    "win-amd64": Target(
        "x86_64-w64-windows-gnu", "x86_64-windows-gnu", "win_amd64", ".dll", _X86_LEVELS
    ),
    "macosx-arm64": Target(
        "arm64-apple-macos11", "aarch64-macos.11.0", "macosx_11_0_arm64", ".dylib", _ARM_LEVELS
    ),
    "macosx-x86_64": Target(
        "x86_64-apple-macos11", "x86_64-macos.11.0", "macosx_11_0_x86_64", ".dylib", _X86_LEVELS
    ),
}  # fmt: skip


def this_platform() -> str:
    """It is a key of `TARGETS` if a kernel can run here."""
    # On macOS, sysconfig would add the system's version, and may name two processors.
    name = f"macosx-{os.uname().machine}" if sys.platform == "darwin" else sysconfig.get_platform()
    return name if sys.maxsize > 2**32 else f"{name}-32bit"
