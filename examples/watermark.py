"""A green-list watermark and its detector, after Kirchenbauer et al., arXiv 2301.10226."""

from dataclasses import dataclass

import numpy as np

import logitsieve as ls


@dataclass(frozen=True)
class GreenList(ls.Bias):
    """Favour a share of the tokens, chosen by the key and the previous token."""

    key: int
    share: float = 0.25
    strength: float = 2.0

    def green(self, size: int, previous: int) -> np.ndarray:
        return np.random.default_rng([self.key, previous]).random(size) < self.share

    def bias(self, size: int, context: ls.Context) -> np.ndarray:
        previous = context.generated[-1] if len(context.generated) else 0
        return self.strength * self.green(size, previous)

    def z_score(self, tokens: list[int], size: int) -> float:
        """How many deviations the green tokens are above chance. A repeated pair counts once."""
        pairs = set(zip(tokens, tokens[1:], strict=False))  # noqa: RUF007
        hits, expected = sum(self.green(size, a)[b] for a, b in pairs), self.share * len(pairs)
        return (hits - expected) / np.sqrt(expected * (1 - self.share))


if __name__ == "__main__":
    rows, mark = np.random.default_rng(0).normal(size=(200, 1000)), GreenList(key=42)
    scores = []
    for chain in (ls.TopP(0.95), mark | ls.TopP(0.95)):
        sampler = ls.Sampler(chain, seed=7)
        scores.append(mark.z_score([sampler(row) for row in rows], 1000))
        print(f"z = {scores[-1]:4.1f} for {chain}")
