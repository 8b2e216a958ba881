"""Ctrl-C at every line of a sampler's step: the step happens whole or not at all."""

import itertools
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

import logitsieve as ls

PACKAGE = str(Path(ls.__file__).parent)
LOGITS = np.random.default_rng(0).normal(size=(6, 2, 12)).astype(np.float32)
LOGITS[3, 0, 0] = np.nan
PROMPT = np.random.default_rng(1).integers(0, 9, 1100)
STATEFUL = "DRY(0.5) | FrequencyPenalty(0.9, history='all') | Mirostat(2) | AdaptiveP(0.3)"
ACTIONS = {
    "call": lambda sampler, rows: sampler(rows[2]),
    "flagged draw": lambda sampler, rows: sampler.draw(rows[3]),
    "accept": lambda sampler, rows: sampler.accept(rows[2].argmax(-1), rows[2]),
    "rewind": lambda sampler, _: sampler.rewind(sampler.step),
    "reset": lambda sampler, _: sampler.reset(),
}


def is_interrupted(action, nth, functions=None):
    """Run `action`, with Ctrl-C at the nth line that it reaches: of ours, or of `functions`."""
    lines = itertools.count()

    def trace(frame, event, _):
        code = frame.f_code
        if not code.co_filename.startswith(PACKAGE) or (
            functions and code.co_qualname not in functions
        ):
            return None
        if event == "line" and next(lines) == nth:
            raise KeyboardInterrupt
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(earlier)
    return False


def story(sampler, rows):
    """Where it stands, and how it goes on."""
    start = sampler.step, sampler.generated, sampler.state
    draws = [np.array(sampler.draw(logits).logprob).tolist() for logits in rows[4:]]
    return start, draws, sampler.generated, sampler.state


@pytest.mark.sampled(5)
@pytest.mark.parametrize("action", ACTIONS.values(), ids=ACTIONS)
@pytest.mark.parametrize(
    ("chain", "rows", "steps"),
    [(STATEFUL, LOGITS, 2), (STATEFUL, LOGITS, 0), ("TopK(5)", LOGITS[:, 0], 2)],
    ids=["under way", "first step", "single row"],
)
def test_on_the_host(chain, rows, steps, action):
    def under_way():
        sampler = ls.Sampler(chain, seed=1, prompt=PROMPT, on_invalid="flag")
        for logits in rows[:steps]:
            sampler(logits)
        return sampler

    action(done := under_way(), rows)
    either = [story(under_way(), rows), story(done, rows)]
    for nth in itertools.count():
        sampler = under_way()
        if not is_interrupted(lambda: action(sampler, rows), nth):  # noqa: B023
            break
        twin = pickle.loads(pickle.dumps(sampler))
        assert story(sampler, rows) == story(twin, rows) in either
    assert nth > 0


@pytest.mark.slow
@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(
    ("functions", "rewound"),
    [({"DeviceHistory.record"}, 0), ({"DeviceHistory.catch_up", "DeviceHistory.release"}, 1)],
)
def test_on_a_device(functions, rewound):
    """Interpreted, a step is slow. So one sampler takes every blow, each in a step of its own."""
    chain, row = "FrequencyPenalty(0.5) | Mirostat(3)", LOGITS[0, 0]
    sampler = ls.Sampler(chain, seed=1, backend="gpu")
    sampler(row)

    def step():
        sampler(row)
        sampler.rewind(rewound)

    nth = next(nth for nth in range(99) if not is_interrupted(step, nth, functions))
    sampler(row)
    host = ls.Sampler(chain, seed=1, backend="reference")
    assert [host(row) for _ in range(sampler.step)] == sampler.generated
    assert sampler.state == pytest.approx(host.state)
    assert nth > 4
