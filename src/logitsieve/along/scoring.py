"""The log-probabilities of given tokens, for training and evaluation."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from logitsieve.along import roles, tables
from logitsieve.along.custom_cuts import refuse_custom_cuts
from logitsieve.along.kept import read_kept
from logitsieve.along.runs import Run, Sequence
from logitsieve.along.texts import Texts
from logitsieve.backends.dispatch import backend_for
from logitsieve.chain import Chain, Floats
from logitsieve.core.arrays import has_tangent, like_input, narrow, to_numpy, wants_gradient
from logitsieve.core.plan import plan_for
from logitsieve.core.request import NOTHING, Request
from logitsieve.sampling import BackendName, Chains, checked_flag
from logitsieve.support.background import import_whole
from logitsieve.support.eager import eager
from logitsieve.support.pickling import Versioned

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
            If a stage of your own removes a token that the set holds, the call raises.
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
    texts = Texts(
        Request(logits, chain, backend, False, None, negative, 0, 0, 0, prompt, generated, state)
    )
    texts.read_mask(mask, on_host=True)
    ids, length = texts.read_tokens("tokens", tokens, texts.length), texts.length
    sets = None if kept is None else read_kept(kept, texts.positions, texts.vocabulary)
    sequences = []
    for index, start in enumerate(texts.starts()):
        plan = plan_for(start.chain)
        if wants_gradient(logits) or (plan.needs_negative and wants_gradient(negative)):
            roles.refuse_a_gradient(plan.chain)
        own = None if sets is None else sets[index * length : (index + 1) * length]
        sequences.append(Sequence(texts, index, start, ids[index], own))

    numbers = np.zeros((3, texts.size, length))
    runs = [run for one in sequences for run in _score(one, numbers[:, one.index], entropy)]
    for one in sequences if raw else ():
        _score_raw(one, numbers[1, one.index])
    shaped = narrow(numbers, texts.result_type).reshape(3, *texts.positions)
    results = [like_input(part.copy(), texts.device) for part in shaped]
    if wants_gradient(logits):
        gradient = import_whole("logitsieve.along.gradient")  # It imports torch.
        results = gradient.attach(logits, results, texts, sequences, runs)
    return Scored(results[0], results[1] if raw else None, results[2] if entropy else None)


def _score(sequence: Sequence, numbers: Floats, entropy: bool) -> list[Run]:
    logprobs, _, entropies = numbers
    logprobs[sequence.tokens >= 0] = -math.inf  # It stays so where nothing was kept.
    walk, runs, spans = sequence.walk, [], list(sequence.spans())
    moves = bool(sequence.plan.feedback) and len(spans) > 1
    moving = roles.up_to_feedback(sequence.chain) if moves else None
    for span in spans:
        runs.append(run := Run(sequence, span, walk.state))
        with sequence.texts.naming(sequence.index, span.start):
            refuse_custom_cuts(run)
            if entropy or sequence.gathers:
                table = run.table()
                logprobs[span] = to_numpy(run.logprobs_in(table), "logprob")
                entropies[span] = (
                    to_numpy(tables.entropy(table.logprobs), "entropy") if entropy else 0
                )
            else:
                request = run.request()
                logprobs[span] = backend_for(request).logprobs_of(request, run.tokens)
            if moving is not None and logprobs[span.start] > -math.inf:
                walk.advance(run.request(moving), int(run.tokens[0]))
                walk.state = walk.state[0]
    return runs


def _score_raw(sequence: Sequence, logprobs: Floats) -> None:
    for span in sequence.spans(whole_rows=True):
        run = Run(sequence, span, ())
        request = Request(run.logits, _MODEL_ALONE, sequence.walk.start.backend, seed=0)
        with sequence.texts.naming(sequence.index, span.start):
            logprobs[span] = backend_for(request).logprobs_of(request, run.tokens)
