"""Each stage against values worked out on paper."""

import dataclasses
import math
import pickle

import numpy as np
import pytest

import logitsieve as ls

INF = math.inf
SHARES = np.log([0.4, 0.25, 0.2, 0.1, 0.05])

FROZEN = "Temperature(1e-38)"


@pytest.fixture(params=[np.float32, np.float64])
def run(request, backend):
    def logprobs(logits, chain, **given):
        return ls.logprobs(np.array(logits, request.param), chain, backend=backend, **given)

    return logprobs


@pytest.mark.sampled(11, backend="gpu")
@pytest.mark.parametrize(
    ("logits", "chain", "kept"),
    [
        ([1, 3, 3], "Greedy()", [1]),
        ([1, 3, 3], "Temperature(0)", [1]),
        ([1, 3, 3], "TopK(1)", [1]),
        ([2, 1, 1, 1], "TopK(2)", [0, 1]),
        ([2, 1, 1, 0], "TopK(2, ties='keep')", [0, 1, 2]),
        (SHARES, "TopK(1, min_keep=2)", [0, 1]),
        (SHARES, "TopP(0.64)", [0, 1]),
        (SHARES, "TopP(0.66)", [0, 1, 2]),
        (SHARES, "TopP(0)", [0]),
        (SHARES, "TopP(0.1, min_keep=3)", [0, 1, 2]),
        ([0] * 4, "TopP(0.5)", [0, 1]),
        ([0] * 4, "TopP(0.5, strict=True)", [0, 1, 2]),
        ([0] * 4, "TopP(0.5, ties='keep')", [0, 1, 2, 3]),
        ([0] * 100, "TopP(0.07)", list(range(7))),
        ([0, -900], "TopP(1) | Typical(1) | MinP(0)", [0, 1]),
        (SHARES, "MinP(0.3)", [0, 1, 2]),
        (SHARES, "MinP(0.9, min_keep=2)", [0, 1]),
        (SHARES, "Temperature(0.5) | MinP(0.3)", [0, 1]),
        (SHARES, "TopA(0.7)", [0, 1, 2]),  # 0.7 * 0.4**2 = 0.112
        (SHARES, "Epsilon(0.09)", [0, 1, 2, 3]),
        ([0, 0, -1], "Epsilon(0.9)", [0, 1]),
        (SHARES, "Eta(0.25)", [0, 1, 2]),  # H = 1.415, and 0.5 * exp(-H) = 0.121
        (SHARES, "PLess()", [0]),  # The squares sum to 0.275.
        (SHARES, "PLess(norm=True)", [0, 1, 2, 3]),  # (5 * 0.275 - 1) / 4 = 0.094
        ([0] * 7, "PLess()", list(range(7))),
        ([4, 2, 0, -2], "TopNSigma(0.9)", [0, 1]),  # Sigma is 2.236.
        ([4, 2, 0, -2], "TopNSigma(0.89)", [0]),
        # The distances of surprise from entropy are 0.50, 0.03, 0.19, 0.89 and 1.58.
        (SHARES, "Typical(0.2)", [1]),
        (SHARES, "Typical(0.4)", [1, 2]),
        (SHARES, "Typical(0.5)", [0, 1, 2]),
        (SHARES, "Typical(0.5, top_k=3)", [1, 2]),  # 0.45 / 0.85 = 0.53
        (SHARES, "Typical(1, top_k=2)", [1, 2]),
        (SHARES, "Typical(0.1, top_k=2, min_keep=4)", [1, 2]),
        ([0] * 4, "Typical(0.5)", [0, 1]),
        ([0] * 4, "Typical(0.5, strict=True)", [0, 1, 2]),
        ([0] * 4, "Typical(0.5, ties='keep')", [0, 1, 2, 3]),
        # The terms -p ln p hold 26%, 50%, 73%, 89% and 100% of the entropy.
        (SHARES, "TopH(0.6)", [0, 1]),
        (SHARES, "TopH(0.1)", [0]),
        (SHARES, "TopH(1, candidates=4)", [0, 1, 2, 3]),
        # The second differences are 0.1, 0.05 and 0.05.
        (SHARES, "TailFree(0.6)", [0]),
        (SHARES, "TailFree(0.8)", [0, 1]),
        (SHARES, "TailFree(0.8, min_keep=3)", [0, 1, 2, 3, 4]),
        ([0] * 12, "TailFree(0.55)", [0, 1, 2, 3, 4]),
        ([1, 0], "TailFree(0.1)", [0, 1]),
        (SHARES, "XTC(0.15)", [2, 3, 4]),
        (SHARES, "XTC(0.3)", [0, 1, 2, 3, 4]),
        (SHARES, "XTC(0.15, exempt=[1])", [1, 2, 3, 4]),
        (SHARES, "XTC(0.15, min_keep=4)", [0, 1, 2, 3, 4]),
        ([0] * 4, "XTC(0.25)", [3]),
        ([0] * 4, "XTC(0.25, strict=True)", [0, 1, 2, 3]),
        ([0] * 4, "XTC(0.25, ties='keep')", [0, 1, 2, 3]),
        ([2, 2, 1, 1, -3], "XTC(0.1, ties='keep', min_keep=3, exempt=[1])", [1, 2, 3, 4]),
        ([2, 2, 1, 1, -3], "XTC(0.1, ties='keep', min_keep=4)", [0, 1, 2, 3, 4]),
        ([1 - 2**-24, 1], "Smoothing(0.001, 3) | Greedy()", [1]),  # The gap becomes 2e-25.
        (SHARES, "Mirostat(1.2)", [0, 1, 2]),  # 2**-2.4 = 0.19
        ([0] * 8, "Mirostat(1)", [0]),
        # With s = 2 and V = 50, k = (2**6 / 0.98) ** 0.5 = 8.08.
        (-2 * np.log(np.arange(1, 51)), "Mirostat(3, version=1)", list(range(8))),
        ([0] * 200, "Mirostat(40, version=1)", list(range(200))),
        ([3, 2, -INF, 1], "Mirostat(9, version=1)", [0, 1, 3]),
        (SHARES, "Ban([0, 3])", [1, 2, 4]),
        (SHARES, "Allow([4, 1])", [1, 4]),
        (SHARES, "TopK(2) | LogitBias({4: 100})", [0, 1]),
        (SHARES, "TopK(2) | LogitBias({0: -100}) | TopK(3)", [0, 1]),
    ],
)
def test_kept_tokens(run, logits, chain, kept):
    assert np.flatnonzero(run(logits, chain) > -INF).tolist() == kept


