"""Spreading rows over threads. Numba's own parallel layers clash with fork and with torch."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

LOGITS_PER_THREAD = 2**20
"""Waking a thread takes about as long as reading this many logits."""
_MOST_THREADS = 256


def _start_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(_MOST_THREADS, "logitsieve")  # It starts threads only on demand.


_pool: ThreadPoolExecutor
_start_pool()
if hasattr(os, "register_at_fork"):  # A child process has none of its parent's threads.
    os.register_at_fork(after_in_child=_start_pool)


def thread_limit() -> int:
    for name in ("LOGITSIEVE_THREADS", "NUMBA_NUM_THREADS"):
        if text := os.environ.get(name):
            if not text.strip().isdecimal() or int(text) < 1:
                raise ValueError(f"{name} must be an integer >= 1, not {text!r}")
            return int(text)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def share(work: Callable[[], None], rows: int, vocabulary: int) -> None:
    """Run `work` here and on as many other threads as pay off. Each takes rows as it can."""
    threads = min(rows, rows * vocabulary // LOGITS_PER_THREAD, thread_limit(), _MOST_THREADS)
    helpers = []
    try:
        for _ in range(threads - 1):
            helpers.append(_pool.submit(work))
    except RuntimeError:  # The interpreter is shutting down; this thread can do it all.
        pass
    try:
        work()
    finally:  # Even after Ctrl-C, since the caller may go on to change what they are reading.
        for helper in helpers:
            if not helper.cancel():
                helper.result()
