"""Smoothing, which is a curve that seldom needs to read the row.

Where the curve keeps the order, it joins the temperatures through which `logit_of` takes a raw
logit. Tokens stay dense, and every comparison is still made in float64.
"""

from logitsieve.backends.cpu.build.functions import kernel
from logitsieve.backends.cpu.constants import Rule
from logitsieve.backends.cpu.kernels.formulas import smoothed
from logitsieve.backends.cpu.kernels.row import (
    INF,
    above,
    clear_range,
    copy_to_list,
    has_smoothing,
    make_sparse,
    narrow_range,
    raw_range,
    top_logit,
    top_raw,
)
from logitsieve.backends.cpu.layout import Instruction, Row

SMOOTHING = int(Rule.SMOOTHING)

HUMP = 1.0
"""However steep a curve above 3 is, it keeps the order of the tokens this far under the top."""


@kernel
def can_stay_dense(row: Row, op: Instruction, top: float) -> bool:
    """A curve under 1 rises again far from the top, where most tokens are.

    Within the other limits float32 can sum the weights, and the reference's rounding does not show.
    """
    return not has_smoothing(row) and 1 <= op.b <= 1e3 and 1e-6 <= op.a <= 1e3 and abs(top) <= 1e4


@kernel
def list_hump(row: Row, top: float) -> None:
    low, high = raw_range(row, top - HUMP, INF)
    copy_to_list(row, 0, row.blocks, low, high, INF, -INF)
    low, high = raw_range(row, -INF, -above(HUMP - top))
    narrow_range(row, low, high)


@kernel
def smooth(row: Row, op: Instruction) -> None:
    top, factor, curve = top_logit(row), op.a, op.b
    if not can_stay_dense(row, op, top):
        make_sparse(row)
    elif curve > 3:
        list_hump(row, top)
    raw = top_raw(row)
    if raw > -INF:
        row.high = raw  # Above the top, the curve need not rise.
        row.smoothing_index, row.smoothing_scale = row.divisions, 1 / row.divisor
        row.smoothing_top, row.smoothing_factor, row.smoothing_curve = top, factor, curve
        row.divisions, row.divisor = row.divisions + 1, 1.0
    else:
        clear_range(row)
    values = row.values
    for index in range(row.size):
        values[index] = smoothed(values[index], top, factor, curve)
