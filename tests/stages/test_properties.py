"""What must hold of every stage and chain."""

import pickle

import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from strategies import calls, chains

import logitsieve as ls
from logitsieve.stages.base import STAGES, Truncation
from logitsieve.stages.threshold import Threshold

SMALL = [1, 2, 5, 31, 300]


def unless_emptied(call, *args, **kwargs):
    try:
        return call(*args, **kwargs)
    except ValueError as error:
        if "no token is left" in str(error) or "must force is masked" in str(error):
            reject()
        raise


@pytest.mark.sampled(3)
@pytest.mark.parametrize("cls", STAGES.values())
@settings(max_examples=40)
@given(data=st.data())
def test_a_stage_gives_a_distribution_and_revives_nothing(cls, data):
    logits, chain, arguments = data.draw(calls(first=cls, extreme=True, sizes=SMALL))
    arguments.pop("mask", None)
    is_cut = issubclass(cls, Truncation | Threshold | ls.XTC | ls.Mirostat)
    call = (lambda f, *a, **k: f(*a, **k)) if is_cut else unless_emptied  # A cut always leaves one.
    logprobs = call(ls.logprobs, logits, chain[0], backend="reference", **arguments)
    assert np.exp(logprobs).sum() == pytest.approx(1, abs=1e-5)
    assert (logprobs[logits.astype(float) == -np.inf] == -np.inf).all()


@pytest.mark.parametrize("cls", STAGES.values())
def test_a_stage_has_an_example(cls):
    assert ">>>" in cls.__doc__
    assert getattr(ls, cls.__name__) is cls


@given(chains(50, extreme=True))
def test_a_chain_survives_text_and_pickling(chain):
    for twin in (ls.parse(str(chain)), pickle.loads(pickle.dumps(chain))):
        assert twin == chain
        assert hash(twin) == hash(chain)


@given(calls(sizes=SMALL), st.integers(0, 2**64 - 1), st.sampled_from(["cpu", "reference"]))
def test_the_calls_agree_with_each_other(call, seed, backend):
    logits, chain, arguments = call
    arguments["backend"] = backend
    logprobs = unless_emptied(ls.logprobs, logits, chain, **arguments)
    result = ls.draw(logits, chain, seed=seed, top=4, **arguments)
    report = ls.explain(logits, chain, seed=seed, **arguments)
    assert result.token == report.token == ls.sample(logits, chain, seed=seed, **arguments)
    assert result.logprob == pytest.approx(logprobs[result.token], abs=1e-5)
    assert result.raw_logprob == pytest.approx(ls.logprobs(logits, "")[result.token], abs=1e-5)
    assert result.top_logprobs == pytest.approx(np.sort(logprobs)[::-1][:4], abs=1e-5)
    assert report.about(result.token).removed_by is None


@settings(max_examples=60)
@given(st.lists(calls(sizes=[300]), min_size=2, max_size=5), st.integers(0, 2**63))
def test_a_row_is_the_same_alone_and_in_a_batch(rows, seed):
    def column(name, default=None):
        return [arguments.get(name, default) for _, _, arguments in rows]

    logits = np.stack([row.astype(np.float32) for row, _, _ in rows])
    stacked = {name: column(name) for name in ("prompt", "generated", "mask")}
    stacked["negative"] = np.stack(column("negative", np.zeros(300))).astype(np.float32)
    stacked["seed"] = [seed + row for row in range(len(rows))]
    together = ls.draw(logits, [chain for _, chain, _ in rows], on_invalid="flag", **stacked)
    for row, (_, chain, _) in enumerate(rows):
        own = {name: values[row] for name, values in stacked.items()}
        alone = ls.draw(logits[row], chain, on_invalid="flag", **own)
        assert (alone.token, alone.state) == (together.token[row], together.state[row])
        np.testing.assert_equal(alone.logprob, together.logprob[row])
