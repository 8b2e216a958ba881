"""Turns what a backend gives into what the caller gets."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from logitsieve.chain import Floats, Ids
from logitsieve.core.arguments import State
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
        raw_logprob: The token's log-probability under the model alone, or None with `raw=False`.
        state: A tuple with an entry for each stage that has state. For a batch it is a list of
            such tuples.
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


class Outputs(NamedTuple):
    """What is wanted of a draw, besides the token, its log-probability and the next state."""

    top: int = 0
    raw: bool = False
    kept: bool = False


class RowResults(NamedTuple):
    """A token for each row and what is known of it. An invalid row has an error for its token."""

    token: Ids
    logprob: Floats
    raw_logprob: Floats
    top_tokens: Ids
    top_logprobs: Floats
    state: list[State]
    """It has not moved if the row is invalid, or if the chain removed its token."""
    kept: list[Array | None]
    """It is empty unless it was asked for."""

    @classmethod
    def blank(cls, batch: Batch, outputs: Outputs) -> "RowResults":
        size, top = batch.size, outputs.top
        return cls(
            np.zeros(size, np.int64),
            np.full(size, -np.inf),
            np.full(size, -np.inf),
            np.full((size, top), -1, np.int64),
            np.full((size, top), -np.inf),
            list(batch.state or [()] * size),
            [None for _ in range(size * outputs.kept)],
        )

    @classmethod
    def joined(cls, parts: list["RowResults"]) -> "RowResults":
        *tables, states, kept = zip(*parts, strict=True)
        lists = ([item for part in column for item in part] for column in (states, kept))
        return cls._make([*map(np.concatenate, tables), *lists])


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


def next_states(batch: Batch, scores: RowResults) -> list[State]:
    for row in batch.invalid_rows if batch.state else ():
        scores.state[row] = batch.state[row]  # type: ignore[index]
    return scores.state


def make_draw(batch: Batch, tokens: Ids, scores: RowResults, outputs: Outputs) -> Draw:
    states, kept = next_states(batch, scores), []
    for token, ids in zip(tokens.tolist(), scores.kept, strict=False):
        ids = np.empty(0, np.int32) if token < 0 else ids
        kept.append(None if ids is None else like_input(ids, batch.device))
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
        numbers(scores.raw_logprob) if outputs.raw else None,
        states if batch.shape else states[0],
        top_tokens,
        top_logprobs,
        (kept if batch.shape else kept[0]) if outputs.kept else None,
    )
