"""A `Sampler`'s transcripts, copied to a GPU so that its steps need nothing from the host."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from logitsieve.backends.arguments import State
from logitsieve.backends.gpu import calls, transfer
from logitsieve.backends.gpu.job import Job
from logitsieve.backends.gpu.kernels.layout import Results
from logitsieve.backends.gpu.launch import Order, record
from logitsieve.backends.gpu.orders import make_order, state_table
from logitsieve.backends.gpu.rows import DeviceRows, device_for
from logitsieve.backends.program import Plan
from logitsieve.chain import Ids
from logitsieve.results import Draw
from logitsieve.transcript import Transcript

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
        transcripts: list[Transcript],
        stream: dict[str, Any],
        flag: bool,
    ) -> None:
        self.device, self._vocabulary = rows.device, rows.vocabulary
        self._plan, self._transcripts, self._flag = plan, transcripts, flag
        self._order: Order = make_order(rows, plan, stream)
        shape = (SPARE, rows.size, 1 + self._order.room.states)
        self._journal = _ordinary_empty(shape, torch.float64, self.device)
        self._noted = 0
        self._shared = [0] * rows.size
        """How many tokens at the start of each row the device and the host agree on."""
        self._is_current = False

    def fits(self, rows: DeviceRows) -> bool:
        mine = (self.device, self._vocabulary, len(self._transcripts))
        return (rows.device, rows.vocabulary, rows.size) == mine

    def sample(self, rows: DeviceRows) -> Any:
        return rows.shaped(self._record(self._job(rows).pick()).tokens)

    def draw(self, rows: DeviceRows, top: int) -> Draw:
        drawn, results = self._job(rows).draw(top)
        self._record(results)
        return Draw(*drawn)

    def probs(self, rows: DeviceRows) -> Any:
        return calls.rows_of(self._job(rows), exponentiate=True)

    def states_after(self, rows: DeviceRows, tokens: Ids) -> list[State] | None:
        if not self._order.room.states:
            return None
        found = self._job(rows).accept(transfer.send(tokens, self.device)).state.tolist()
        return [
            tuple(new[: len(row.state)]) for new, row in zip(found, self._transcripts, strict=True)
        ]

    def catch_up(self) -> None:
        """Write the journal into the transcripts. This waits for the device."""
        if not self._noted:
            return
        for step in self._journal[: self._noted].tolist():
            for row, (token, *state) in zip(self._transcripts, step, strict=True):
                row.record(int(token), tuple(state[: len(row.state)]))
        self._noted, self._shared = 0, self._lengths()

    def host_has_changed(self) -> None:
        self._is_current, self._shared = False, list(map(min, self._shared, self._lengths()))

    def _lengths(self) -> list[int]:
        return [len(row.prompt) + row.length for row in self._transcripts]

    def _job(self, rows: DeviceRows) -> Job:
        if not self._is_current:
            self._follow_host()
        return Job(rows, self._plan, self._order, self._flag)

    def _follow_host(self) -> None:
        rows, lengths = self._transcripts, self._lengths()
        self._make_room(max(lengths))
        requests, room = self._order.requests, self._order.room
        if room.reads_history and lengths != self._shared:
            places, tokens = [], []
            for index, (row, start) in enumerate(zip(rows, self._shared, strict=True)):
                places.append(index * requests.history.shape[1] + np.arange(start, lengths[index]))
                tokens += [row.prompt[start:], row.generated[max(start - len(row.prompt), 0) :]]
            at, ids = transfer.send(np.array([*map(np.concatenate, (places, tokens))]), self.device)
            requests.history.view(-1).scatter_(0, at, ids.int())
        generated = transfer.send(np.array([row.length for row in rows], np.int64), self.device)
        prompts = transfer.send(np.array([len(row.prompt) for row in rows], np.int64), self.device)
        requests = requests._replace(
            prompt_lengths=prompts, generated_lengths=generated, steps=generated.clone()
        )
        if room.states:
            table = state_table([row.state for row in rows], room.states)
            requests = requests._replace(state=transfer.send(table, self.device))
        self._order.requests, self._shared, self._is_current = requests, lengths, True

    def _make_room(self, length: int) -> None:
        requests = self._order.requests
        self._order.longest, (size, room) = length, requests.history.shape
        if self._order.room.reads_history and length >= room:
            history = _ordinary_empty((size, 2 * length + SPARE), torch.int32, self.device)
            history[:, :room] = requests.history
            self._order.requests = requests._replace(history=history)

    def _record(self, results: Results) -> Results:
        record(self._order, results)
        self._make_room(self._order.longest + 1)
        if self._noted == len(self._journal):
            full, shape = self._journal, (2 * self._noted, *self._journal.shape[1:])
            self._journal = _ordinary_empty(shape, torch.float64, self.device)
            self._journal[: self._noted] = full
        self._journal[self._noted, :, 0] = results.tokens
        if self._order.room.states:
            self._journal[self._noted, :, 1:] = results.state
        self._noted += 1
        return results


def _ordinary_empty(shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> torch.Tensor:
    """One made in inference mode could not be written to outside it."""
    with torch.inference_mode(False):
        return torch.empty(shape, dtype=dtype, device=device)
