"""Turns what a backend gives into what the caller gets."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from logitsieve.chain import Floats, Ids
from logitsieve.core.arguments import State, of_row
from logitsieve.core.arrays import Array, like_input, narrow
from logitsieve.core.batch import Batch
from logitsieve.core.errors import error_for_token
from logitsieve.support.pickling import Versioned

FLAGGED = -1


@dataclass(frozen=True)
class Draw(Versioned):
    """A token for each row, with its log-probabilities and the state to pass to the next call.

    For a single row that is not a tensor, the first three fields are plain numbers. A row flagged
    as invalid has token -1, log-probabilities of NaN and the state that it came with.

    Attributes:
        token: The token id, as `sample` returns it.
        logprob: The token's log-probability after the mask and the chain, as `logprobs` gives it.
            With `kept=True` it is as `score` gives it with `kept`: an `XTC` that acts on only some
            steps then counts as it acted in this draw, here and in the `top_` fields.
        raw_logprob: The token's log-probability under the model alone.
        state: A tuple with a number for each feedback stage; for a batch, a list of such tuples.
        top_tokens: With `top=n`, the ids of the `min(n, V)` likeliest tokens after the chain, best
            first, padded with -1 if fewer are left. Otherwise None.
        top_logprobs: The log-probabilities of `top_tokens`, padded with `-inf`, or None.
        kept: With `kept=True`, the ids of the survivors as ascending int32, or None if the mask and
            the chain removed nothing. For a batch it is a list with one of these for each row, and
            a flagged row has no ids. `score` takes them as its `kept`.
    """

    token: Any
    logprob: Any
    raw_logprob: Any
    state: Any
    top_tokens: Any = None
    top_logprobs: Any = None
    kept: Any = None


class RowResults(NamedTuple):
    """A token for each row and what is known of it. Only `token` is defined for a invalid row."""

    token: Ids
    logprob: Floats
    raw_logprob: Floats
    learned: Floats
    """The token's log-probability at each feedback stage."""
    top_tokens: Ids
    top_logprobs: Floats

    @classmethod
    def blank(cls, batch: Batch, top: int) -> "RowResults":
        rows, slots = batch.size, max((len(plan.initial_state) for plan in batch.plans), default=0)
        return cls(
            np.zeros(rows, np.int64),
            np.full(rows, -np.inf),
            np.full(rows, -np.inf),
            np.full((rows, slots), -np.inf),
            np.full((rows, top), -1, np.int64),
            np.full((rows, top), -np.inf),
        )


def wants_flags(on_invalid: str) -> bool:
    if on_invalid not in ("raise", "flag"):
        raise ValueError(f"on_invalid must be 'raise' or 'flag', not {on_invalid!r}")
    return on_invalid == "flag"


def checked(batch: Batch, tokens: Ids, flag: bool) -> Ids:
    """Raise for the first invalid row, or mark every invalid row."""
    if batch.size == 1 and tokens.item() >= 0 and not batch.invalid_rows:
        return tokens
    if flag:
        tokens = np.maximum(tokens, FLAGGED)
        tokens[list(batch.invalid_rows)] = FLAGGED
    elif (tokens < 0).any():
        row = int((tokens < 0).argmax())
        raise error_for_token(batch, row, int(tokens[row]))
    return tokens


def shaped(batch: Batch, values: Array) -> Any:
    """Give values with one entry for each row the caller's leading axes, kind and device."""
    if batch.device is None and not batch.shape and values.ndim == 1:
        return values.item()
    shape = batch.shape + values.shape[1:]
    return like_input(np.ascontiguousarray(values).reshape(shape), batch.device)


def next_states(batch: Batch, tokens: Ids, scores: RowResults) -> list[State]:
    """Move each row's state, unless the row has no token or the chain removed its token."""
    if batch.state is None:
        return [()] * batch.size
    states = []
    rows = zip(
        batch.state, tokens.tolist(), scores.logprob.tolist(), scores.learned.tolist(), strict=True
    )
    for row, (state, token, logprob, learned) in enumerate(rows):
        if token >= 0 and logprob > -math.inf:
            state = of_row(batch.plan, row).next_state(state, learned)
        states.append(state)
    return states


def make_draw(
    batch: Batch, tokens: Ids, scores: RowResults, states: list[State], kept: Any
) -> Draw:
    flagged = tokens < 0

    def numbers(values: Array) -> Any:
        values = narrow(values, batch.result_type)
        values[flagged] = np.nan
        return shaped(batch, values)

    top_tokens = top_logprobs = None
    if scores.top_tokens.shape[1]:
        top_tokens = shaped(batch, np.where(flagged[:, None], FLAGGED, scores.top_tokens))
        top_logprobs = numbers(scores.top_logprobs)
    return Draw(
        shaped(batch, tokens),
        numbers(scores.logprob),
        numbers(scores.raw_logprob),
        states if batch.shape else states[0],
        top_tokens,
        top_logprobs,
        kept if batch.shape or kept is None else kept[0],
    )
