"""A `Sampler`'s history, copied to a GPU so that its steps need nothing from the host."""

import weakref
from typing import Any

import numpy as np
import torch

from logitsieve.backends.gpu import transfer
from logitsieve.backends.gpu.device_logits import DeviceLogits
from logitsieve.backends.gpu.kernels.layout import Results
from logitsieve.backends.gpu.launch import LaunchArguments, record
from logitsieve.backends.gpu.launch_arguments import state_table
from logitsieve.core.arguments import Shape, State
from logitsieve.core.history import History

SPARE = 64
"""Buffers start with room for this many steps, and double when full."""


def trimmed(table: list[list[float]], history: History) -> list[State]:
    """Each row's state, without the padding that it has on the device."""
    return [tuple(line[: len(start)]) for line, start in zip(table, history.states(0), strict=True)]


class DeviceHistory:
    """Steps are taken on the device and noted in a journal there, until the host asks for them."""

    def __init__(self, history: History, rows: DeviceLogits, arguments: LaunchArguments) -> None:
        self.device, self._vocabulary, self._launch = rows.device, rows.vocabulary, arguments
        # The history holds this, and a cycle would keep device memory until the next collection.
        self._history: History = weakref.proxy(history)
        shape = (SPARE, rows.size, 1 + self._launch.capacity.states)
        self._journal = _ordinary_empty(shape, torch.float64, self.device)
        self._journal_start, self._shape = 0, rows.shape
        self.steps = -1
        """How many steps' tokens the device holds, or -1 if it lacks even the prompts.

        Those past the history's own are in the journal. A step is taken when this goes up.
        """
        self._is_current = False
        """Whether the device's counters and state are those of `steps`, which is the last step."""

    def fits(self, rows: DeviceLogits) -> bool:
        mine = (self.device, self._vocabulary, self._history.size)
        return (rows.device, rows.vocabulary, rows.size) == mine

    def catch_up(self) -> None:
        """Write the journal into the history. This waits for the device."""
        if self.steps <= self._history.steps:
            return
        first, stop = self._history.steps - self._journal_start, self.steps - self._journal_start
        for lines in self._journal[first:stop].tolist():
            tokens, states = [int(line[0]) for line in lines], [line[1:] for line in lines]
            self._history.append(self._shape, tokens, trimmed(states, self._history))

    def release(self, step: int) -> None:
        self._is_current = False
        self.steps = min(self.steps, step)

    def arguments(self) -> LaunchArguments:
        """Those of the next step."""
        if not self._is_current:
            self.catch_up()
            self._follow_host()
        return self._launch

    def _follow_host(self) -> None:
        history, rows = self._history, range(self._history.size)
        lengths = np.array([history.length(row, history.steps) for row in rows], np.int64)
        prompt_lengths = np.array([len(prompt) for prompt in history.prompts], np.int64)
        self._make_room(int((prompt_lengths + lengths).max()))
        requests, capacity = self._launch.requests, self._launch.capacity
        if capacity.reads_history and self.steps < history.steps:
            indices, tokens = [], []
            for row, prompt in enumerate(history.prompts):
                held = 0 if self.steps < 0 else len(prompt) + history.length(row, self.steps)
                columns = np.arange(held, len(prompt) + lengths[row])
                indices.append(row * requests.history.shape[1] + columns)
                tokens += [prompt[held:], history.generated(row)[max(held - len(prompt), 0) :]]
            at, ids = transfer.send(
                np.array([*map(np.concatenate, (indices, tokens))]), self.device
            )
            requests.history.view(-1).scatter_(0, at, ids.int())
        generated, prompts = (transfer.send(n, self.device) for n in (lengths, prompt_lengths))
        requests = requests._replace(
            prompt_lengths=prompts, generated_lengths=generated, steps=generated.clone()
        )
        if capacity.states:
            table = state_table(history.states(history.steps), capacity.states)
            requests = requests._replace(state=transfer.send(table, self.device))
        self._launch.requests, self.steps = requests, history.steps
        self._is_current = True

    def _make_room(self, length: int) -> None:
        requests = self._launch.requests
        self._launch.longest, (size, capacity) = length, requests.history.shape
        if self._launch.capacity.reads_history and length >= capacity:
            history = _ordinary_empty((size, 2 * length + SPARE), torch.int32, self.device)
            history[:, :capacity] = requests.history
            self._launch.requests = requests._replace(history=history)

    def record(self, shape: Shape, results: Results) -> None:
        self._is_current = False  # If Ctrl-C comes now, the next step sets the device right.
        record(self._launch, results)
        self._make_room(self._launch.longest + 1)
        if self.steps == self._history.steps:
            self._journal_start = self.steps
        if (index := self.steps - self._journal_start) == len(self._journal):
            longer = _ordinary_empty(
                (2 * index, *self._journal.shape[1:]), torch.float64, self.device
            )
            longer[:index] = self._journal
            self._journal = longer
        self._journal[index, :, 0] = results.tokens
        if self._launch.capacity.states:
            self._journal[index, :, 1:] = results.state
        self._shape = shape
        self.steps += 1
        self._is_current = True


def _ordinary_empty(shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> torch.Tensor:
    """One made in inference mode could not be written to outside it."""
    with torch.inference_mode(False):
        return torch.empty(shape, dtype=dtype, device=device)
