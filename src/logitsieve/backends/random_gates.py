"""Probabilities under a chain with random gates: the weighted sum over all of their outcomes."""

from collections.abc import Iterator

import numpy as np

from logitsieve.backends.custom_stages import one_step
from logitsieve.backends.protocol import RANDOM_GATES, HostKernel
from logitsieve.chain import Floats, Ids
from logitsieve.core.arguments import of_row
from logitsieve.core.arrays import Array
from logitsieve.core.batch import Batch
from logitsieve.core.results import Outputs, RowResults
from logitsieve.stages.rowmath import ranking


def _outcomes(batch: Batch) -> Iterator[tuple[int, Floats]]:
    """Each set of gates that can be open together, and its log-probability in each row."""
    count = max(len(plan.chances) for plan in batch.plans)
    chances = np.zeros((batch.size, count))
    for row in range(batch.size):
        own = of_row(batch.plan, row).chances
        chances[row, : len(own)] = own
    for gates in range(1 << count):
        fired = (gates >> np.arange(count)) & 1
        with np.errstate(divide="ignore"):
            log_weights = np.log(np.where(fired, chances, 1 - chances)).sum(axis=1)
        if (log_weights > -np.inf).any():
            yield gates, log_weights


def _is_mixture(batch: Batch) -> bool:
    return batch.logits.size > 0 and any(plan.is_mixture for plan in batch.plans)


def logprobs(kernel: HostKernel, batch: Batch) -> tuple[Array, Ids]:
    """Whole rows. A row is invalid if any outcome that it can take is."""
    if not _is_mixture(batch):
        return kernel.logprobs(batch, 0)
    return _mixed_logprobs(kernel, batch)


@one_step()
def _mixed_logprobs(kernel: HostKernel, batch: Batch) -> tuple[Array, Ids]:
    total, error_codes = np.full(batch.logits.shape, -np.inf), np.zeros(batch.size, np.int64)
    for gates, log_weights in _outcomes(batch):
        part, failed = kernel.logprobs(batch, gates)
        np.logaddexp(total, part + log_weights[:, None], out=total)
        error_codes = np.where((error_codes == 0) & (log_weights > -np.inf), failed, error_codes)
    return np.minimum(total, 0.0), error_codes


def logprobs_of(kernel: HostKernel, batch: Batch, tokens: Ids) -> tuple[Floats, Ids]:
    """One token's in each row, and the row's error code. An invalid outcome adds nothing."""
    if not _is_mixture(batch):
        scores = kernel.score(batch, tokens, 0, Outputs())
        return scores.logprob, scores.token
    return _mixed_logprobs_of(kernel, batch, tokens)


@one_step()
def _mixed_logprobs_of(kernel: HostKernel, batch: Batch, tokens: Ids) -> tuple[Floats, Ids]:
    total, error_codes = np.full(batch.size, -np.inf), np.zeros(batch.size, np.int64)
    for gates, log_weights in _outcomes(batch):
        part = kernel.score(batch, tokens, gates, Outputs())
        total = np.logaddexp(total, np.where(part.token < 0, -np.inf, part.logprob) + log_weights)
        error_codes = np.where(
            (error_codes >= 0) & (log_weights > -np.inf), part.token, error_codes
        )
    return np.minimum(total, 0.0), error_codes


def draw(kernel: HostKernel, batch: Batch, outputs: Outputs) -> RowResults:
    """Draw on the outcome that the gates choose, and report probabilities under all outcomes."""
    if not _is_mixture(batch):
        return kernel.score(batch, None, RANDOM_GATES, outputs)
    return _mixed_draw(kernel, batch, outputs)


@one_step()
def _mixed_draw(kernel: HostKernel, batch: Batch, outputs: Outputs) -> RowResults:
    scores, top = kernel.score(batch, None, RANDOM_GATES, outputs._replace(top=0)), outputs.top
    scores = scores._replace(logprob=logprobs_of(kernel, batch, np.maximum(scores.token, 0))[0])
    if not top:
        return scores
    rows, _ = logprobs(kernel, batch)
    best = np.array([ranking(row)[:top] for row in rows])
    values = np.take_along_axis(rows, best, axis=1)
    return scores._replace(top_tokens=np.where(values > -np.inf, best, -1), top_logprobs=values)
