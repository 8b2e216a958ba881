"""What sharded draws exchange, counted in real processes on gloo."""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from benchmarks.stored import stored_rows
from benchmarks.timing import table
from logitsieve.adapters import sharded

CHAINS = [
    "Greedy()",
    "Temperature(0.8)",
    "MinP(0.05) | Temperature(1.5)",
    "TopK(3000)",
    "Temperature(0.8) | TopP(0.95)",
    "TopK(40) | TopP(0.95) | MinP(0.05) | Temperature(0.8)",
    "RepetitionPenalty(1.1) | FrequencyPenalty(0.2) | Temperature(0.8) | TopP(0.95)",
    "Temperature(2.5) | TopK(3000) | TopP(0.9)",
]


@contextlib.contextmanager
def traffic() -> Iterator[list[int]]:
    """The bytes that each collective leaves on this rank, its own share included."""
    sizes, all_gather = [], dist.all_gather

    def counted(parts: list[torch.Tensor], *others: Any, **options: Any) -> Any:
        sizes.append(sum(part.nbytes for part in parts))
        return all_gather(parts, *others, **options)

    with mock.patch.object(dist, "all_gather", counted):
        yield sizes


def _lines(part: torch.Tensor, gathered: int) -> Iterator[list[object]]:
    for chain in CHAINS:
        sizes, seconds = [], []
        for step in range(4 * len(part)):
            start = time.perf_counter()
            with traffic() as one:
                sharded.sample(part[step // 4], chain, seed=1, step=step, generated=range(256))
            sizes.append(one)
            seconds.append(time.perf_counter() - start)
        rounds, mean = [*map(len, sizes)], np.mean([*map(sum, sizes)])
        yield [
            f"`{chain}`",
            f"{np.mean(rounds):.1f}",
            max(rounds),
            f"{mean:,.0f}",
            f"{mean / gathered:.2%}",
            f"{np.median(seconds) * 1e3:.1f}",
        ]


def _rank(rank: int, count: int, folder: str) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=count, rank=rank)
    rows = torch.tensor(stored_rows()).bfloat16()
    lines = list(_lines(rows.tensor_split(count, 1)[rank], rows[0].nbytes))
    dist.barrier()
    dist.destroy_process_group()  # Left to the exit, gloo's threads can abort the process.
    if rank == 0:
        header = ["Chain", "Rounds", "At most", "Bytes", "Of a gather", "ms"]
        table(f"One bfloat16 row over {count} ranks", header, lines)


def sharding() -> None:
    for count in (2, 4):
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(_rank, (count, folder), count)
