"""Whether the backend can run here. Only this file of it imports without torch and Triton."""

import functools
from typing import Any

from logitsieve.support.background import import_whole
from logitsieve.support.extras import MissingExtraError, require

OLDEST_CAPABILITY = (8, 0)


@functools.cache
def is_interpreted() -> bool:
    """Triton decides this when a kernel is defined, so it is asked once."""
    return bool(require("triton", "gpu").knobs.runtime.interpret)


@functools.cache
def obstacle(device: Any = None) -> str | None:
    """What keeps the kernels from running on a device, or on the current one."""
    try:
        torch, triton = (require(name, "gpu", import_whole) for name in ("torch", "triton"))
    except MissingExtraError as error:
        return str(error)
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
        return f"it needs Triton 3.6 or later, not {triton.__version__}"
    if is_interpreted():
        return None
    if not (torch.cuda.is_available() and torch.version.cuda):
        return (
            "torch finds no CUDA device. "
            "With TRITON_INTERPRET=1 set from the start, its kernels run on the CPU, slowly"
        )
    if (capability := torch.cuda.get_device_capability(device)) < OLDEST_CAPABILITY:
        return "Triton needs compute capability 8.0 or later, not {}.{}".format(*capability)
    return None
