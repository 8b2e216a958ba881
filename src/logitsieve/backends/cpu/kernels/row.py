"""A row as the ops see it: a short exact list, and the rest of the logits left where they are.

The **list** holds tokens with their current logits in float64. A token moves there when it is
edited or lies near a cut's boundary, so every close decision is made as the reference makes it.

Every other survivor stays **in place**: it is one of the *cells* of the caller's row that lie in
the *window* `[low, high]`. A cell's logit is the cell divided by the temperatures so far. So a
temperature or a threshold changes one number and reads nothing. One Smoothing can stand among those
temperatures, and the row is then *bent*: logits still rise with the cells, but not in a line.

Each block of 128 cells has a *peak*, its largest cell up to `high`, by which most blocks are never
opened. A block is copied to scratch memory before a cell in it is changed. One that must be widened
from 16 bits or masked goes there when it is first opened.
"""

import math

import numpy as np

from logitsieve.backends.cpu.constants import BLOCK, LARGEST
from logitsieve.backends.cpu.jit.functions import kernel
from logitsieve.backends.cpu.jit.memory import (
    address_of,
    advance,
    caster_like,
    cells_at,
    lowest_set_bit,
    seldom,
)
from logitsieve.backends.cpu.kernels import blocks
from logitsieve.backends.cpu.kernels.formulas import affine, smoothed
from logitsieve.backends.cpu.kernels.source import open_block
from logitsieve.backends.cpu.layout import UNOPENED, Row
from logitsieve.backends.cpu.structs import Cells

INF = math.inf
MODERATE = 1e32
"""Within this factor of 1, a divisor is safe in float32 arithmetic."""
MODERATE_IF_BENT = 1e3
"""The same after a bend, whose rounding a colder temperature would magnify."""
STRAIGHT = -1

row_at = caster_like(Row)


@kernel
def above(value: float) -> float:
    """The next float64 up. Numba's `nextafter` would tie the kernel to Numba's own library."""
    bits = np.float64(value + 0.0).view(np.int64)  # Adding zero turns -0.0 into 0.0.
    return value if value == INF else np.int64(bits + (1 if bits >= 0 else -1)).view(np.float64)


@kernel
def is_bent(row: Row) -> bool:
    return row.bend != STRAIGHT


@kernel
def logit_of(row: Row, cell: float) -> float:
    """Divides step by step as the reference does, so that cells and the list agree on ties."""
    if is_bent(row):  # Kept apart, so that this stays small enough to be inlined.
        return bent_logit_of(row, cell)
    for index in range(row.divisions):
        cell = affine(cell, 1.0, row.divisors[index], 0.0, 0.0)
    return cell


@kernel
def bent_logit_of(row: Row, cell: float) -> float:
    for index in range(row.divisions):
        if index == row.bend:
            cell = smoothed(cell, row.bend_top, row.bend_factor, row.bend_curve)
        else:
            cell = affine(cell, 1.0, row.divisors[index], 0.0, 0.0)
    return cell


@kernel
def cubic_at(row: Row, cell: float) -> tuple[float, float, float, float]:
    """The bend as a series about a cell: the scale of `x - cell`, and the factors of its powers.

    Its terms all have one sign, so float32 loses nothing by cancellation.
    """
    d = max(-1e60, min(cell * row.bend_scale - row.bend_top, 0.0))  # Lower, a term could overflow.
    third = row.bend_factor * (row.bend_curve - 1) / 2
    second = row.bend_factor * (row.bend_curve - 3) / 2
    return row.bend_scale, d * (3 * third * d + 2 * second), 3 * third * d + second, third


@kernel
def round_up(row: Row, cell: float) -> float:
    """The least number at the cells' precision that is not below `cell`."""
    if not row.single:
        return cell
    near = np.float32(cell)
    if near < cell:
        near = np.int32(np.float32(near).view(np.int32) + (1 if cell > 0 else -1)).view(np.float32)
    return np.float64(near)


