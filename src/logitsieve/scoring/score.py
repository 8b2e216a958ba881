"""The log-probabilities of given tokens, for training and evaluation."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from logitsieve.backends.custom_stages import one_step
from logitsieve.backends.dispatch import backend_for
from logitsieve.chain import Chain, Floats
from logitsieve.core.arrays import has_tangent, like_input, narrow, to_numpy, wants_gradient
from logitsieve.core.request import NOTHING, Request
from logitsieve.plan import plan_for
from logitsieve.plan.gradients import check_differentiable
from logitsieve.plan.kept_sets import up_to_last_state
from logitsieve.sampling import BackendName, Chains, checked_flag
from logitsieve.scoring import array_ops
from logitsieve.scoring.chunks import Chunk, SequenceToScore
from logitsieve.scoring.custom_cuts import refuse_custom_cuts
from logitsieve.scoring.kept_sets import read_kept
from logitsieve.scoring.sequence_batch import SequenceBatch
from logitsieve.support.late_import import import_whole
from logitsieve.support.pickling import Versioned
from logitsieve.support.torch_tracing import eager

_MODEL_ALONE = Chain()


@dataclass(frozen=True)
class Scored(Versioned):
    """The result of `score`. Each field has the shape of `tokens`, and is 0 at padding.

    Attributes:
        logprob: Each token's log-probability after the mask and the chain, or `-inf` if they
            removed it.
        raw_logprob: Each token's log-probability under the model alone, or None with `raw=False`.
        entropy: The entropy in nats after the mask and the chain, or None with `entropy=False`.
    """

    logprob: Any
    raw_logprob: Any
    entropy: Any


@eager
def score(
    logits: Any,
    tokens: Any,
    chain: Chains,
    *,
    kept: Any = None,
    raw: bool = True,
    entropy: bool = True,
    prompt: Any = NOTHING,
    generated: Any = NOTHING,
    state: Any = None,
    mask: Any = None,
    negative: Any = None,
    backend: BackendName = "auto",
) -> Scored:
    """Return the log-probability of each token of a text, under a chain and under the model alone.

    Each position sees the tokens before it, and feedback state moves along them. On a tensor that
    requires gradients the results carry them, with each position's survivors held fixed. `sample`
    describes the arguments in full. Here those that it takes for each row are taken for each
    sequence, except `mask` and `negative`.

    Args:
        logits: The model's logits with shape `(..., T, V)`. Position t has the logits from which
            token t was drawn.
        tokens: Token ids with shape `(..., T)`. A negative id is padding, and its row is not read.
        chain: A stage, a chain or its text, or a list with one for each sequence.
        kept: The survivors at each position, from `draw(kept=True)`, in place of the chain's cuts.
            They are nested like `tokens`, with ids or None for each, or are one array padded with
            -1. None for a position keeps every token there. A token that its set lacks gets `-inf`.
            A `Cut` of your own is replaced too. If another stage of yours removes a token that
            the set holds, the call raises.
        raw: Whether to compute `raw_logprob`, which takes a pass over all the logits.
        entropy: Whether to compute `entropy`.
        prompt: The prompt's token ids, for all sequences or for each.
        generated: The token ids generated before the first position.
        state: The feedback stages' state before the first position. None starts them afresh.
        mask: The tokens allowed, in one row for all positions or in a row for each.
        negative: The negative prompt's logits, in one row for all positions or in a row for each.
        backend: "auto", "cpu", "gpu" or "reference".

    Returns:
        A `Scored`, in float64 for float64 logits or a list, and otherwise in float32.

    Examples:
        >>> logits = [[2.0, 1.0, 0.0], [0.0, 1.0, 2.0]]
        >>> score(logits, [1, 0], "TopK(2)").logprob.round(3)
        array([-1.313,   -inf])
        >>> score(logits, [1, 0], "TopK(2)", kept=[[0, 1], [0, 2]]).logprob.round(3)
        array([-1.313, -2.127])
    """
    raw, entropy = checked_flag("raw", raw), checked_flag("entropy", entropy)
    if has_tangent(logits) or has_tangent(negative):
        raise ValueError("score has no forward-mode derivative: use backward()")
    batch = SequenceBatch(
        Request(logits, chain, backend, False, None, negative, 0, 0, 0, prompt, generated, state)
    )
    batch.read_mask(mask, on_host=True)
    ids, length = batch.read_tokens("tokens", tokens, batch.length), batch.length
    sets = None if kept is None else read_kept(kept, batch.positions, batch.vocabulary)
    sequences = []
    for index, start in enumerate(batch.starts()):
        plan = plan_for(start.chain)
        if wants_gradient(logits) or (plan.needs_negative and wants_gradient(negative)):
            check_differentiable(plan)
        own = None if sets is None else sets[index * length : (index + 1) * length]
        sequences.append(SequenceToScore(batch, index, start, ids[index], own))

    numbers = np.zeros((3, batch.size, length))
    chunks = [chunk for one in sequences for chunk in _score(one, numbers[:, one.index], entropy)]
    for one in sequences if raw else ():
        _score_raw(one, numbers[1, one.index])
    shaped = narrow(numbers, batch.result_type).reshape(3, *batch.positions)
    results = [like_input(part.copy(), batch.device) for part in shaped]
    if wants_gradient(logits):
        gradient = import_whole("logitsieve.scoring.gradient")  # It imports torch.
        results = gradient.attach(logits, results, batch, sequences, chunks)
    return Scored(results[0], results[1] if raw else None, results[2] if entropy else None)


def _score(sequence: SequenceToScore, numbers: Floats, entropy: bool) -> list[Chunk]:
    logprobs, _, entropies = numbers
    logprobs[sequence.tokens >= 0] = -math.inf  # It stays so where nothing was kept.
    forcing, chunks, spans = sequence.forcing, [], list(sequence.spans())
    moving = functools.cache(up_to_last_state)
    for span in spans:
        chunks.append(chunk := Chunk(sequence, span, forcing.state))
        with sequence.batch.naming(sequence.index, span.start), one_step():
            refuse_custom_cuts(chunk)
            if entropy or chunk.scoring.gathers:
                table = chunk.table()
                logprobs[span] = to_numpy(chunk.logprobs_in(table), "logprob")
                entropies[span] = (
                    to_numpy(array_ops.entropy(table.logprobs), "entropy") if entropy else 0
                )
            else:
                request = chunk.request()
                logprobs[span] = backend_for(request).logprobs_of(request, chunk.tokens)
            if chunk.plan.stateful and len(spans) > 1:
                request = chunk.request(moving(chunk.plan))
                if logprobs[span.start] > -math.inf:
                    forcing.advance(request, int(chunk.tokens[0]))
                    forcing.state = forcing.state[0]
    return chunks


def _score_raw(sequence: SequenceToScore, logprobs: Floats) -> None:
    for span in sequence.spans(whole_rows=True):
        chunk = Chunk(sequence, span, ())
        request = Request(chunk.logits, _MODEL_ALONE, sequence.forcing.start.backend, seed=0)
        with sequence.batch.naming(sequence.index, span.start):
            logprobs[span] = backend_for(request).logprobs_of(request, chunk.tokens)
