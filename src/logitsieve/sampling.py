"""The public calls. They keep nothing between calls; `Sampler` does that for you."""

from collections.abc import Sequence
from typing import Any, Literal

from logitsieve.backends.dispatch import backend_for
from logitsieve.backends.single_row import FAST, try_pick
from logitsieve.core.plan import ChainLike
from logitsieve.core.request import NOTHING, Request
from logitsieve.core.results import Draw, wants_flags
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
    bare = prompt is generated is NOTHING and lane is state is mask is negative is None
    if (
        bare
        and backend in FAST
        and (done := try_pick(logits, chain, seed, 0 if step is None else step))
    ):
        return done[1]
    request = Request(
        logits, chain, backend, flag, mask, negative, seed, lane, step, prompt, generated, state
    )
    return backend_for(request).sample(request)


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
    request = Request(
        logits, chain, backend, flag, mask, negative, seed, lane, step, prompt, generated, state
    )
    return backend_for(request).draw(request, checked_top(top))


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
    request = Request(
        logits, chain, backend, False, mask, negative, 0, 0, 0, prompt, generated, state
    )
    return backend_for(request).logprobs(request, exponentiate=True)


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
    request = Request(
        logits, chain, backend, False, mask, negative, 0, 0, 0, prompt, generated, state
    )
    return backend_for(request).logprobs(request, exponentiate=False)


def checked_top(top: int) -> int:
    return _TOP.check("top", top) or 0
