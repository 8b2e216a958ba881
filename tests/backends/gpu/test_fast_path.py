"""The chains that servers get most take the fast path, and it gives the reference's draws."""

import numpy as np
import pytest
import torch

import logitsieve as ls
from benchmarks.stored import stored_rows

NUCLEUS = "Temperature(0.8) | TopP(0.95)"
FAST_PATH_CHAINS = [
    "Greedy()",
    "Temperature(0.8)",
    NUCLEUS,
    "Temperature(1.6) | TopP(0.9)",
    "TopK(40) | TopP(0.95) | MinP(0.05) | Temperature(0.8)",
    f"{NUCLEUS} | TopK(40)",
    "MinP(0.001) | TopP(0.8, ties='keep') | TopK(9, ties='keep') | Temperature(1.3)",
    f"LogitBias({{5: 9.0, 260: -100.0, (30, 281): 8.0}}) | Ban([198]) | {NUCLEUS}",
    f"RepetitionPenalty(1.3) | FrequencyPenalty(0.2) | PresencePenalty(0.4) | {NUCLEUS}",
    "Temperature(0.7) | RepetitionPenalty(1.5, window=3) | TopK(5)",
    "RepetitionPenalty(3) | Greedy()",
    "Temperature(0.8) | Typical(0.95)",
    "FrequencyPenalty(1) | Typical(0.4)",
]
HISTORY = {"prompt": [1, 28, 260, 30, 314, 325], "generated": [260, 198, 284, 260, 30]}


@pytest.fixture
def alone(gpu, monkeypatch):
    """Without the general kernel, a row that the fast path leaves gets a negative token."""
    from logitsieve.backends.gpu import launch

    monkeypatch.setattr(launch, "_run_programs", lambda *_: None)


def assert_draws_agree(logits, chain, device, top=0, **given):
    given |= {"seed": 11, "on_invalid": "flag"}
    expected = ls.draw(logits, chain, top=top, backend="reference", **given)
    found = ls.draw(logits.to(device), chain, top=top, backend="gpu", **given)
    assert found.token.tolist() == expected.token.tolist()
    assert ls.sample(logits.to(device), chain, backend="gpu", **given).equal(found.token)
    for name in ("logprob", "raw_logprob", *["top_tokens", "top_logprobs"] * bool(top)):
        ours, right = getattr(found, name).cpu(), getattr(expected, name)
        torch.testing.assert_close(ours, right, atol=1e-4, rtol=0)


@pytest.mark.sampled(5)
@pytest.mark.usefixtures("alone")
@pytest.mark.parametrize(("index", "chain"), list(enumerate(FAST_PATH_CHAINS)))
def test_it_serves_common_chains_alone(index, chain, gpu, full_size):
    rows = stored_rows() if full_size else stored_rows()[7::8, :5000]
    logits = torch.tensor(rows).to([torch.bfloat16, torch.float32, torch.float16][index % 3])
    mask = np.random.default_rng(index).random(rows.shape) < 0.9 if index % 2 else None
    top = 0 if "Typical" in chain else 4
    assert_draws_agree(logits, chain, gpu, top, mask=mask, **HISTORY)


@pytest.mark.usefixtures("alone")
def test_it_verifies_drafts_alone(gpu):
    logits, chain = torch.tensor(stored_rows()[:3, :1000]), FAST_PATH_CHAINS[8]
    expected = ls.verify(logits, [260, 198], chain, seed=3, backend="reference", **HISTORY)
    found = ls.verify(
        logits.to(gpu), [260, 198], chain, seed=3, backend="gpu", on_invalid="flag", **HISTORY
    )
    assert found.tokens.tolist() == expected.tokens.tolist()


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("chain", "top"),
    [
        ("TopK(2000) | TopP(0.9)", 0),
        ("TopK(3, ties='keep')", 0),
        ("TopP(0.6)", 0),
        ("Temperature(2)", 70),
        ("Typical(0.5)", 2),
        ("LogitBias({5: 1e35, 6: 1e35}) | TopP(0.9)", 0),
    ],
)
def test_a_row_that_it_leaves_is_taken_up(chain, top, gpu):
    ties = np.random.default_rng(0).integers(0, 2, (1, 2600)).astype(np.float32)
    assert_draws_agree(torch.tensor(ties), chain, gpu, top)