@kernel
def least_cell(row: Row, level: float) -> float:
    """The least finite cell whose logit is at least `level`; inf if there is none."""
    if row.divisions == 0 or abs(level) >= LARGEST:
        return round_up(row, max(level, -LARGEST))
    guess = max(-LARGEST, min(level * row.divisor, LARGEST))
    margin = abs(guess) * 1e-15 + 1e-300
    under, over = max(guess - margin, -LARGEST), min(guess + margin, LARGEST)
    if logit_of(row, under) >= level:
        under = -LARGEST
        if logit_of(row, under) >= level:
            return round_up(row, under)
    if logit_of(row, over) < level:
        over = LARGEST
        if logit_of(row, over) < level:
            return INF
    middle = under / 2 + over / 2
    while under < middle < over:
        if logit_of(row, middle) >= level:
            over = middle
        else:
            under = middle
        middle = under / 2 + over / 2
    return round_up(row, over)


@kernel
def place_of(row: Row, cell: float) -> int:
    """A cell's place among all the numbers of its precision, counted from zero."""
    size = abs(cell)
    bits = (
        np.int64(np.float32(size).view(np.int32)) if row.single else np.float64(size).view(np.int64)
    )
    return int(-bits if cell < 0 else bits)


@kernel
def cell_at(row: Row, place: int) -> float:
    bits = abs(place)
    size = (
        np.float64(np.int32(bits).view(np.float32))
        if row.single
        else np.int64(bits).view(np.float64)
    )
    return -size if place < 0 else size


@kernel
def first_place(row: Row, level: float) -> int:
    """The first place in a bent window whose logit is at least `level`, or the one after it."""
    under, over = place_of(row, row.low), place_of(row, row.high)
    if logit_of(row, row.high) < level:
        return over + 1
    if level == -INF or logit_of(row, row.low) >= level:
        return under
    while under + 1 < over:
        middle = (under >> 1) + (over >> 1) + (under & over & 1)  # Their sum could overflow.
        if logit_of(row, cell_at(row, middle)) >= level:
            over = middle
        else:
            under = middle
    return over


@kernel
def window(row: Row, least: float, most: float) -> tuple[float, float]:
    """The window that holds the tokens in place with logits in `[least, most]`."""
    if row.low > row.high:
        return INF, -INF
    if is_bent(row):
        first, last = first_place(row, least), first_place(row, above(most)) - 1
        return (cell_at(row, first), cell_at(row, last)) if first <= last else (INF, -INF)
    return max(row.low, least_cell(row, least)), min(row.high, -least_cell(row, -most))


@kernel
def block_of(row: Row, block: int) -> Cells:
    if seldom(row.homes[block] == UNOPENED):
        open_block(row, block)
    return cells_at(row.homes[block], row.peaks)


@kernel
def rehome(row: Row, block: int) -> Cells:
    """Make scratch memory the block's home, and return it for the caller to fill."""
    home: Cells = advance(row.scratch, block * BLOCK)
    row.homes[block] = address_of(home)
    return home


@kernel
def empty_block(row: Row, block: int) -> None:
    row.homes[block], row.peaks[block] = address_of(row.nothing), -INF


@kernel
def find_peak(row: Row, block: int) -> None:
    row.peaks[block] = blocks.peak_up_to(block_of(row, block), row.high)


@kernel
def keep_within(row: Row, block: int, low: float, high: float) -> None:
    """Copy a block to scratch memory, without its cells outside this window."""
    cells = block_of(row, block)
    blocks.copy_within(cells, rehome(row, block), low, high)


@kernel
def top_cell(row: Row) -> float:
    """The largest cell in the window, or -inf if no token is in place."""
    best = -INF
    if row.low <= row.high:
        for start in range(0, row.blocks, BLOCK):
            best = max(best, blocks.peak_up_to(advance(row.peaks, start), INF))
    return best if best >= row.low else -INF


@kernel
def top_logit(row: Row) -> float:
    cell = top_cell(row)
    best = logit_of(row, cell) if cell > -INF else -INF
    values = row.values
    for index in range(row.size):
        best = max(best, values[index])
    return best


@kernel
def best_token(row: Row) -> tuple[int, float]:
    """The top token, the lowest id among equals, and its logit."""
    token, best, cell = -1, -INF, top_cell(row)
    if cell > -INF:
        best = logit_of(row, cell)
        cell = window(row, best, INF)[0]  # Division can make unequal float64 cells equal.
        block = 0
        while row.peaks[block] < cell:
            block += 1
        first, second = blocks.members(block_of(row, block), cell, row.high)
        token = block * BLOCK + pop_member(first, second)[0]
    for index in range(row.size):
        value = row.values[index]
        if value > best or (value == best and row.ids[index] < token):
            token, best = row.ids[index], value
    return token, best


