"""The one function that Python calls."""

from collections.abc import Callable
from typing import Any

import numpy as np

from logitsieve.backends.cpu.build.memory import caster, fetch_and_increment, int64s_at
from logitsieve.backends.cpu.kernels.interpreter import run_row
from logitsieve.backends.cpu.kernels.row import row_at
from logitsieve.backends.cpu.layout import CALL_BYTES, DONE, JOB_BYTES, BatchHeader, RowJob

call_at, job_at = caster(BatchHeader), caster(RowJob)


def entry_for(precision: np.dtype[Any]) -> Callable[[int, int, int], int]:
    scalar = precision.type

    def run_rows(table: int, workspace: int, index: int) -> int:
        """Run rows until none is left, or return the one that needs a larger workspace."""
        call, row = call_at(table), row_at(workspace, scalar(0))
        while True:
            if index == DONE:
                index = fetch_and_increment(int64s_at(table))
            if index >= call.rows:
                return DONE
            job = job_at(table + CALL_BYTES + index * JOB_BYTES)
            row.overflowed = 0
            token = run_row(row, call, job, call.logits + index * call.stride)
            if row.overflowed:
                return index
            job.token, index = token, DONE

    return run_rows
