"""What an engine that draws for itself is given, and the state after its token."""

from collections import Counter

import numpy as np
import pytest
import torch

import logitsieve as ls
from logitsieve.adapters._engine_draw import Row, states_after, write_logprobs
from logitsieve.plan import plan_for

LOGITS = torch.tensor([1.0, 0.8, 0.5, -1.0])
NO_IDS = np.zeros(0, np.int64)


def row_for(chain, seed=0, returns_mask=False):
    plan = plan_for(chain)
    return Row(plan, seed, 0, NO_IDS, NO_IDS, plan.initial_state, returns_mask)


@pytest.mark.parametrize("returns_mask", [False, True])
def test_token_and_state_have_the_joint_distribution_of_draws(returns_mask):
    chain, count = "XTC(probability=0.3, threshold=0.2) | Mirostat(9, eta=1)", 1500
    rows = [row_for(chain, seed, returns_mask) for seed in range(count)]
    logits = LOGITS.repeat(count, 1)
    expected = ls.draw(logits, chain, seed=7)
    assert all(write_logprobs(logits, rows))
    random = torch.Generator().manual_seed(0)
    tokens = torch.multinomial(logits.exp(), 1, generator=random)[:, 0].tolist()

    def counts(tokens, states):
        return Counter((token, round(mu, 3)) for token, (mu,) in zip(tokens, states, strict=True))

    ours = counts(tokens, states_after(rows, tokens))
    theirs = counts(expected.token.tolist(), expected.state)
    assert set(ours) == set(theirs)
    assert all(abs(ours[key] - n) < 4 * (ours[key] + n) ** 0.5 for key, n in theirs.items())


def test_an_invalid_row_is_left_as_it_was():
    chains = ["TopK(2)", "Mirostat(3) | Allow([1]) | Ban([1])", "Mirostat(3)"]
    logits, rows = LOGITS.repeat(3, 1), [row_for(chain) for chain in chains]
    assert write_logprobs(logits, rows) == [True, False, True]
    expected = [ls.logprobs(LOGITS, chains[0]), LOGITS, ls.logprobs(LOGITS, chains[2])]
    assert torch.equal(logits, torch.stack(expected))
    sampler = ls.Sampler(chains[2])
    sampler.accept(1, LOGITS)
    assert states_after(rows, [1, 1, 1]) == [(), rows[1].state, sampler.state]


@pytest.mark.parametrize("draft", [-1, 3, 4])
def test_a_draft_that_cannot_be_drawn_does_not_move_the_state(draft):
    row = row_for("TopK(2) | XTC(probability=0.5, threshold=0.1) | Mirostat(3)")
    write_logprobs(LOGITS[None].clone(), [row])
    assert states_after([row], [draft]) == [row.state]
