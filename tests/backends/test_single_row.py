"""The short way for one row gives what the general way gives."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from strategies import calls

import logitsieve as ls

ROW = np.random.default_rng(0).normal(size=3000).astype(np.float32) * 3


def fields(call, *arguments, **options):
    try:
        return dataclasses.asdict(call(*arguments, **options))
    except ValueError as error:
        return str(error)


@given(calls(), st.booleans(), st.booleans(), st.integers(0, 3))
def test_a_draw_is_the_same_to_the_bit(call, kept, raw, top):
    logits, chain, arguments = call
    options = {"seed": 3, "kept": kept, "raw": raw, "top": top} | arguments
    general = fields(ls.draw, logits, chain, lane=0, **options)
    np.testing.assert_equal(fields(ls.draw, logits, chain, **options), general)


@pytest.mark.parametrize("chain", ["Mirostat(3)", "DRY(1) | AdaptiveP(0.3) | FrequencyPenalty(1)"])
def test_a_sampler_keeps_the_same_state(chain):
    short, general = (ls.Sampler(chain, seed=3, prompt=[5] * 1010, lane=n) for n in (None, 0))
    for _ in range(12):
        assert short(ROW) == general(ROW)
        np.testing.assert_equal(fields(short.draw, ROW), fields(general.draw, ROW))
    assert short.state == general.state


@pytest.mark.parametrize("history", ["prompt", "generated"])
@pytest.mark.parametrize("token", [-1, 3000])
def test_a_bad_id_is_named(history, token):
    ls.sample(ROW, "TopK(5)")
    with pytest.raises(ValueError, match=f"{history} holds the token id {token}"):
        ls.sample(ROW, "TopK(5)", **{history: [1, token]})


def test_without_raw_only_the_raw_logprob_is_missing(backend):
    options = {"seed": 1, "kept": True, "backend": backend}
    whole = fields(ls.draw, ROW[:200], "TopP(0.9)", **options)
    sampler = ls.Sampler("TopP(0.9)", seed=1, backend=backend)
    for found in (
        fields(ls.draw, ROW[:200], "TopP(0.9)", raw=False, **options),
        fields(sampler.draw, ROW[:200], kept=True, raw=False),
    ):
        np.testing.assert_equal(found, whole | {"raw_logprob": None})
    with pytest.raises(TypeError, match="raw must be True or False"):
        ls.draw(ROW, "", raw=0)
