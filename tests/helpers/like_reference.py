"""Holding a fast backend to the reference."""

import dataclasses

import numpy as np

import logitsieve as ls
from logitsieve.stages.parameters import Number


def observe(logits, chain, arguments, seed, backend):
    try:
        logprobs = ls.logprobs(logits, chain, backend=backend, **arguments)
        tokens = [
            ls.sample(logits, chain, seed=seed, step=n, backend=backend, **arguments)
            for n in range(3)
        ]
        draw = ls.draw(logits, chain, seed=seed, step=0, top=3, backend=backend, **arguments)
    except ValueError as error:
        assert "no token is left" in str(error)  # noqa: PT017
        return str(error).split(",")[0]
    assert not np.isnan(logprobs).any()
    assert np.isfinite(draw.logprob)
    return logprobs, tokens, draw


def difference(expected, actual, tolerance):
    """What differs between two observations, or None."""
    if isinstance(expected, str) or isinstance(actual, str):
        return None if expected == actual else "the error"
    (logprobs, tokens, draw), (other_logprobs, other_tokens, other) = expected, actual

    def close(a, b):
        return np.allclose(a, b, rtol=tolerance, atol=tolerance)

    checks = {
        "the kept set": lambda: np.array_equal(logprobs > -np.inf, other_logprobs > -np.inf),
        "the probabilities": lambda: close(
            np.maximum(logprobs, -80), np.maximum(other_logprobs, -80)
        ),
        "the tokens": lambda: tokens == other_tokens and draw.token == other.token,
        "the draw": lambda: close(
            [draw.logprob, draw.raw_logprob], [other.logprob, other.raw_logprob]
        ),
        "the state": lambda: close(draw.state, other.state),
        "the top": lambda: close(np.exp(draw.top_logprobs), np.exp(other.top_logprobs)),
    }
    return next((name for name, check in checks.items() if not check()), None)


def nudged(logits, chain, size):
    """The same call moved by a relative `size`, in ways that keep equal logits equal."""

    def nudge(stage, factor):
        numbers = {n: d for n, d in stage.domains().items() if isinstance(d, Number)}
        # Exact values matter here: only a slope of 1 allows a decay, and a curve of 1 keeps order.
        numbers = {n: d for n, d in numbers.items() if n not in ("slope", "curve")}
        moved = {n: min(max(getattr(stage, n) * factor, d.low), d.high) for n, d in numbers.items()}
        return dataclasses.replace(stage, **moved)

    wide = logits.astype(np.float64)
    finite = np.where(wide > -np.inf, wide, 0)
    for sign in (1, -1):
        for index in range(len(chain)):
            yield wide, chain[:index] | nudge(chain[index], 1 + sign * size) | chain[index + 1 :]
        yield wide * (1 - size * (1 + sign * np.sin(np.clip(finite, -99, 99) * 37)) / 2), chain


def is_like_reference(call, seed, backend):
    """Fails on a difference, but gives False for the answer of a slightly nudged reference."""
    logits, chain, arguments = call
    before = logits.copy()
    exact = logits.dtype == np.float64
    expected = observe(logits, chain, arguments, seed, "reference")
    actual = observe(logits, chain, arguments, seed, backend)
    assert logits.tobytes() == before.tobytes()
    if not (problem := difference(expected, actual, 1e-9 if exact else 2e-5)):
        return True
    # The backends may part only where a comparison is next to a tie. Then a tiny nudge changes the
    # reference's own answer, and the backend must give that other answer.
    nearby = nudged(logits, chain, 1e-12 if exact else 1e-6)
    answers = (observe(*near, arguments, seed, "reference") for near in nearby)
    assert any(
        difference(expected, answer, 1e-3) and not difference(answer, actual, 1e-3)
        for answer in answers
    ), f"{problem} must be the reference's, or a nudged reference's"
    return False
