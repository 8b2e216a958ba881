import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from logitsieve.comparing import measures
from logitsieve.comparing.measures import Text, score


def values(*texts):
    return score([Text(list(tokens), 0.0) for tokens in texts]).values


def test_perplexity_is_pooled_over_tokens():
    texts = [Text([1], math.log(1 / 2)), Text([1, 2, 3], 3 * math.log(1 / 32))]
    assert score(texts).values["perplexity"] == pytest.approx(16)  # 16 bits in 4 tokens.


@pytest.mark.parametrize(
    ("gap", "windows"), [(16, 3), (17, 2), (32, 2), (33, 1), (128, 1), (129, 0)]
)
def test_rep_counts_a_token_once_for_each_window_that_holds_it(gap, windows):
    assert values([*range(gap), 0])["rep"] == pytest.approx(windows / 3 / (gap + 1))


@given(st.lists(st.integers(0, 40), min_size=1, max_size=200))
def test_rep_is_its_definition(tokens):
    seen = [t in tokens[max(n - w, 0) : n] for w in (16, 32, 128) for n, t in enumerate(tokens)]
    assert measures.repeats(tokens) / len(tokens) == pytest.approx(np.mean(seen))


def test_distinct_n_grams():
    found, shares = values([1, 2, 1, 2, 1, 3]), [3 / 6, 3 / 5, 3 / 4, 3 / 3]
    assert [found[f"distinct_{n}"] for n in (1, 2, 3, 4)] == pytest.approx(shares)
    assert found["distinct"] == pytest.approx(np.mean(shares))


def test_zipf_on_exact_power_laws():
    assert values(np.repeat([9, 5, 7, 1], [12, 6, 4, 3]))["zipf"] == pytest.approx(1)
    assert values([8] * 36, [3] * 9 + [5] * 4)["zipf"] == pytest.approx(2)


def test_zipf_sees_only_the_top_5000():
    counts = np.concatenate([1e9 * np.arange(1, 5001) ** -1.5, np.ones(3000)])
    assert measures.zipf_exponent(counts[::-1]) == pytest.approx(1.5)


def test_loops():
    looping = [[9, 1, 2, 1, 2, 1, 2], [1, 2, 3] * 3 + [1], [4] * 6]
    others = [[1, 2, 1, 2], [1, 2] * 5 + [3], [4] * 5, []]
    assert [measures.ends_in_loop(text) for text in looping + others] == [True] * 3 + [False] * 4
    assert values(*looping, *others)["loops"] == pytest.approx(3 / 7)


def test_an_interval_is_as_wide_as_theory_says():
    texts = [Text([1, 2] * 3 if n % 2 else [1, 2, 3], -1.0) for n in range(100)]
    found = score(texts)
    assert found.intervals["loops"] == pytest.approx([0.5 - 0.098, 0.5 + 0.098], abs=0.015)
    assert all(low <= found.values[name] <= high for name, (low, high) in found.intervals.items())


def test_texts_that_end_at_once_still_give_numbers():
    assert all(map(math.isfinite, values([], []).values()))
