"""Checks on the arguments that come once for a batch or once for each row."""

import math
import numbers
import os
import struct
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from logitsieve.chain import NO_IDS, Ids
from logitsieve.core.arrays import Array, is_tensor, to_numpy
from logitsieve.core.device_state import DeviceState
from logitsieve.plan import Plan, check_chain_list, plan_for
from logitsieve.plan import State as State
from logitsieve.plan.state import conformed, numbers_in
from logitsieve.stages.edit import NO_NEGATIVE

Shape = tuple[int, ...]
PADDING = -1
_SIGNED, _UNSIGNED = np.dtype(np.int64), np.dtype(np.uint64)
_SEQUENCES = (list, tuple, range)  # Building a union at each check would show in a call's time.
_Table = TypeVar("_Table", bound=Any)  # A NumPy array or a tensor.
_History = TypeVar("_History", bound=Ids | list[Ids])
_T = TypeVar("_T")


def fresh_seed() -> int:
    return int.from_bytes(os.urandom(8))


def of_row(value: _T | list[_T], row: int) -> _T:
    return value[row] if isinstance(value, list) else value


def wrong_length(name: str, found: object, shape: Shape) -> ValueError:
    rows = math.prod(shape)
    return ValueError(
        f"{name} has {found}, but the logits have {rows} row{'' if rows == 1 else 's'}: "
        "give one for each row, or a single one with no axis for the batch"
    )


def one_for_each(name: str, items: Sequence[Any], shape: Shape) -> Sequence[Any]:
    if len(items) != math.prod(shape):
        raise wrong_length(name, f"{len(items)} entries", shape)
    return items


def read_plans(
    chain: Any, shape: Shape, vocabulary: int, has_negative: bool
) -> tuple[Plan | list[Plan], list[Plan]]:
    """The plan of all rows or of each, and the distinct ones."""
    of_rows: Plan | list[Plan]
    if isinstance(chain, (list, tuple)):
        check_chain_list(chain)
        of_rows = [plan_for(one) for one in one_for_each("chain", chain, shape)]
        plans = list(dict.fromkeys(of_rows))
    else:
        of_rows = plan_for(chain)
        plans = [of_rows]
    for plan in plans:
        check_named_ids(plan, vocabulary)
        if plan.needs_negative and not has_negative:
            raise ValueError(NO_NEGATIVE)
    return of_rows, plans


def check_named_ids(plan: Plan, vocabulary: int, prefix: str = "chain: ") -> None:
    if plan.largest_id >= vocabulary > 0:
        raise bad_id_error(prefix + plan.largest_id_owner, plan.largest_id, vocabulary)


def read_counters(name: str, value: Any, bits: int, shape: Shape) -> int | Array:
    """A seed, step or lane: one int, or a uint64 array with one for each row."""
    if type(value) is int and 0 <= value < 1 << bits:
        return value
    # Python's integers are kept as objects, since NumPy turns a mix of sizes into floats.
    values = np.array(value, object) if isinstance(value, list | tuple) else to_numpy(value, name)
    if values.dtype.kind not in "iu":
        items = values.ravel().tolist()
        items = [fresh_seed() if name == "seed" and item is None else item for item in items]
        exact = [_counter(name, item, bits) for item in items]
        values = np.array(exact, np.uint64).reshape(values.shape)
    elif values.size:
        _counter(name, int(values.min()), bits)
        _counter(name, int(values.max()), bits)
    if values.ndim == 0:
        return int(values)
    if values.shape not in (shape, (math.prod(shape),)):
        raise wrong_length(name, f"shape {values.shape}", shape)
    return values.astype(np.uint64).ravel()


def _counter(name: str, value: Any, bits: int) -> int:
    value = value.tolist() if is_tensor(value) else value
    problem = f"{name} must be an integer in [0, 2**{bits}), or one for each row, not {value!r}"
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(problem)
    if not 0 <= int(value) < 1 << bits:
        raise ValueError(problem)
    return int(value)


