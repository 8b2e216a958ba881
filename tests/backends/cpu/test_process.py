"""Threads, forks, imports, memory, and the first call of a process."""

import gc
import multiprocessing
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from processes import python

import logitsieve as ls
from logitsieve.plan import plan_for

LOGITS = np.random.default_rng(0).normal(size=(48, 90_000)).astype(np.float32) * 3
CHAINS = ["TopP(0.9)", "Typical(0.5)", "RepetitionPenalty(2) | TopK(5000)", "Mirostat(9)"] * 12
PROMPT = np.arange(0, 50_000, 3)  # More tokens than a new workspace has room for.


def draw_all(_=None):
    result = ls.draw(LOGITS, CHAINS, seed=1, prompt=PROMPT)
    return result.token.tolist(), result.logprob.tobytes(), result.state


def test_the_thread_count_changes_no_bit(monkeypatch):
    results = []
    for threads in "124":
        monkeypatch.setenv("LOGITSIEVE_THREADS", threads)
        results.append(draw_all())
    assert results[0] == results[1] == results[2]
    expected = ls.sample(LOGITS[:8], CHAINS[:8], seed=1, prompt=PROMPT, backend="reference")
    assert results[0][0][:8] == expected.tolist()


@pytest.mark.parametrize("name", ["LOGITSIEVE_THREADS", "NUMBA_NUM_THREADS"])
def test_a_bad_thread_count_is_named(name, monkeypatch):
    monkeypatch.setenv(name, "many")
    with pytest.raises(ValueError, match=name):
        draw_all()


def test_calls_from_several_threads():
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(draw_all, range(8))) == [draw_all()] * 8


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_calls_after_a_fork(monkeypatch):
    monkeypatch.setenv("LOGITSIEVE_THREADS", "2")
    expected = draw_all()
    with multiprocessing.get_context("fork").Pool(2) as children:
        assert children.map_async(draw_all, range(2)).get(timeout=120) == [expected] * 2


def test_importing_loads_neither_numba_nor_torch():
    code = "import sys, logitsieve.cli; print({'numba', 'torch'} & set(sys.modules))"
    assert python(code).stdout == "set()\n"


def test_a_short_list_goes_to_the_reference_even_once_the_kernel_is_loaded():
    row = LOGITS[0, :1000].astype(float).tolist()
    fast, exact = (ls.probs(row, "", backend=name).tobytes() for name in ("cpu", "reference"))
    assert ls.probs(row, "").tobytes() == ls.probs([row] * 3, "")[2].tobytes() == exact != fast
    assert ls.probs(np.array(row), "").tobytes() == fast


def test_a_first_call_imports_nothing_on_the_callers_thread():
    """There, Ctrl-C or another thread's fork would leave the import half done."""
    code = """
        import sys, threading, numpy as np, logitsieve as ls
        def watch(event, about):
            if event == "import" and threading.current_thread() is threading.main_thread():
                print(about[0])
        sys.addaudithook(watch)
        chain = "RepetitionPenalty(2) | DRY(1) | XTC(0.1, 0.5) | Typical(0.9) | Mirostat(3)"
        for logits in [1.0, 2.0, 3.0], np.zeros((2, 3), np.float32):
            sampler = ls.Sampler(chain, prompt=[1] * 2000)
            sampler(logits), sampler.draw(logits, top=2), sampler.probs(logits)
            str(sampler.explain(logits))
    """
    result = python(code)
    assert (result.stdout, result.stderr) == ("", "")


def test_a_first_call_as_the_program_ends():
    code = """
        import atexit, numpy as np, logitsieve as ls
        atexit.register(lambda: print(ls.sample(np.float32([1, 9, 2]), "Greedy()", backend="cpu")))
    """
    assert python(code).stdout == "1\n"


@pytest.mark.parametrize("make", [ls.Allow, lambda ids: ls.Ban([tuple(ids)]) | ls.TopK(3)])
def test_a_large_chain_is_freed_at_once(make):
    chain = make(range(5000))
    ls.sample(LOGITS[0], chain)
    plan = weakref.ref(plan_for(chain))
    gc.disable()
    try:
        del chain
        assert plan() is None
    finally:
        gc.enable()
