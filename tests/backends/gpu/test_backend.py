"""The kernels' tokens are the reference's, on real rows and on hard ones."""

import dataclasses

import numpy as np
import pytest
import torch
from like_reference import is_like_reference

import logitsieve as ls
from benchmarks.stored import stored_rows
from logitsieve import stream
from logitsieve.stages.base import STAGES

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
COMMON = [
    "Temperature(0.8)",
    "Temperature(0.8) | TopP(0.95)",
    "TopP(0.5, ties='keep') | Temperature(1.5)",
    "TopK(40) | TopP(0.95) | MinP(0.05) | Temperature(0.8)",
    "Temperature(2) | TopK(30, ties='keep') | TopP(0.7, strict=True)",
    "Temperature(1.5) | MinP(0.02) | TopP(0.9)",
    "RepetitionPenalty(1.3) | FrequencyPenalty(0.2) | Temperature(0.8) | TopP(0.9)",
    "Typical(0.9)",
    "Temperature(2.5) | TopK(3000) | TopP(0.9)",
]
HISTORY = {"prompt": [1, 28, 260, 30, 1, 28], "generated": [260, 30, 281, 1, 28, 260]}


@pytest.fixture
def real(full_size):
    return stored_rows() if full_size else stored_rows()[9::6, :9000]


def usual(stage):
    others = {"ids": range(0, 300, 2), "bias": {30: 4.0, (260, 7): 9.0}}
    required = [f.name for f in dataclasses.fields(stage) if f.default is dataclasses.MISSING]
    return stage(*[others.get(name) or stage.domains()[name].usual for name in required])


@pytest.mark.slow
def test_draws_on_real_rows(real, gpu, full_size):
    steps, draws, differing = 720 if full_size else 2, 0, 0
    for chain_index, chain in enumerate(COMMON):
        for index, row in enumerate(real):
            logits = torch.tensor(row).to(DTYPES[(chain_index + index) % 3])
            probs = ls.probs(logits.double(), chain, backend="reference", **HISTORY).numpy()
            expected = [stream.gumbel_max(probs, index, step, 0) for step in range(steps)]
            given = {"seed": index, "step": np.arange(steps), "lane": 0, "backend": "gpu"}
            found = ls.sample(logits.to(gpu).expand(steps, -1), chain, **given, **HISTORY)
            draws, differing = draws + steps, differing + np.sum(found.cpu().numpy() != expected)
    assert draws >= 100_000 or not full_size
    assert differing < draws / 10_000


@pytest.mark.sampled(14)
@pytest.mark.parametrize("stage", [cls for cls in STAGES.values() if cls is not ls.Between])
def test_each_stage_on_real_rows(stage, real, full_size):
    chain = ls.Temperature(1.2) | usual(stage) | ls.PresencePenalty(0.3)
    given = HISTORY | {"negative": real[0]}
    rows = real[::3] if full_size else real[1:, :4200]
    given["negative"] = given["negative"][: rows.shape[1]]
    assert any([is_like_reference((row, chain, given), 7, "gpu") for row in rows])  # noqa: C419


HARD = {
    "equal": lambda size: np.zeros(size),
    "few values": lambda size: np.random.default_rng(0).integers(-3, 3, size) / 2,
    "rising": lambda size: np.linspace(-9, 3, size),
    "mostly masked": lambda size: np.where(np.arange(size) % 97, -np.inf, np.sin(np.arange(size))),
    "far apart": lambda size: -(10.0 ** np.random.default_rng(0).uniform(-30, 38, size)),
}


