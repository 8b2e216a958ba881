"""A cut of your own, trained through with the rollout's kept sets."""

import numpy as np
import torch

import logitsieve as ls


class AboveMean(ls.Cut):
    """Keep the logits that are at least the survivors' mean."""

    def keep(self, logits: np.ndarray, context: ls.Context) -> np.ndarray:
        return logits >= logits[logits > -np.inf].mean() - 1e-9


if __name__ == "__main__":
    chain, logits = AboveMean() | ls.Temperature(0.8), torch.linspace(1, 0, 10).requires_grad_()
    optimizer, chances = torch.optim.SGD([logits], lr=1.0), []
    for step in range(20):
        rows = logits.expand(32, -1)
        drawn = ls.draw(rows.detach(), chain, seed=7, step=step, kept=True, raw=False)
        reward = (drawn.token == 3).float()
        for _ in range(2):  # The second update scores logits that have moved since the rollout.
            logprob = ls.score(rows, drawn.token, chain, kept=drawn.kept, raw=False).logprob
            optimizer.zero_grad()
            ((reward.mean() - reward) * (logprob - drawn.logprob).exp()).mean().backward()
            optimizer.step()
        chances.append(float(ls.probs(logits.detach(), chain)[3]))
    print(f"The rewarded token's chance rose from {chances[0]:.2f} to {chances[-1]:.2f}")
