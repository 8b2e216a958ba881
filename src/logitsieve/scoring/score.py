"""The log-probabilities of given tokens, for training and evaluation."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from logitsieve.backends.custom_stages import one_step
from logitsieve.backends.dispatch import backend_for
from logitsieve.chain import Chain, Floats, Ids
from logitsieve.core.arrays import has_tangent, like_input, narrow, to_numpy, wants_gradient
from logitsieve.core.request import NOTHING, Request
from logitsieve.plan import plan_for
from logitsieve.plan.gradients import check_differentiable
from logitsieve.plan.kept_sets import up_to_last_state
from logitsieve.sampling import BackendName, Chains, checked_flag
from logitsieve.scoring import array_ops
from logitsieve.scoring.chunks import Chunk, Kind, SequenceToScore, row_ranges
from logitsieve.scoring.custom_cuts import refuse_custom_cuts
from logitsieve.scoring.gathered import GatheredLogprobs
from logitsieve.scoring.head import Head
from logitsieve.scoring.inputs import GivenLogits, Inputs
from logitsieve.scoring.kept_sets import read_kept
from logitsieve.scoring.sequence_batch import SequenceBatch
from logitsieve.support.late_import import import_whole
from logitsieve.support.pickling import Versioned
from logitsieve.support.torch_tracing import eager

_MODEL_ALONE = Chain()


@dataclass(frozen=True)
class Scored(Versioned):
    """The result of `score`. Each field has the shape of `tokens`, and the floats are 0 at padding.

    Attributes:
        logprob: Each token's log-probability after the mask and the chain, or `-inf` if they
            removed it.
        raw_logprob: Each token's log-probability under the model alone, or None with `raw=False`.
        entropy: The entropy in nats after the mask and the chain, or None with `entropy=False`.
        drawn: With a `seed`, the token that it draws at each position after the given tokens
            before it, or -1 at padding and where the kept set is empty. Otherwise None.
    """

    logprob: Any
    raw_logprob: Any
    entropy: Any
    drawn: Any = None  # Older pickles lack it, and so find this default.


@eager
def score(
    logits: Any,
    tokens: Any,
    chain: Chains,
    *,
    head: Head | None = None,
    kept: Any = None,
    raw: bool = True,
    entropy: bool = True,
    seed: Any = None,
    lane: Any = None,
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
            token t was drawn. With `head`, these are the hidden states, with shape `(..., T, D)`.
        tokens: Token ids with shape `(..., T)`. A negative id is padding, and its row is not read.
        chain: A stage, a chain or its text, or a list with one for each sequence.
        head: The `Head` that turns hidden states into logits. With `kept` and `raw=False`, only
            its kept rows are read. Otherwise the logits are made for some positions at a time.
        kept: The survivors at each position, from `draw(kept=True)`, in place of the chain's cuts.
            They are nested like `tokens`, with ids or None for each, or are one array padded with
            -1. None for a position keeps every token there. A token that its set lacks gets `-inf`.
            A `Cut` of your own is replaced too. If another stage of yours removes a token that
            the set holds, the call raises.
        raw: Whether to compute `raw_logprob`, which takes a pass over all the logits.
        entropy: Whether to compute `entropy`.
        seed: The seed with which to compute `drawn`, or one for each sequence.
        lane: Which of the seed's random streams to use. A sequence has one for all its positions.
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
        >>> sampler = ls.Sampler("TopK(2)", seed=7)
        >>> tokens = [sampler(row) for row in logits]
        >>> score(logits, tokens, "TopK(2)", seed=7).drawn.tolist() == tokens
        True
    """
    raw, entropy = checked_flag("raw", raw), checked_flag("entropy", entropy)
    if head is not None and not isinstance(head, Head):
        raise TypeError(
            f"head must be a logitsieve.Head, not {type(head).__name__}: "
            "use Head.from_model(model) or Head(weight, bias)"
        )
    if seed is None and lane is not None:
        raise ValueError("lane chooses one of a seed's random streams, so it needs seed")
    leaves = [logits] if head is None else [logits, head.weight, head.bias]
    if any(map(has_tangent, [*leaves, negative])):
        raise ValueError("score has no forward-mode derivative: use backward()")
    source = None if head is None else _with_torch("head_logits").HeadLogits(logits, head)
    batch = SequenceBatch(Request(
        logits if source is None else source.stand_in(), chain, backend, False, None, negative,
        0 if seed is None else seed, lane, None, prompt, generated, state,
    ))  # fmt: skip
    batch.read_mask(mask, on_host=True)
    ids, is_trained = (
        batch.read_tokens("tokens", tokens, batch.length),
        any(map(wants_gradient, leaves)),
    )
    inputs = Inputs(batch, source or GivenLogits(batch))
    if kept is not None:
        inputs = inputs.with_kept(
            read_kept(kept, ids.reshape(batch.positions) >= 0, batch.vocabulary)
        )
    sequences = []
    for index, start in enumerate(batch.starts()):
        plan = plan_for(start.chain)
        if is_trained or (plan.needs_negative and wants_gradient(negative)):
            check_differentiable(plan)
        sequences.append(SequenceToScore(inputs, index, start, ids[index], seed is not None))

    numbers, drawn = np.zeros((3, *ids.shape)), np.full(ids.shape, -1)
    by_sequence = [one.chunks(raw) for one in sequences]
    chunks = [chunk for own in by_sequence for chunk in own]
    inputs.logits.expect(row_ranges(chunks))
    for one, own in zip(sequences, by_sequence, strict=True):
        _score(one, own, numbers[:, one.index], drawn[one.index], entropy)
    shaped = narrow(numbers, batch.result_type).reshape(3, *batch.positions)
    results = [like_input(part.copy(), batch.device) for part in shaped]
    if is_trained:
        results = _with_torch("gradient").attach(logits, head, results, inputs, chunks)
    return Scored(
        results[0],
        results[1] if raw else None,
        results[2] if entropy else None,
        None if seed is None else like_input(drawn.reshape(batch.positions), batch.device),
    )


