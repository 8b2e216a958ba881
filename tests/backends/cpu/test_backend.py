"""The CPU backend against the reference."""

import like_reference
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from like_reference import is_like_reference, observe
from strategies import WITH_KERNELS, calls

import logitsieve as ls
from benchmarks.stored import stored_rows

seeds = st.integers(0, 2**64 - 1)


def check_against_reference(call, seed):
    assume(is_like_reference(call, seed, "cpu"))


@pytest.mark.sampled(14)
@pytest.mark.parametrize("stage", WITH_KERNELS)
@given(data=st.data(), seed=seeds)
def test_each_stage(stage, data, seed):
    check_against_reference(data.draw(calls(first=stage)), seed)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("part", range(4))
@given(data=st.data(), seed=seeds)
def test_random_chains(part, data, seed):
    sizes = [[1, 2, 5, 31], [127, 128, 129, 300], [1000, 2500], [5003, 20_011]][part]
    check_against_reference(data.draw(calls(sizes=sizes)), seed)


@given(calls(extreme=True), seeds)
def test_extreme_parameters_and_logits(call, seed):
    check_against_reference(call, seed)


@given(calls(sizes=[300, 2500]), st.sampled_from([0.01, 0.3, 1000]), st.data(), seeds)
def test_random_stages_around_a_smoothing_that_leaves_the_row_dense(call, factor, data, seed):
    logits, chain, arguments = call
    smoothing = ls.Smoothing(factor, data.draw(st.sampled_from([1, 1.5, 3, 10])))
    index = data.draw(st.integers(0, 1))
    check_against_reference((logits, chain[:index] | smoothing | chain[index:], arguments), seed)


@pytest.mark.parametrize(
    "after",
    [
        "TopP(0.6) | Temperature(3)",
        "TopNSigma(0.2)",
        "Typical(0.9)",
        "Temperature(1e-4)",
        "Smoothing(0.1, 2)",
        "NoRepeatNGram(1) | Eta(0.01)",
    ],
)
@pytest.mark.parametrize("curve", [1, 2, 6])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_smoothing_on_a_real_row_whose_best_tokens_are_sparse(after, curve, dtype):
    logits = stored_rows(49_152)[12, :9000].astype(dtype)
    given = {"generated": np.argsort(-logits)[:5]}
    chain = ls.parse(
        f"PresencePenalty(0.01) | Temperature(1.3) | Smoothing(0.2, {curve}) | {after}"
    )
    assert is_like_reference((logits, chain, given), 3, "cpu")


@pytest.mark.parametrize("far", [-1e4, -1e9, -1e37, -1e100, -1e308])
@pytest.mark.parametrize("after", ["TopP(0.7)", "TopNSigma(1)", "Eta(0.1)"])
def test_smoothing_with_only_distant_tokens_left(far, after):
    logits = np.concatenate([[1], np.resize([far, far, 1.5 * far], 300)])
    logits = logits.astype(np.float32 if far > -1e38 else np.float64)
    for chain in (f"Smoothing(0.3, 2) | {after}", f"Smoothing(0.3) | Ban([0]) | {after}"):
        is_like_reference((logits, ls.parse(chain), {}), 3, "cpu")


def test_a_near_tie_excuses_only_its_other_side(monkeypatch):
    call = np.log([0.5, 0.25, 0.125, 0.125]), ls.parse("TopP(0.75)"), {}

    def backend_that_runs(chain):
        def pretend(logits, given, arguments, seed, backend):
            return observe(
                logits, chain if backend == "cpu" else given, arguments, seed, "reference"
            )

        monkeypatch.setattr(like_reference, "observe", pretend)
        return is_like_reference(call, 1, "cpu")

    assert {backend_that_runs("TopK(2)"), backend_that_runs("TopK(3)")} == {True, False}
    for garbage in ("TopK(1)", "Ban([0])", "TopK(3) | Temperature(1.1)"):
        with pytest.raises(AssertionError, match="nudged"):
            backend_that_runs(garbage)


@st.composite
def repetitive_texts(draw):
    """Loops, quotes of earlier text and noise, long enough for the kernel to skip whole blocks."""
    rng, text = np.random.default_rng(draw(st.integers(0, 2**32))), [0]
    for _ in range(rng.integers(1, 6)):
        length, back = rng.choice([1, 30, 129, 700]), rng.integers(1, len(text) + 1)
        if rng.random() < 0.3:
            text += rng.integers(0, rng.choice([2, 40]), length).tolist()
        else:
            text += np.resize(text[-min(back, rng.choice([1, 3, 50, 999])) :], length).tolist()
    return text


@given(repetitive_texts(), st.data())
def test_repeats_in_long_texts(text, data):
    split = data.draw(st.integers(0, len(text)))
    stage = ls.DRY(
        1e-3,
        data.draw(st.sampled_from([1, 1.01, 1.75, 1e6, 1e30])),
        data.draw(st.integers(0, 3)),
        breakers=data.draw(st.sampled_from([[], [39], [(1, 0, 0, 1)]])),
        window=data.draw(st.none() | st.integers(0, len(text))),
        history=data.draw(st.sampled_from(["all", "generated"])),
    )
    given = {"prompt": text[:split], "generated": text[split:]}
    found, expected = (
        ls.logprobs(np.zeros(41), stage, backend=name, **given) for name in ("cpu", "reference")
    )
    np.testing.assert_allclose(found, expected, rtol=1e-9)


@pytest.mark.parametrize("chain", ["TopH(0.9, 10000000)", "TailFree(0.5)"])
@pytest.mark.parametrize("size", [4097, 50_000])
def test_cuts_that_sort_a_whole_row(chain, size):
    logits = np.random.default_rng(size).normal(size=size)
    assert is_like_reference((logits, ls.parse(chain), {}), 1, "cpu")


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
