"""`kept` replaces only the built-in cuts. This refuses a score that a user's cut would spoil."""

import contextlib
import itertools

import numpy as np

from logitsieve.along.roles import Role, role_of
from logitsieve.along.runs import Run
from logitsieve.backends import reference
from logitsieve.chain import Ids
from logitsieve.core.batch import Batch
from logitsieve.core.faults import row_error


def refuse_custom_cuts(run: Run) -> None:
    """Raise if a user's stage removes any kept token, which changes every token's score there."""
    sequence = run.sequence
    custom = [i for i, stage in enumerate(sequence.chain) if role_of(stage) == Role.UNKNOWN]
    if sequence.kept is None or not custom:
        return
    batch = Batch(run.request())
    outcomes = range(1 << len(sequence.plan.chances))  # A subclass of XTC acts only in some.
    for (row, kept), coins in itertools.product(enumerate(sequence.kept[run.span]), outcomes):
        steps = itertools.islice(reference.walk(batch.row(row), coins), 1, custom[-1] + 2)
        with contextlib.suppress(reference.RowFaultError):  # Scoring the row reports it.
            for index, step in enumerate(steps):
                if index in custom and len(lost := _removed(step, kept)):
                    raise row_error(
                        row,
                        f"{type(step.stage).__name__} removes token {lost[0]}, which kept holds, "
                        "and kept cannot replace a cut of your own: score without kept, or leave "
                        "the stage out of the chain if it only removes tokens",
                    )


def _removed(step: reference.StageRun, kept: Ids | None) -> Ids:
    removed = (step.before > -np.inf) & (step.after == -np.inf)
    return np.flatnonzero(removed) if kept is None else kept[removed[kept]]
