"""The device memory behind a `PreparedBatch`. No tensor here moves, since graphs point at it."""

import dataclasses
import functools
import operator
from typing import Any

import numpy as np
import torch

from logitsieve.backends.gpu import self_test, transfer
from logitsieve.backends.gpu.device_call import DeviceCall
from logitsieve.backends.gpu.device_logits import DeviceLogits, device_for
from logitsieve.backends.gpu.encoding import RULES, UNBOUNDED, Capacity, Program, encode
from logitsieve.backends.gpu.kernels import layout
from logitsieve.backends.gpu.kernels.layout import Requests
from logitsieve.backends.gpu.launch import LaunchArguments, record
from logitsieve.chain import Ids
from logitsieve.core import arguments
from logitsieve.core.arguments import State
from logitsieve.core.arrays import Array, is_tensor, to_numpy
from logitsieve.core.results import Draw, Outputs
from logitsieve.plan import Plan
from logitsieve.stages.edit import NO_NEGATIVE

_STAGES, _NAMED = 32, 256
USUAL_CAPACITY = Capacity(
    words=int(layout.INSTRUCTIONS_AT) + 2 * _STAGES * int(layout.INSTRUCTION_WORDS) + 5 * _NAMED,
    span=UNBOUNDED,
    named=_NAMED,
    sortable=128,
    states=8,
    reads_history=True,
    has_fast_path=True,
)
_PROMPT_LENGTH, _CLEAR = 3, -1


def _program(plan: Plan) -> Program:
    if not plan.runs_on(RULES, "auto"):
        stage = plan.first_outside(RULES)
        raise ValueError(f"the GPU cannot run {stage}, and a prepared batch has no other backend")
    return encode(plan)


class PreparedBuffers:
    def __init__(
        self, size: int, vocabulary: int, history: int, plans: list[Plan], device: Any
    ) -> None:
        device = transfer.default_device() if device is None else torch.device(device)
        capacity = functools.reduce(
            operator.or_, (_program(plan).capacity for plan in plans), USUAL_CAPACITY
        )
        # A graph that is captured now must serve a row that is given a `Between` later.
        capacity = capacity._replace(has_branches=history > 0)
        with torch.inference_mode(False):  # Else they could be written to only in that mode.
            zeros = functools.partial(torch.zeros, device=device)
            self._counters = zeros((5, size + size % 2), dtype=torch.int64)
            self._counters[_PROMPT_LENGTH] = _CLEAR
            starts = torch.arange(size, device=device) * capacity.words
            seeds, steps, lanes, prompt_lengths, generated_lengths = self._counters
            requests = Requests(
                slots=starts,
                programs=zeros((size, capacity.words), dtype=torch.float64),
                starts=starts,
                seeds=seeds,
                steps=steps,
                lanes=lanes,
                prompt_lengths=prompt_lengths,
                generated_lengths=generated_lengths,
                history=zeros((size, max(history, 1)), dtype=torch.int32),
                state=zeros((size, capacity.states), dtype=torch.float64),
            )
        self._device, self._vocabulary, self._history = starts.device, vocabulary, history
        self._launch = LaunchArguments(requests, capacity, max(history, 1))
        self._plans: list[Plan | None] = [None] * size
        self._guided: set[int] = set()

    def write(
        self, row: int, plan: Plan, stream: list[int], prompt: Ids, generated: Ids, state: State
    ) -> None:
        program, ids = self._fitting(plan), np.concatenate([prompt, generated])
        if plan.reads_history and len(ids) > self._history:
            raise ValueError(
                f"this row has {len(ids):,} tokens, but the batch has history={self._history:,}"
            )
        requests = self._launch.requests
        counters = np.array([*stream, len(prompt), len(generated)], np.uint64).view(np.int64)
        self._put(self._counters[:, row], counters)
        self._put(requests.history[row], ids[: requests.history.shape[1]])
        self._put(requests.state[row], np.array(state))
        self._install(row, plan, program)

    def change_chain(self, row: int, plan: Plan) -> None:
        program, before = self._fitting(plan), self._plan_of(row)
        if plan.state_layout != before.state_layout:
            self._put(self._launch.requests.state[row], np.array(plan.initial_state))
        self._install(row, plan, program)

    def clear(self, row: int) -> None:
        self._put(self._counters[_PROMPT_LENGTH, row:], np.array([_CLEAR]))
        self._plans[row] = None
        self._guided.discard(row)

    def state(self, row: int) -> State:
        return tuple(
            self._launch.requests.state[row, : len(self._plan_of(row).initial_state)].tolist()
        )

    def sample(self, logits: Any, slots: Any, mask: Any, negative: Any) -> Any:
        with transfer.launching_on(self._device):
            return self._call(logits, slots, mask, negative).sample()

    def draw(self, logits: Any, slots: Any, mask: Any, negative: Any) -> Draw:
        with transfer.launching_on(self._device):
            return self._call(logits, slots, mask, negative).draw(Outputs(raw=True))

    def _plan_of(self, row: int) -> Plan:
        if (plan := self._plans[row]) is None:
            raise ValueError(f"row {row} is clear: call set_row first")
        return plan

    def _fitting(self, plan: Plan) -> Program:
        program, capacity = _program(plan), self._launch.capacity
        if plan.reads_history and not self._history:
            raise ValueError("this chain reads a row's tokens, so the batch needs history=")
        if program.capacity | capacity != capacity:
            raise ValueError(
                f"the batch has no room for {plan.chain!s:.80}: "
                "when making it, name a chain like this one in room_for="
            )
        return program

    def _install(self, row: int, plan: Plan, program: Program) -> None:
        self._put(self._launch.requests.programs[row], program.words)
        self._plans[row] = plan
        (self._guided.add if plan.needs_negative else self._guided.discard)(row)

    def _put(self, line: torch.Tensor, values: Array) -> None:
        if len(values):
            with transfer.launching_on(self._device):
                line[: len(values)] = transfer.send(values, self._device)

    def _call(self, logits: Any, slots: Any, mask: Any, negative: Any) -> DeviceCall:
        if (device := device_for(logits)) != self._device:
            raise ValueError(f"the logits are on {device}, but the batch is on {self._device}")
        if self._guided and negative is None:
            raise ValueError(NO_NEGATIVE)
        rows, given, size = DeviceLogits(logits, mask, negative), self._launch, len(self._plans)
        if rows.vocabulary != self._vocabulary or not 0 < rows.size <= size:
            raise ValueError(
                f"logits has {rows.size} rows of {rows.vocabulary} tokens, but this batch "
                f"takes 1 to {size} rows of {self._vocabulary}"
            )
        self_test.require(rows)
        if slots is not None:
            requests = given.requests._replace(slots=self._slots(slots, rows))
            given = dataclasses.replace(given, requests=requests, slot_count=size)
        return DeviceCall(rows, [], given, flag=True, record=functools.partial(record, given))

    def _slots(self, slots: Any, rows: DeviceLogits) -> torch.Tensor:
        table = slots if is_tensor(slots) else torch.tensor(to_numpy(slots, "rows"), device="cpu")
        if not transfer.holds_integers(table):
            raise TypeError(f"rows must hold integers, not {table.dtype}")
        if table.numel() != rows.size:
            raise arguments.wrong_length("rows", f"shape {tuple(table.shape)}", rows.shape)
        return transfer.column(transfer.moved(table, self._device), rows.size)
