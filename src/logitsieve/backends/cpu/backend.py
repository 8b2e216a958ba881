"""Describes a batch to the kernel as a table of jobs, and reads the results back."""

import functools
import struct
from ctypes import POINTER, c_int64, cast
from typing import Any

import numpy as np

from logitsieve.backends.cpu import layout, thread_pool
from logitsieve.backends.cpu.encoding import address_of_program
from logitsieve.backends.cpu.loading import loaded_kernel
from logitsieve.backends.cpu.workspace import enlarge, workspace_for
from logitsieve.backends.protocol import RANDOM_GATES
from logitsieve.chain import Ids
from logitsieve.core.arrays import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Array
from logitsieve.core.batch import Batch
from logitsieve.core.history import KnownCounts
from logitsieve.core.results import RowResults
from logitsieve.plan import Plan

_FORMATS: dict[np.dtype[Any], tuple[int, np.dtype[Any]]] = {
    FLOAT32: (layout.NATIVE, FLOAT32),
    FLOAT64: (layout.NATIVE, FLOAT64),
    FLOAT16: (layout.FP16, FLOAT32),
    BFLOAT16: (layout.BF16, FLOAT32),
}
_HEADER, _COLUMNS = len(layout.BatchHeader.names()), len(layout.RowJob.names())
_ONE_JOB = struct.Struct(f"{_HEADER}q2qQ{_COLUMNS - 3}q")  # The seed alone can pass 2**63.
_PLAIN_FIELDS = {"token": "q", "program": "q", "seed": "Q", "step": "q", "mask": "q", "out": "q"}
_PLAIN_JOB = struct.Struct(
    f"{_HEADER}q" + "".join(_PLAIN_FIELDS.get(name, "8x") for name in layout.RowJob.names())
)
_ANY_ROW = c_int64(layout.DONE)
_FIRST_FIELDS = cast(object.__basicsize__, POINTER(c_int64))
"""At an object's address in words: the first field after its header."""
_NO_HISTORY = (0, 0, 0, 0, 0)

Column = int | list[int] | Array


def prepare(batch: Batch) -> None:
    """Have the batch's kernel ready, or raise `KernelError`."""
    loaded_kernel(_FORMATS[batch.logits.dtype][1])


def pick(batch: Batch) -> Ids:
    return _run(batch, layout.SAMPLE, RANDOM_GATES)


def run_one(
    row: int, size: int, dtype: np.dtype[Any], plan: Plan, seed: int, step: int, mask: int,
    mode: int = layout.SAMPLE, out: int = 0, top: int = 0,
) -> int:  # fmt: skip
    """Run a plain plan on one row, given addresses. A negative result means: take the long way."""
    storage, precision = _FORMATS[dtype]
    workspace = workspace_for(size, precision)
    _PLAIN_JOB.pack_into(
        workspace.table, 0,
        0, 1, row, 0, size, storage, mode, RANDOM_GATES, top, 0,
        layout.DRAW, address_of_program(plan), seed, step, mask, out,
    )  # fmt: skip
    workspace.run(workspace.table_address, workspace.address, _ANY_ROW)
    return workspace.table[_HEADER]  # Still DRAW, if the workspace was too small.


def score(batch: Batch, top: int, tokens: Ids | None, gates: int, raw: bool = False) -> RowResults:
    slots = max(len(plan.initial_state) for plan in batch.plans)
    first_top = layout.LEARNED + slots
    out = np.empty((batch.size, first_top + 2 * top))
    out.fill(-np.inf)
    tokens = _run(
        batch, layout.SCORE_AND_RAW if raw else layout.SCORE, gates, out, tokens, top, slots
    )
    ids, values = out.view(np.int64)[:, first_top : first_top + top], out[:, first_top + top :]
    learned = out[:, layout.LEARNED : first_top]
    return RowResults(
        tokens, out[:, layout.LOGPROB], out[:, layout.RAW_LOGPROB], learned, ids, values
    )


def logprobs(batch: Batch, gates: int) -> tuple[Array, Ids]:
    out = np.full(batch.logits.shape, -np.inf, _FORMATS[batch.logits.dtype][1])
    return out, _run(batch, layout.LOGPROBS, gates, out)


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
) -> Ids:
    storage, precision = _FORMATS[batch.logits.dtype]
    rows, plan = batch.size, batch.plan
    held: list[Any] = [batch, out]  # All that the table points into.
    logits = address_of(batch.logits), batch.logits.strides[0], batch.vocabulary, storage
    header = (0, rows, *logits, mode, gates, top, slots)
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
