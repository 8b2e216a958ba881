"""Sharded draws beside a plain gather, in real processes on gloo."""

import tempfile
import time
from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.distributed as dist

import logitsieve as ls
from benchmarks.stored import stored_rows
from benchmarks.timing import table
from logitsieve.adapters import sharded

CHAINS = [
    "Temperature(0.8) | TopP(0.95)",
    "TopK(40) | TopP(0.95) | MinP(0.05) | Temperature(0.8)",
    "RepetitionPenalty(1.1) | FrequencyPenalty(0.2) | Temperature(0.8) | TopP(0.95)",
]
RANKS, TURNS = 2, 300


def _all_gather(tensor: torch.Tensor) -> list[torch.Tensor]:
    parts = [torch.empty_like(tensor) for _ in range(RANKS)]
    dist.all_gather(parts, tensor)
    return parts


def _ways(part: torch.Tensor, chain: ls.Chain) -> list[Callable[[int], torch.Tensor]]:
    """A plain gather; the same after one small round; and ours."""
    given = {"seed": 1, "generated": list(range(256))}

    def plain(step: int) -> torch.Tensor:
        return ls.sample(torch.cat(_all_gather(part), -1), chain, step=step, **given)

    def with_metadata(step: int) -> torch.Tensor:
        _all_gather(torch.zeros(4, dtype=torch.int64))
        return plain(step)

    return [plain, with_metadata, lambda step: sharded.sample(part, chain, step=step, **given)]


def _lines(parts: torch.Tensor) -> Iterator[list[object]]:
    for text in CHAINS:
        for rows in (1, 16):
            ways, times = _ways(parts[-rows:].contiguous(), ls.parse(text)), np.empty((TURNS, 3))
            for step in range(TURNS):  # In turns, so that a busy machine slows all three alike.
                tokens = []
                for index in np.roll(range(3), step):
                    start = time.perf_counter()
                    tokens.append(ways[index](step).tolist())
                    times[step, index] = (time.perf_counter() - start) * 1e3
                assert tokens[0] == tokens[1] == tokens[2]
            plain, with_metadata, ours = np.median(times, axis=0)
            cells = (f"{value:.2f}" for value in (plain, with_metadata, ours, ours / with_metadata))
            yield [f"`{text}`", rows, *cells]


def _rank(rank: int, folder: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=RANKS, rank=rank)
    lines = list(_lines(torch.tensor(stored_rows()).bfloat16().tensor_split(RANKS, 1)[rank]))
    dist.barrier()
    dist.destroy_process_group()  # Left to the exit, gloo's threads can abort the process.
    if rank == 0:
        header = ["Chain", "Rows", "Gather", "With a metadata exchange", "logitsieve", "Ratio"]
        table(f"bfloat16 rows over {RANKS} ranks, in ms", header, lines)


def sharding() -> None:
    """Compare `sharded.sample` with an `all_gather` that is followed by `sample`.

    The metadata exchange adds an `all_gather` of a few numbers, which is the least that ranks need
    in order to compare their arguments. The ratio is to that time, and its target is at most 1.3.
    """
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (folder,), RANKS)
