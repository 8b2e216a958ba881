"""Rounds of messages between ranks. Each round is one `all_gather`, whatever the batch."""

from collections.abc import Generator
from typing import Any, TypeVar

import numpy as np

from logitsieve.backends.arrays import Array
from logitsieve.extras import require

torch = require("torch", "hf")

_T = TypeVar("_T")
Talk = Generator[Array, Array, _T]
"""Yields a message, of one size on all ranks, and is sent every rank's along a new first axis."""


class Ranks:
    def __init__(self, group: Any) -> None:
        self._group, self._distributed = group, require("torch.distributed", "hf")
        self.count: int = self._distributed.get_world_size(group)
        self.own: int = self._distributed.get_rank(group)
        if self.own < 0:
            raise ValueError("this process is not in the group")
        self._device = "cuda" if self._distributed.get_backend(group) == "nccl" else "cpu"

    def exchange(self, messages: list[Array]) -> list[Array]:
        sent = torch.from_numpy(np.concatenate([m.ravel().view(np.uint8) for m in messages]))
        received = sent.new_empty((self.count, len(sent)), device=self._device)
        self._distributed.all_gather(list(received), sent.to(self._device), group=self._group)
        ends = np.cumsum([message.nbytes for message in messages])
        parts = np.split(received.numpy(force=True), ends[:-1], axis=1)
        return [
            part.copy().view(message.dtype).reshape(self.count, *message.shape)
            for part, message in zip(parts, messages, strict=True)
        ]

    def run(self, talks: list[Talk[int]]) -> list[int]:
        """Take all talks to their ends in step, and give what each returns."""
        results = [0] * len(talks)
        replies: dict[int, Any] = dict.fromkeys(range(len(talks)))
        while replies:
            messages = {}
            for index, reply in replies.items():
                try:
                    messages[index] = talks[index].send(reply)
                except StopIteration as end:
                    results[index] = end.value
            answers = self.exchange(list(messages.values())) if messages else []
            replies = dict(zip(messages, answers, strict=True))
        return results