@pytest.mark.sampled(7, backend="gpu")
@pytest.mark.parametrize(
    ("chain", "prompt", "generated", "expected"),
    [
        ("Temperature(2)", [], [], [1, -1, 0.5, 0]),
        ("RepetitionPenalty(2)", [0, 0], [1, 3], [1, -4, 1, 0]),
        ("RepetitionPenalty(2, window=2)", [0, 2], [1], [2, -4, 0.5, 0]),
        ("RepetitionPenalty(2, window=0)", [0], [1], [2, -2, 1, 0]),
        ("RepetitionPenalty(2, history='generated')", [0], [2], [2, -2, 0.5, 0]),
        ("RepetitionPenalty(2, exempt=[0])", [0, 2], [], [2, -2, 0.5, 0]),
        ("RepetitionPenalty(3, slope=0.5)", [0, 1], [2], [1, -6, 1 / 3, 0]),
        ("RepetitionPenalty(3, 4, slope=0.5)", [2, 0, 1], [3, 0], [2 / 3, -4, 1, 0]),
        # The window is not full, but its newer half is still three tokens.
        ("RepetitionPenalty(3, 5, slope=0.5, exempt=[2])", [1, 0], [2, 3], [2 / 3, -4, 1, 0]),
        ("RepetitionPenalty(3, 1, decay=2)", [2, 1, 0], [0], [2 / 3, -4, 1, 0]),
        ("RepetitionPenalty(3, 0, decay=4)", [2, 1], [3, 0], [2 / 3, -4, 2 / 3, 0]),
        ("Smoothing(0.5)", [], [], [2, -6, 1.5, 0]),
        ("Smoothing(0, 5)", [], [], [2, -2, 1, 0]),
        ("Temperature(2) | Smoothing(1, 2)", [], [], [1, -5, 0.8125, 0]),
        ("Smoothing(0.25, 5)", [], [], [2, -26, 1.75, -1]),
        ("Temperature(4) | Smoothing(1, 9)", [], [], [0.5, -0.5, 0.625, 0.75]),
        ("Ban([3]) | Smoothing(1, 0)", [], [], [2, 10, 1, -INF]),
        ("LogitBias({0: -3}) | RepetitionPenalty(2)", [0], [], [-2, -2, 1, 0]),
        ("Temperature(2) | FrequencyPenalty(0.5)", [2], [0, 0, 1], [0, -1.5, 0.5, 0]),
        ("FrequencyPenalty(1, history='all', window=2)", [2, 2], [0], [1, -2, 0, 0]),
        ("PresencePenalty(-1)", [2], [0, 0], [3, -2, 1, 0]),
        ("TopK(2) | PresencePenalty(9)", [], [0, 1], [-7, -INF, 1, -INF]),
        ("LogitBias({3: 1, (1, 2, 3): 2, (0, 3): 9})", [1], [2], [2, -2, 1, 3]),
        ("LogitBias({(1, 2, 3): 2})", [], [2], [2, -2, 1, 0]),
        ("Ban([0], until=2)", [1, 1], [1], [-INF, -2, 1, 0]),
        ("Ban([0], until=2)", [], [1, 1], [2, -2, 1, 0]),
        ("Ban([0], until=3, count_prompt=True)", [1, 1], [1], [2, -2, 1, 0]),
        ("Ban([(1, 0)], history='generated')", [1], [], [2, -2, 1, 0]),
        ("Ban([(1, 0), (2, 3)])", [1], [], [-INF, -2, 1, 0]),
        ("NoRepeatNGram(1)", [1], [3], [2, -INF, 1, -INF]),
        ("NoRepeatNGram(3)", [0, 1, 2, 3, 1], [3, 0, 1], [2, -2, -INF, 0]),
        ("DRY(1, 2)", [0, 1, 2, 3], [0, 1, 2], [2, -2, 1, -2]),
        ("DRY(1, 2, allowed_length=4)", [0, 1, 2, 3], [0, 1, 2], [2, -2, 1, 0]),
        ("DRY(1, 2, window=6)", [0, 1, 2, 3], [0, 1, 2], [2, -2, 1, -1]),
        ("DRY(1, 2, breakers=[0])", [0, 1, 2, 3], [0, 1, 2], [2, -2, 1, -1]),
        ("DRY(1, 2, breakers=[3])", [0, 1, 2, 3], [0, 1, 2], [2, -2, 1, 0]),
        ("DRY(1, 2, 1, breakers=[0, (0, 1)])", [0, 1, 2, 3], [0, 1, 2], [2, -2, 1, -1]),
        ("DRY(1, 2, breakers=[(2, 3, 1)])", [0, 1, 2, 3], [0, 1, 2], [2, -2, 1, -2]),
        ("DRY(1, 2)", [], [0, 0, 0, 0], [0, -2, 1, 0]),
    ],
)
def test_edited_logits(run, chain, prompt, generated, expected):
    found = run([2, -2, 1, 0], chain, prompt=prompt, generated=generated)
    assert found == pytest.approx(expected - np.logaddexp.reduce(expected), abs=1e-6)


