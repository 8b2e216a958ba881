"""The gradient of `score`. It works each run out again, so that no copy of the logits is held."""

import math
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from logitsieve.along import roles, tables
from logitsieve.along.roles import Role
from logitsieve.along.runs import Run, Sequence, Table
from logitsieve.along.saved import SavedRuns
from logitsieve.along.texts import Texts
from logitsieve.chain import Context, Floats, Ids
from logitsieve.core.arrays import to_numpy
from logitsieve.stages.history import RepetitionPenalty
from logitsieve.stages.scale import Temperature
from logitsieve.support.eager import eager


def attach(
    logits: Tensor, results: list[Tensor], texts: Texts, sequences: list[Sequence], runs: list[Run]
) -> Any:
    saved = SavedRuns(texts, sequences, runs)
    return _Score.apply(logits, results, saved, *SavedRuns.tensors(texts, sequences))


class _Score(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        context: Any, logits: Tensor, results: list[Tensor], saved: SavedRuns, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        context.save_for_backward(logits, *tensors)
        context.set_materialize_grads(False)
        context.runs = saved
        return tuple(results)

    @staticmethod
    @eager
    def backward(context: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        logits, *tensors = context.saved_tensors
        with torch.no_grad():
            gradient = _gradient(logits, *context.runs.restore(logits, *tensors), *given)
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
    logits: Tensor, sequences: list[Sequence], runs: list[Run], *given: Tensor | None
) -> Tensor:
    gradient = _zeros_like(logits)

    def of(run: Run, whole: Tensor | None) -> Any:
        place = (*run.sequence.texts.index(run.sequence.index), run.span)
        return None if whole is None else whole[place]

    of_logprob, of_raw, of_entropy = given
    for run in runs if of_logprob is not None or of_entropy is not None else ():
        _add_chains(of(run, gradient), run, of(run, of_logprob), of(run, of_entropy))
    for sequence in sequences if of_raw is not None else ():
        for span in sequence.spans(whole_rows=True):
            run = Run(sequence, span, ())
            _add_models(of(run, gradient), run, of(run, of_raw))
    return gradient


def _zeros_like(logits: Tensor) -> Tensor:
    if logits.device.type != "cpu":
        return torch.zeros(logits.shape, dtype=logits.dtype, device=logits.device)
    # NumPy asks Linux for huge pages, which it hands over several times as quickly as torch's.
    return torch.from_numpy(np.zeros(logits.shape, f"i{logits.itemsize}")).view(logits.dtype)


def _add_models(gradient: Tensor, run: Run, weights: Tensor) -> None:
    logits, columns = run.logits, tables.beside(gradient, run.tokens[:, None])
    weights = weights[:, None].where(logits.gather(1, columns) > -math.inf, 0)
    part = torch.softmax(logits, -1, dtype=weights.dtype).mul_(-weights)
    gradient += part.scatter_add_(1, columns, weights)


def _add_chains(gradient: Tensor, run: Run, of_logprob: Any, of_entropy: Any) -> None:
    table = run.table()
    part = _by_final_logits(run, table, of_logprob, of_entropy)
    part /= roles.temperature_of(run.sequence.chain)
    if table.ids is not None:
        # On a CPU, `scatter_add_` would first copy all of these 16-bit rows to float32.
        lines, places = np.nonzero(table.ids >= 0)
        found = part[tables.beside(part, lines), tables.beside(part, places)]
        cells = (tables.beside(gradient, lines), tables.beside(gradient, table.ids[lines, places]))
        gradient[cells] += found.to(gradient.dtype).to(gradient.device)
        return
    if any(isinstance(stage, RepetitionPenalty) for stage in run.sequence.chain):
        for line, position in enumerate(range(run.span.start, run.span.stop)):
            ids, slopes = _penalty_slopes(Run(run.sequence, slice(position, position + 1), ()))
            factors = tables.beside(part, slopes.astype(run.sequence.texts.result_type))
            part[line, tables.beside(part, ids)] *= factors
    gradient += part


def _by_final_logits(run: Run, table: Table, of_logprob: Any, of_entropy: Any) -> Tensor:
    """The gradient by the logits that leave the chain. They are the same in every branch."""
    mixed = table.logprobs
    logprob, (columns, _) = run.logprobs_in(table)[:, None], run.columns(table)
    is_kept, part = logprob > -math.inf, torch.zeros_like(mixed)
    if of_logprob is not None:
        of_logprob = of_logprob[:, None].to(mixed.device).to(mixed.dtype).where(is_kept, 0)
        part.scatter_(1, columns, of_logprob)
    is_mixture = run.sequence.plan.is_mixture
    for chance, chain in roles.branches(run.sequence.chain) if is_mixture else [(1.0, None)]:
        branch = run.table(chain) if is_mixture else table
        probs = branch.logprobs.exp()
        if of_logprob is not None:  # The branch counts by its share of the token's probability.
            share = chance * (run.logprobs_in(branch)[:, None] - logprob).exp().where(is_kept, 0)
            part.addcmul_(probs, -share * of_logprob)
        if of_entropy is not None:
            terms = tables.finite(mixed).mul_(probs)
            terms.addcmul_(probs, -terms.sum(-1, keepdim=True))
            part.addcmul_(terms, -chance * of_entropy[:, None].to(mixed.device).to(mixed.dtype))
    return part


def _penalty_slopes(run: Run) -> tuple[Ids, Floats]:
    """The tokens in one position's history, and what repetition penalties multiply each by.

    That turns on a logit's sign as it reaches the penalty, so earlier edits are made again.
    """
    own = run.sequence
    context = Context(own.walk.start.prompt, own.walk.generated(run.span.start))
    ids = np.union1d(context.prompt, context.generated)
    row, slopes = np.zeros(own.texts.vocabulary), np.ones(len(ids))
    row[ids] = to_numpy(run.values_at(ids[None]), "logits")[0]
    stages = [stage for stage in own.chain if roles.role_of(stage) == Role.POINTWISE]
    while any(isinstance(stage, RepetitionPenalty) for stage in stages):
        stage = stages.pop(0)
        if isinstance(stage, Temperature):
            with np.errstate(over="ignore", under="ignore"):
                row[ids] /= stage.t
            continue
        if isinstance(stage, RepetitionPenalty):
            signs = np.zeros(len(row))
            signs[ids] = np.where(row[ids] > 0, 1.0, -1.0)
            slopes *= np.abs(stage.apply(signs, context)[ids])
        row = np.array(stage.apply(row, context))
    return ids, slopes
