"""Kept sets, where the chain has a user's own truncation stage."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
from custom_stages import NotAgain

import logitsieve as ls


@dataclass(frozen=True)
class Within(ls.Stage):
    gap: float

    def apply(self, logits, context):
        return np.where(logits >= logits.max() - self.gap, logits, -np.inf)


class OwnXTC(ls.XTC):
    pass


@pytest.mark.parametrize("entropy", [False, True])
@pytest.mark.parametrize("token", [0, 1])
@pytest.mark.parametrize("kept", [[0, 1], [1], None])
@pytest.mark.parametrize(
    "chain",
    [Within(2.0), ls.Temperature(0.9) | Within(2.0) | ls.TopK(2), NotAgain(), OwnXTC(0.1, 0.5)],
    ids=str,
)
def test_a_cut_of_ones_own_may_not_remove_a_kept_token(chain, kept, token, entropy):
    last = [-0.01, 2, -5] if isinstance(chain, OwnXTC) else [2, -0.01, -5]
    given = {"kept": [[None, kept]], "prompt": [1], "entropy": entropy}
    with pytest.raises(ValueError, match=r"position 1: (Within|NotAgain|OwnXTC) removes token 1,"):
        ls.score([[last, last]], [[-1, token]], chain, **given)


@pytest.mark.parametrize("later", ["", "DynamicTemperature(0.5, 2)", "AdaptiveP(0.3)", "TopK(1)"])
@pytest.mark.parametrize("third", [-5, 0.01])
def test_a_cut_of_ones_own_may_remove_other_tokens_or_spare_them(third, later):
    found = ls.score([[2, 1, third]], [1], Within(2.0) | ls.parse(later), kept=[[0, 1]])
    expected = ls.logprobs([2, 1, -math.inf], later.replace("TopK(1)", ""))[1]
    assert found.logprob == pytest.approx(expected)


def test_a_token_that_the_mask_removed_is_not_blamed_on_a_stage():
    found = ls.score([[2, 1, 1]], [1], Within(2.0), kept=[None], mask=[True, False, True])
    assert found.logprob == -math.inf
