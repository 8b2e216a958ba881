import numpy as np
import pytest
import torch
from files import read_cases

from logitsieve.classic import Candidate, distribution, sample_with_seed, typical_top_k_filtering

ORIGINALS = read_cases("originals")
EXAMPLE = {"the": 4, "a": 3, "our": 2, "this": 1, "one": 0}
ROW = np.array([4.0, 3.0, 2.0, 1.0, 0.0])


def kept(logits, **options):
    return np.flatnonzero(np.asarray(typical_top_k_filtering(logits, **options)) > -1e11).tolist()


@pytest.mark.parametrize("case", [case for case in ORIGINALS if case["call"] == "distribution"])
def test_distribution_matches_the_original(case):
    options = {name: case[name] for name in ("temperature", "k", "p")}
    ranked = distribution(case["candidates"], case["strategy"], **options)
    assert ranked == [(t, pytest.approx(p, abs=1e-12), r) for t, p, r in case["ranked"]]
    assert sample_with_seed(ranked, case["seed"]) == case["token"]


@pytest.mark.parametrize("case", [case for case in ORIGINALS if case["call"] != "distribution"])
def test_typical_matches_the_original(case):
    options = {name: case[name] for name in ("top_k", "top_p", "min_tokens_to_keep")}
    assert kept(torch.tensor([case["logits"]]), **options) == case["kept"]


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [("greedy", [1, 0, 0]), ("top-k", [0.6652, 0.2447, 0.09]), ("top-p", [0.7311, 0.2689, 0])],
)
def test_the_teaching_example(strategy, expected):
    ranked = distribution(EXAMPLE, strategy, k=3, p=0.8)
    assert [c.probability for c in ranked] == pytest.approx([*expected, 0, 0], abs=5e-5)


@pytest.mark.parametrize(
    "bad", [{"temperature": 0}, {"temperature": np.inf}, {"k": 0}, {"k": 1.5}, {"p": 0}, {"p": 1.1}]
)
def test_every_option_is_checked_whatever_the_strategy(bad):
    with pytest.raises((ValueError, TypeError), match=f"^{next(iter(bad))} must"):
        distribution([], "greedy", **bad)


def test_other_mistakes():
    assert distribution([], "top-p") == []
    with pytest.raises(ValueError, match="strategy"):
        distribution(EXAMPLE, "beam")
    with pytest.raises(ValueError, match="logit of 'a'"):
        distribution({"a": -np.inf}, "greedy")
    with pytest.raises(ValueError, match="mass"):
        sample_with_seed([Candidate("a", 0.0, False)], 1)
    with pytest.raises(ValueError, match="seed"):
        sample_with_seed(distribution(EXAMPLE, "greedy"), 2**32)


def test_the_largest_number_never_picks_a_removed_token():
    seed = (2**32 - 1 - 1013904223) * pow(1664525, -1, 2**32) % 2**32
    assert sample_with_seed(distribution(EXAMPLE, "top-k", k=3), seed) == "our"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"top_p": 0.2}, [1]),
        ({"top_k": 1}, [1]),
        ({"top_p": 0.9}, [0, 1, 2]),
        ({"top_p": 0.2, "min_tokens_to_keep": 3}, [0, 1, 2]),
        ({"top_k": 2}, [0, 1]),
        ({"top_k": 2, "top_p": 0.9}, [0, 1]),
    ],
)
def test_the_typical_example(options, expected):
    assert kept(ROW, **options) == expected


def test_ties_stay_at_top_k_and_split_at_top_p():
    assert kept(np.zeros(4), top_k=1) == [0, 1, 2, 3]
    assert kept(np.zeros(4), top_k=1, top_p=0.5) == [0, 1, 2]


def test_temperature_is_applied_first():
    result = typical_top_k_filtering(ROW, top_p=0.2, temperature=0.25)
    assert result.tolist() == [16.0, *[-1e12] * 4]


@pytest.mark.parametrize("options", [{}, {"top_k": 3000}, {"top_k": 9999}, {"top_p": 1.0}])
def test_nothing_is_dropped_by_the_defaults_or_a_large_k(options):
    logits = np.random.default_rng(0).normal(size=3000).astype(np.float32) * 9
    assert np.array_equal(typical_top_k_filtering(logits, **options), logits)


def test_masked_logits_spoil_neither_their_row_nor_others():
    logits = np.array([[*ROW, -np.inf], [-np.inf] * 6, [-np.inf, *ROW]])
    assert kept(logits, top_k=2) == [0, 1, 13, 14]


@pytest.mark.parametrize("shape", [(5,), (2, 5), (2, 3, 5)])
def test_every_row_of_any_shape_is_filtered(shape):
    result = typical_top_k_filtering(np.broadcast_to(ROW, shape), top_k=1, filter_value=-7)
    assert np.array_equal(result, np.broadcast_to([-7, 3, -7, -7, -7], shape))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_input_is_left_alone_and_its_kind_is_kept(dtype):
    logits = torch.tensor(ROW).to(dtype)
    result = typical_top_k_filtering(logits, top_k=1)
    assert (result.dtype, result.device, result[1]) == (dtype, logits.device, 3)
    assert result[0] == (-np.inf if dtype == torch.float16 else torch.tensor(-1e12, dtype=dtype))
    assert logits.tolist() == ROW.tolist()
