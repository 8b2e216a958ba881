"""The backend for logits on a GPU."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from logitsieve.backends.gpu import transfer
from logitsieve.backends.gpu.device_call import DeviceCall
from logitsieve.backends.gpu.device_history import DeviceHistory, trimmed
from logitsieve.backends.gpu.encoding import RULES as RULES
from logitsieve.backends.gpu.launch_arguments import check_on_host, launch_arguments
from logitsieve.backends.gpu.rows import DeviceRows, device_for
from logitsieve.chain import Ids
from logitsieve.core.arrays import Array, to_numpy
from logitsieve.core.plan import read_plans
from logitsieve.core.request import Request
from logitsieve.core.results import Draw


def sample(request: Request) -> Any:
    with _call(request) as call:
        return call.sample()


def draw(request: Request, top: int, kept: bool = False) -> Draw:
    with _call(request) as call:
        return call.draw(top, kept)


def advance(request: Request, given: Ids | None) -> tuple[Any, Any]:
    with _call(request) as call:
        return call.advance(None if given is None else transfer.send(given, call.rows.device))


def logprobs_of(request: Request, tokens: Ids) -> Array:
    with _call(request) as call:
        columns = transfer.send(tokens, call.rows.device)[:, None]
        return to_numpy(call.logprobs().gather(1, columns)[:, 0], "logprobs")


def logprobs(request: Request, exponentiate: bool) -> Any:
    with _call(request) as call:
        rows = call.logprobs()
        return call.rows.shaped(rows.exp_() if exponentiate else rows)


def accept(request: Request, given: Array) -> None:
    history, states = request.history, None
    assert history is not None
    with _call(request) as call:
        tokens = history.checked_tokens(given, call.shape, request.flag)
        if call.arguments.capacity.states:
            after = call.states_after(transfer.send(np.maximum(tokens, 0), call.rows.device))
            states = trimmed(after.tolist(), history)
    history.record(call.shape, tokens.tolist(), states)


@contextlib.contextmanager
def _call(request: Request) -> Iterator[DeviceCall]:
    history = request.history
    with transfer.launching_on(device := device_for(request.logits)):
        if history is not None and transfer.is_capturing(device):
            raise RuntimeError(
                "a Sampler counts steps on the host: capture a PreparedBatch instead"
            )
        rows = DeviceRows(request.logits, request.mask, request.negative)
        plan, _ = read_plans(request.chain, rows.shape, rows.vocabulary, rows.negative is not None)
        if history is None:
            name_bad_argument = functools.partial(check_on_host, rows, request)
            arguments = launch_arguments(rows, plan, request)
            yield DeviceCall(rows, plan, arguments, request.flag, name_bad_argument)
            return
        copy = history.device
        if not (isinstance(copy, DeviceHistory) and copy.fits(rows)):
            history.fit(rows.shape, rows.vocabulary)
            copy = history.device = DeviceHistory(
                history, rows, launch_arguments(rows, plan, request)
            )
        record = functools.partial(copy.record, rows.shape)
        yield DeviceCall(rows, plan, copy.arguments(), request.flag, record=record)
