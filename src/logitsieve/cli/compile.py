"""`logitsieve compile`."""

from logitsieve.backends import cpu
from logitsieve.terminal import visible


def compile_kernels() -> None:
    """Fill the cache of CPU kernels, so that no later process has to compile them."""
    try:
        paths = cpu.fill_cache()
    except cpu.KernelError as error:
        raise ValueError(error) from None
    except OSError as error:
        raise ValueError(
            f"cannot store the kernels ({error}): set NUMBA_CACHE_DIR to a folder that has room"
        ) from None
    for path in paths:
        print(visible(str(path)))
