"""Calling a user's stage, and holding it to the rules that the built-in stages keep."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from logitsieve.chain import RUNNING, Context, Floats, StageAssignmentError
from logitsieve.custom import checked_row
from logitsieve.plan import PlannedStage
from logitsieve.plan.state import conformed

_MOST_REMEMBERED = 2**23
"""How many logits a step remembers the results for, at 16 bytes each."""


class _Step:
    def __init__(self) -> None:
        self.results = defaultdict[tuple[int, int], list[tuple[Floats, Floats]]](list)
        """By row and stage, what `apply` was given and what came of it."""
        self.size = 0


_step: ContextVar[_Step | None] = ContextVar("step", default=None)


@contextlib.contextmanager
def one_step() -> Iterator[None]:
    """For passes over the same rows and histories, which then share the calls of `apply`."""
    token = _step.set(_step.get() or _Step())
    try:
        yield
    finally:
        _step.reset(token)


def apply(planned: PlannedStage, logits: Floats, context: Context, row: int) -> Floats:
    step = _step.get()
    earlier = step.results[row, planned.position] if step else []
    for given, result in earlier:
        if np.array_equal(given, logits):
            return logits if result is given else result
    found = _guarded(planned, planned.stage.apply, logits, context)
    result = logits
    if found is not logits:
        found = checked_row(found, len(logits), "fiu", "logits", planned.stage, "apply")
        result = found.astype(np.float64)  # A copy, since the stage may use its array again.
        # No stage brings back a removed token: a grammar's mask must hold whatever follows it.
        if logits.min() == -np.inf:
            result = np.where(logits > -np.inf, result, -np.inf)
    if step and step.size < _MOST_REMEMBERED:
        step.size += len(logits)
        earlier.append((logits, result))
    return result


def advance(planned: PlannedStage, token: int, logits: Floats, context: Context) -> Any:
    given = _guarded(planned, planned.stage.advance, context.state, token, logits, context)
    if (entry := conformed(given, planned.initial_state)) is None:
        raise ValueError(
            f"{planned.name}.advance must return finite numbers in the form of its initial_state, "
            f"{planned.initial_state}, with integers of at most 2**53, not {given!r:.60}"
        )
    return entry


def _guarded(planned: PlannedStage, method: Callable[..., Any], *arguments: Any) -> Any:
    token = RUNNING.set(planned.stage)
    try:
        return method(*arguments)
    except dataclasses.FrozenInstanceError as error:  # A frozen dataclass has its own guard.
        raise StageAssignmentError(planned.stage, error) from error
    finally:
        RUNNING.reset(token)
