"""The sets of survivors that a rollout kept."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from logitsieve.chain import NO_IDS, Ids
from logitsieve.core import arguments
from logitsieve.core.arguments import PADDING, Shape
from logitsieve.core.arrays import Array, is_tensor, to_numpy

LISTED, EVERY_TOKEN = -1, 0
_ALWAYS_SMALL, _SMALL_SHARE = 1024, 64
"""A gathered logit costs as much as dozens in a whole row."""
_FEW_ROWS = 4
"""Whole rows start with a pass over the head, which costs more than gathering this many."""


class KeptSets(NamedTuple):
    """A set for each position of a batch, in one flat order. Small sets are lists, others masks."""

    ids: Array
    """The lists end to end, each ascending, as int32."""
    offsets: Ids
    """Where each position's list starts, and where the last ends."""
    masks: Array
    """Packed rows. The first, `EVERY_TOKEN`, stands for a set of None."""
    mask_index: Ids
    """For each position its row of `masks`, or `LISTED`."""

    def positions(self) -> Ids:
        """The position of each of `ids`."""
        return np.repeat(np.arange(len(self.mask_index)), np.diff(self.offsets))

    def entries(self, positions: range) -> slice:
        """The part of `ids` that belongs to these positions."""
        return slice(self.offsets[positions.start], self.offsets[positions.stop])

    def at(self, position: int) -> Array | None:
        if (row := self.mask_index[position]) == LISTED:
            return self.ids[self.offsets[position] : self.offsets[position + 1]]
        if row == EVERY_TOKEN:
            return None
        bits = self.masks[row].astype("<u4", copy=False).view(np.uint8)
        return np.flatnonzero(np.unpackbits(bits, bitorder="little"))

    def removes_any(self, positions: range) -> bool:
        return bool((self.mask_index[positions.start : positions.stop] != EVERY_TOKEN).any())

    def as_mask(self, positions: range) -> Array:
        index = self.mask_index[positions.start : positions.stop]
        words, ids = self.masks[index], self.ids[self.entries(positions)]
        words[index == LISTED] = 0
        sizes = np.diff(self.offsets[positions.start : positions.stop + 1])
        rows, bits = np.repeat(np.arange(len(index)), sizes), (ids % 32).astype(np.uint32)
        np.bitwise_or.at(words, (rows, ids // 32), np.uint32(1) << bits)
        return words


def read_kept(kept: Any, has_token: Array, vocabulary: int) -> KeptSets:
    """`has_token` has the shape of the tokens. A position of padding gets an empty set."""
    pairs = zip(_sets_in(kept, has_token.shape, "kept"), has_token.ravel().tolist(), strict=True)
    sets = [ids if is_real else NO_IDS for ids, is_real in pairs]

    def check(position: int, ids: Array) -> Array:
        name = "kept" + "".join(f"[{i}]" for i in np.unravel_index(position, has_token.shape))
        return arguments.check_ids(name, ids.astype(np.int64), vocabulary)

    sizes = np.array([-1 if ids is None else len(ids) for ids in sets], np.int64)
    large = np.flatnonzero(sizes > max(vocabulary // _SMALL_SHARE, _ALWAYS_SMALL))
    large = large if sizes[large].sum() > _FEW_ROWS * vocabulary else NO_IDS
    mask_index = np.where(sizes < 0, EVERY_TOKEN, LISTED)
    masks = np.full((len(large) + 1, -(-vocabulary // 32)), 2**32 - 1, np.uint32)
    for row, position in enumerate(large.tolist(), 1):
        allowed = np.zeros(vocabulary, bool)
        allowed[check(position, sets[position])] = True
        mask_index[position], masks[row] = row, arguments.read_mask(allowed, (), vocabulary)

    is_listed = mask_index == LISTED
    ids = np.concatenate([NO_IDS, *itertools.compress(sets, is_listed)])
    positions = np.repeat(np.arange(len(sets)), sizes * is_listed)
    if len(outside := np.flatnonzero((ids < 0) | (ids >= vocabulary))):
        check(positions[outside[0]], ids[outside[:1]])
    keys = positions * vocabulary + ids
    if (keys[1:] <= keys[:-1]).any():
        keys.sort()
        positions, ids = np.divmod(keys[np.diff(keys, prepend=-1) > 0], vocabulary)
    offsets = np.searchsorted(positions, np.arange(len(sets) + 1))
    return KeptSets(ids.astype(np.int32), offsets, masks, mask_index)


def _sets_in(kept: Any, shape: Shape, name: str) -> Iterator[Any]:
    """For each position in turn, its ids without padding, or None for all."""
    if kept is None:
        yield from itertools.repeat(None, math.prod(shape))
        return
    kept = _on_host(kept, name, "a list")
    if len(kept) != shape[0]:
        raise ValueError(
            f"{name} has {len(kept)} entries where tokens has {shape[0]}: kept must be nested "
            "like tokens, with ids or None for each, or be one array padded with -1"
        )
    for index, one in enumerate(kept):
        if len(shape) > 1:
            yield from _sets_in(one, shape[1:], f"{name}[{index}]")
        else:
            yield None if one is None else _one_set(one, f"{name}[{index}]")


def _one_set(ids: Any, name: str) -> Any:
    ids = _on_host(ids, name, "ids or None")
    # A signed array is not widened, since large sets would take more memory than their logits.
    if not (type(ids) is np.ndarray and ids.ndim == 1 and ids.dtype.kind == "i"):
        ids = arguments.read_history(name, ids, None)
    if isinstance(ids, list):
        raise ValueError(f"{name} must be one position's ids, but it is nested more deeply")
    return ids[ids != PADDING] if len(ids) and ids.item(ids.argmin()) == PADDING else ids


def _on_host(value: Any, name: str, expected: str) -> Any:
    value = to_numpy(value, name) if type(value) is not np.ndarray and is_tensor(value) else value
    if not getattr(value, "ndim", 0) and not isinstance(value, list | tuple | range):
        raise TypeError(f"{name} must be {expected}, not {value!r:.40}")
    return value
