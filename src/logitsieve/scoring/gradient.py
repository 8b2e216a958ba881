"""The gradient of `score`. It works each chunk out again, so that no copy of the logits is held."""

import math
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from logitsieve.chain import Ids
from logitsieve.core.arrays import Array, to_numpy
from logitsieve.plan.gradients import has_repetition_penalty, penalty_slopes, temperatures
from logitsieve.scoring import array_ops
from logitsieve.scoring.chunks import Chunk, Kind, context_at, row_ranges
from logitsieve.scoring.gathered import GatheredLogprobs
from logitsieve.scoring.head import Head
from logitsieve.scoring.head_gradient import HeadGradient, zeros
from logitsieve.scoring.head_logits import HeadLogits
from logitsieve.scoring.inputs import GivenLogits, Inputs
from logitsieve.scoring.saved import SavedChunks
from logitsieve.support.torch_tracing import eager

_LEAVES = 3
"""The logits or the hidden states, the head's weight and its bias."""


def attach(
    given: Tensor, head: Head | None, results: list[Tensor], inputs: Inputs, chunks: list[Chunk]
) -> Any:
    leaves = (given, None, None) if head is None else (given, head.weight, head.bias)
    saved = SavedChunks(inputs, head, chunks)
    return _Score.apply(results, saved, *leaves, *SavedChunks.tensors(inputs))


