"""Requests come and go, and each gets the tokens that it would have got alone."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

import logitsieve as ls

VOCABULARY, BATCH = 1000, 2


@dataclass
class Request:
    chain: str
    seed: int
    prompt: list[int]
    length: int
    mask: np.ndarray | None = None  # A grammar would give a new one at each step.
    generated: list[int] = field(default_factory=list)
    state: Any = None


def model(request: Request) -> np.ndarray:
    """Stands in for a language model: some logits that depend on the text so far."""
    rng = np.random.default_rng(request.prompt + request.generated)
    return rng.normal(scale=3, size=VOCABULARY).astype(np.float32)


requests = [
    Request("Mirostat(3)", seed=1, prompt=[5, 6], length=6),
    Request("TopP(0.9)", seed=2, prompt=[7], length=3, mask=np.arange(VOCABULARY) < 10),
    Request("FrequencyPenalty(1) | TopK(5)", seed=3, prompt=[8, 9], length=5),
]
while running := [r for r in requests if len(r.generated) < r.length][:BATCH]:
    result = ls.draw(
        np.stack([model(r) for r in running]),
        [r.chain for r in running],
        seed=[r.seed for r in running],
        prompt=[r.prompt for r in running],
        generated=[r.generated for r in running],  # Its length is the step.
        state=[r.state for r in running],
        mask=[r.mask for r in running],
    )
    for request, token, state in zip(running, result.token.tolist(), result.state, strict=True):
        request.generated.append(token)
        request.state = state

for request in requests:
    print(request.chain, request.generated)
