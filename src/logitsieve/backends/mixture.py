"""Probabilities under a chain that tosses coins: the weighted sum over every way they can fall."""

from collections.abc import Iterator

import numpy as np

from logitsieve.backends.protocol import TOSS, HostKernel
from logitsieve.chain import Floats, Ids
from logitsieve.core.arguments import of_row
from logitsieve.core.arrays import Array
from logitsieve.core.batch import Batch
from logitsieve.core.results import Scores
from logitsieve.stages.rowmath import ranking


def _branches(batch: Batch) -> Iterator[tuple[int, Floats]]:
    """Each set of coins that can fire together, and its log-probability in each row."""
    count = max(len(plan.chances) for plan in batch.plans)
    chances = np.zeros((batch.size, count))
    for row in range(batch.size):
        own = of_row(batch.plan, row).chances
        chances[row, : len(own)] = own
    for coins in range(1 << count):
        fired = (coins >> np.arange(count)) & 1
        with np.errstate(divide="ignore"):
            log_weights = np.log(np.where(fired, chances, 1 - chances)).sum(axis=1)
        if (log_weights > -np.inf).any():
            yield coins, log_weights


def _has_branches(batch: Batch) -> bool:
    return batch.logits.size > 0 and any(plan.is_mixture for plan in batch.plans)


def logprobs(kernel: HostKernel, batch: Batch) -> tuple[Array, Ids]:
    """Whole rows. A row is faulty if any branch that it can take is."""
    if not _has_branches(batch):
        return kernel.logprobs(batch, 0)
    total, faults = np.full(batch.logits.shape, -np.inf), np.zeros(batch.size, np.int64)
    for coins, log_weights in _branches(batch):
        part, failed = kernel.logprobs(batch, coins)
        np.logaddexp(total, part + log_weights[:, None], out=total)
        faults = np.where((faults == 0) & (log_weights > -np.inf), failed, faults)
    return np.minimum(total, 0.0), faults


def logprobs_of(kernel: HostKernel, batch: Batch, tokens: Ids) -> tuple[Floats, Ids]:
    """One token's in each row, and the row's fault. A faulty branch adds nothing."""
    if not _has_branches(batch):
        scores = kernel.score(batch, 0, tokens, 0)
        return scores.logprob, scores.token
    total, faults = np.full(batch.size, -np.inf), np.zeros(batch.size, np.int64)
    for coins, log_weights in _branches(batch):
        part = kernel.score(batch, 0, tokens, coins)
        total = np.logaddexp(total, np.where(part.token < 0, -np.inf, part.logprob) + log_weights)
        faults = np.where((faults >= 0) & (log_weights > -np.inf), part.token, faults)
    return np.minimum(total, 0.0), faults


def draw(kernel: HostKernel, batch: Batch, top: int) -> Scores:
    """Draw on the branch that the coins choose, and report probabilities under all branches."""
    if not _has_branches(batch):
        return kernel.score(batch, top, None, TOSS, raw=True)
    scores = kernel.score(batch, 0, None, TOSS, raw=True)
    scores = scores._replace(logprob=logprobs_of(kernel, batch, np.maximum(scores.token, 0))[0])
    if not top:
        return scores
    rows, _ = logprobs(kernel, batch)
    best = np.array([ranking(row)[:top] for row in rows])
    values = np.take_along_axis(rows, best, axis=1)
    return scores._replace(top_tokens=np.where(values > -np.inf, best, -1), top_logprobs=values)
