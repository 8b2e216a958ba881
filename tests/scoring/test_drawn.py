"""`score(seed=).drawn`, against a sampler that is made to follow the same text."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import logitsieve as ls

LOGITS = np.random.default_rng(0).normal(0, 2, (3, 12, 30)).astype(np.float32)
CHAINS = [
    "Temperature(0.8) | TopP(0.9)",
    "RepetitionPenalty(1.5) | Mirostat(3)",
    "XTC(0.1, 0.5) | Mirostat(3, eta=1)",
    ls.Between(2, 3, ls.TopK(9), ls.Temperature(2), budget=3),
]


@pytest.mark.parametrize(
    "streams", [{"seed": 7}, {"seed": [7, 8, 7]}, {"seed": 7, "lane": [4, 0, 4]}]
)
@pytest.mark.parametrize("chain", CHAINS, ids=str)
def test_a_seed_draws_its_own_text(chain, streams):
    sampler = ls.Sampler(chain, prompt=[2], **streams)
    draws = [sampler.draw(LOGITS[:, t], kept=True) for t in range(12)]
    tokens, given = np.array(sampler.generated), {"prompt": [2], **streams}
    for kept in (None, [[one.kept[row] for one in draws] for row in range(3)]):
        assert np.array_equal(ls.score(LOGITS, tokens, chain, kept=kept, **given).drawn, tokens)
    rest = ls.score(
        LOGITS[:, 5:], tokens[:, 5:], chain, generated=tokens[:, :5], state=draws[4].state, **given
    )
    assert np.array_equal(rest.drawn, tokens[:, 5:])
    assert (ls.score(LOGITS, tokens, chain, **given | {"seed": 9}).drawn != tokens).mean() > 0.3


@pytest.mark.parametrize("chain", CHAINS, ids=str)
def test_each_position_sees_the_given_tokens_and_padding_takes_no_step(chain):
    tokens = LOGITS[0].argsort()[:, -2].copy()
    tokens[[0, 4, 11]] = -100
    sampler, expected = ls.Sampler(chain, seed=7, lane=2), np.full(12, -1)
    for t in np.flatnonzero(tokens >= 0):
        expected[t] = sampler.copy()(LOGITS[0, t])
        sampler.accept(tokens[t], LOGITS[0, t])
    assert np.array_equal(ls.score(LOGITS[0], tokens, chain, seed=7, lane=2).drawn, expected)


def test_on_every_backend(backend):
    logits, chain = torch.from_numpy(LOGITS[:2, :2]), CHAINS[0]
    tokens = torch.stack([ls.sample(logits[:, t], chain, seed=7, step=t) for t in range(2)], 1)
    given = {"seed": 7, "raw": False, "entropy": False, "backend": backend}
    found = ls.score(logits.requires_grad_(), tokens, chain, **given).drawn
    assert (found.dtype, found.tolist()) == (torch.int64, tokens.tolist())


def test_there_is_none_without_a_seed_or_a_token_to_draw():
    assert ls.score(LOGITS[0, :1], [0], "").drawn is None
    assert ls.score(LOGITS[0, :2], [0, 0], "", kept=[[], [4]], seed=1).drawn.tolist() == [-1, 4]
    with pytest.raises(ValueError, match="needs seed"):
        ls.score(LOGITS[0, :1], [0], "", lane=1)


def test_a_result_that_was_pickled_without_it_opens():
    path = Path(__file__).parents[1] / "release" / "v2" / "values.pickle"
    (old,) = pickle.loads(path.read_bytes())["scores"]
    assert old.drawn is None
    assert repr(old).endswith("drawn=None)")
