"""A `Sampler`'s history, copied to a GPU so that its steps need nothing from the host."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from logitsieve.backends.arguments import Shape, State
from logitsieve.backends.gpu import calls, transfer
from logitsieve.backends.gpu.job import Job
from logitsieve.backends.gpu.kernels.layout import Results
from logitsieve.backends.gpu.launch import Order, record
from logitsieve.backends.gpu.orders import make_order, state_table
from logitsieve.backends.gpu.rows import DeviceRows, device_for
from logitsieve.backends.program import Plan
from logitsieve.chain import Ids
from logitsieve.history import History
from logitsieve.results import Draw

SPARE = 64
"""Buffers start with room for this many steps, and double when full."""


@contextlib.contextmanager
def rows_on_device(logits: Any, mask: Any, negative: Any) -> Iterator[DeviceRows]:
    with transfer.launching_on(device := device_for(logits)):
        if transfer.is_capturing(device):
            raise RuntimeError(
                "a Sampler counts steps on the host: capture a PreparedBatch instead"
            )
        yield DeviceRows(logits, mask, negative)


class Mirror:
    """Steps are taken on the device and noted in a journal there, until the host asks for them."""

    def __init__(
        self,
        rows: DeviceRows,
        plan: Plan | list[Plan],
        history: History,
        stream: dict[str, Any],
        flag: bool,
    ) -> None:
        self.device, self._vocabulary = rows.device, rows.vocabulary
        self._plan, self._history, self._flag = plan, history, flag
        self._order: Order = make_order(rows, plan, stream)
        shape = (SPARE, rows.size, 1 + self._order.room.states)
        self._journal = _ordinary_empty(shape, torch.float64, self.device)
        self._journal_start, self._shape = 0, rows.shape
        self.steps = -1
        """How many steps' tokens the device holds, or -1 if it lacks even the prompts.

        Those past the history's own are in the journal. A step is taken when this goes up.
        """
        self._is_current = False
        """Whether the device's counters and state are those of `steps`, which is the last step."""

    def fits(self, rows: DeviceRows) -> bool:
        mine = (self.device, self._vocabulary, self._history.size)
        return (rows.device, rows.vocabulary, rows.size) == mine

    def sample(self, rows: DeviceRows) -> Any:
        return rows.shaped(self._record(rows.shape, self._job(rows).pick()).tokens)

    def draw(self, rows: DeviceRows, top: int) -> Draw:
        drawn, results = self._job(rows).draw(top)
        self._record(rows.shape, results)
        return Draw(*drawn)

    def probs(self, rows: DeviceRows) -> Any:
        return calls.rows_of(self._job(rows), exponentiate=True)

    def states_after(self, rows: DeviceRows, tokens: Ids) -> list[State] | None:
        if not self._order.room.states:
            return None
        found = self._job(rows).accept(transfer.send(tokens, self.device))
        return self._trimmed(found.state.tolist())

    def _trimmed(self, table: list[list[float]]) -> list[State]:
        starts = self._history.states(0)
        return [tuple(line[: len(start)]) for line, start in zip(table, starts, strict=True)]

    def catch_up(self) -> None:
        """Write the journal into the history. This waits for the device."""
        if self.steps <= self._history.steps:
            return
        first, stop = self._history.steps - self._journal_start, self.steps - self._journal_start
        for lines in self._journal[first:stop].tolist():
            tokens, states = [int(line[0]) for line in lines], [line[1:] for line in lines]
            self._history.record(self._shape, tokens, self._trimmed(states))

    def release(self, step: int) -> None:
        """Call this after `catch_up`, and before the host changes anything after `step`."""
        self._is_current = False
        self.steps = min(self.steps, step)

    def _job(self, rows: DeviceRows) -> Job:
        if not self._is_current:
            self.catch_up()
            self._follow_host()
        return Job(rows, self._plan, self._order, self._flag)

    def _follow_host(self) -> None:
        history, rows = self._history, range(self._history.size)
        lengths = np.array([history.length(row, history.steps) for row in rows], np.int64)
        prompt_lengths = np.array([len(prompt) for prompt in history.prompts], np.int64)
        self._make_room(int((prompt_lengths + lengths).max()))
        requests, room = self._order.requests, self._order.room
        if room.reads_history and self.steps < history.steps:
            places, tokens = [], []
            for row, prompt in enumerate(history.prompts):
                held = 0 if self.steps < 0 else len(prompt) + history.length(row, self.steps)
                columns = np.arange(held, len(prompt) + lengths[row])
                places.append(row * requests.history.shape[1] + columns)
                tokens += [prompt[held:], history.generated(row)[max(held - len(prompt), 0) :]]
            at, ids = transfer.send(np.array([*map(np.concatenate, (places, tokens))]), self.device)
            requests.history.view(-1).scatter_(0, at, ids.int())
        generated, prompts = (transfer.send(n, self.device) for n in (lengths, prompt_lengths))
        requests = requests._replace(
            prompt_lengths=prompts, generated_lengths=generated, steps=generated.clone()
        )
        if room.states:
            table = state_table(history.states(history.steps), room.states)
            requests = requests._replace(state=transfer.send(table, self.device))
        self._order.requests, self.steps = requests, history.steps
        self._is_current = True

    def _make_room(self, length: int) -> None:
        requests = self._order.requests
        self._order.longest, (size, room) = length, requests.history.shape
        if self._order.room.reads_history and length >= room:
            history = _ordinary_empty((size, 2 * length + SPARE), torch.int32, self.device)
            history[:, :room] = requests.history
            self._order.requests = requests._replace(history=history)

    def _record(self, shape: Shape, results: Results) -> Results:
        self._is_current = False  # If Ctrl-C comes now, the next step sets the device right.
        record(self._order, results)
        self._make_room(self._order.longest + 1)
        if self.steps == self._history.steps:
            self._journal_start = self.steps
        if (place := self.steps - self._journal_start) == len(self._journal):
            longer = _ordinary_empty(
                (2 * place, *self._journal.shape[1:]), torch.float64, self.device
            )
            longer[:place] = self._journal
            self._journal = longer
        self._journal[place, :, 0] = results.tokens
        if self._order.room.states:
            self._journal[place, :, 1:] = results.state
        self._shape = shape
        self.steps += 1
        self._is_current = True
        return results


def _ordinary_empty(shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> torch.Tensor:
    """One made in inference mode could not be written to outside it."""
    with torch.inference_mode(False):
        return torch.empty(shape, dtype=dtype, device=device)