@kernel
def pop_member(first: int, second: int) -> tuple[int, int, int]:
    """The lowest place in the result of `blocks.members`, and that result without it."""
    if first:
        return lowest_set_bit(first), first & (first - 1), second
    return 64 + lowest_set_bit(second), first, second & (second - 1)


@kernel
def logit_of_token(row: Row, token: int) -> float:
    cell = np.float64(block_of(row, token // BLOCK)[token % BLOCK])
    if row.low <= cell <= row.high:
        return logit_of(row, cell)
    for index in range(row.size):
        if row.ids[index] == token:
            return row.values[index]
    return -INF


@kernel
def push(row: Row, token: int, value: float) -> None:
    if row.size < row.capacity:
        row.ids[row.size], row.values[row.size] = token, value
        row.size += 1
    else:
        row.out_of_room = 1


@kernel
def drop_removed(row: Row) -> None:
    """Close the list's gaps after an op has set some values to -inf."""
    ids, values, kept = row.ids, row.values, 0
    for index in range(row.size):
        ids[kept], values[kept] = ids[index], values[index]
        kept += values[kept] > -INF
    row.size = kept


@kernel
def take(row: Row, token: int) -> None:
    """Move a token to the list, if it is in place."""
    block, place = token // BLOCK, token % BLOCK
    cell = np.float64(block_of(row, block)[place])
    if row.low <= cell <= row.high:
        if row.homes[block] != address_of(advance(row.scratch, block * BLOCK)):
            cells = block_of(row, block)
            blocks.copy(cells, rehome(row, block))
        block_of(row, block)[place] = -INF
        push(row, token, logit_of(row, cell))
        if cell == row.peaks[block]:
            find_peak(row, block)


@kernel
def copy_to_list(
    row: Row, start: int, stop: int, low: float, high: float, hole_low: float, hole_high: float
) -> None:
    """List these blocks' cells that are in the window but not in the hole.

    The caller must then take them out of the window.
    """
    for block in range(start, stop):
        if row.peaks[block] >= low:
            cells = block_of(row, block)
            first, second = blocks.members(cells, low, high)
            if hole_low <= hole_high:
                skip_first, skip_second = blocks.members(cells, hole_low, hole_high)
                first, second = first & ~skip_first, second & ~skip_second
            while first | second:
                place, first, second = pop_member(first, second)
                push(row, block * BLOCK + place, logit_of(row, np.float64(cells[place])))


@kernel
def close_window(row: Row) -> None:
    row.low, row.high = INF, -INF


@kernel
def spill(row: Row) -> None:
    """List every token that is still in place."""
    copy_to_list(row, 0, row.blocks, row.low, row.high, INF, -INF)
    close_window(row)


@kernel
def open_window(row: Row) -> None:
    """Declare that every finite cell is a survivor's logit as it stands."""
    row.low, row.high, row.divisor, row.divisions = row.lowest, -row.lowest, 1.0, 0
    row.bend = STRAIGHT


@kernel
def narrow_window(row: Row, low: float, high: float) -> None:
    """Shrink the row's window to one from `window`."""
    if low > high:
        close_window(row)
        return
    lowered = high < row.high
    row.low, row.high = low, high
    for block in range(row.blocks if lowered else 0):
        if row.peaks[block] > high:
            find_peak(row, block)


@kernel
def keep_between(row: Row, least: float, most: float) -> None:
    """Remove every token whose logit is outside `[least, most]`."""
    low, high = window(row, least, most)
    narrow_window(row, low, high)
    for index in range(row.size):
        if not least <= row.values[index] <= most:
            row.values[index] = -INF
    drop_removed(row)


@kernel
def divide(row: Row, temperature: float) -> None:
    most = MODERATE_IF_BENT if is_bent(row) else MODERATE
    if not 1 / most <= row.divisor * temperature <= most:
        spill(row)
    if row.low <= row.high:
        row.divisors[row.divisions] = temperature
        row.divisions += 1
        row.divisor *= temperature
    for index in range(row.size):
        row.values[index] = affine(row.values[index], 1.0, temperature, 0.0, 0.0)
