"""Which backend takes a request."""

import functools
from typing import Any

from logitsieve.backends import host
from logitsieve.backends.gpu import availability
from logitsieve.backends.protocol import Backend
from logitsieve.core.arrays import to_numpy
from logitsieve.core.request import Request
from logitsieve.plan import plan_for
from logitsieve.support.late_import import import_whole
from logitsieve.support.warning import warn_caller

NAMES = ("auto", "reference", "cpu", "gpu")


def check_name(name: str) -> None:
    if name not in NAMES:
        raise ValueError(f"backend must be one of {', '.join(map(repr, NAMES))}, not {name!r}")
    if name == "gpu":
        require_gpu(None)


def backend_for(request: Request) -> Backend:
    """A named backend runs or raises. "auto" keeps a CUDA tensor on its device if it can."""
    logits, name = request.logits, request.backend
    is_cuda = getattr(logits, "is_cuda", False)
    if name == "gpu":
        require_gpu(logits.device if is_cuda else None)
    elif name != "auto":
        check_name(name)
        return host
    elif not is_cuda:
        return host
    elif reason := _obstacle(logits.device):
        return _host_because(reason)
    if 0 in (logits.shape if hasattr(logits, "shape") else to_numpy(logits, "logits").shape):
        return host
    gpu = _load_gpu()
    for one in request.chain if isinstance(request.chain, list | tuple) else [request.chain]:
        if not plan_for(one).runs_on(gpu.RULES, name):
            return host
    if name == "auto" and (reason := gpu.self_test_failure(request)):
        return _host_because(reason)
    return gpu  # type: ignore[no-any-return]


def require_gpu(device: Any) -> None:
    if reason := _obstacle(device):
        raise RuntimeError(f"the GPU backend cannot run: {reason}")


def _obstacle(device: Any) -> str | None:
    if reason := availability.obstacle(device):
        return reason
    return gpu if isinstance(gpu := _load_gpu(), str) else None


def _host_because(reason: str) -> Backend:
    warn_caller(f"logitsieve is copying logits to the CPU: {reason}")
    return host


@functools.cache
def _load_gpu() -> Any:
    """The backend, which imports torch and Triton and defines the kernels, or why it cannot."""
    try:
        return import_whole("logitsieve.backends.gpu.backend")
    except MemoryError:
        raise
    except Exception as error:
        return f"its kernels cannot be imported ({availability.root_cause(error)})"
