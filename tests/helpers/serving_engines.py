"""What the tests of the vLLM and SGLang adapters share: a model, chains and checks."""

import numpy as np
import pytest
import sanitizer
import torch

import logitsieve as ls
from logitsieve.backends.dispatch import backend_for

V, END = 64, 63
CHAIN = "RepetitionPenalty(1.5) | FrequencyPenalty(1) | Mirostat(2, eta=1)"
START, STOP = (5, 6), (7, 8)
BETWEEN = (
    f"PresencePenalty(1) | Between({START}, {STOP}, inside=Ban([63]) | Mirostat(2, eta=1), "
    "outside=Allow([5, 6, 9]) | TopK(2), budget=3, closing=(4, 7, 8))"
)
SIDES = [[1], [1, *START], [*START, 2, *STOP], [2, 5], [*START, 7]]
"""Prompts that end outside, inside, after a span, and halfway through each marker."""
TEXT_BETWEEN = (
    "Between('lamp.', 'sea:', inside=Allow([11, 12]), outside=Allow([13, 14]), budget=2, "
    "closing=' is sea:')"
)
ENGINE_CHAINS = [
    "",
    "Temperature(0.7) | TopP(0.8)",
    "DRY(2, allowed_length=1) | RepetitionPenalty(2) | TopK(3)",
    CHAIN,
    "MinP(0.02) | AdaptiveP(0.3, decay=0.5)",
    "MinP(0.02) | XTC(probability=0.5, threshold=0.05)",
    "Mirostat(5, eta=1) | XTC(probability=0.5, threshold=0.05)",
    BETWEEN,
]
NEEDS_MASKS = "XTC(probability=0.5, threshold=0.05) | Mirostat(3, eta=1)"
"""Its tokens alone do not fix its state."""
BAD_KEYS = [
    ({"chain": "TopQ(1)"}, "did you mean"),
    ({"chain": "TopK(1.5)"}, "k must be"),
    ({"chain": "Guidance(2)"}, "Guidance"),
    ({"chain": "Between(1, 2, inside=Guidance(2))"}, "Guidance"),
    ({"chain": 7}, "which is text"),
    ({"chian": ""}, "takes logitsieve_chain"),
    ({"chain": "", "lane": -1}, "logitsieve_lane must"),
    ({"chain": "", "lane": [1, 2]}, "logitsieve_lane"),
    ({"chain": "", "seed": -1}, "logitsieve_seed must"),
    ({"chain": "", "seed": "7"}, "logitsieve_seed must"),
    ({"chain": "", "seed": []}, "logitsieve_seed must"),
    ({"chain": "", "draw": "vllm"}, "logitsieve_draw must"),
    ({"chain": "", "draw": "engine", "seed": 7}, "cannot choose the tokens"),
    ({"chain": "", "draw": "engine", "lane": 1}, "cannot choose the tokens"),
]


def keys(**given):
    return {f"logitsieve_{name}": value for name, value in given.items() if value is not None}


def model(tokens, vocabulary=V):
    noise = np.random.default_rng([len(tokens), *tokens]).normal(size=vocabulary)
    return torch.tensor(noise * 2).float()


def by_hand(chain, seed, prompt, count, lane=0, model=model):
    sampler = ls.Sampler(chain, seed=seed, prompt=prompt, lane=lane)
    for _ in range(count):
        sampler(model(prompt + sampler.generated))
    return sampler.generated


def spoiled(drafts, index):
    """The drafts with a wrong one at this index, if they are so many."""
    return [(token + (at == index)) % END for at, token in enumerate(drafts)]


def use_backend(name, monkeypatch):
    """Have the adapters' calls go where a CUDA tensor would take them, if `name` is "gpu".

    The `gpu` fixture will not do, since its sanitizer would judge the engine's own kernels too.
    """
    sanitizer.hurry(monkeypatch)
    monkeypatch.setattr("logitsieve.backends.gpu.self_test.require", lambda rows: None)
    for module in ("sampling", "adapters._engine_draw"):
        monkeypatch.setattr(
            f"logitsieve.{module}.backend_for", lambda one: backend_for(one._replace(backend=name))
        )


def assert_text_markers_work(tokenizer, generate):
    """`generate` takes a prompt and a count, and returns that many tokens from `TEXT_BETWEEN`."""
    closing = tokenizer.encode(" is ") + tokenizer.encode("sea:")
    text = generate(tokenizer.encode("The\nlamp."), len(closing) + 4)
    assert set(text[:2]) <= {11, 12}
    assert text[2:-2] == closing
    assert set(text[-2:]) <= {13, 14}


def assert_a_trainer_agrees(chain, prompt, text, logprobs, masks=None, model=model):
    """`score` gives the engine's log-probabilities, and each mask is a set that the chain keeps."""
    logits = torch.stack([model(prompt + text[:step]) for step in range(len(text))])
    kept = masks and [sorted(mask) for mask in masks]
    scored = ls.score(logits, text, chain, prompt=prompt, kept=kept)
    assert scored.logprob.isfinite().all()
    assert logprobs == pytest.approx(scored.logprob.tolist(), abs=1e-4)
    state = None
    for step, mask in enumerate(kept or ()):
        given = {"prompt": prompt, "generated": text[:step], "state": state, "kept": True}
        draws = (ls.draw(logits[step], chain, seed=seed, **given) for seed in range(20_000))
        # Some seed draws this token from this very set, and so says what the next state is.
        every = list(range(logits.shape[1]))
        state = next(
            one.state
            for one in draws
            if (every if one.kept is None else one.kept.tolist()) == mask
            and (one.token == text[step] or not one.state)
        )
