"""Timing one call, and printing tables."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np


class Timing(NamedTuple):
    """Microseconds: the median and the quartiles."""

    median: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.median:,.0f} ({self.low:,.0f}-{self.high:,.0f})"


def time_calls(
    call: Callable[[Any, int], object],
    rows: Sequence[np.ndarray] | np.ndarray,
    prepare: Callable[[np.ndarray], Any] = lambda row: row,
    seconds: float = 0.3,
) -> Timing:
    """Time `call(prepare(row), step)` over whole passes of the rows. Only the call is timed.

    Each row is first copied afresh, so that it is as warm in the cache as a model's output.
    """
    buffer = rows[0].copy()
    call(prepare(buffer), 0)
    times: list[int] = []
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        for row in rows:
            np.copyto(buffer, row)
            argument, step = prepare(buffer), len(times)
            start = time.perf_counter_ns()
            call(argument, step)
            times.append(time.perf_counter_ns() - start)
    return Timing(*(np.percentile(times, [50, 25, 75]) / 1000))


def one_read(rows: np.ndarray) -> float:
    """The unit: `numpy.max` on a row, as float32 where NumPy has no fast maximum for its type."""
    rows = rows if rows.itemsize >= 4 else rows.astype(np.float32)
    return time_calls(lambda row, _: np.max(row), rows, seconds=0.1).median


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print Markdown, a row at a time as each is measured."""

    def line(cells: Iterable[object]) -> None:
        print("| " + " | ".join(str(cell).replace("|", "\\|") for cell in cells) + " |", flush=True)

    print(f"\n### {title}\n")
    line(header)
    line(["---"] + ["---:"] * (len(header) - 1))
    for row in rows:
        line(row)
