"""Smoothing, which is a curve that seldom needs to read the row.

Where the curve keeps the order, it *bends* the row: it joins the temperatures through which
`logit_of` takes a cell. Tokens stay in place, and every comparison is still made in float64.
"""

from logitsieve.backends.cpu.constants import Rule
from logitsieve.backends.cpu.jit.functions import kernel
from logitsieve.backends.cpu.kernels.formulas import smoothed
from logitsieve.backends.cpu.kernels.row import (
    INF,
    above,
    close_window,
    copy_to_list,
    is_bent,
    narrow_window,
    spill,
    top_cell,
    top_logit,
    window,
)
from logitsieve.backends.cpu.layout import Instruction, Row

SMOOTHING = int(Rule.SMOOTHING)

HUMP = 1.0
"""However steep a curve above 3 is, it keeps the order of the tokens this far under the top."""


@kernel
def can_bend(row: Row, op: Instruction, top: float) -> bool:
    """A curve under 1 rises again far from the top, where most tokens are.

    Within the other limits float32 can sum the weights, and the reference's rounding does not show.
    """
    return not is_bent(row) and 1 <= op.b <= 1e3 and 1e-6 <= op.a <= 1e3 and abs(top) <= 1e4


@kernel
def list_hump(row: Row, top: float) -> None:
    low, high = window(row, top - HUMP, INF)
    copy_to_list(row, 0, row.blocks, low, high, INF, -INF)
    low, high = window(row, -INF, -above(HUMP - top))
    narrow_window(row, low, high)


@kernel
def smooth(row: Row, op: Instruction) -> None:
    top, factor, curve = top_logit(row), op.a, op.b
    if not can_bend(row, op, top):
        spill(row)
    elif curve > 3:
        list_hump(row, top)
    cell = top_cell(row)
    if cell > -INF:
        row.high = cell  # Above the top, the curve need not rise.
        row.bend, row.bend_scale = row.divisions, 1 / row.divisor
        row.bend_top, row.bend_factor, row.bend_curve = top, factor, curve
        row.divisions, row.divisor = row.divisions + 1, 1.0
    else:
        close_window(row)
    values = row.values
    for index in range(row.size):
        values[index] = smoothed(values[index], top, factor, curve)
