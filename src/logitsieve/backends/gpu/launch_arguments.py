"""A request as the kernels take it. Host values are checked here, and tensors by the kernels."""

import dataclasses
import functools
import operator
from typing import Any

import numpy as np
import torch

from logitsieve.backends.gpu import transfer
from logitsieve.backends.gpu.device_logits import DeviceLogits, row_stride
from logitsieve.backends.gpu.encoding import Capacity, encode
from logitsieve.backends.gpu.kernels.history_updates import append_ids
from logitsieve.backends.gpu.kernels.layout import Requests
from logitsieve.backends.gpu.kernels.numbers import EXACT
from logitsieve.backends.gpu.launch import LaunchArguments
from logitsieve.chain import Floats
from logitsieve.core import arguments
from logitsieve.core.arguments import PADDING, Shape, State, fresh_seed, of_row
from logitsieve.core.arrays import is_tensor
from logitsieve.core.device_state import DeviceState
from logitsieve.core.request import Request
from logitsieve.plan import Plan

_BITS = {"seed": 64, "step": 32, "lane": 32}


def launch_arguments(
    rows: DeviceLogits, plan: Plan | list[Plan], request: Request
) -> LaunchArguments:
    size, device = rows.size, rows.device
    programs, starts, capacity = _programs(plan, device)
    seed: Any = fresh_seed() if request.seed is None else request.seed
    counters: dict[str, Any] = {"seed": seed, "step": request.step, "lane": request.lane}

    # All that comes from the host goes in one copy. An even width keeps each line aligned.
    table, tensors = np.zeros((5, size + size % 2), np.uint64), {}
    table[3, :size] = starts
    if request.lane is None and _is_one(seed):
        table[2, :size] = np.arange(size)
    for line, (name, value) in enumerate(counters.items()):
        if is_tensor(value) and transfer.holds_integers(value):
            if value.shape not in ((), rows.shape, (size,)):
                raise arguments.wrong_length(name, f"shape {tuple(value.shape)}", rows.shape)
            tensors[name] = transfer.column(transfer.moved(value, device), size)
        elif value is not None:
            table[line, :size] = arguments.read_counters(name, value, _BITS[name], rows.shape)
    sent = transfer.constant(table.view(np.int64), device)
    seeds, steps, lanes, start_column, zeros = sent.unbind()

    history, prompt_lengths, generated_lengths = _history(rows, request, capacity, zeros)
    requests = Requests(
        slots=zeros,
        programs=programs,
        starts=start_column,
        seeds=tensors.get("seed", seeds),
        steps=generated_lengths if counters["step"] is None else tensors.get("step", steps),
        lanes=tensors.get("lane", lanes),
        prompt_lengths=prompt_lengths,
        generated_lengths=generated_lengths,
        history=history,
        state=_state(rows, plan, request.state, capacity.states, programs),
    )
    is_signed = "seed" in tensors and seed.dtype != torch.uint64
    return LaunchArguments(requests, capacity, history.shape[1], is_signed)


def with_programs(given: LaunchArguments, plans: list[Plan]) -> LaunchArguments:
    """The same requests, with other chains that need no more room."""
    device = given.requests.programs.device
    programs, starts, _ = _programs(plans, device)
    column = transfer.constant(np.array(starts, np.int64), device)
    return dataclasses.replace(
        given, requests=given.requests._replace(programs=programs, starts=column)
    )


def check_on_host(rows: DeviceLogits, request: Request) -> None:
    """A kernel found something out of range in a tensor. Find it again, to name it."""
    for name in ("prompt", "generated"):
        _host_history(name, getattr(request, name), rows.shape, rows.vocabulary)
    for name, bits in _BITS.items():
        if getattr(request, name) is not None:
            arguments.read_counters(name, getattr(request, name), bits, rows.shape)


def _is_one(seed: Any) -> bool:
    return isinstance(seed, int) or (not isinstance(seed, list | tuple) and np.ndim(seed) == 0)


