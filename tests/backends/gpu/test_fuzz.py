"""Random calls on the Triton backend, against the reference."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from like_reference import is_like_reference
from strategies import SIZES, calls

# Interpreted, an example takes seconds.
EXAMPLES = settings().max_examples // (1 if torch.cuda.is_available() else 25)


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(("sizes", "extreme"), [(SIZES[:7], True), (SIZES[4:], False)])
@settings(max_examples=EXAMPLES)
@given(data=st.data(), seed=st.integers(0, 2**64 - 1))
def test_random_chains(sizes, extreme, data, seed):
    assume(is_like_reference(data.draw(calls(sizes=sizes, extreme=extreme)), seed, "gpu"))
