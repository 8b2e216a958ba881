"""Which backend runs a batch."""

import functools
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from logitsieve.backends import cpu, reference
from logitsieve.backends.arrays import Array, to_numpy
from logitsieve.backends.batch import Batch
from logitsieve.backends.gpu import availability
from logitsieve.backends.outcome import Backend, Scores
from logitsieve.backends.program import plan_for
from logitsieve.background import import_whole
from logitsieve.chain import Ids

NAMES = ("auto", "reference", "cpu", "gpu")
_first_failure: dict[str, Exception] = {}


def check_name(name: str) -> None:
    if name not in NAMES:
        raise ValueError(f"backend must be one of {', '.join(map(repr, NAMES))}, not {name!r}")
    if name == "gpu" and (reason := availability.obstacle()):
        raise RuntimeError(f"the GPU backend cannot run: {reason}")


def wants_gpu(name: str, logits: Any, chain: Any) -> bool:
    """Whether a call stays on a device. If not, it becomes a `Batch`, and `choose` decides."""
    if name == "gpu":
        check_name(name)
    elif not (name == "auto" and getattr(logits, "is_cuda", False)):
        return False
    elif reason := availability.obstacle(logits.device):
        warnings.warn(f"logitsieve is copying logits to the CPU: {reason}", stacklevel=3)
        return False
    chains = chain if isinstance(chain, list | tuple) else [chain]
    shape = logits.shape if hasattr(logits, "shape") else to_numpy(logits, "logits").shape
    return 0 not in shape and all(plan_for(one).custom is None for one in chains)


@functools.cache
def load_gpu() -> Any:
    return import_whole("logitsieve.backends.gpu.calls")  # It imports torch and Triton.


def pick(name: str, batch: Batch) -> Ids:
    """Draw for a batch that has to be on the host, with any backend."""
    if name == "gpu" and batch.logits.size and not any(plan.custom for plan in batch.plans):
        check_name(name)
        tokens: Ids = load_gpu().pick_for(batch)
        return tokens
    return choose(name, batch).pick(batch)


def choose(name: str, batch: Batch) -> Backend:
    """A named backend runs or raises. "auto" goes by the arguments, unless the kernel is broken."""
    if name != "auto":
        check_name(name)
    if name == "reference" or batch.logits.size == 0 or (batch.is_short_list and name == "auto"):
        return reference
    for plan in batch.plans:
        if plan.custom is not None:
            if name == "auto":
                return _RowByRow() if len(batch.plans) > 1 else reference
            raise ValueError(
                f"the {name} backend cannot run your own stage {type(plan.custom).__name__}: "
                'use backend="auto" or "reference"'
            )
    try:
        cpu.prepare(batch)
    except cpu.KernelError as error:
        if name != "auto":
            raise
        _warn_once(error)
        return reference
    return cpu


def _warn_once(error: Exception) -> None:
    if _first_failure.setdefault("cpu", error) is error:
        message = f"logitsieve is using its reference backend, which is much slower, since {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=4)


class _RowByRow:
    """Gives each row the backend it would get alone, so that its neighbours cannot change it."""

    def _rows(self, batch: Batch) -> Iterator[tuple[slice, Batch, Backend]]:
        for index in range(batch.size):
            row = batch.row(index)
            yield slice(index, index + 1), row, choose("auto", row)

    def pick(self, batch: Batch) -> Ids:
        return np.concatenate([backend.pick(row) for _, row, backend in self._rows(batch)])

    def score(
        self, batch: Batch, top: int, tokens: Ids | None, coins: int, raw: bool = False
    ) -> Scores:
        scores = Scores.blank(batch, top)
        for place, row, backend in self._rows(batch):
            one = backend.score(row, top, None if tokens is None else tokens[place], coins, raw)
            for whole, part in zip(scores, one, strict=True):
                whole[place][..., : part.shape[-1]] = part
        return scores

    def logprobs(self, batch: Batch, coins: int) -> tuple[Array, Ids]:
        parts = [backend.logprobs(row, coins) for _, row, backend in self._rows(batch)]
        rows, faults = zip(*parts, strict=True)
        return np.concatenate(rows), np.concatenate(faults)
