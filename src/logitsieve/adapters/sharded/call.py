"""The public call: ranks agree on the job, so that none can fail or go its own way alone."""

import math
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from logitsieve.adapters.sharded.exchange import Ranks
from logitsieve.adapters.sharded.rows import Layout, draw_row
from logitsieve.backends.arrays import FLOAT32, FLOAT64, Array, read_logits, widen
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
    layout = Layout(np.cumsum([0, *said[:, 1].tolist()]).tolist(), ranks.own)
    seed = int(said[0, 2]) if seed is None else seed

    def read_rest() -> tuple[tuple[Batch, bool], list[int]]:
        check_name(backend)
        flag, other, is_sliced = wants_flags(on_invalid), None, False
        if negative is not None:
            other, _ = read_logits(negative, "negative")
            is_sliced = other.shape[-1] == array.shape[-1]
        other = _in_place(other, layout) if other is not None and is_sliced else negative
        batch = prepare(
            _in_place(array, layout), chain, prompt, generated, state, mask, other, flag
        )
        batch.set_stream(seed, step, lane)
        batch.device = device
        return (batch, flag), [_fingerprint(batch, flag)]

    (batch, flag), _ = _agreed(ranks, read_rest, 1, "chain, seed, step, history, state and mask")
    talks = [draw_row(batch.row(row), layout, backend) for row in range(batch.size)]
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


def _in_place(array: Array, layout: Layout) -> Array:
    """Whole rows with other ranks' tokens masked. Ids, and so noises, are then the true ones."""
    kind = FLOAT64 if array.itemsize == 8 else FLOAT32
    whole = np.full((*array.shape[:-1], layout.starts[-1]), -math.inf, kind)
    whole[..., layout.own_slice] = widen(array, kind)
    return whole


def _digest(*values: Any) -> int:
    digest = 0
    for value in values:
        is_array = isinstance(value, np.ndarray)
        digest = zlib.crc32(value.tobytes() if is_array else repr(value).encode(), digest)
    return digest


def _fingerprint(batch: Batch, flag: bool) -> int:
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
    negative = None if batch.negative is None else batch.negative.dtype
    counters = (batch.seed, batch.step, batch.lane)
    return _digest(rows, *counters, batch.state, batch.mask, batch.spoiled, negative, flag)