def test_dynamic_temperature(run):
    temperature = 0.5 + (1.4150 / math.log(5)) ** 2
    expected = run(SHARES, ls.Temperature(temperature))
    found = run([*SHARES, -INF], ls.DynamicTemperature(0.5, 1.5, 2))
    assert found[:5] == pytest.approx(expected, abs=1e-4)


def test_xtc_can_keep_the_ties_of_its_last_choice(run):
    found = run(np.log([0.55, 0.2, 0.2, 0.05]), "XTC(0.1, ties='keep')")
    assert np.exp(found) == pytest.approx([0, 4 / 9, 4 / 9, 1 / 9], abs=1e-6)


def test_adaptive_p_aims_past_its_average(run):
    # The aim is 2 * 0.5 - 0.8 = 0.2, so u is 2 and 0: the logits are 5 - 40 / 3 and 5.
    found = run(np.log([0.8, 0.2]), ls.AdaptiveP(0.5), state=(0.8,))
    assert found[1] - found[0] == pytest.approx(40 / 3, abs=1e-5)


def test_feedback_learns_from_its_own_position_in_the_chain(backend):
    chain = "TopK(3) | Mirostat(1, eta=0.5) | Ban([0]) | AdaptiveP(0.4, decay=0.75) | Greedy()"
    result = ls.draw(SHARES, chain, backend=backend)
    assert result.token == 1
    assert result.state == pytest.approx((2 - 0.5 * (-math.log2(0.25 / 0.65) - 1), 0.3 + 0.25))


