"""The sets of survivors that a rollout kept."""

from typing import Any

import numpy as np

from logitsieve.chain import Ids
from logitsieve.core import arguments
from logitsieve.core.arguments import PADDING, Shape
from logitsieve.core.arrays import Array, is_tensor, to_numpy

Kept = list[Ids | None]


def read_kept(kept: Any, shape: Shape, vocabulary: int, name: str = "kept") -> Kept:
    """For each position in turn, its ids in ascending order, or None for all."""
    if kept is None:
        return [None] * int(np.prod(shape))
    kept = to_numpy(kept, name) if is_tensor(kept) else kept
    if not isinstance(kept, list | tuple | range) and getattr(kept, "ndim", 0) == 0:
        raise TypeError(f"{name} must be {'a list' if shape else 'ids or None'}, not {kept!r:.40}")
    if not shape:
        ids = arguments.read_history(name, kept, None)
        if isinstance(ids, list):
            raise ValueError(f"{name} must be one position's ids, but it is nested more deeply")
        return [np.unique(arguments.check_ids(name, ids[ids != PADDING], vocabulary))]
    if len(kept) != shape[0]:
        raise ValueError(
            f"{name} has {len(kept)} entries where tokens has {shape[0]}: kept must be nested "
            "like tokens, with ids or None for each, or be one array padded with -1"
        )
    parts = (read_kept(one, shape[1:], vocabulary, f"{name}[{i}]") for i, one in enumerate(kept))
    return [ids for part in parts for ids in part]


def as_table(kept: Kept) -> Ids:
    """A line for each position, padded with -1."""
    lines = [ids for ids in kept if ids is not None]
    table = np.full((len(lines), max(map(len, lines))), PADDING)
    for line, ids in zip(table, lines, strict=True):
        line[: len(ids)] = ids
    return table


def as_mask(kept: Kept, vocabulary: int) -> Array:
    words = np.zeros((len(kept), -(-vocabulary // 32)), np.uint32)
    for line, ids in zip(words, kept, strict=True):
        if ids is None:
            line[:] = 2**32 - 1
        else:
            np.bitwise_or.at(line, ids // 32, np.uint32(1) << (ids % 32).astype(np.uint32))
    return words
