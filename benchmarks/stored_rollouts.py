"""Real rollouts kept in the repository, for machines that cannot download a model.

`python -m benchmarks.stored_rollouts` writes them again: SmolLM2 continues 16 passages of the
corpus of data.py, with 128 tokens each.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import logitsieve as ls

TEMPERATURE, MASS = 0.8, 0.9
CHAIN = ls.Temperature(TEMPERATURE) | ls.TopP(MASS)
TEXTS, PROMPT, LENGTH = 16, 16, 128
_FILE = Path(__file__).with_name("smollm2_rollouts.npz")


class Rollouts(NamedTuple):
    prompt: torch.Tensor
    tokens: torch.Tensor
    logprobs: torch.Tensor
    kept: list[list[np.ndarray]]


def stored_rollouts() -> Rollouts:
    stored = np.load(_FILE)
    sets = np.split(stored["ids"].astype(np.int32), np.cumsum(stored["sizes"])[:-1])
    prompt, tokens = (
        torch.from_numpy(stored[name].astype(np.int64)) for name in ("prompt", "tokens")
    )
    kept = [sets[start : start + LENGTH] for start in range(0, len(sets), LENGTH)]
    return Rollouts(prompt, tokens, torch.from_numpy(stored["logprobs"]), kept)


if __name__ == "__main__":
    from benchmarks import data
    from logitsieve.adapters.transformers import rollout

    prompts = torch.from_numpy(data.text(TEXTS * 4096).reshape(TEXTS, -1)[:, :PROMPT].copy())
    done = rollout(
        data.model_and_tokenizer()[0], CHAIN, seed=7, input_ids=prompts, max_new_tokens=LENGTH,
        eos_token_id=None,
    )  # fmt: skip
    sets = [ids for text in done.kept for ids in text]
    np.savez_compressed(
        _FILE,
        prompt=prompts.numpy().astype(np.uint16),
        tokens=done.tokens.numpy().astype(np.uint16),
        logprobs=done.logprobs.numpy(),
        ids=np.concatenate(sets).astype(np.uint16),
        sizes=np.array(list(map(len, sets)), np.uint16),
    )
