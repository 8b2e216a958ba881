"""`kept` replaces only the built-in cuts. This refuses a score that a user's cut would spoil."""

import contextlib
import itertools

import numpy as np

from logitsieve.backends import reference
from logitsieve.chain import Ids
from logitsieve.core.batch import Batch
from logitsieve.core.errors import row_error
from logitsieve.scoring.chunks import Chunk


def refuse_custom_cuts(chunk: Chunk) -> None:
    """Raise if a user's stage removes any kept token, which changes every token's score there."""
    sequence = chunk.sequence
    if sequence.kept is None or not sequence.plan.unlowered:
        return
    batch = Batch(chunk.request())
    outcomes = range(1 << len(sequence.plan.chances))  # A subclass of XTC acts only in some.
    for (row, kept), gates in itertools.product(enumerate(sequence.kept[chunk.span]), outcomes):
        with contextlib.suppress(reference.InvalidRowError):  # Scoring the row reports it.
            for step in reference.trace(batch.row(row), gates):
                if (one := step.planned) and one.ops is None and len(lost := _removed(step, kept)):
                    raise row_error(
                        row,
                        f"{one.name} removes token {lost[0]}, which kept holds, "
                        "and kept cannot replace a cut of your own: score without kept, or leave "
                        "the stage out of the chain if it only removes tokens",
                    )


def _removed(step: reference.StageRun, kept: Ids | None) -> Ids:
    removed = (step.before > -np.inf) & (step.after == -np.inf)
    return np.flatnonzero(removed) if kept is None else kept[removed[kept]]
