"""`kept` replaces only declared cuts. This refuses a score that any other cut would spoil."""

import contextlib
import itertools

import numpy as np

from logitsieve.backends import reference
from logitsieve.chain import Ids
from logitsieve.core.arrays import Array
from logitsieve.core.batch import Batch
from logitsieve.core.errors import row_error
from logitsieve.plan.lowering import Role
from logitsieve.scoring.chunks import Chunk


def refuse_custom_cuts(chunk: Chunk) -> None:
    """Raise if a user's stage removes any kept token, which changes every token's score there."""
    sets = chunk.inputs.kept
    if sets is None or all(one.role != Role.UNKNOWN for one in chunk.plan.unlowered):
        return
    batch = Batch(chunk.request())
    outcomes = range(1 << len(chunk.plan.chances))  # A subclass of XTC acts only in some.
    for (row, kept), gates in itertools.product(enumerate(map(sets.at, chunk.positions)), outcomes):
        with contextlib.suppress(reference.InvalidRowError):  # Scoring the row reports it.
            for step in reference.trace(batch.row(row), gates):
                one = step.planned
                if one and one.role == Role.UNKNOWN and len(lost := _removed(step, kept)):
                    raise row_error(
                        row,
                        f"{one.name} removes token {lost[0]}, which kept holds, "
                        "and kept cannot replace a cut of your own unless it is a subclass of "
                        "logitsieve.Cut: make it one, or score without kept",
                    )


def _removed(step: reference.StageRun, kept: Array | None) -> Ids:
    removed = (step.before > -np.inf) & (step.after == -np.inf)
    return np.flatnonzero(removed) if kept is None else kept[removed[kept]]
