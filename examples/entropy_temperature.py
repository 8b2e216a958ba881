"""A stage with state: a temperature that follows a running mean of the entropy."""

from dataclasses import dataclass

import numpy as np

import logitsieve as ls


@dataclass(frozen=True)
class EntropyTemperature(ls.Stage):
    """Heat the text while its recent entropy is under `target`, and cool it while it is over."""

    target: float = 2.0
    decay: float = 0.9

    @property
    def initial_state(self) -> float:
        return float(self.target)

    def apply(self, logits: np.ndarray, context: ls.Context) -> np.ndarray:
        return logits / np.clip(self.target / max(context.state, 1e-6), 0.5, 2.0)

    def advance(self, state: float, token: int, logits: np.ndarray, context: ls.Context) -> float:
        probs = ls.probs(logits, "")
        entropy = -np.sum(probs[probs > 0] * np.log(probs[probs > 0]))
        return self.decay * state + (1 - self.decay) * entropy


if __name__ == "__main__":
    sampler, rng = (
        ls.Sampler(EntropyTemperature() | ls.MinP(0.05), seed=7),
        np.random.default_rng(0),
    )
    means = []
    for spread in (8.0, 1.0):  # A sure model, and then an unsure one.
        for _ in range(30):
            sampler(rng.normal(scale=spread, size=1000))
        means.append(sampler.state[0])
        print(f"The running mean of the entropy is {means[-1]:.2f}")
