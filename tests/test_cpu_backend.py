"""The Numba backend against the reference."""

import numpy as np
import pytest
from comparing import is_like_reference
from hypothesis import assume, given
from hypothesis import strategies as st
from strategies import calls

import logitsieve as ls
from logitsieve.stages.base import STAGES

seeds = st.integers(0, 2**64 - 1)


def check_against_reference(call, seed):
    assume(is_like_reference(call, seed, "cpu"))


@pytest.mark.parametrize("stage", STAGES.values())
@given(data=st.data(), seed=seeds)
def test_each_stage(stage, data, seed):
    check_against_reference(data.draw(calls(first=stage)), seed)


@pytest.mark.parametrize("part", range(4))
@given(data=st.data(), seed=seeds)
def test_random_chains(part, data, seed):
    sizes = [[1, 2, 5, 31], [127, 128, 129, 300], [1000, 2500], [5003, 20_011]][part]
    check_against_reference(data.draw(calls(sizes=sizes)), seed)


@given(calls(extreme=True), seeds)
def test_extreme_parameters_and_logits(call, seed):
    check_against_reference(call, seed)


@pytest.mark.parametrize(
    "chain", ["AdaptiveP(0.5)", "AdaptiveP(0)", "Guidance(3) | Temperature(0.5)"]
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-12)])
def test_whole_row_rewrites_keep_their_precision(chain, dtype, tolerance):
    """Sorted, so that whole blocks lie at each level of probability."""
    logits = (12 - 2 * np.log(np.arange(1, 60_001))).astype(dtype)
    given = {"negative": np.sqrt(logits - logits.min())}
    expected = ls.logprobs(logits, chain, backend="reference", **given)
    found = ls.logprobs(logits, chain, backend="cpu", **given)
    np.testing.assert_allclose(found, expected, rtol=tolerance / 10, atol=tolerance)
