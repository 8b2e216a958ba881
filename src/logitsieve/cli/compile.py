"""`logitsieve compile`."""

from logitsieve.backends import cpu
from logitsieve.backends.cpu.build.libraries import build_libraries
from logitsieve.backends.cpu.targets import this_platform
from logitsieve.support.terminal import visible


def compile_kernels() -> None:
    """Rebuild the CPU kernels if their source has changed, and print their paths."""
    try:
        paths = build_libraries(this_platform())
    except cpu.KernelError as error:
        raise ValueError(error) from None
    for path in paths:
        print(visible(str(path)))
