"""Trying the kernels on a device before trusting them: a compiler or a card can get them wrong."""

import re
from typing import Any

import numpy as np
import torch

from logitsieve.backends import host
from logitsieve.backends.gpu import transfer
from logitsieve.backends.gpu.availability import causes, is_interpreted, obstacle, root_cause
from logitsieve.backends.gpu.device_call import DeviceCall
from logitsieve.backends.gpu.device_logits import DeviceLogits
from logitsieve.backends.gpu.launch_arguments import launch_arguments
from logitsieve.core.request import Request
from logitsieve.core.results import Draw, Outputs
from logitsieve.plan import plan_for

_REAL_SIZES, _USUAL_SIZE = range(30_000, 2**19 + 1), 151_936
_INTERPRETED_SIZE = 4_300
"""The interpreter would take minutes over a real one."""
_CHAINS = [
    "Temperature(0.8) | TopP(0.95)",
    "RepetitionPenalty(1.3) | Ban([7]) | TopK(40) | TopP(0.9) | MinP(0.05)",
    "Greedy()",
    "TopK(5) | XTC(0.05) | Temperature(1.5)",  # This one takes the general kernel.
    "Temperature(1.2)",
    "TopP(0.5)",
    "Between(0, 9, inside=TopK(2), budget=0, closing=[8, 9])",
]
_OUTPUTS = Outputs(top=2, raw=True)
_TOLERANCE = 1e-3
_NO_MEMORY = re.compile("out.of.memory|cannot allocate memory|bad_alloc", re.IGNORECASE)
"""Triton, and torch outside its allocator, report the driver's error as a `RuntimeError`."""
_NO_COMPILER = re.compile(r"C compiler|Python\.h|\b(gcc|cc|clang)\b|'-shared'")
_OUTCOMES: dict[tuple[torch.device, torch.dtype, int], str | None] = {}


def failure(device: torch.device, dtype: torch.dtype, vocabulary: int) -> str | None:
    """Why the kernels cannot be trusted with such logits, or None. Only the first call is slow."""
    # Triton compiles anew for some sizes, so the caller's own is the best one to try.
    size = vocabulary if vocabulary in _REAL_SIZES else _USUAL_SIZE
    key = (device, dtype, _INTERPRETED_SIZE if is_interpreted() else size)
    if key not in _OUTCOMES:
        _OUTCOMES[key] = _try(*key)
    return _OUTCOMES[key]


def require(rows: DeviceLogits) -> None:
    if reason := failure(rows.device, rows.logits.dtype, rows.vocabulary):
        raise RuntimeError(f"the GPU backend cannot run: {reason}")


def _try(device: torch.device, dtype: torch.dtype, size: int) -> str | None:
    if reason := obstacle(device):
        return reason
    logits, mask = _awkward_rows(size)
    logits, prompt = logits.to(dtype), [0, 7, size - 1, 7]
    given = Request(logits, _CHAINS, "reference", True, mask, seed=7, step=3, prompt=prompt)
    expected = host.draw(given, _OUTPUTS)
    with transfer.launching_on(device):
        if transfer.is_capturing(device):
            raise RuntimeError("make the same call once before you capture it in a CUDA graph")
        try:
            rows = DeviceLogits(logits.to(device), mask)
            plans = list(map(plan_for, _CHAINS))
            call = DeviceCall(rows, plans, launch_arguments(rows, plans, given), flag=True)
            # The first launch goes through Triton's dispatch, and the second does not.
            differing = _difference(expected, call.draw(_OUTPUTS), call.sample())
        except (torch.OutOfMemoryError, MemoryError):
            raise  # That says nothing of the kernels, and may pass.
        except Exception as error:
            if any(map(_is_out_of_memory, causes(error))):
                raise torch.OutOfMemoryError(root_cause(error)) from error
            reason = f"Triton could not build or run its kernels ({root_cause(error)})"
            if any(_NO_COMPILER.search(str(cause)) for cause in causes(error)):
                reason += ". It needs a C compiler and Python's headers (Python.h)"
            return reason
    return differing and f"in a trial with {dtype} logits on {device}, its kernels gave {differing}"


def _is_out_of_memory(error: BaseException) -> bool:
    is_known = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_known or bool(_NO_MEMORY.search(str(error)))


def _awkward_rows(size: int) -> tuple[torch.Tensor, Any]:
    """Rows with their likeliest tokens at the ends, a long tail, ties, holes and a NaN."""
    random = np.random.default_rng(0)
    rows = random.normal(size=(len(_CHAINS), size)).astype(np.float32)
    rows[0] *= 2.25  # Its top-p then ends deep in the tail.
    rows[:, [size - 1, 0, 7, 127, 128, 4095, 4096, size - 2]] = 14 - np.arange(8) * 0.375
    rows[1] -= 40
    rows[2] = rows[2].round().clip(max=1)
    rows[4, random.random(size) < 0.99] = -np.inf
    rows[4, [0, size - 1]] = 1
    rows[5, size // 2] = np.nan
    mask = np.ones(rows.shape, bool)
    mask[2:6, : size // 3] = False
    return torch.from_numpy(rows), mask


def _difference(expected: Draw, found: Draw, sampled: torch.Tensor) -> str | None:
    pairs = {
        "tokens": (expected.token, sampled),
        "tokens in draw": (expected.token, found.token),
        "log-probabilities": (expected.logprob, found.logprob),
        "raw log-probabilities": (expected.raw_logprob, found.raw_logprob),
        "likeliest tokens": (expected.top_tokens, found.top_tokens),
    }
    for name, (right, given) in pairs.items():
        if not np.allclose(right.tolist(), given.tolist(), 0, _TOLERANCE, equal_nan=True):
            return f"other {name} than the reference"
    return None
