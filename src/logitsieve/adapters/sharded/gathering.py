"""The way for any chain: every rank gets the whole row, and draws from it."""

import numpy as np

from logitsieve.adapters.sharded.exchange import Talk
from logitsieve.adapters.sharded.tokens import Layout
from logitsieve.backends.arrays import Array, widen
from logitsieve.backends.batch import Batch
from logitsieve.backends.choice import pick


def draw_gathered(
    row: Batch, part: Array, negative: Array | None, layout: Layout, backend: str
) -> Talk[int]:
    kind, row.negative = row.logits.dtype, None
    row.logits = widen((yield from _gathered(part, layout)), kind)
    if negative is not None and row.plans[0].needs_negative:
        row.negative = widen((yield from _gathered(negative, layout)), kind)
    if row.plans[0].custom is None:
        return int(pick(backend, row)[0])
    return (yield from _agreed_pick(row, backend))


def _gathered(part: Array, layout: Layout) -> Talk[Array]:
    parts = yield np.pad(part, (0, layout.widths.max() - len(part)))
    trimmed = [one[:width] for one, width in zip(parts, layout.widths, strict=True)]
    return np.concatenate(trimmed)[None]


def _agreed_pick(row: Batch, backend: str) -> Talk[int]:
    """A user's stage may fail on one rank alone, or give another token there."""
    try:
        token = int(pick(backend, row)[0])
    except Exception:
        yield np.array([False, 0])
        raise
    has_worked, tokens = (yield np.array([True, token])).T
    if not has_worked.all():
        raise RuntimeError(f"a stage failed on rank {has_worked.argmin()}: see its error")
    return int(tokens[0])