def test_guidance(run):
    found = run(np.log([0.5, 0.25, 0.25]), "Guidance(2)", negative=[0.0, 0.0, -INF])
    weights = np.array([0.5, 0.125, 0.25])  # p * p / q, and p where there is no q.
    assert np.exp(found) == pytest.approx(weights / weights.sum(), abs=1e-6)


@pytest.mark.sampled(0, backend="gpu")
def test_xtc_below_certainty_is_a_mixture(backend):
    expected = 0.75 * np.exp(SHARES) + 0.25 * np.array([0, 0, 4, 2, 1]) / 7
    assert ls.probs(SHARES, "XTC(0.15, 0.25)", backend=backend) == pytest.approx(expected)
    for seed in range(12):
        result = ls.draw(SHARES, "XTC(0.15, 0.25)", seed=seed, top=2, backend=backend)
        assert math.exp(result.logprob) == pytest.approx(expected[result.token])
        assert result.top_tokens.tolist() == [0, 2]


@pytest.mark.parametrize(
    ("logits", "dtype", "chain", "expected"),
    [
        ([1, 2, 2], "f4", "Temperature(1e-30)", [0, 0.5, 0.5]),
        ([1, 2, -INF], "f4", "Temperature(1e30)", [0.5, 0.5, 0]),
        ([1, 2, 3], "f4", "Temperature(1e-300) | Temperature(1e-300)", [0, 0, 1]),
        ([0, 1, 2], "f4", "Temperature(1e30) | Typical(0.3)", [0, 1, 0]),
        ([3e38, -3e38], "f4", "Temperature(1e300)", [0.5, 0.5]),
        ([3e38, -3e38], "f4", "Temperature(0.5) | Typical(0.9)", [1, 0]),
        ([1e308, 9e307, -1e308], "f8", "Temperature(1e-30)", [1, 0, 0]),
        ([1e308, 9e307], "f8", " | ".join(["Temperature(0.001)"] * 5), [1, 0]),
        ([1.797e308, 1.7968e308], "f8", f"Temperature(0.2) | {FROZEN} | Temperature(1e-6)", [1, 0]),
        ([-1.797e308, -1.7968e308], "f8", f"{FROZEN} | {FROZEN} | {FROZEN}", [0, 1]),
        ([1.797e308, 1.7968e308], "f8", "LogitBias({0: 1}) | Temperature(1.0001)", [1, 0]),
        ([0, -2e300, -1e300], "f8", f"{FROZEN} | {FROZEN} | {FROZEN} | Ban([0])", [0, 0, 1]),
        ([-1e308, -9e307], "f8", "Temperature(0.1) | TopP(0.9)", [0, 1]),
        ([-3, -2], "f4", "RepetitionPenalty(1e308)", [0, 1]),
        ([2, 3], "f4", "RepetitionPenalty(1e-308)", [0, 1]),
        ([-3, -2], "f4", "RepetitionPenalty(2, 4, slope=1e308)", [0, 1]),
        ([-3, -4], "f4", f"RepetitionPenalty(1e308, {2**63 - 1}, decay={2**63 - 1})", [1, 0]),
        ([3e38, 3e38, -3e38, -INF], "f4", "Smoothing(0.3, 2)", [0.5, 0.5, 0, 0]),
        ([0, -2e300, -1e300], "f8", "Smoothing(0.3) | Ban([0])", [0, 0, 1]),
        ([1e308, -1e308, 0], "f8", "Smoothing(1e300, 0.5)", [0, 1, 0]),
        ([9, 0], "f4", "FrequencyPenalty(1e308)", [0, 1]),
        ([1e308, 9e307], "f8", "LogitBias({0: 1e308, 1: 1e308})", [1, 0]),
        ([1e308, 0, -1e308], "f8", "TopNSigma(1.5) | Temperature(1e308)", [0.731059, 0.268941, 0]),
    ],
)
def test_extremes_give_the_limit(logits, dtype, chain, expected, backend):
    found = ls.probs(np.array(logits, dtype), chain, generated=[0, 0, 0, 1, 1], backend=backend)
    assert found == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: ls.TopP(1.5), ValueError, r"TopP: p must be a number in \[0, 1\], not 1.5"),
        (lambda: ls.TopP(math.nan), ValueError, "p must.*nan"),
        (lambda: ls.TopP("0.9"), TypeError, "p must.*'0.9'"),
        (lambda: ls.TopP(0.9, ties="all"), ValueError, "ties must be 'split' or 'keep'"),
        (lambda: ls.TopP(0.9, strict=1), TypeError, "strict"),
        (lambda: ls.TopK(0), ValueError, "k must be an integer >= 1, not 0"),
        (lambda: ls.TopK(2.0), TypeError, "k must"),
        (lambda: ls.TopK(True), TypeError, "k must"),
        (lambda: ls.Temperature(-1), ValueError, "t must be a finite number >= 0, not -1"),
        (lambda: ls.Temperature(INF), ValueError, "t must"),
        (lambda: ls.Temperature(10**400), ValueError, "t must"),
        (lambda: ls.DynamicTemperature(2, 1), ValueError, "high must be at least low"),
        (lambda: ls.RepetitionPenalty(0), ValueError, "r must be a finite number > 0"),
        (lambda: ls.RepetitionPenalty(2, decay=8), ValueError, "needs one: give window"),
        (lambda: ls.RepetitionPenalty(2, 8, slope=0.5, decay=8), ValueError, "give only one"),
        (lambda: ls.RepetitionPenalty(0.5, slope=2), ValueError, "above 0, not 0"),
        (lambda: ls.Smoothing(-1), ValueError, "factor must be a finite number >= 0"),
        (lambda: ls.Smoothing(1, math.nan), ValueError, "curve must.*nan"),
        (lambda: ls.Mirostat(5, version=3), ValueError, r"version.*\[1, 2\]"),
        (lambda: ls.LogitBias({1: INF}), ValueError, "bias must.*inf"),
        (lambda: ls.LogitBias({-1: 1}), ValueError, "bias must.*-1"),
        (lambda: ls.LogitBias({"7": 1}), TypeError, "bias must.*'7'"),
        (lambda: ls.Ban("word"), TypeError, "ids must be a list"),
        (lambda: ls.Ban([1.5]), TypeError, "ids must.*1.5"),
        (lambda: ls.Allow([]), ValueError, "non-empty"),
        (lambda: ls.Chain([ls.XTC(0.1)] * 5), ValueError, "at most 4 XTC"),
        (lambda: ls.Chain([ls.Greedy()] * 257), ValueError, "at most 256 stages"),
        (lambda: ls.Chain([ls.Greedy]), TypeError, "made of stages"),
    ],
)
def test_bad_parameters(make, error, words):
    with pytest.raises(error, match=words):
        make()


@pytest.mark.parametrize("text", ["RepetitionPenalty(1.1)", "XTC(0.1)"])
def test_a_later_option_at_its_default_is_in_neither_text_nor_pickle(text):
    stage = ls.parse(text)[0]
    assert str(stage) == text
    assert not any(name in pickle.dumps(stage) for name in (b"slope", b"decay", b"ties"))


def test_stages_are_frozen_values():
    biases = {2: 1.0, 1: np.float32(-1)}
    stage = ls.LogitBias(biases)
    biases[3] = 5.0
    assert {stage, ls.LogitBias({(1,): -1, 2: 1})} == {stage}
    assert ls.Ban(np.array([3, 1, 3])) == ls.Ban({1, 3})
    assert ls.TopP(0.5) != ls.MinP(0.5)
    with pytest.raises(dataclasses.FrozenInstanceError):
        stage.bias = {}
