"""Our stages against transformers' own processors, wherever it has the stage."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf

import logitsieve as ls

RNG = np.random.default_rng(0)
LOGITS = RNG.normal(size=(16, 700)) * RNG.uniform(0.5, 4, (16, 1))
NEGATIVE = RNG.normal(size=(16, 700))
HISTORY = RNG.integers(0, 4, (16, 30))


def guidance(scale):
    processor = hf.UnbatchedClassifierFreeGuidanceLogitsProcessor(scale, SimpleNamespace())
    processor.get_unconditional_logits = lambda _: torch.tensor(NEGATIVE)[:, None]
    return processor


PAIRS = [
    (ls.Temperature(0.7), hf.TemperatureLogitsWarper(0.7)),
    (ls.TopK(30, ties="keep"), hf.TopKLogitsWarper(30)),
    (ls.TopP(0.8), hf.TopPLogitsWarper(0.8)),
    (ls.TopP(0.1, min_keep=9), hf.TopPLogitsWarper(0.1, min_tokens_to_keep=9)),
    (ls.MinP(0.1, min_keep=4), hf.MinPLogitsWarper(0.1, min_tokens_to_keep=4)),
    (ls.Typical(0.6, ties="keep"), hf.TypicalLogitsWarper(0.6)),
    (ls.Epsilon(0.003), hf.EpsilonLogitsWarper(0.003)),
    (ls.Epsilon(0.3, min_keep=3), hf.EpsilonLogitsWarper(0.3, min_tokens_to_keep=3)),
    (ls.Eta(0.003), hf.EtaLogitsWarper(0.003)),
    (ls.TopH(0.4), hf.TopHLogitsWarper(0.4)),
    (ls.TopH(0.9), hf.TopHLogitsWarper(0.9)),
    (ls.RepetitionPenalty(1.7), hf.RepetitionPenaltyLogitsProcessor(1.7)),
    (ls.NoRepeatNGram(3), hf.NoRepeatNGramLogitsProcessor(3)),
    (
        ls.LogitBias({5: 2, (1, 5): 1, (2, 3, 6): -4}),
        hf.SequenceBiasLogitsProcessor([[[5], 2.0], [[1, 5], 1.0], [[2, 3, 6], -4.0]]),
    ),
    (ls.Ban([7, (1, 8)]), hf.NoBadWordsLogitsProcessor([[7], [1, 8]])),
    (ls.Ban([7], until=31), hf.MinNewTokensLengthLogitsProcessor(0, 31, 7)),
    (ls.Ban([7], until=30), hf.MinNewTokensLengthLogitsProcessor(0, 30, 7)),
    (ls.Guidance(1.8), guidance(1.8)),
]


@pytest.mark.sampled(99, backend="gpu")
@pytest.mark.parametrize(("stage", "processor"), PAIRS, ids=[str(stage) for stage, _ in PAIRS])
def test_same_distribution(stage, processor, backend):
    expected = processor(torch.tensor(HISTORY), torch.tensor(LOGITS)).log_softmax(-1).numpy()
    found = ls.logprobs(LOGITS, stage, generated=HISTORY, negative=NEGATIVE, backend=backend)
    np.testing.assert_allclose(found, expected, atol=1e-6)
