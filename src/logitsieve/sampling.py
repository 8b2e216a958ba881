"""The public calls. They keep nothing between calls; `Sampler` does that for you."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from logitsieve.backends import mixture
from logitsieve.backends.arguments import State
from logitsieve.backends.arrays import Array, narrow
from logitsieve.backends.batch import NOTHING, Batch
from logitsieve.backends.choice import choose, load_gpu, wants_gpu
from logitsieve.backends.program import ChainLike
from logitsieve.backends.shortcut import FAST, try_pick
from logitsieve.chain import Ids
from logitsieve.results import Draw, checked, make_draw, next_states, shaped, wants_flags
from logitsieve.stages.parameters import Count

Chains = ChainLike | Sequence[ChainLike]
BackendName = Literal["auto", "reference", "cpu", "gpu"]
OnInvalid = Literal["raise", "flag"]

_TOP = Count(0, optional=True)


def sample(
    logits: Any,
    chain: Chains,
    *,
    seed: Any = None,
    step: Any = None,
    lane: Any = None,
    prompt: Any = NOTHING,
    generated: Any = NOTHING,
    state: Any = None,
    mask: Any = None,
    negative: Any = None,
    backend: BackendName = "auto",
    on_invalid: OnInvalid = "raise",
) -> Any:
    """Draw a token for each row of `logits`, which has shape `(..., V)` and is never modified.

    The same seed and step give the same noise, so a loop must advance `step` (or `generated`,
    whose length is its default). `Sampler` does that for you.

    Args:
        logits: A NumPy array, torch tensor or list. `-inf` means masked.
        chain: A stage, a chain or its text, or a list with one for each row.
        seed: An integer in `[0, 2**64)`, or one for each row. None takes fresh entropy.
        step: How many tokens were generated before this one, or one for each row.
        lane: Picks one of a seed's independent streams. By default, row i of a batch with one
            seed has lane i, and a row with its own seed has lane 0.
        prompt, generated: Token ids, for all rows or for each. In a 2-D array, -1 is padding.
        state: What the last `draw` returned, for feedback stages.
        mask: The tokens allowed before the first stage: booleans, or bits packed in int32.
        negative: The second set of logits, for `Guidance`.
        backend: "auto", "reference", "cpu" or "gpu". A named backend runs or raises.
        on_invalid: "flag" gives token -1 for a bad row, in place of an error.

    Returns:
        Token ids of the caller's kind, on the caller's device; an `int` for one NumPy row.

    >>> sample([2.0, 1.9, -1.0], "TopK(2) | Temperature(0.8)", seed=7, step=3)
    0
    """
    flag = on_invalid != "raise" and wants_flags(on_invalid)
    if (backend == "gpu" or hasattr(logits, "is_cuda")) and wants_gpu(backend, logits, chain):
        given = _given(prompt, generated, state, mask, negative)
        return load_gpu().sample(logits, chain, flag, seed=seed, step=step, lane=lane, **given)
    bare = prompt is generated is NOTHING and lane is state is mask is negative is None
    if (
        bare
        and backend in FAST
        and (done := try_pick(logits, chain, seed, 0 if step is None else step))
    ):
        return done[1]
    batch = prepare(logits, chain, prompt, generated, state, mask, negative, flag)
    batch.set_stream(seed, step, lane)
    return shaped(batch, checked(batch, choose(backend, batch).pick(batch), flag))


def draw(
    logits: Any,
    chain: Chains,
    *,
    seed: Any = None,
    step: Any = None,
    lane: Any = None,
    prompt: Any = NOTHING,
    generated: Any = NOTHING,
    state: Any = None,
    mask: Any = None,
    negative: Any = None,
    top: int = 0,
    backend: BackendName = "auto",
    on_invalid: OnInvalid = "raise",
) -> Draw:
    """Like `sample`, with the token's log-probabilities and the next state.

    `top=n` adds the n likeliest tokens after the chain.

    >>> result = draw([2.0, 1.9, -1.0], "TopK(2)", seed=7, step=3, top=2)
    >>> result.token, round(result.logprob, 3), round(result.raw_logprob, 3)
    (0, -0.644, -0.67)
    >>> result.top_tokens
    array([0, 1])
    """
    flag = wants_flags(on_invalid)
    if wants_gpu(backend, logits, chain):
        given = _given(prompt, generated, state, mask, negative)
        given |= {"seed": seed, "step": step, "lane": lane}
        return Draw(*load_gpu().draw(logits, chain, flag, checked_top(top), **given))
    batch = prepare(logits, chain, prompt, generated, state, mask, negative, flag)
    batch.set_stream(seed, step, lane)
    return draw_batch(batch, backend, top, flag)[0]


def probs(
    logits: Any,
    chain: Chains,
    *,
    prompt: Any = NOTHING,
    generated: Any = NOTHING,
    state: Any = None,
    mask: Any = None,
    negative: Any = None,
    backend: BackendName = "auto",
) -> Any:
    """The distribution that `sample` draws from: float64 for float64 or a list, else float32.

    >>> probs([2.0, 1.9, -1.0], "TopK(2)").round(3)
    array([0.525, 0.475, 0.   ])
    """
    if wants_gpu(backend, logits, chain):
        given = _given(prompt, generated, state, mask, negative)
        return load_gpu().whole_rows(logits, chain, exponentiate=True, **given)
    return probs_batch(prepare(logits, chain, prompt, generated, state, mask, negative), backend)


def logprobs(
    logits: Any,
    chain: Chains,
    *,
    prompt: Any = NOTHING,
    generated: Any = NOTHING,
    state: Any = None,
    mask: Any = None,
    negative: Any = None,
    backend: BackendName = "auto",
) -> Any:
    """The logarithm of `probs`. It is -inf exactly where a token was removed.

    >>> logprobs([2.0, 1.9, -1.0], "TopK(2)").round(3)
    array([-0.644, -0.744,   -inf])
    """
    if wants_gpu(backend, logits, chain):
        given = _given(prompt, generated, state, mask, negative)
        return load_gpu().whole_rows(logits, chain, exponentiate=False, **given)
    batch = prepare(logits, chain, prompt, generated, state, mask, negative)
    return shaped(batch, narrow(_whole_rows(batch, backend), batch.result_type))


def _given(*values: Any) -> dict[str, Any]:
    return dict(zip(("prompt", "generated", "state", "mask", "negative"), values, strict=True))


def checked_top(top: int) -> int:
    return _TOP.check("top", top) or 0


def prepare(
    logits: Any,
    chain: Chains,
    prompt: Any,
    generated: Any,
    state: Any,
    mask: Any,
    negative: Any,
    flag: bool = False,
) -> Batch:
    batch = Batch(logits, chain, mask, negative)
    batch.set_history(prompt, generated, flag)
    if state is not None:
        batch.set_state(state)
    return batch


def draw_batch(batch: Batch, backend: str, top: int, flag: bool) -> tuple[Draw, Ids, list[State]]:
    """The caller's result, and its tokens and states with one entry for each row."""
    top = min(checked_top(top), batch.vocabulary)
    scores = mixture.draw(choose(backend, batch), batch, top)
    tokens = checked(batch, scores.token, flag)
    states = next_states(batch, tokens, scores)
    return make_draw(batch, tokens, scores, states), tokens, states


def probs_batch(batch: Batch, backend: str) -> Any:
    rows = _whole_rows(batch, backend)
    with np.errstate(under="ignore"):
        return shaped(batch, np.exp(rows, out=rows).astype(batch.result_type, copy=False))


def _whole_rows(batch: Batch, backend: str) -> Array:
    rows, faults = mixture.logprobs(choose(backend, batch), batch)
    checked(batch, faults, flag=False)
    return rows
