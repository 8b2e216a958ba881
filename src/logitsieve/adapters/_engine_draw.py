"""The chain's log-probabilities for a serving engine that makes the draw itself.

The engine then reports the chain's log-probabilities and survivors as if they were its own. We
learn the token only at the next step, so a row with feedback stages is kept until then.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from logitsieve.backends.dispatch import backend_for
from logitsieve.chain import Ids
from logitsieve.core.request import Request
from logitsieve.plan import Plan, State
from logitsieve.sampling import logprobs
from logitsieve.support.extras import require

torch = require("torch", "gpu")


@dataclasses.dataclass
class Row:
    """All that a draw depends on, apart from the logits."""

    plan: Plan
    seed: int
    step: int
    prompt: Ids
    generated: Ids
    state: State
    returns_mask: bool = False
    logits: Any = None
    """`write_logprobs` keeps a copy here if the row is valid and has feedback stages."""


def row_arguments(rows: Sequence[Row]) -> dict[str, Any]:
    """The arguments of `sample` or `logprobs` that say which chain runs, and after what."""
    given: dict[str, Any] = {"chain": [row.plan for row in rows]}
    if any(row.plan.reads_history for row in rows):
        given["prompt"] = [row.prompt for row in rows]
        given["generated"] = [row.generated for row in rows]
    if any(row.state for row in rows):
        given["state"] = [row.state for row in rows]
    return given


def write_logprobs(logits: Any, rows: Sequence[Row]) -> list[bool]:
    """Replace logits with log-probabilities, and say which rows are valid. Others stay as they are.

    They agree with `draw`'s. So they are those of the mixture of the random gates' outcomes, but
    with a sampling mask they are one outcome's, which is what `score` computes from the mask.
    """
    for row in rows:
        if row.returns_mask and row.plan.is_mixture:
            row.plan = _draw_outcome(row)
    try:
        result = logprobs(logits, **row_arguments(rows))
    except ValueError:  # It names only the first invalid row.
        if len(rows) == 1:
            return [False]
        return [write_logprobs(logits[i : i + 1], [row])[0] for i, row in enumerate(rows)]
    for index, row in enumerate(rows):
        row.logits = logits[index].clone() if row.state else None
    logits.copy_(result)
    return [True] * len(rows)


def states_after(rows: Sequence[Row], tokens: Sequence[int]) -> list[State]:
    """The feedback state after each token. One that the chain removed does not move it."""
    states = [row.state for row in rows]
    moving = {
        index: _with_outcome(row, token)
        for index, (row, token) in enumerate(zip(rows, tokens, strict=True))
        if row.logits is not None and 0 <= token < len(row.logits)
    }
    if moving:
        request = _request(list(moving.values()))
        given = np.array([tokens[index] for index in moving], np.int64)
        for index, state in zip(
            moving, backend_for(request).advance(request, given)[1], strict=True
        ):
            states[index] = state
    return states


def _request(rows: Sequence[Row]) -> Request:
    logits = torch.stack([row.logits for row in rows])
    return Request(logits, flag=True, seed=0, lane=0, step=0, **row_arguments(rows))


def _with_outcome(row: Row, token: int) -> Row:
    """The state depends on how the gates fell, which a token from the mixture leaves open.

    Drawing the outcome by Bayes' rule gives token and state the joint distribution of `draw`'s.
    """
    if not row.plan.is_mixture:
        return row
    request = _request([dataclasses.replace(row, plan=plan) for _, plan in _outcomes(row.plan)])
    tokens = np.full(len(request.logits), token, np.int64)
    likelihoods = backend_for(request).logprobs_of(request, tokens)
    return dataclasses.replace(row, plan=_draw_outcome(row, likelihoods))


def _draw_outcome(row: Row, log_likelihoods: Any = 0.0) -> Plan:
    """By Gumbel-max, with noise that is the same on every rank and at every try of this step."""
    outcomes = _outcomes(row.plan)
    noise = np.random.default_rng([row.step, row.seed]).gumbel(size=len(outcomes))
    scores = noise + [math.log(chance) for chance, _ in outcomes] + log_likelihoods
    return outcomes[int(scores.argmax())][1]


@functools.lru_cache(256)
def _outcomes(plan: Plan) -> tuple[tuple[float, Plan], ...]:
    return tuple(plan.outcomes())