@pytest.mark.sampled(5)
@pytest.mark.parametrize("row", HARD)
def test_boundaries_in_hard_rows(row, gpu, full_size):
    size = 151_936 if full_size else 700
    logits = HARD[row](size).astype(np.float32)
    chains = ["TopK(50)", f"TopK({size - 99})", "TopP(0.3712)", "Typical(0.6123, top_k=333)"]
    batch = torch.tensor(logits).expand(len(chains), -1)
    kept = ls.logprobs(batch.to(gpu), chains, backend="gpu").isfinite().cpu()
    expected = ls.logprobs(batch, chains, backend="reference").isfinite()
    assert (kept != expected).sum(1).max() <= (size // 50_000 if row == "rising" else 0)
    tokens = ls.sample(batch.to(gpu), chains, seed=5, backend="gpu").tolist()
    assert tokens == ls.sample(batch, chains, seed=5, backend="reference").tolist()


@pytest.mark.slow
def test_a_vocabulary_too_large_to_hold_at_once(gpu):
    logits = torch.full((2**19 + 77,), -30.0)
    logits[[5, 2**18 + 130, 2**19 + 76]] = torch.tensor([0.0, 0.5, 0.3])
    for step in range(3):
        given = {"seed": 1, "step": step, "prompt": [2**18 + 131]}
        expected = ls.sample(logits, "NoRepeatNGram(1) | TopK(2)", backend="reference", **given)
        found = ls.sample(logits.to(gpu), "NoRepeatNGram(1) | TopK(2)", backend="gpu", **given)
        assert found.item() == expected.item()


@pytest.mark.parametrize("period", [1, 7, 300])
def test_long_repeats(period, gpu, full_size):
    tokens = np.resize(
        np.random.default_rng(0).integers(0, 5, period), 50_000 if full_size else 700
    )
    chains = [
        "DRY(0.01, 1.05)",
        "DRY(0.5, allowed_length=0, breakers=[3, (1, 2), (1, 2, 4)], window=600)",
        "NoRepeatNGram(6) | FrequencyPenalty(0.001, history='all')",
    ]
    logits, given = torch.zeros(3, 8), {"prompt": [5, *tokens[:90]], "generated": tokens[90:]}
    expected = ls.logprobs(logits, chains, backend="reference", **given)
    found = ls.logprobs(logits.to(gpu), chains, backend="gpu", **given)
    torch.testing.assert_close(found.cpu(), expected)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES[::2])
def test_a_row_is_the_same_to_the_bit_in_any_batch(dtype, real, gpu):
    chains = ["TopP(0.9)", "TopK(9) | Mirostat(3)", "DRY(1) | XTC(0.1, 0.5) | AdaptiveP(0.3)"]
    for size in (992, 1001) if gpu == "cpu" else (151_936, 50_257):
        logits = torch.tensor(real[[0, 1, 1]]).to(gpu, dtype)[:, 3 : size + 3]
        given = HISTORY | {"backend": "gpu"}
        together = ls.draw(logits, chains, seed=[1, 2, 3], **given)
        for row, chain in enumerate(chains):
            alone = ls.draw(logits[row].clone(), chain, seed=row + 1, **given)
            assert (alone.token, alone.state) == (together.token[row], together.state[row])
            assert alone.logprob == together.logprob[row]
            assert alone.raw_logprob == together.raw_logprob[row]


def test_offsets_past_2_to_the_31(gpu):
    # Only three rows are ever touched, so on the CPU this takes no real memory.
    stride, rows = 2**30 + 16, torch.tensor(stored_rows()[:3, :1024]).half()
    logits = torch.empty(2 * stride + 1024, dtype=torch.float16, device=gpu)
    logits = logits.as_strided((3, 1024), (stride, 1)).copy_(rows)
    for chain in ("TopP(0.9)", "Typical(0.9)"):
        expected = ls.sample(rows, chain, seed=1, backend="reference")
        assert ls.sample(logits, chain, seed=1, backend="gpu").tolist() == expected.tolist()


@pytest.mark.slow
def test_tail_free_on_a_row_that_it_must_sort_whole(gpu):
    found = ls.logprobs(torch.zeros(2500, device=gpu), "TailFree(0.2)", backend="gpu")
    expected = ls.logprobs(torch.zeros(2500), "TailFree(0.2)", backend="reference")
    torch.testing.assert_close(found.cpu(), expected)
