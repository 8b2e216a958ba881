"""Describes a batch to the kernel as a table of jobs, and reads the results back."""

import struct
from typing import Any

import numpy as np

from logitsieve.backends.arrays import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Array
from logitsieve.backends.batch import Batch, Tallies, of_row
from logitsieve.backends.cpu import layout, pool
from logitsieve.backends.cpu.encoding import address_of_program
from logitsieve.backends.cpu.entry import DONE
from logitsieve.backends.cpu.workspace import enlarge, workspace_for
from logitsieve.backends.outcome import TOSS, Scores
from logitsieve.backends.program import Plan
from logitsieve.chain import Ids

_FORMATS = {
    FLOAT32: (layout.NATIVE, FLOAT32),
    FLOAT64: (layout.NATIVE, FLOAT64),
    FLOAT16: (layout.HALF, FLOAT32),
    BFLOAT16: (layout.BRAIN, FLOAT32),
}
_HEADER, _COLUMNS = len(layout.Call.names()), len(layout.Job.names())
_ONE_JOB = struct.Struct(f"{_HEADER}q2qQ{_COLUMNS - 3}q")  # The seed alone can pass 2**63.
_NO_HISTORY = (0, 0, 0, 0, 0)

Column = int | list[int] | Array


def pick(batch: Batch) -> Ids:
    return _run(batch, layout.PICK, TOSS)


def score(batch: Batch, top: int, tokens: Ids | None, coins: int) -> Scores:
    slots = max(len(plan.feedback) for plan in batch.plans)
    first_pair = layout.LEARNED + slots
    out = np.full((batch.size, first_pair + 2 * top), -np.inf)
    tokens = _run(batch, layout.SCORE, coins, out, tokens, top, slots)
    ids, values = out[:, first_pair::2], out[:, first_pair + 1 :: 2]
    if top:
        order = np.lexsort((ids, -values))
        ids, values = (np.take_along_axis(table, order, axis=1) for table in (ids, values))
    return Scores(
        tokens,
        out[:, layout.LOGPROB],
        out[:, layout.RAW_LOGPROB],
        out[:, layout.LEARNED : first_pair],
        np.maximum(ids, -1).astype(np.int64),
        values,
    )


def logprobs(batch: Batch, coins: int) -> tuple[Array, Ids]:
    out = np.full(batch.logits.shape, -np.inf, _FORMATS[batch.logits.dtype][1])
    return out, _run(batch, layout.WHOLE_ROW, coins, out)


def _run(
    batch: Batch,
    wanted: int,
    coins: int,
    out: Array | None = None,
    tokens: Ids | None = None,
    top: int = 0,
    slots: int = 0,
) -> Ids:
    storage, precision = _FORMATS[batch.logits.dtype]
    rows, plan = batch.size, batch.plan
    held: list[Any] = [batch, out]  # All that the table points into.
    header = (0, rows, batch.vocabulary, storage, wanted, coins, top, slots)
    columns = (
        layout.DRAW if tokens is None else tokens,
        address_of_program(plan) if type(plan) is Plan else list(map(address_of_program, plan)),
        batch.seed,
        batch.step,
        batch.lane,
        *_history_columns(batch, held),
        0 if batch.state is None else _row_addresses(_state_table(batch.state, held)),
        0 if batch.mask is None else _row_addresses(batch.mask),
        0 if batch.negative is None else _row_addresses(batch.negative),
        0 if out is None else _row_addresses(out),
    )
    table = np.empty(_HEADER + rows * _COLUMNS, np.int64)
    logits = batch.logits.view(np.uint8)
    if rows == 1:
        try:
            _ONE_JOB.pack_into(table, 0, *header, *columns)
        except (TypeError, struct.error):  # Some were given as lists of one.
            _fill(table, header, columns)
        _work(logits, table, batch.vocabulary, precision, held)
    else:
        _fill(table, header, columns)
        vocabulary = batch.vocabulary
        pool.share(lambda: _work(logits, table, vocabulary, precision, held), rows, vocabulary)
    return table[_HEADER::_COLUMNS]


def _work(logits: Array, table: Ids, vocabulary: int, precision: np.dtype[Any], held: Any) -> None:
    """`held` is passed so that it outlives this thread's work, even if the caller is interrupted."""
    workspace = workspace_for(vocabulary, precision)
    row = workspace.run(logits, table, workspace.memory, DONE)
    while row != DONE:
        workspace = enlarge(workspace)
        row = workspace.run(logits, table, workspace.memory, row)


def _fill(table: Ids, header: tuple[int, ...], columns: tuple[Column, ...]) -> None:
    table[:_HEADER] = header
    jobs = table[_HEADER:].reshape(-1, _COLUMNS)
    for index, (name, column) in enumerate(zip(layout.Job.names(), columns, strict=True)):
        (jobs.view(np.uint64) if name == "seed" else jobs)[:, index] = column


def _row_addresses(table: Array) -> Column:
    """The address of each row, or of the one row that all share."""
    first = table.ctypes.data
    return first if len(table) == 1 else first + table.strides[0] * np.arange(len(table))


def _state_table(states: list[tuple[float, ...]], held: list[Any]) -> Array:
    width = max(map(len, states))
    held.append(np.array([state + (0.0,) * (width - len(state)) for state in states]))
    return held[-1]  # type: ignore[no-any-return]


def _history_columns(batch: Batch, held: list[Any]) -> tuple[Column, ...]:
    for plan in batch.plans:
        if plan.reads_history:
            break
    else:
        return _NO_HISTORY
    tallies: Column = 0
    if batch.tallies is not None:
        tallies = [
            _tally_table(of_row(batch.plan, row), own, held) if own else 0
            for row, own in enumerate(batch.tallies)
        ]
    return (*_id_columns(batch.prompt), *_id_columns(batch.generated), tallies)


def _id_columns(history: Ids | list[Ids]) -> tuple[Column, Column]:
    if isinstance(history, list):
        return [ids.ctypes.data if len(ids) else 0 for ids in history], list(map(len, history))
    return history.ctypes.data if len(history) else 0, len(history)


def _tally_table(plan: Plan, tallies: Tallies, held: list[Any]) -> int:
    table = np.full((len(plan.program), 2), -1, np.int64)
    for index, pairs in tallies.items():
        table[index] = pairs.ctypes.data, len(pairs)
    held.append(table)
    return table.ctypes.data
