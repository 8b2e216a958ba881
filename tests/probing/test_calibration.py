"""A sample of the cases behind the published rates, which benchmarks/probing.py runs in full."""

import pytest

from benchmarks.probing import FIRST, measure


def test_a_few_cases_have_no_mistake():
    own, other = measure(range(FIRST, FIRST + 4))
    assert own.mistakes + other.mistakes == []
    assert own.share("unknown") < 0.2


@pytest.mark.slow
def test_the_rates_hold():
    own, other = measure(range(FIRST, FIRST + 100))
    assert max(own.share("wrong"), other.share("wrong")) <= 0.01
    assert own.share("unknown") <= 0.15
    assert own.coverage() >= 0.95
    assert own.median_width("min_p") < 0.03
    assert own.median_width("temperature") < 0.4
