"""Scores from the kept logits alone. They are few, so this is done on the host in float64."""

import itertools
import math
import sys
from typing import Any

import numpy as np

from logitsieve.backends.dispatch import backend_for
from logitsieve.chain import NO_IDS, Floats
from logitsieve.core.arrays import Array
from logitsieve.core.errors import ErrorCode, row_error
from logitsieve.core.request import Request
from logitsieve.plan.gradients import has_repetition_penalty, penalty_slopes, temperatures
from logitsieve.plan.renumbering import renumbered
from logitsieve.scoring.array_ops import finite
from logitsieve.scoring.chunks import Chunk, context_at


class GatheredLogprobs:
    """The log-probability of each id in a chunk's kept lists, end to end."""

    def __init__(self, chunk: Chunk) -> None:
        kept, positions = chunk.kept, chunk.positions
        self._chunk, self._rows, ids = chunk, chunk.rows_of_entries(), kept.ids[chunk.entries]
        self._starts = kept.offsets[positions.start : positions.stop] - chunk.entries.start
        self._is_token = ids == chunk.tokens[self._rows]
        if chunk.scoring.only_scales:
            logits = chunk.inputs.kept_logits[chunk.entries].astype(np.float64)
            self._logprobs = self._log_softmax(logits, math.prod(temperatures(chunk.plan)))
        else:
            self._request, self._columns = _smallest_request(chunk, ids)
            table = backend_for(self._request).logprobs(self._request, exponentiate=False)
            self._logprobs = table[self._rows, self._columns].astype(np.float64)

    def of_tokens(self) -> Floats:
        found = np.full(len(self._starts), -np.inf)
        found[self._rows[self._is_token]] = self._logprobs[self._is_token]
        return found

    def entropies(self) -> Floats:
        with np.errstate(under="ignore"):
            return 0.0 - self._sums(np.exp(self._logprobs) * finite(self._logprobs))

    def gradient(self, of_logprob: Floats | None, of_entropy: Floats | None) -> Floats:
        """By the kept logits, from a weight for each position's results."""
        found, rows = np.zeros(len(self._rows)), self._rows
        with np.errstate(all="ignore"):  # A loss scaler's overflow must reach the optimiser.
            probs = np.exp(self._logprobs)
            if of_logprob is not None:
                weights = np.where(self.of_tokens() > -np.inf, of_logprob, 0)[rows]
                found -= weights * np.where(self._is_token, np.expm1(self._logprobs), probs)
            if of_entropy is not None:
                surplus = finite(self._logprobs) + self.entropies()[rows]
                found -= of_entropy[rows] * probs * surplus
            found /= math.prod(temperatures(self._chunk.plan))
            if has_repetition_penalty(self._chunk.plan.stages):
                self._through_penalties(found)
        return found

    def _through_penalties(self, gradient: Floats) -> None:
        request, bounds = self._request, itertools.pairwise([*self._starts, len(gradient)])
        for row, own in enumerate(itertools.starmap(slice, bounds)):
            if gradient[own].any():
                logits, context = request.logits[row].astype(np.float64), context_at(request, row)
                gradient[own] *= penalty_slopes(
                    request.chain, logits, self._columns[own], context, request.state
                )

    def _sums(self, values: Floats) -> Floats:
        return np.add.reduceat(values, self._starts)

    def _log_softmax(self, logits: Floats, temperature: float) -> Any:
        """A set whose logits are all -inf stays so, and a finite logit stays finite."""
        tops = np.maximum.reduceat(logits, self._starts)
        if len(bad := np.flatnonzero(~(tops < np.inf))):
            raise row_error(int(bad[0]), ErrorCode.INFINITE if tops[bad[0]] > 0 else ErrorCode.NAN)
        with np.errstate(all="ignore"):
            gaps = (logits - finite(tops)[self._rows]) / temperature
            gaps = np.where(logits > -np.inf, gaps.clip(min=-sys.float_info.max), logits)
            return gaps - finite(np.log(self._sums(np.exp(gaps))))[self._rows]


def _smallest_request(chunk: Chunk, ids: Array) -> tuple[Request, Array]:
    """The chunk's request, and the column in it of each kept id.

    Penalties and biases only ask which ids are equal. So they can run on a vocabulary of just the
    ids that are kept, named or in the history, which is hundreds of times smaller than the model's.
    """
    if (named := chunk.scoring.required_ids) is None:
        return chunk.request(), ids
    forcing, prompt, text = chunk.sequence.forcing, NO_IDS, NO_IDS
    if chunk.plan.reads_history:
        prompt, text = forcing.start.prompt, forcing.generated(chunk.span.stop - 1)
    vocabulary = np.sort(np.concatenate([ids, named, prompt, text]))
    vocabulary = vocabulary[np.diff(vocabulary, prepend=-1) > 0]
    columns, prompt, text = map(vocabulary.searchsorted, (ids, prompt, text))
    request = chunk.request(
        renumbered(chunk.plan, vocabulary), chunk.spread(columns, len(vocabulary))
    )
    if (mask := request.mask) is not None:
        mask = ((mask[..., vocabulary // 32] >> (vocabulary % 32)) & 1).astype(bool)
    return request._replace(
        # The GPU kernels would be tested afresh for each size of vocabulary.
        backend="auto" if request.backend == "gpu" else request.backend,
        mask=mask,
        negative=None,
        prompt=prompt,
        generated=[text[: len(earlier)] for earlier in request.generated],
    ), columns