def read_history(name: str, value: Any, shape: Shape | None) -> Ids | list[Ids]:
    """Token ids: one array for all rows, or a list with one for each. Ranges are not checked.

    With no `shape`, any number of rows is accepted.
    """
    if isinstance(value, _SEQUENCES):
        if not value:
            return NO_IDS
        if isinstance(value[0], int) or not _has_length(value[0]):
            return _flat_ids(name, value)
        rows = [_flat_ids(name, row) for row in _nested_rows(value, len(shape or ()))]
    elif value is None:
        return NO_IDS
    elif (table := to_numpy(value, name)).ndim < 2:
        return _flat_ids(name, table if table.ndim else value)
    else:
        flat = _flat_ids(name, table.ravel()).reshape(math.prod(table.shape[:-1]), table.shape[-1])
        rows = [row[row != PADDING] for row in flat] if (flat == PADDING).any() else list(flat)
    if shape is not None:
        one_for_each(name, rows, shape)
    return rows


def _has_length(value: Any) -> bool:
    return isinstance(value, _SEQUENCES) or getattr(value, "ndim", 0) > 0


def _nested_rows(value: Any, depth: int) -> list[Any]:
    """Flatten lists that are nested like the logits' leading axes."""
    rows = list(value)
    for _ in range(depth - 1):
        if all(_has_length(row) and len(row) and _has_length(row[0]) for row in rows):
            rows = [inner for row in rows for inner in row]
    return rows


def _flat_ids(name: str, value: Any) -> Ids:
    if isinstance(value, _SEQUENCES):
        try:  # Several times as fast as NumPy on a list, and it refuses floats.
            return np.frombuffer(struct.Struct(f"{len(value)}q").pack(*value), _SIGNED)
        except (struct.error, TypeError):
            if all(isinstance(token, numbers.Integral) for token in value):
                raise ValueError(f"{name} holds a token id far outside the vocabulary") from None
            culprit = next(token for token in value if not isinstance(token, numbers.Integral))
            raise TypeError(f"{name} must hold integer token ids, not {culprit!r:.40}") from None
    ids = to_numpy(value, name)
    if ids.ndim != 1:
        raise TypeError(f"{name} must be a list of token ids, not {type(value).__name__}")
    if ids.size and ids.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integer token ids, not {ids.dtype}")
    if ids.dtype == np.uint64:  # So that a huge id cannot wrap round to the padding value.
        ids = np.minimum(ids, np.uint64(2**63 - 1))
    return ids if ids.dtype == np.int64 and ids.flags.carray else np.array(ids, np.int64)


def check_ids(name: str, ids: _History, vocabulary: int) -> _History:
    """Give back the result of `read_history`, or raise for an id outside the vocabulary."""
    if isinstance(ids, list):
        for row, own in enumerate(ids):
            check_ids(f"{name}[{row}]", own, vocabulary)
    elif len(ids):
        unsigned = ids.view(_UNSIGNED)  # A negative id becomes a huge one.
        if unsigned.item(unsigned.argmax()) >= vocabulary:
            raise bad_id_error(name, int(ids[(unsigned >= vocabulary).argmax()]), vocabulary)
    return ids


def read_rows(rows: Any, size: int) -> Ids:
    """Indices into a batch."""
    table = to_numpy(rows, "rows")
    if table.ndim != 1 or (table.size and table.dtype.kind not in "iu"):
        raise TypeError(f"rows must be a list of row indices, not {rows!r:.60}")
    if outside := [row for row in table.tolist() if not 0 <= row < size]:
        raise ValueError(f"rows holds the index {outside[0]}, outside [0, {size})")
    return table.astype(np.int64)


def bad_id_error(name: str, token: int, vocabulary: int) -> ValueError:
    hint = "; -1 is padding only in a 2-D array or tensor" if token == PADDING else ""
    return ValueError(f"{name} holds the token id {token}, outside [0, {vocabulary}){hint}")