def _with_torch(module: str) -> Any:
    """One of this package's modules that import torch."""
    return import_whole(f"logitsieve.scoring.{module}")


def _score(
    sequence: SequenceToScore, chunks: list[Chunk], numbers: Floats, drawn: Ids, entropy: bool
) -> None:
    logprobs, raw_logprobs, entropies = numbers
    logprobs[sequence.tokens >= 0] = -math.inf  # It stays so where nothing was kept.
    forcing, moving = sequence.forcing, functools.cache(up_to_last_state)
    has_later_chunks = sum(chunk.kind != Kind.RAW for chunk in chunks) > 1
    for chunk in chunks:
        span, chunk.state = chunk.span, forcing.state
        with chunk.inputs.batch.naming(sequence.index, span.start), one_step():
            if chunk.kind == Kind.RAW:
                request = Request(chunk.logits, _MODEL_ALONE, forcing.start.backend, seed=0)
                raw_logprobs[span] = backend_for(request).logprobs_of(request, chunk.tokens)
                continue
            refuse_custom_cuts(chunk)
            logprobs[span], entropies[span] = _under_chain(chunk, entropy)
            if sequence.has_seed:
                request = chunk.request()
                drawn[span] = to_numpy(backend_for(request).sample(request), "drawn")
            if chunk.plan.stateful and has_later_chunks:
                request = chunk.request(moving(chunk.plan, sequence.has_seed))
                if logprobs[span.start] > -math.inf:
                    forcing.advance(request, int(chunk.tokens[0]))
                    forcing.state = forcing.state[0]


def _under_chain(chunk: Chunk, entropy: bool) -> tuple[Any, Any]:
    """Each token's log-probability, and the entropies or 0."""
    if chunk.kind == Kind.GATHERED:
        gathered = GatheredLogprobs(chunk)
        return gathered.of_tokens(), gathered.entropies() if entropy else 0
    if not entropy:
        request = chunk.request()
        return backend_for(request).logprobs_of(request, chunk.tokens), 0
    table = chunk.logprobs()
    found = array_ops.at_tokens(table, chunk.tokens), array_ops.entropy(table)
    return to_numpy(found[0], "logprob"), to_numpy(found[1], "entropy")
