"""Whether the backend can run here. Only this file of it imports without torch and Triton."""

import functools
from collections.abc import Iterator
from typing import Any

from logitsieve.support.extras import MissingExtraError, require
from logitsieve.support.late_import import import_whole

OLDEST_CAPABILITY = (8, 0)


@functools.cache
def is_interpreted() -> bool:
    """Triton decides this when a kernel is defined, so it is asked once."""
    return bool(require("triton", "gpu").knobs.runtime.interpret)


@functools.cache
def obstacle(device: Any = None) -> str | None:
    """What keeps the kernels from running on a device, or with None on every device."""
    try:
        torch, triton = (require(name, "gpu", import_whole) for name in ("torch", "triton"))
    except MissingExtraError as error:
        return str(error)
    except MemoryError:
        raise
    except Exception as error:
        return f"torch or Triton cannot be imported ({root_cause(error)})"
    if torch.version.hip and not is_interpreted():
        return "its kernels are for NVIDIA cards, and this torch is built for AMD's ROCm"
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
        return f"it needs Triton 3.6 or later, not {triton.__version__}"
    if is_interpreted():
        return None
    if not (torch.cuda.is_available() and torch.version.cuda):
        return (
            "torch finds no CUDA device. "
            "With TRITON_INTERPRET=1 set from the start, its kernels run on the CPU, slowly"
        )
    devices = range(torch.cuda.device_count()) if device is None else [device]
    capability = max(map(torch.cuda.get_device_capability, devices), default=OLDEST_CAPABILITY)
    if capability < OLDEST_CAPABILITY:
        return "Triton needs compute capability 8.0 or later, not {}.{}".format(*capability)
    return None


def causes(error: BaseException) -> Iterator[BaseException]:
    """An error, and those that it was raised from."""
    yield error
    if error.__cause__ is not None:
        yield from causes(error.__cause__)


def root_cause(error: BaseException) -> str:
    *_, root = causes(error)
    words = " ".join(str(root).split())
    words = words if len(words) < 400 else f"{words[:200]} ... {words[-200:]}"
    return f"{type(root).__name__}: {words}"