def _programs(plan: Plan | list[Plan], device: torch.device) -> tuple[torch.Tensor, Any, Capacity]:
    """The distinct programs end to end, where each row's starts, and the capacity they need."""
    if not isinstance(plan, list):
        program = encode(plan)
        return transfer.constant(program.words, device, program.digest), 0, program.capacity
    programs = {one: encode(one) for one in dict.fromkeys(plan)}
    distinct = tuple(programs.values())
    ends = np.cumsum([0] + [len(program.words) for program in distinct]).tolist()
    starts = dict(zip(programs, ends, strict=False))
    digests = tuple(program.digest for program in distinct)
    words = transfer.constant(np.concatenate([one.words for one in distinct]), device, digests)
    capacity = functools.reduce(operator.or_, (program.capacity for program in distinct))
    return words, [starts[one] for one in plan], capacity


def _history(
    rows: DeviceLogits, request: Request, capacity: Capacity, zeros: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each row's tokens with no padding between them, and the lengths of its two parts."""
    parts = [
        padded_ids(name, getattr(request, name), rows.shape, rows.vocabulary, rows.device)
        for name in ("prompt", "generated")
    ]
    width = sum(ids.shape[-1] for ids in parts if ids is not None) * capacity.reads_history
    history = zeros.new_empty((rows.size, max(width, 1)), dtype=torch.int32)
    if parts[0] is parts[1] is None:
        return history, zeros, zeros
    lengths = zeros.new_zeros((2, len(zeros)))
    for ids, counts in zip(parts, lengths, strict=True):
        if ids is not None:
            is_padded = ids.ndim == 2
            append_ids[(rows.size,)](
                ids, row_stride(ids) if is_padded else 0, ids.shape[-1], int(is_padded),
                rows.vocabulary, history, history.shape[1], lengths[0], counts, **EXACT,
            )  # fmt: skip
    return history, lengths[0], lengths[1]


def padded_ids(
    name: str, value: Any, shape: Shape, vocabulary: int, device: torch.device
) -> torch.Tensor | None:
    """One line for all rows, or a table with a padded line for each; None for no ids."""
    if is_tensor(value) and value.ndim and value.numel() and transfer.holds_integers(value):
        ids = transfer.moved(value, device)
        if ids.dtype == torch.uint64:  # So that a huge id cannot wrap round to the padding value.
            ids = ids.view(torch.int64).masked_fill(ids.view(torch.int64) < 0, 2**62)
        elif ids.dtype != torch.int32:
            ids = ids.to(torch.int64)
        if ids.ndim > 1:
            ids = arguments.one_for_each(name, ids.reshape(-1, ids.shape[-1]), shape)
        return ids if ids.stride(-1) == 1 else ids.contiguous()
    if is_tensor(value) and not value.numel():  # Copying even nothing to the host would wait.
        value = np.empty(value.shape, np.int64)
    table = _host_history(name, value, shape, vocabulary)
    return transfer.constant(table, device) if table.size else None


def _host_history(name: str, value: Any, shape: Shape, vocabulary: int) -> Any:
    lines = arguments.check_ids(name, arguments.read_history(name, value, shape), vocabulary)
    if not isinstance(lines, list):
        return lines
    table = np.full((len(lines), max(map(len, lines))), PADDING, np.int32)
    for line, ids in zip(table, lines, strict=True):
        line[: len(ids)] = ids
    return table


def state_lengths(plan: Plan | list[Plan], size: int) -> list[int]:
    return [len(of_row(plan, row).initial_state) for row in range(size)]


def state_table(states: list[State], width: int) -> Floats:
    return np.array([(*state, *(0.0,) * (width - len(state))) for state in states], np.float64)


def _state(
    rows: DeviceLogits, plan: Plan | list[Plan], state: Any, width: int, unused: torch.Tensor
) -> torch.Tensor:
    if state is None and not width:
        return unused
    if isinstance(state, DeviceState) and state.lengths == state_lengths(plan, rows.size):
        return state.tensor[:, :width].to(rows.device).contiguous() if width else unused
    starts = [of_row(plan, row).initial_state for row in range(rows.size)]
    states = arguments.read_states(state, starts, rows.shape)
    return transfer.constant(state_table(states, width), rows.device) if width else unused
