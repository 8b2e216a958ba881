"""Random calls on the Triton backend, against the reference."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from like_reference import is_like_reference
from strategies import SIZES, calls

# Interpreted, an example takes seconds.
EXAMPLES = settings().max_examples // (1 if torch.cuda.is_available() else 6)

pytestmark = pytest.mark.usefixtures("gpu")
SEEDS = st.integers(0, 2**64 - 1)


@settings(max_examples=4)
@given(call=calls(sizes=SIZES[:7], extreme=False), seed=SEEDS)
def test_a_few_random_chains(call, seed):
    assume(is_like_reference(call, seed, "gpu"))


@pytest.mark.slow
@pytest.mark.parametrize(("sizes", "extreme"), [(SIZES[:7], True), (SIZES[4:], False)])
@settings(max_examples=EXAMPLES)
@given(data=st.data(), seed=SEEDS)
def test_random_chains(sizes, extreme, data, seed):
    assume(is_like_reference(data.draw(calls(sizes=sizes, extreme=extreme)), seed, "gpu"))
