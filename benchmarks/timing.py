"""Timing one call, and printing tables."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np


class Timing(NamedTuple):
    """Microseconds: the median, the quartiles, and the median of `numpy.max` in between calls."""

    median: float
    low: float
    high: float
    read: float

    @property
    def reads(self) -> float:
        return self.median / self.read

    def __str__(self) -> str:
        return f"{self.median:,.0f} ({self.low:,.0f}-{self.high:,.0f})"


def time_calls(
    call: Callable[[Any, int], object],
    rows: Sequence[np.ndarray] | np.ndarray,
    prepare: Callable[[np.ndarray], Any] = lambda row: row,
    seconds: float = 0.5,
) -> Timing:
    """Time `call(prepare(row), step)` over whole passes of the rows. Only the call is timed.

    Each row is first copied afresh, so that it is as warm in the cache as a model's output.
    A pass of reads follows each pass of calls, so that a busy machine slows both alike.
    """
    # NumPy has no fast maximum for 16-bit floats, which would make a flattering unit.
    plain = rows if rows[0].itemsize >= 4 else [row.astype(np.float32) for row in rows]
    buffer, plain_buffer = rows[0].copy(), plain[0].copy()
    call(prepare(buffer), 0)
    calls: list[int] = []
    reads: list[int] = []
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        for row in rows:
            np.copyto(buffer, row)
            argument, step = prepare(buffer), len(calls)
            start = time.perf_counter_ns()
            call(argument, step)
            calls.append(time.perf_counter_ns() - start)
        for row in plain:
            np.copyto(plain_buffer, row)
            start = time.perf_counter_ns()
            np.max(plain_buffer)
            reads.append(time.perf_counter_ns() - start)
    return Timing(*(np.percentile(calls, [50, 25, 75]) / 1000), np.median(reads) / 1000)


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print Markdown, a row at a time as each is measured."""

    def line(cells: Iterable[object]) -> None:
        print("| " + " | ".join(str(cell).replace("|", "\\|") for cell in cells) + " |", flush=True)

    print(f"\n### {title}\n")
    line(header)
    line(["---"] + ["---:"] * (len(header) - 1))
    for row in rows:
        line(row)
