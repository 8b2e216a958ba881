"""The public calls. They keep nothing between calls; `Sampler` does that for you."""

from collections.abc import Sequence
from typing import Any, Literal

from logitsieve.backends.dispatch import backend_for
from logitsieve.backends.single_row import FAST, try_row
from logitsieve.core.arrays import wants_gradient
from logitsieve.core.request import NOTHING, Request
from logitsieve.core.results import Draw, Outputs, wants_flags
from logitsieve.plan import ChainLike
from logitsieve.stages.parameters import Count
from logitsieve.support.torch_tracing import eager
from logitsieve.support.warning import warn_caller

Chains = ChainLike | Sequence[ChainLike]
BackendName = Literal["auto", "reference", "cpu", "gpu"]
OnInvalid = Literal["raise", "flag"]

_TOP = Count(0, optional=True)


@eager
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
    """Apply a chain to each row of logits, and draw a token from what is left.

    Nothing is remembered between calls. The same seed and step give the same random numbers, so a
    loop must advance `step` or `generated`. `Sampler` does that for you.

    Args:
        logits: A NumPy array, torch tensor or list with shape `(..., V)`, for a vocabulary of V
            tokens, in float64, float32, float16 or bfloat16. `-inf` masks a token. The logits are
            never modified.
        chain: A stage, a chain or its text, or a list with one for each row. The empty chain, `""`,
            samples the model's own distribution. A list of bare stages that are all of different
            classes is refused, since it could also mean one chain.
        seed: An integer in `[0, 2**64)`, or one for each row. None, alone or in a list, takes a
            fresh seed from the operating system, and touches no global generator.
        step: The position in the seed's random stream: an integer in `[0, 2**32)`, or one for each
            row. By default it is the length of the row's `generated`.
        lane: Which of the seed's independent random streams to use: an integer in `[0, 2**32)`, or
            one for each row. By default, row i of a batch with one seed has lane i, and a row with
            its own seed has lane 0.
        prompt: The prompt's token ids, for stages that read the history. A flat list applies to
            every row. For one history in each row, give a list of lists of any lengths, or a 2-D
            array or tensor padded with -1.
        generated: The token ids generated so far, in the same forms as `prompt`.
        state: The state of the feedback stages, such as `Mirostat`, from the last `draw`. It is a
            tuple with a number for each such stage, or a list with a tuple or None for each row.
            None starts them afresh.
        mask: The tokens allowed before the first stage, for all rows or for each. A row is V
            booleans, or int32 words with token t at bit `t % 32` of word `t // 32`. If there are
            too few words, the tokens past them are masked. In a list of rows, None allows every
            token.
        negative: The negative prompt's logits, for all rows or for each. `Guidance` needs them.
        backend: "cpu" is the compiled kernel, "gpu" the Triton kernels, and "reference" plain NumPy
            in float64. A named backend runs or raises. "auto" takes the GPU for a CUDA tensor, the
            reference for lists with up to 1,024 logits in a row, and otherwise the CPU.
        on_invalid: What to do with a row that holds NaN or `+inf`, or has no token left. "raise"
            raises a `ValueError`. "flag" gives that row token -1 and samples the others, and does
            the same for a row whose history is a tensor with an id outside the vocabulary.

    Returns:
        Token ids with shape `(...)`. For a tensor they are a tensor on the same device. Otherwise
            they are a NumPy array, or an `int` for a single row.

    Examples:
        >>> sample([2.0, 1.9, -1.0], "TopK(2) | Temperature(0.8)", seed=7, step=3)
        0
    """
    flag = on_invalid != "raise" and wants_flags(on_invalid)
    if (
        lane is state is negative is None
        and backend in FAST
        and (done := try_row(logits, chain, seed, step, mask, prompt, generated, None))
    ):
        return done[0]
    request = Request(
        logits, chain, backend, flag, mask, negative, seed, lane, step, prompt, generated, state
    )
    return backend_for(request).sample(request)