class _Score(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        context: Any, results: list[Tensor], saved: SavedChunks, *tensors: Tensor | None
    ) -> tuple[Tensor, ...]:
        context.save_for_backward(*tensors)
        context.set_materialize_grads(False)
        context.chunks = saved
        return tuple(results)

    @staticmethod
    @eager
    def backward(context: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors, wanted = context.saved_tensors, context.needs_input_grad[2 : 2 + _LEAVES]
        with torch.no_grad():
            found = _gradients(*context.chunks.restore(*tensors), wanted, *given)
        if torch.is_grad_enabled():
            sources = (*tensors[:_LEAVES], *given)
            found = [g if g is None else _NoSecondDerivative.apply([g], *sources) for g in found]
        return None, None, *found, *[None] * (len(tensors) - len(found))


class _NoSecondDerivative(torch.autograd.Function):  # type: ignore[misc]
    """`once_differentiable` ignores the logits, and would let a wrong second derivative pass."""

    @staticmethod
    def forward(context: Any, gradient: list[Tensor], *sources: Tensor | None) -> Tensor:
        return gradient[0]  # As an input of its own it would come back as a view.

    @staticmethod
    def backward(context: Any, _: Tensor) -> NoReturn:
        raise RuntimeError("score has no second derivative")


class _LogitsGradient:
    """What `HeadGradient` is for a head, for logits that the caller gave."""

    def __init__(self, inputs: Inputs) -> None:
        self._logits, like = GivenLogits(inputs.batch), inputs.batch.logits
        self._gradient = zeros(like.shape, like.dtype, like.device)

    def set_entries(self, positions: Ids, ids: Array, values: Array, logits: Array) -> None:
        found = torch.from_numpy(values).to(self._gradient.device, self._gradient.dtype)
        self._gradient[self._logits.index_of_entries(positions, ids)] = found

    def rows(self, positions: range) -> Tensor:
        return self._gradient[self._logits.index_of_rows(positions)]

    def results(self) -> list[Tensor | None]:
        return [self._gradient]


def _gradients(
    inputs: Inputs, chunks: list[Chunk], wanted: tuple[bool, ...], *given: Tensor | None
) -> list[Tensor | None]:
    of_logprob, of_raw, of_entropy = (one if one is None else one.flatten() for one in given)
    has_chain = of_logprob is not None or of_entropy is not None
    chunks = [c for c in chunks if (of_raw is not None if c.kind == Kind.RAW else has_chain)]
    inputs.logits.expect(row_ranges(chunks))
    is_head = isinstance(logits := inputs.logits, HeadLogits)
    total = HeadGradient(logits, wanted) if is_head else _LogitsGradient(inputs)  # type: ignore[arg-type]

    if inputs.kept and (gathered := [chunk for chunk in chunks if chunk.kind == Kind.GATHERED]):
        values = _by_kept_logits(inputs, gathered, of_logprob, of_entropy)
        (used,) = values.nonzero()  # A set of one token, for example, has no gradient.
        parts = inputs.kept.positions(), inputs.kept.ids, values, inputs.kept_logits
        total.set_entries(*(part[used] for part in parts))
    for chunk in chunks:
        if chunk.kind == Kind.RAW:
            _add_models(total.rows(chunk.positions), chunk, _of(chunk, of_raw))
        elif chunk.kind == Kind.ROWS:
            weights = _of(chunk, of_logprob), _of(chunk, of_entropy)
            _add_chains(total.rows(chunk.positions), chunk, *weights)
    return total.results()


def _of(chunk: Chunk, whole: Any) -> Any:
    return None if whole is None else whole[chunk.positions.start : chunk.positions.stop]


def _by_kept_logits(inputs: Inputs, chunks: list[Chunk], *given: Tensor | None) -> Array:
    weights = [None if one is None else to_numpy(one, "gradient") for one in given]
    found: Array = np.zeros_like(inputs.kept_logits)
    for chunk in chunks:
        part = GatheredLogprobs(chunk).gradient(*(_of(chunk, one) for one in weights))
        with np.errstate(over="ignore", under="ignore"):
            found[chunk.entries] = part
    return found


def _add_models(gradient: Tensor, chunk: Chunk, weights: Tensor) -> None:
    logits, columns = chunk.logits, array_ops.to_device_of(gradient, chunk.tokens[:, None])
    weights = weights[:, None].where(logits.gather(1, columns) > -math.inf, 0)
    part = torch.softmax(logits, -1, dtype=weights.dtype).mul_(-weights)
    gradient += part.scatter_add_(1, columns, weights)


def _add_chains(gradient: Tensor, chunk: Chunk, of_logprob: Any, of_entropy: Any) -> None:
    part = _by_final_logits(chunk, of_logprob, of_entropy)
    if has_repetition_penalty(chunk.plan.stages):
        _through_penalties(part, chunk)
    gradient += part.div_(math.prod(temperatures(chunk.plan)))


def _by_final_logits(chunk: Chunk, of_logprob: Any, of_entropy: Any) -> Tensor:
    """The gradient by the logits that leave the chain. They are the same in every outcome."""
    mixed = chunk.logprobs()
    columns = array_ops.to_device_of(mixed, chunk.tokens[:, None])
    logprob = mixed.gather(1, columns)
    is_kept, part = logprob > -math.inf, torch.zeros_like(mixed)
    if of_logprob is not None:
        of_logprob = of_logprob[:, None].to(mixed.device).to(mixed.dtype).where(is_kept, 0)
        part.scatter_(1, columns, of_logprob)
    is_mixture = chunk.plan.is_mixture
    for chance, plan in chunk.plan.outcomes() if is_mixture else [(1.0, None)]:
        outcome = chunk.logprobs(plan) if is_mixture else mixed
        probs = outcome.exp()
        if of_logprob is not None:  # The outcome counts by its share of the token's probability.
            share = chance * (outcome.gather(1, columns) - logprob).exp().where(is_kept, 0)
            part.addcmul_(probs, -share * of_logprob)
        if of_entropy is not None:
            terms = array_ops.finite(mixed).mul_(probs)
            terms.addcmul_(probs, -terms.sum(-1, keepdim=True))
            part.addcmul_(terms, -chance * of_entropy[:, None].to(mixed.device).to(mixed.dtype))
    return part


def _through_penalties(gradient: Tensor, chunk: Chunk) -> None:
    request, batch = chunk.request(), chunk.inputs.batch
    for row, logits in enumerate(request.logits):
        context, seen = context_at(request, row), np.zeros(batch.vocabulary)
        ids = np.union1d(context.prompt, context.generated)
        seen[ids] = to_numpy(logits[array_ops.to_device_of(logits, ids)], "logits")
        slopes = penalty_slopes(chunk.plan, seen, ids, context, chunk.state)
        factors = array_ops.to_device_of(gradient, slopes.astype(batch.result_type))
        gradient[row, array_ops.to_device_of(gradient, ids)] *= factors
