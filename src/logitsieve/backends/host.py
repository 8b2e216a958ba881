"""The backend for logits on the host. The reference or the CPU kernel does the arithmetic."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from logitsieve.backends import cpu, random_gates, reference, segments
from logitsieve.backends.protocol import RANDOM_GATES, HostKernel
from logitsieve.chain import Ids
from logitsieve.core.arguments import State
from logitsieve.core.arrays import FLOAT64, Array, narrow
from logitsieve.core.batch import Batch
from logitsieve.core.request import Request
from logitsieve.core.results import (
    Draw,
    Outputs,
    RowResults,
    checked,
    make_draw,
    next_states,
    shaped,
)
from logitsieve.support.warning import warn_caller

SHORT_LIST = 1024
"""The reference draws from a Python list with rows this short, so they need no kernel."""

_first_failure: dict[str, Exception] = {}


def sample(request: Request) -> Any:
    batch, history = Batch(request), request.history
    kernel, states = kernel_for(request, batch), None
    if history is None or batch.state is None:
        tokens = checked(batch, kernel.pick(batch), request.flag)
    else:
        tokens, states = _advance(kernel, batch, None, request.flag)
    if history is not None:
        history.record(batch.shape, tokens.tolist(), states)
    return shaped(batch, tokens)


def draw(request: Request, outputs: Outputs) -> Draw:
    batch = Batch(request)
    kernel = kernel_for(request, batch)
    outputs = outputs._replace(top=min(outputs.top, batch.vocabulary))
    if outputs.kept:  # The sets are one outcome's, so their log-probabilities must be too.
        scores = kernel.score(batch, None, RANDOM_GATES, outputs)
    else:
        scores = random_gates.draw(kernel, batch, outputs)
    tokens = checked(batch, scores.token, request.flag)
    result = make_draw(batch, tokens, scores, outputs)
    if request.history is not None:
        request.history.record(batch.shape, tokens.tolist(), scores.state)
    return result


def advance(request: Request, given: Ids | None) -> tuple[Any, Any]:
    batch = Batch(request)
    kernel = kernel_for(request, batch)
    if batch.state is None or not any(batch.state):
        tokens = checked(batch, kernel.pick(batch), request.flag) if given is None else given
        states: list[State] = [()] * batch.size
    else:
        tokens, states = _advance(kernel, batch, given, request.flag)
    return tokens, states if batch.shape else states[0]


def logprobs_of(request: Request, tokens: Ids) -> Array:
    batch = Batch(request)
    found, error_codes = random_gates.logprobs_of(kernel_for(request, batch), batch, tokens)
    checked(batch, error_codes, flag=False)
    return found


def logprobs(request: Request, exponentiate: bool) -> Any:
    batch = Batch(request)
    kernel = kernel_for(request, batch)
    if exponentiate and kernel is cpu and not any(plan.is_mixture for plan in batch.plans):
        rows, error_codes = cpu.probs(batch)
        checked(batch, error_codes, flag=False)
        return shaped(batch, rows.astype(batch.result_type, copy=False))
    rows, error_codes = random_gates.logprobs(kernel, batch)
    checked(batch, error_codes, flag=False)
    if not exponentiate:
        return shaped(batch, narrow(rows, batch.result_type))
    with np.errstate(under="ignore"):
        return shaped(batch, np.exp(rows, out=rows).astype(batch.result_type, copy=False))


def accept(request: Request, given: Array) -> None:
    batch, history, states = Batch(request), request.history, None
    assert history is not None
    tokens = history.checked_tokens(given, batch.shape, request.flag)
    if batch.state is not None:
        _, states = _advance(kernel_for(request, batch), batch, np.maximum(tokens, 0), request.flag)
    history.record(batch.shape, tokens.tolist(), states)


def _advance(
    kernel: HostKernel, batch: Batch, tokens: Ids | None, flag: bool
) -> tuple[Ids, list[State]]:
    """These tokens, or drawn ones if None, and the feedback states after them."""
    scores = kernel.score(batch, tokens, RANDOM_GATES, Outputs())
    tokens = checked(batch, scores.token, flag)
    return tokens, next_states(batch, scores)


def kernel_for(request: Request, batch: Batch) -> HostKernel:
    """ "auto" goes by the arguments alone, unless the CPU kernel cannot be had."""
    name = request.backend
    is_short_list = batch.vocabulary <= SHORT_LIST and isinstance(request.logits, list | tuple)
    if name == "reference" or batch.logits.size == 0 or (is_short_list and name == "auto"):
        return reference
    kernel: HostKernel = cpu
    for plan in batch.plans:
        if not plan.runs_on(cpu.RULES, name, calls_apply=True):
            return _RowByRow(request) if len(batch.plans) > 1 else reference
        if plan.unlowered:
            kernel = segments if batch.size == 1 else _RowByRow(request)
    try:
        cpu.prepare(FLOAT64 if kernel is segments else batch.logits.dtype)
    except cpu.KernelError as error:
        if name != "auto":
            raise
        if _first_failure.setdefault("cpu", error) is error:
            message = f"logitsieve is using its much slower reference backend, since {error}"
            warn_caller(message, RuntimeWarning)
        return reference
    return kernel


class _RowByRow:
    """Gives each row the kernel it would get alone, so that its neighbours cannot change it."""

    def __init__(self, request: Request) -> None:
        self._request = request

    def _rows(self, batch: Batch) -> Iterator[tuple[slice, Batch, HostKernel]]:
        for index in range(batch.size):
            row = batch.row(index)
            yield slice(index, index + 1), row, kernel_for(self._request, row)

    def pick(self, batch: Batch) -> Ids:
        return np.concatenate([kernel.pick(row) for _, row, kernel in self._rows(batch)])

    def score(self, batch: Batch, tokens: Ids | None, gates: int, outputs: Outputs) -> RowResults:
        return RowResults.joined([
            kernel.score(row, None if tokens is None else tokens[span], gates, outputs)
            for span, row, kernel in self._rows(batch)
        ])  # fmt: skip

    def logprobs(self, batch: Batch, gates: int) -> tuple[Array, Ids]:
        parts = [kernel.logprobs(row, gates) for _, row, kernel in self._rows(batch)]
        rows, error_codes = zip(*parts, strict=True)
        return np.concatenate(rows), np.concatenate(error_codes)
