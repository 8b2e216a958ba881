"""A thread's scratch memory, laid out as a `Row` and the arrays that it points to."""

import functools
import struct
import threading
from ctypes import c_int64
from typing import Any

import numpy as np

from logitsieve.backends.cpu.layout import CALL_BYTES, JOB_BYTES, Row
from logitsieve.backends.cpu.loading import loaded_kernel
from logitsieve.core.arrays import Array
from logitsieve.stream import BLOCK
from logitsieve.support.limits import MAX_STAGES

_CACHE_LINE = 64
_LEAST_CAPACITY = 2048


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def usual_capacity(vocabulary: int) -> int:
    """The list takes 44 bytes a token, so this keeps it under one float32 row."""
    return max(_LEAST_CAPACITY, 1 << max((vocabulary // 12).bit_length() - 1, 0))


class Workspace:
    def __init__(self, vocabulary: int, precision: np.dtype[Any], capacity: int) -> None:
        self.vocabulary, self.precision, self.capacity = vocabulary, precision, capacity
        self.run = loaded_kernel(precision)
        blocks, itemsize = -(-vocabulary // BLOCK), precision.itemsize
        sizes = {
            "empty": BLOCK * itemsize,
            "spare": 2 * BLOCK * itemsize,
            "divisors": MAX_STAGES * 8,
            "block_addresses": blocks * 8,
            "maxima": _round_up(blocks, BLOCK) * itemsize,
            "noise_bounds": _round_up(blocks, BLOCK) * 4,
            "ids": capacity * 4,
            "values": capacity * 8,
            "weights": capacity * 8,
            "keys": 2 * capacity * 4,
            "amounts": 2 * capacity * 8,
            "scratch": blocks * BLOCK * itemsize,
        }
        room = Row.size_in_bytes() + sum(sizes.values()) + _CACHE_LINE * len(sizes)
        self.memory = np.empty(_round_up(room, itemsize) // itemsize, precision)

        fields = {
            "vocabulary": vocabulary,
            "blocks": blocks,
            "single": itemsize == 4,
            "lowest": float(np.finfo(precision).min),
            "capacity": capacity,
            # This follows the vocabulary and not the capacity, which differs between threads.
            "short": usual_capacity(vocabulary) // 2,
        }
        base = self.memory.ctypes.data
        self.address = c_int64(base)
        end = base + Row.size_in_bytes()
        for name, size in sizes.items():
            fields[name] = start = _round_up(end, _CACHE_LINE)
            end = start + size
        struct.pack_into(
            Row.format(), self.memory.data, 0, *(fields.get(n, 0) for n in Row.names())
        )
        empty = int(fields["empty"] - base) // itemsize
        self.memory[empty : empty + BLOCK] = -np.inf

        # The table of a call with one row, which is not worth making anew each time.
        table = np.empty((CALL_BYTES + JOB_BYTES) // 8, np.int64)
        self.table, self.table_address = table.data, c_int64(table.ctypes.data)

    @functools.cached_property
    def kept(self) -> Array:
        """Room for the survivors of a call with one row."""
        return np.empty(self.vocabulary + 1, np.int32)


class _Local(threading.local):
    workspace: Workspace | None = None


_local = _Local()


def workspace_for(vocabulary: int, precision: np.dtype[Any]) -> Workspace:
    workspace = _local.workspace
    if (
        workspace is None
        or workspace.vocabulary != vocabulary
        or workspace.precision is not precision
    ):
        workspace = _local.workspace = Workspace(vocabulary, precision, usual_capacity(vocabulary))
    return workspace


def enlarge(workspace: Workspace) -> Workspace:
    """For a job that lists very many tokens. It is kept, since the next step will list as many."""
    _local.workspace = Workspace(workspace.vocabulary, workspace.precision, 2 * workspace.capacity)
    return _local.workspace