def as_rows(name: str, table: _Table, shape: Shape) -> _Table:
    """Reshape `(..., width)` to one row for the whole batch, or one for each of its rows."""
    if table.shape[:-1] not in ((), shape, (math.prod(shape),)):
        raise wrong_length(name, f"shape {tuple(table.shape)}", shape)
    rows: _Table = table.reshape(math.prod(table.shape[:-1]), table.shape[-1])
    return rows


def negative_rows(table: _Table, shape: Shape, vocabulary: int) -> _Table:
    if table.shape[-1] != vocabulary:
        raise ValueError(
            f"negative has {table.shape[-1]} tokens in a row, but logits has {vocabulary}"
        )
    return as_rows("negative", table, shape)


def mask_rows(table: _Table, packed: bool, shape: Shape, vocabulary: int) -> _Table:
    words = -(-vocabulary // 32)
    if not packed and str(table.dtype) not in ("bool", "torch.bool"):
        raise TypeError(f"mask must hold booleans, or bits packed in int32, not {table.dtype}")
    # A grammar's mask covers the tokenizer, and a model may have more logits than that.
    is_narrow = packed and table.ndim and 0 < table.shape[-1] < words
    if table.shape[-1:] != (words if packed else vocabulary,) and not is_narrow:
        raise ValueError(
            f"mask has shape {tuple(table.shape)}, but a row of {vocabulary} tokens needs "
            f"{vocabulary} booleans or at most {words} int32 words"
        )
    return as_rows("mask", table, shape)


def read_mask(mask: Any, shape: Shape, vocabulary: int) -> Array:
    """The allowed tokens as rows of uint32, where token t is bit t % 32 of word t // 32."""
    words = -(-vocabulary // 32)
    if isinstance(mask, list | tuple) and mask and (mask[0] is None or _has_length(mask[0])):
        everything = np.full((1, words), 2**32 - 1, np.uint32)
        rows = one_for_each("mask", _nested_rows(mask, len(shape)), shape)
        return np.concatenate(
            [everything if row is None else read_mask(row, (), vocabulary) for row in rows]
        )
    table: Array = to_numpy(mask, "mask")
    packed = table.dtype.kind in "iu" and table.itemsize == 4
    table = mask_rows(table, packed, shape, vocabulary)
    if packed and table.shape[1] < words:
        whole = np.zeros((len(table), words), np.uint32)
        whole[:, : table.shape[1]] = table
        return whole
    if packed:
        return table.astype(np.uint32, order="C")
    bits = np.zeros((len(table), 4 * words), np.uint8)
    bits[:, : -(-vocabulary // 8)] = np.packbits(table, axis=-1, bitorder="little")
    return bits.view("<u4").astype(np.uint32, copy=False)


def read_states(state: Any, starts: Sequence[State], shape: Shape) -> list[State]:
    """One state for each row. `starts` holds each row's starting state."""
    if state is None:
        return list(starts)
    if isinstance(state, DeviceState):
        state = state.to_host()
    if not isinstance(state, list | tuple):
        raise TypeError(f"state must be what draw returned, or one for each row, not {state!r}")
    is_nested = bool(starts) and _conformed(state, starts[0]) is not None
    shared = is_nested or all(isinstance(item, numbers.Real) for item in state)
    given = [state] * len(starts) if shared else one_for_each("state", state, shape)
    return [_state(one, start) for one, start in zip(given, starts, strict=True)]


def _conformed(state: Sequence[Any], start: State) -> State | None:
    entries = tuple(map(conformed, state, start))
    return entries if len(state) == len(start) and None not in entries else None


def _state(state: Any, start: State) -> State:
    if state is None:
        return start
    if isinstance(state, DeviceState):
        state = state.to_host()
    kinds = (numbers.Real, tuple, list)
    if not isinstance(state, list | tuple) or not all(isinstance(one, kinds) for one in state):
        raise TypeError(f"a row's state must be what draw returned, or None, not {state!r}")
    if (entries := _conformed(state, start)) is None:
        raise ValueError(
            f"state {state!r} is not from this chain, which needs {len(numbers_in(start))} finite "
            f"numbers in the form {start}: an entry for each stage with state"
        )
    return entries
