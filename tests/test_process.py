"""Threads, forks, imports and the compile cache."""

import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import logitsieve as ls

LOGITS = np.random.default_rng(0).normal(size=(48, 90_000)).astype(np.float32) * 3
CHAINS = ["TopP(0.9)", "Typical(0.5)", "RepetitionPenalty(2) | TopK(5000)", "Mirostat(9)"] * 12
PROMPT = np.arange(0, 50_000, 3)  # More tokens than a new workspace has room for.


def draw_all(_=None):
    result = ls.draw(LOGITS, CHAINS, seed=1, prompt=PROMPT)
    return result.token.tolist(), result.logprob.tobytes(), result.state


def python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_the_thread_count_changes_no_bit(monkeypatch):
    results = []
    for threads in "124":
        monkeypatch.setenv("LOGITSIEVE_THREADS", threads)
        results.append(draw_all())
    assert results[0] == results[1] == results[2]
    expected = ls.sample(LOGITS[:8], CHAINS[:8], seed=1, prompt=PROMPT, backend="reference")
    assert results[0][0][:8] == expected.tolist()


def test_a_bad_thread_count_is_named(monkeypatch):
    monkeypatch.setenv("LOGITSIEVE_THREADS", "many")
    with pytest.raises(ValueError, match="LOGITSIEVE_THREADS"):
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


def test_it_runs_with_nowhere_to_write_a_cache(tmp_path):
    """Files stand where the cache folders would go, which stops even root from making them."""
    package = tmp_path / "logitsieve"
    shutil.copytree(Path(ls.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    blocked = package / "backends" / "cpu" / "__pycache__"
    blocked.touch()
    places = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked))
    code = "import logitsieve as ls; print(ls.sample([0, 9], 'Greedy', backend='cpu'), ls.__file__)"
    result = python(code, PYTHONPATH=str(tmp_path), **places)
    assert (result.stdout, result.stderr) == (f"1 {package / '__init__.py'}\n", "")
