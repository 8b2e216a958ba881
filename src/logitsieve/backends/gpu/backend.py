"""The backend for logits on a GPU."""

import functools
from typing import Any

import numpy as np
import torch

from logitsieve.backends.gpu import self_test, transfer
from logitsieve.backends.gpu.device_call import DeviceCall
from logitsieve.backends.gpu.device_history import DeviceHistory, trimmed
from logitsieve.backends.gpu.device_logits import DeviceLogits, device_for
from logitsieve.backends.gpu.encoding import RULES as RULES
from logitsieve.backends.gpu.launch_arguments import check_on_host, launch_arguments
from logitsieve.chain import Ids
from logitsieve.core.arguments import read_plans
from logitsieve.core.arrays import Array, check_tensor, to_numpy
from logitsieve.core.request import Request
from logitsieve.core.results import Draw, Outputs


def self_test_failure(request: Request) -> str | None:
    """Why the kernels must not be given a request with a CUDA tensor, or None."""
    logits = request.logits
    check_tensor(logits, "logits")
    if request.negative is not None:  # It can widen their type.
        with transfer.launching_on(logits.device):
            logits = DeviceLogits(logits, None, request.negative).logits
    return self_test.failure(device_for(logits), logits.dtype, logits.shape[-1])


def sample(request: Request) -> Any:
    with transfer.launching_on(device := device_for(request.logits)):
        return _call(request, device).sample()


def draw(request: Request, outputs: Outputs) -> Draw:
    with transfer.launching_on(device := device_for(request.logits)):
        return _call(request, device).draw(outputs)


def advance(request: Request, given: Ids | None) -> tuple[Any, Any]:
    with transfer.launching_on(device := device_for(request.logits)):
        return _call(request, device).advance(
            None if given is None else transfer.send(given, device)
        )


def logprobs_of(request: Request, tokens: Ids) -> Array:
    with transfer.launching_on(device := device_for(request.logits)):
        rows, columns = _call(request, device).logprobs(), transfer.send(tokens, device)[:, None]
        return to_numpy(rows.gather(1, columns)[:, 0], "logprobs")


def logprobs(request: Request, exponentiate: bool) -> Any:
    with transfer.launching_on(device := device_for(request.logits)):
        call = _call(request, device)
        rows = call.logprobs()
        return call.rows.shaped(rows.exp_() if exponentiate else rows)


def accept(request: Request, given: Array) -> None:
    history, states = request.history, None
    assert history is not None
    with transfer.launching_on(device := device_for(request.logits)):
        call = _call(request, device)
        tokens = history.checked_tokens(given, call.shape, request.flag)
        if call.arguments.capacity.states:
            after = call.states_after(transfer.send(np.maximum(tokens, 0), device))
            states = trimmed(after.tolist(), history)
    history.record(call.shape, tokens.tolist(), states)


def _call(request: Request, device: torch.device) -> DeviceCall:
    history = request.history
    if history is not None and transfer.is_capturing(device):
        raise RuntimeError("a Sampler counts steps on the host: capture a PreparedBatch instead")
    rows = DeviceLogits(request.logits, request.mask, request.negative)
    plan, _ = read_plans(request.chain, rows.shape, rows.vocabulary, rows.negative is not None)
    self_test.require(rows)
    if history is None:
        name_bad_argument = functools.partial(check_on_host, rows, request)
        arguments = launch_arguments(rows, plan, request)
        return DeviceCall(rows, plan, arguments, request.flag, name_bad_argument)
    copy = history.device
    if not (isinstance(copy, DeviceHistory) and copy.fits(rows)):
        history.fit(rows.shape, rows.vocabulary)
        copy = history.device = DeviceHistory(history, rows, launch_arguments(rows, plan, request))
    record = functools.partial(copy.record, rows.shape)
    return DeviceCall(rows, plan, copy.arguments(), request.flag, record=record)
