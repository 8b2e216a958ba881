"""`make test-gpu` reads this without Hypothesis, `make test-arm` without torch, and macOS without
Triton.
"""

import collections
import importlib.util
import os
import signal

import numpy as np
import pytest

import logitsieve as ls

if not os.environ.get("LOGITSIEVE_LIVE"):  # Only `make test-engines` may download a model.
    os.environ["HF_HUB_OFFLINE"] = "1"
if os.environ.get("PYTEST_XDIST_WORKER"):  # Each worker has a core; more threads only fight for it.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
if not importlib.util.find_spec("triton"):
    collect_ignore_glob = ["src/logitsieve/backends/gpu/*"]
elif not importlib.import_module("torch").cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

pytest.register_assert_rewrite("commands", "like_reference")

# A job in the background ignores Ctrl-C, and so would the processes that the tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)

if importlib.util.find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

    _QUIET = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    settings.register_profile("quick", max_examples=150, derandomize=True, **_QUIET)
    settings.register_profile("deep", max_examples=4000, **_QUIET)
    settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    """Applies `sampled`. A test's first case is in the sample, unless n is 0."""
    seen = collections.Counter()
    for item in items:
        if not (mark := item.get_closest_marker("sampled")):
            continue
        given = item.callspec.params if hasattr(item, "callspec") else {}
        if all(given.get(name) == value for name, value in mark.kwargs.items()):
            test = item.path, item.originalname
            if not mark.args[0] or seen[test] % mark.args[0]:
                item.add_marker("slow")
            seen[test] += 1


@pytest.fixture(autouse=True)
def _names_for_doctests(doctest_namespace):
    doctest_namespace.update(ls=ls, np=np)
