"""Which backend takes a request."""

import functools
import warnings
from typing import Any

from logitsieve.backends import host
from logitsieve.backends.gpu import availability
from logitsieve.backends.protocol import Backend
from logitsieve.core.arrays import to_numpy
from logitsieve.core.plan import plan_for
from logitsieve.core.request import Request
from logitsieve.support.background import import_whole

NAMES = ("auto", "reference", "cpu", "gpu")


def check_name(name: str) -> None:
    if name not in NAMES:
        raise ValueError(f"backend must be one of {', '.join(map(repr, NAMES))}, not {name!r}")
    if name == "gpu" and (reason := availability.obstacle()):
        raise RuntimeError(f"the GPU backend cannot run: {reason}")


def backend_for(request: Request) -> Backend:
    """A named backend runs or raises. "auto" keeps a CUDA tensor on its device if it can."""
    logits, name = request.logits, request.backend
    if name != "auto":
        check_name(name)
        if name != "gpu":
            return host
    elif not getattr(logits, "is_cuda", False):
        return host
    elif reason := availability.obstacle(logits.device):
        return _host_because(reason)
    if 0 in (logits.shape if hasattr(logits, "shape") else to_numpy(logits, "logits").shape):
        return host
    gpu = _load_gpu()
    for one in request.chain if isinstance(request.chain, list | tuple) else [request.chain]:
        if not plan_for(one).runs_on(gpu.RULES, name):
            return host
    if name == "auto" and (reason := gpu.distrust(request)):
        return _host_because(reason)
    return gpu  # type: ignore[no-any-return]


def _host_because(reason: str) -> Backend:
    warnings.warn(f"logitsieve is copying logits to the CPU: {reason}", stacklevel=4)
    return host


@functools.cache
def _load_gpu() -> Any:
    return import_whole("logitsieve.backends.gpu.calls")  # It imports torch and Triton.