@eager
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
    kept: bool = False,
    raw: bool = True,
    backend: BackendName = "auto",
    on_invalid: OnInvalid = "raise",
) -> Draw:
    """Draw tokens as `sample` does, and also return their log-probabilities and the next state.

    `sample` describes the arguments in full.

    Args:
        logits: The model's logits, with shape `(..., V)`.
        chain: A stage, a chain or its text, or a list with one for each row.
        seed: An integer in `[0, 2**64)`, or one for each row. None takes a fresh random seed.
        step: The position in the seed's random stream. By default, the length of `generated`.
        lane: Which of the seed's independent random streams to use, or one for each row.
        prompt: The prompt's token ids, for all rows or for each.
        generated: The token ids generated so far, for all rows or for each.
        state: The feedback stages' state, from the last `draw`. None starts them afresh.
        mask: The tokens allowed before the first stage: booleans, or bits packed in int32.
        negative: The negative prompt's logits, for `Guidance`.
        top: How many of the likeliest tokens after the chain to report as well.
        kept: Whether to report the ids of all the survivors, for `score`. The
            log-probabilities are then those that `score` gives with these ids.
        raw: Whether to report `raw_logprob`, which takes a sum over the whole row.
        backend: "auto", "cpu", "gpu" or "reference".
        on_invalid: For a row that cannot be sampled, "raise" raises and "flag" gives token -1.

    Returns:
        A `Draw`. If the chain has feedback stages, pass its `state` to the next call.

    Examples:
        >>> result = draw([2.0, 1.9, -1.0], "TopK(2)", seed=7, step=3, top=2)
        >>> result.token, round(result.logprob, 3), round(result.raw_logprob, 3)
        (0, -0.644, -0.67)
        >>> result.top_tokens
        array([0, 1])
    """
    flag, outputs = wants_flags(on_invalid), checked_outputs(top, raw, kept)
    if (
        lane is state is negative is None
        and backend in FAST
        and (done := try_row(logits, chain, seed, step, mask, prompt, generated, outputs))
    ):
        return done[0]  # type: ignore[no-any-return]
    request = Request(
        logits, chain, backend, flag, mask, negative, seed, lane, step, prompt, generated, state
    )
    return backend_for(request).draw(request, outputs)


@eager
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
    """Return the distribution that `sample` draws from.

    For an `XTC` that acts on only some steps, this is the exact mixture of both outcomes. `sample`
    describes the arguments in full.

    Args:
        logits: The model's logits, with shape `(..., V)`.
        chain: A stage, a chain or its text, or a list with one for each row.
        prompt: The prompt's token ids, for all rows or for each.
        generated: The token ids generated so far, for all rows or for each.
        state: The feedback stages' state, from the last `draw`. None starts them afresh.
        mask: The tokens allowed before the first stage: booleans, or bits packed in int32.
        negative: The negative prompt's logits, for `Guidance`.
        backend: "auto", "cpu", "gpu" or "reference".

    Returns:
        Probabilities shaped like `logits`, in float64 for float64 or a list, otherwise float32.

    Examples:
        >>> probs([2.0, 1.9, -1.0], "TopK(2)").round(3)
        array([0.525, 0.475, 0.   ])
    """
    request = Request(
        logits, chain, backend, False, mask, negative, 0, 0, 0, prompt, generated, state
    )
    return backend_for(request).logprobs(request, exponentiate=True)


@eager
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
    """Return the natural logarithm of `probs`, which is `-inf` exactly where a token was removed.

    The result carries no gradient; `score` gives one. `sample` describes the arguments in full.

    Args:
        logits: The model's logits, with shape `(..., V)`.
        chain: A stage, a chain or its text, or a list with one for each row.
        prompt: The prompt's token ids, for all rows or for each.
        generated: The token ids generated so far, for all rows or for each.
        state: The feedback stages' state, from the last `draw`. None starts them afresh.
        mask: The tokens allowed before the first stage: booleans, or bits packed in int32.
        negative: The negative prompt's logits, for `Guidance`.
        backend: "auto", "cpu", "gpu" or "reference".

    Returns:
        Log-probabilities shaped like `logits`, in float64 for float64 or a list, otherwise float32.

    Examples:
        >>> logprobs([2.0, 1.9, -1.0], "TopK(2)").round(3)
        array([-0.644, -0.744,   -inf])
    """
    if wants_gradient(logits):
        warn_caller("logprobs carries no gradient: use score for that, or else detach the logits")
    request = Request(
        logits, chain, backend, False, mask, negative, 0, 0, 0, prompt, generated, state
    )
    return backend_for(request).logprobs(request, exponentiate=False)


def checked_flag(name: str, value: bool) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r:.40}")
    return value


def checked_outputs(top: int, raw: bool, kept: bool) -> Outputs:
    if type(top) is int and top >= 0 and type(raw) is type(kept) is bool:  # The checks are slower.
        return Outputs(top, raw, kept)
    return Outputs(checked_top(top), checked_flag("raw", raw), checked_flag("kept", kept))


def checked_top(top: int) -> int:
    return _TOP.check("top", top) or 0
