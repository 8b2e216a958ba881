"""Describes a batch to the kernel as a table of jobs, and reads the results back."""

import functools
import math
import struct
from ctypes import POINTER, c_int64, cast
from typing import Any, NamedTuple

import numpy as np

from logitsieve.backends.cpu import layout, thread_pool
from logitsieve.backends.cpu.encoding import address_of_program
from logitsieve.backends.cpu.loading import KernelError, loaded_kernel
from logitsieve.backends.cpu.workspace import enlarge, workspace_for
from logitsieve.backends.protocol import RANDOM_GATES
from logitsieve.chain import Ids
from logitsieve.core.arguments import of_row
from logitsieve.core.arrays import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Array
from logitsieve.core.batch import Batch
from logitsieve.core.history import KnownCounts
from logitsieve.core.results import Outputs, RowResults
from logitsieve.plan import Plan, State

_FORMATS: dict[np.dtype[Any], tuple[int, np.dtype[Any]]] = {
    FLOAT32: (layout.NATIVE, FLOAT32),
    FLOAT64: (layout.NATIVE, FLOAT64),
    FLOAT16: (layout.FP16, FLOAT32),
    BFLOAT16: (layout.BF16, FLOAT32),
}
_HEADER, _COLUMNS = len(layout.BatchHeader.names()), len(layout.RowJob.names())
_ONE_JOB = struct.Struct(f"{_HEADER}q2qQ{_COLUMNS - 3}q")  # The seed alone can pass 2**63.
_ANY_ROW = c_int64(layout.DONE)
_FIRST_FIELDS = cast(object.__basicsize__, POINTER(c_int64))
"""At an object's address in words: the first field after its header."""
_NO_HISTORY = (0, 0, 0, 0, 0)

Column = int | list[int] | Array


def prepare(dtype: np.dtype[Any]) -> None:
    """Have the kernel for such logits ready, or raise `KernelError`."""
    loaded_kernel(_FORMATS[dtype][1])


def pick(batch: Batch) -> Ids:
    return _run(batch, layout.SAMPLE, RANDOM_GATES)


class OneRow(NamedTuple):
    """`RowResults` for one row, in plain numbers."""

    logprob: float
    raw_logprob: float
    state: State
    kept: Array | None
    top: Array | None
    """The bits of the top tokens' ids in one row, and their log-probabilities in another."""


def run_one(
    row: int, size: int, dtype: np.dtype[Any], mask: int, plan: Plan, seed: int, step: int,
    prompt: Any, generated: Any, checks_ids: bool, state: State, outputs: Outputs | None,
) -> tuple[int, OneRow | None]:  # fmt: skip
    """Draw from a row, given its address and its mask's. A negative token means that it failed."""
    storage, precision = _FORMATS[dtype]
    try:
        workspace = workspace_for(size, precision)
    except KernelError:
        return layout.DRAW, None
    mode, top, state_at, out_at, kept_at, slots = layout.SAMPLE, 0, 0, 0, 0, len(state)
    if slots:
        state_at = address_of(_held := np.array(state))
    if outputs:
        mode, top = layout.SCORE_AND_RAW if outputs.raw else layout.SCORE, min(outputs.top, size)
        out_at = address_of(out := np.zeros(layout.LEARNED + slots + 2 * top))
        kept_at = address_of(workspace.kept) if outputs.kept else 0
    prompt_length, generated_length = len(prompt), len(generated)
    _ONE_JOB.pack_into(
        workspace.table, 0,
        0, 1, row, 0, size, storage, mode, RANDOM_GATES, top, slots, checks_ids,
        layout.DRAW, plan.encoded["cpu"].address, seed, step, 0,
        prompt_length and address_of(prompt), prompt_length,
        generated_length and address_of(generated), generated_length,
        0, state_at, mask, 0, 0, out_at, kept_at,
    )  # fmt: skip
    workspace.run(workspace.table_address, workspace.address, _ANY_ROW)
    token = workspace.table[_HEADER]  # Still DRAW, if the workspace was too small.
    if token < 0 or not outputs:
        return token, None
    logprob, raw_logprob, *learned = out[: layout.LEARNED + slots].tolist()
    kept = _kept_ids(workspace.kept, token) if kept_at else None
    best = out[-2 * top :].reshape(2, top) if top else None
    return token, OneRow(
        logprob, raw_logprob, state and plan.next_state(state, learned), kept, best
    )


def score(batch: Batch, tokens: Ids | None, gates: int, outputs: Outputs) -> RowResults:
    slots, top = max(len(plan.initial_state) for plan in batch.plans), outputs.top
    first_top = layout.LEARNED + slots
    out = np.empty((batch.size, first_top + 2 * top))
    out.fill(-np.inf)
    # Only the pages that the kernel writes to take any memory.
    room = np.empty((batch.size, batch.vocabulary + 1), np.int32) if outputs.kept else None
    mode = layout.SCORE_AND_RAW if outputs.raw else layout.SCORE
    tokens = _run(batch, mode, gates, out, tokens, top, slots, room)
    states = list(batch.state or [()] * batch.size)
    for row, numbers in enumerate(out[:, :first_top].tolist() if slots else ()):
        if tokens[row] >= 0 and numbers[layout.LOGPROB] > -math.inf:
            states[row] = of_row(batch.plan, row).next_state(states[row], numbers[layout.LEARNED :])
    kept = [] if room is None else [_kept_ids(*pair) for pair in zip(room, tokens, strict=True)]
    ids, values = out.view(np.int64)[:, first_top : first_top + top], out[:, first_top + top :]
    logprob, raw_logprob = out[:, layout.LOGPROB], out[:, layout.RAW_LOGPROB]
    return RowResults(tokens, logprob, raw_logprob, ids, values, states, kept)


