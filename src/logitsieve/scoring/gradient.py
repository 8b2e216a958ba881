"""The gradient of `score`. It works each chunk out again, so that no copy of the logits is held."""

import math
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from logitsieve.chain import Context, Floats, Ids
from logitsieve.core.arrays import read_logits, to_numpy, widen
from logitsieve.plan.gradients import has_repetition_penalty, penalty_slopes, temperatures
from logitsieve.scoring import array_ops
from logitsieve.scoring.chunks import Chunk, LogprobTable, SequenceToScore
from logitsieve.scoring.saved import SavedChunks
from logitsieve.scoring.sequence_batch import SequenceBatch
from logitsieve.support.torch_tracing import eager


def attach(
    logits: Tensor,
    results: list[Tensor],
    batch: SequenceBatch,
    sequences: list[SequenceToScore],
    chunks: list[Chunk],
) -> Any:
    saved = SavedChunks(batch, sequences, chunks)
    return _Score.apply(logits, results, saved, *SavedChunks.tensors(batch, sequences))


class _Score(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        context: Any, logits: Tensor, results: list[Tensor], saved: SavedChunks, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        context.save_for_backward(logits, *tensors)
        context.set_materialize_grads(False)
        context.chunks = saved
        return tuple(results)

    @staticmethod
    @eager
    def backward(context: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        logits, *tensors = context.saved_tensors
        with torch.no_grad():
            gradient = _gradient(logits, *context.chunks.restore(logits, *tensors), *given)
        if torch.is_grad_enabled():
            gradient = _NoSecondDerivative.apply([gradient], logits, *given)
        return gradient, None, None, None, None


class _NoSecondDerivative(torch.autograd.Function):  # type: ignore[misc]
    """`once_differentiable` ignores the logits, and would let a wrong second derivative pass."""

    @staticmethod
    def forward(context: Any, gradient: list[Tensor], *sources: Tensor | None) -> Tensor:
        return gradient[0]  # As an input of its own it would come back as a view.

    @staticmethod
    def backward(context: Any, _: Tensor) -> NoReturn:
        raise RuntimeError("score has no second derivative")


def _gradient(
    logits: Tensor, sequences: list[SequenceToScore], chunks: list[Chunk], *given: Tensor | None
) -> Tensor:
    gradient = _zeros_like(logits)

    def of(chunk: Chunk, whole: Tensor | None) -> Any:
        index = (*chunk.sequence.batch.index(chunk.sequence.index), chunk.span)
        return None if whole is None else whole[index]

    of_logprob, of_raw, of_entropy = given
    for chunk in chunks if of_logprob is not None or of_entropy is not None else ():
        _add_chains(of(chunk, gradient), chunk, of(chunk, of_logprob), of(chunk, of_entropy))
    for sequence in sequences if of_raw is not None else ():
        for span in sequence.spans(whole_rows=True):
            chunk = Chunk(sequence, span, ())
            _add_models(of(chunk, gradient), chunk, of(chunk, of_raw))
    return gradient


def _zeros_like(logits: Tensor) -> Tensor:
    if logits.device.type != "cpu":
        return torch.zeros(logits.shape, dtype=logits.dtype, device=logits.device)
    # NumPy asks Linux for huge pages, which it hands over several times as quickly as torch's.
    return torch.from_numpy(np.zeros(logits.shape, f"i{logits.itemsize}")).view(logits.dtype)


def _add_models(gradient: Tensor, chunk: Chunk, weights: Tensor) -> None:
    logits, columns = chunk.logits, array_ops.to_device_of(gradient, chunk.tokens[:, None])
    weights = weights[:, None].where(logits.gather(1, columns) > -math.inf, 0)
    part = torch.softmax(logits, -1, dtype=weights.dtype).mul_(-weights)
    gradient += part.scatter_add_(1, columns, weights)


def _add_chains(gradient: Tensor, chunk: Chunk, of_logprob: Any, of_entropy: Any) -> None:
    table = chunk.table()
    part = _by_final_logits(chunk, table, of_logprob, of_entropy)
    part /= math.prod(temperatures(chunk.plan))
    if table.ids is not None:
        # On a CPU, `scatter_add_` would first copy all of these 16-bit rows to float32.
        rows, columns = np.nonzero(table.ids >= 0)
        found = part[array_ops.to_device_of(part, rows), array_ops.to_device_of(part, columns)]
        entries = (
            array_ops.to_device_of(gradient, rows),
            array_ops.to_device_of(gradient, table.ids[rows, columns]),
        )
        gradient[entries] += found.to(gradient.dtype).to(gradient.device)
        return
    if has_repetition_penalty(chunk.plan.stages):
        for row, position in enumerate(range(chunk.span.start, chunk.span.stop)):
            one = Chunk(chunk.sequence, slice(position, position + 1), chunk.state)
            ids, slopes = _penalty_slopes(one)
            factors = array_ops.to_device_of(part, slopes.astype(chunk.sequence.batch.result_type))
            part[row, array_ops.to_device_of(part, ids)] *= factors
    gradient += part


def _by_final_logits(chunk: Chunk, table: LogprobTable, of_logprob: Any, of_entropy: Any) -> Tensor:
    """The gradient by the logits that leave the chain. They are the same in every outcome."""
    mixed = table.logprobs
    logprob, (columns, _) = chunk.logprobs_in(table)[:, None], chunk.columns(table)
    is_kept, part = logprob > -math.inf, torch.zeros_like(mixed)
    if of_logprob is not None:
        of_logprob = of_logprob[:, None].to(mixed.device).to(mixed.dtype).where(is_kept, 0)
        part.scatter_(1, columns, of_logprob)
    is_mixture = chunk.plan.is_mixture
    for chance, plan in chunk.plan.outcomes() if is_mixture else [(1.0, None)]:
        outcome = chunk.table(plan) if is_mixture else table
        probs = outcome.logprobs.exp()
        if of_logprob is not None:  # The outcome counts by its share of the token's probability.
            share = chance * (chunk.logprobs_in(outcome)[:, None] - logprob).exp().where(is_kept, 0)
            part.addcmul_(probs, -share * of_logprob)
        if of_entropy is not None:
            terms = array_ops.finite(mixed).mul_(probs)
            terms.addcmul_(probs, -terms.sum(-1, keepdim=True))
            part.addcmul_(terms, -chance * of_entropy[:, None].to(mixed.device).to(mixed.dtype))
    return part


def _penalty_slopes(chunk: Chunk) -> tuple[Ids, Floats]:
    """The tokens in one position's history, and what repetition penalties multiply each by."""
    own = chunk.sequence
    negative = own.batch.of_sequence(own.index, chunk.span.start)["negative"]
    context = Context(
        own.forcing.start.prompt,
        own.forcing.generated(chunk.span.start),
        None if negative is None else widen(read_logits(negative)[0]),
    )
    ids = np.union1d(context.prompt, context.generated)
    row = np.zeros(own.batch.vocabulary)
    row[ids] = to_numpy(chunk.values_at(ids[None]), "logits")[0]
    return ids, penalty_slopes(chunk.plan, row, ids, context, chunk.state)
