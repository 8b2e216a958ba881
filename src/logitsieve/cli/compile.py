"""`logitsieve compile`."""

from logitsieve.backends import cpu
from logitsieve.support.terminal import visible


def compile_kernels() -> None:
    """Fill the cache of CPU kernels, so that no later process has to compile them."""
    try:
        paths = cpu.fill_cache()
    except cpu.KernelError as error:
        raise ValueError(error) from None
    except OSError as error:
        hint = "" if error.errno is None else ". NUMBA_CACHE_DIR chooses another folder"
        raise ValueError(f"cannot store the kernels: {error}{hint}") from None
    for path in paths:
        print(visible(str(path)))