def _kept_ids(room: Array, token: int) -> Array | None:
    if token < 0 or (count := room.item(0)) == layout.ALL_KEPT:
        return None
    ids = room[1 : 1 + count].copy()
    ids.sort()
    return ids


def logprobs(batch: Batch, gates: int) -> tuple[Array, Ids]:
    out = np.full(batch.logits.shape, -np.inf, _FORMATS[batch.logits.dtype][1])
    return out, _run(batch, layout.LOGPROBS, gates, out)


def logits(batch: Batch, gates: int) -> tuple[Array, Ids]:
    """The rows as they leave the chain, in float64."""
    out = np.empty(batch.logits.shape)
    return out, _run(batch, layout.LOGITS, gates, out)


def probs(batch: Batch) -> tuple[Array, Ids]:
    """The exponential of `logprobs`, for chains with no random gate. Only survivors cost time."""
    out = np.zeros(batch.logits.shape, _FORMATS[batch.logits.dtype][1])
    return out, _run(batch, layout.PROBS, 0, out)


def _run(
    batch: Batch,
    mode: int,
    gates: int,
    out: Array | None = None,
    tokens: Ids | None = None,
    top: int = 0,
    slots: int = 0,
    kept: Array | None = None,
) -> Ids:
    storage, precision = _FORMATS[batch.logits.dtype]
    rows, plan = batch.size, batch.plan
    held: list[Any] = [batch, out, kept]  # All that the table points into.
    logits = address_of(batch.logits), batch.logits.strides[0], batch.vocabulary, storage
    header = (0, rows, *logits, mode, gates, top, slots, False)
    columns = (
        layout.DRAW if tokens is None else tokens if rows > 1 else tokens.item(),
        list(map(address_of_program, plan)) if isinstance(plan, list) else address_of_program(plan),
        batch.seed,
        batch.step,
        batch.lane,
        *_history_columns(batch, held),
        0 if batch.state is None else _row_addresses(_state_table(batch.state, held)),
        0 if batch.mask is None else _row_addresses(batch.mask),
        0 if batch.negative is None else _row_addresses(batch.negative),
        0 if batch.negative is None else _FORMATS[batch.negative.dtype][0],
        0 if out is None else _row_addresses(out),
        0 if kept is None else _row_addresses(kept),
    )
    table = np.empty(_HEADER + rows * _COLUMNS, np.int64)
    if rows > 1:
        _fill(table, header, columns)
        thread_pool.share(
            functools.partial(_work, batch, precision, table, held), rows, batch.vocabulary
        )
    else:
        try:  # Looking at each column first would show in the time of a call.
            _ONE_JOB.pack_into(table.data, 0, *header, *columns)
        except (struct.error, TypeError):
            _fill(table, header, columns)
        _work(batch, precision, table, held)
    return table[_HEADER::_COLUMNS]


def _work(batch: Batch, precision: np.dtype[Any], table: Ids, held: list[Any]) -> None:
    """`held` is here so that it outlives a helper thread, even if the caller is interrupted."""
    address = c_int64(address_of(table))
    workspace = workspace_for(batch.vocabulary, precision)
    row = workspace.run(address, workspace.address, _ANY_ROW)
    while row != layout.DONE:
        workspace = enlarge(workspace)
        row = workspace.run(address, workspace.address, c_int64(row))


def address_of(array: Array) -> int:
    """`array.ctypes.data`, without its 2 µs: NumPy's C interface makes it the first field."""
    return _FIRST_FIELDS[id(array) >> 3]  # type: ignore[no-any-return]


def _fill(table: Ids, header: tuple[int, ...], columns: tuple[Column, ...]) -> None:
    table[:_HEADER] = header
    jobs = table[_HEADER:].reshape(-1, _COLUMNS)
    for index, (name, column) in enumerate(zip(layout.RowJob.names(), columns, strict=True)):
        (jobs.view(np.uint64) if name == "seed" else jobs)[:, index] = column


def _row_addresses(table: Array) -> Column:
    """The address of each row, or of the one row that all share."""
    first = address_of(table)
    return first if len(table) == 1 else first + table.strides[0] * np.arange(len(table))


def _state_table(states: list[tuple[float, ...]], held: list[Any]) -> Array:
    if len(states) > 1:
        width = max(map(len, states))
        states = [state + (0.0,) * (width - len(state)) for state in states]
    held.append(np.array(states))
    return held[-1]  # type: ignore[no-any-return]


def _history_columns(batch: Batch, held: list[Any]) -> tuple[Column, ...]:
    for plan in batch.plans:
        if plan.reads_history:
            break
    else:
        return _NO_HISTORY
    counts: Column = 0
    if batch.counts is not None and any(batch.counts):
        counts = _row_addresses(_counts_table(batch.counts, held))
    return (*_id_columns(batch.prompt), *_id_columns(batch.generated), counts)


def _id_columns(history: Ids | list[Ids]) -> tuple[Column, Column]:
    if isinstance(history, list):
        return [address_of(ids) if len(ids) else 0 for ids in history], list(map(len, history))
    return address_of(history) if len(history) else 0, len(history)


def _counts_table(counts: list[KnownCounts], held: list[Any]) -> Array:
    tables = (row.get(with_prompt) for row in counts for with_prompt in (False, True))
    addresses = [(0, -1) if table is None else (address_of(table), len(table)) for table in tables]
    held.append(np.array(addresses, np.int64).reshape(-1, 4))
    return held[-1]  # type: ignore[no-any-return]
