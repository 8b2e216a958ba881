"""The public call: ranks agree on the job, so that none can fail or go its own way alone."""

import math
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from logitsieve.adapters.sharded.exchange import Ranks
from logitsieve.adapters.sharded.rows import draw_row
from logitsieve.adapters.sharded.tokens import Layout
from logitsieve.backends.arrays import FLOAT32, FLOAT64, Array, read_logits
from logitsieve.backends.batch import NOTHING, Batch, fresh_seed, of_row
from logitsieve.backends.choice import check_name
from logitsieve.results import checked, shaped, wants_flags
from logitsieve.sampling import BackendName, Chains, OnInvalid, prepare
from logitsieve.stages.base import is_builtin

_T = TypeVar("_T")


def sample(
    part: Any,
    chain: Chains,
    *,
    group: Any = None,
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
    """Give every rank the tokens that `logitsieve.sample` would draw from the whole rows.

    Args:
        part: This rank's slice of the last axis. The slices are in rank order, of any widths.
        group: A `torch.distributed` group, all of whose ranks make this call.
        negative: The same slice of the negative logits, or all of them.

    The other arguments are the same on every rank, and ids and masks span the whole vocabulary.
    With no seed, rank 0 picks one. What raises on one rank raises on all.
    """
    ranks = Ranks(group)

    def read_part() -> tuple[tuple[Array, Any], list[int]]:
        array, device = read_logits(part, "part")
        form = _digest(array.shape[:-1], array.dtype)
        return (array, device), [form, array.shape[-1], fresh_seed()]

    (array, device), said = _agreed(ranks, read_part, 3, "leading shape and type of logits")
    layout = Layout(said[:, 1].astype(np.intp), ranks.own)
    seed = int(said[0, 2]) if seed is None else seed

    def read_rest() -> tuple[tuple[Batch, Array | None, bool], list[int]]:
        check_name(backend)
        flag, other = wants_flags(on_invalid), _own_negative(negative, layout)
        kind = (
            FLOAT64 if any(a is not None and a.itemsize == 8 for a in (array, other)) else FLOAT32
        )
        whole, against = (_stand_in(one, layout, kind) for one in (array, other))
        batch = prepare(whole, chain, prompt, generated, state, mask, against, flag)
        batch.set_stream(seed, step, lane)
        batch.device = device
        return (batch, other, flag), [_fingerprint(batch, other, flag)]

    (batch, other, flag), _ = _agreed(
        ranks, read_rest, 1, "chain, seed, step, history, state and mask"
    )
    parts = _rows(array, batch.size)
    negatives = [None] * batch.size if other is None else _rows(other, batch.size)
    talks = [
        draw_row(batch.row(row), parts[row], negatives[row], layout, backend)
        for row in range(batch.size)
    ]
    return shaped(batch, checked(batch, np.array(ranks.run(talks), np.int64), flag))


def _agreed(
    ranks: Ranks, read: Callable[[], tuple[_T, list[int]]], size: int, what: str
) -> tuple[_T, Array]:
    """Run `read`, and share its `size` numbers, of which the first must be equal on all ranks."""
    try:
        result, numbers = read()
    except Exception:
        ranks.exchange([np.zeros(1 + size, np.uint64)])
        raise
    (said,) = ranks.exchange([np.array([1, *numbers], np.uint64)])
    if not said[:, 0].all():
        raise ValueError(f"rank {said[:, 0].argmin()} was given a bad argument: see its error")
    if (differs := said[:, 1] != said[0, 1]).any():
        raise ValueError(f"every rank needs the same {what}, but 0 and {differs.argmax()} differ")
    return result, said[:, 1:]


def _own_negative(negative: Any, layout: Layout) -> Array | None:
    if negative is None:
        return None
    table, _ = read_logits(negative, "negative")
    if table.shape[-1] not in (len(layout.ids), layout.vocabulary):
        raise ValueError(
            f"negative has {table.shape[-1]} tokens in a row, but this rank's slice has "
            f"{len(layout.ids)} and the vocabulary {layout.vocabulary}"
        )
    return table if table.shape[-1] == len(layout.ids) else table[..., layout.span]


def _stand_in(table: Array | None, layout: Layout, kind: np.dtype[Any]) -> Array | None:
    """Whole rows in shape and type alone, to check the other arguments against."""
    if table is None:
        return None
    return np.broadcast_to(
        np.empty(layout.vocabulary, kind), (*table.shape[:-1], layout.vocabulary)
    )


def _rows(table: Array, count: int) -> Array:
    rows = table.reshape(math.prod(table.shape[:-1]), table.shape[-1])
    return np.broadcast_to(rows, (count, table.shape[-1]))


def _digest(*values: Any) -> int:
    digest = 0
    for value in values:
        is_array = isinstance(value, np.ndarray)
        digest = zlib.crc32(value.tobytes() if is_array else repr(value).encode(), digest)
    return digest


def _fingerprint(batch: Batch, negative: Array | None, flag: bool) -> int:
    # The text of a user's stage can hold an address, which is another in each process.
    texts = {
        plan: _digest(*(s if is_builtin(s) else type(s).__name__ for s in plan.chain))
        for plan in batch.plans
    }
    rows = [
        (
            texts[of_row(batch.plan, row)],
            _digest(of_row(batch.prompt, row), "", of_row(batch.generated, row)),
        )
        for row in range(batch.size)
    ]
    kind = None if negative is None else negative.dtype
    counters = (batch.seed, batch.step, batch.lane)
    return _digest(rows, *counters, batch.state, batch.mask, batch.spoiled, kind, flag)
