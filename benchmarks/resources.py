"""Start-up time and memory."""

import resource
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import logitsieve as ls
from benchmarks import data
from benchmarks.chains import COMMON, SINGLE, extras
from benchmarks.timing import table

_FIRST_TOKEN = "import numpy, logitsieve; logitsieve.sample(numpy.zeros(9, 'f4'), 'TopP(0.9)')"


def startup() -> None:
    def process(code: str) -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", code], check=True)
        return time.perf_counter() - start

    turns = [[process("import numpy"), process(_FIRST_TOKEN)] for _ in range(15)]
    unit, first = np.median(turns, axis=0)
    header = ["Seconds", "In imports of NumPy", "Target"]
    table("A process that draws one token", header, [[f"{first:.2f}", f"{first / unit:.1f}", 3]])


def _scratch_in_rows(chain: ls.Chain, row: np.ndarray) -> float:
    """The most that is allocated at once on a new thread, which has no workspace yet."""
    given = extras(chain, row)
    ls.sample(row, chain, **given)
    tracemalloc.start()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(ls.sample, row, chain, **given).result()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / (4 * len(row))


def _resident_kib() -> int:
    with open("/proc/self/statm") as file:  # noqa: PTH123
        return int(file.read().split()[1]) * resource.getpagesize() // 1024


def memory() -> None:
    chains = [ls.parse(case.text) for case in COMMON + SINGLE]
    real = max(_scratch_in_rows(chain, row) for chain in chains for row in data.real_rows()[:8])
    hard = max(
        _scratch_in_rows(chain, rows[0])
        for chain in chains
        for rows in data.hard_rows(1).values()
        if not isinstance(chain[0], ls.TailFree)
    )
    row, chain = data.real_rows()[0, :2048], ls.parse(COMMON[6].text)
    before = 0
    for step in range(1_010_000):
        before = _resident_kib() if step == 10_000 else before
        ls.sample(row, chain, seed=7, step=step, generated=[1, 2, 3])
    rows = [
        ["Scratch for a thread, over all chains above on real rows", f"{real:.2f} float32 rows"],
        ["The same on the worst-case rows, without `TailFree`", f"{hard:.2f} float32 rows"],
        ["Growth of the process over a million calls", f"{_resident_kib() - before} KiB"],
    ]
    table("Memory", ["", "Measured"], rows)
