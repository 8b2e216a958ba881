"""A row as the ops see it: a sparse list of exact logits, and a dense part that is not copied.

The **sparse list** holds tokens with their current logits in float64. A token moves there when it
is edited or lies near a cut's boundary, so every close decision is made as the reference makes it.

Every other survivor is **dense**: its *raw logit* is still in the caller's row, and lies in the
*range* `[low, high]`. Its logit is the raw logit divided by the temperatures so far. So a
temperature or a threshold changes one number and reads nothing. One Smoothing can stand among those
temperatures, and the row is then *smoothed*: logits still rise with raw logits, but not in a line.

Each block of 128 raw logits has a maximum, up to `high`, by which most blocks are never opened. A
block is copied to scratch memory before it is changed. One that must be widened from 16 bits or
masked goes there when it is first opened.
"""

import math

import numpy as np

from logitsieve.backends.cpu.build.functions import kernel
from logitsieve.backends.cpu.build.memory import (
    address_of,
    advance,
    caster_like,
    lowest_set_bit,
    raw_logits_at,
    seldom,
)
from logitsieve.backends.cpu.constants import BLOCK, LARGEST
from logitsieve.backends.cpu.kernels import blocks
from logitsieve.backends.cpu.kernels.formulas import affine, smoothed
from logitsieve.backends.cpu.kernels.input_row import open_block
from logitsieve.backends.cpu.layout import UNOPENED, Row
from logitsieve.backends.cpu.structs import RawLogits

INF = math.inf
MODERATE = 1e32
"""Within this factor of 1, a divisor is safe in float32 arithmetic."""
MODERATE_IF_SMOOTHED = 1e3
"""The same after a Smoothing, whose rounding a colder temperature would magnify."""
NO_SMOOTHING = -1

row_at = caster_like(Row)


@kernel
def above(value: float) -> float:
    """The next float64 up. Numba's `nextafter` would tie the kernel to Numba's own library."""
    bits = np.float64(value + 0.0).view(np.int64)  # Adding zero turns -0.0 into 0.0.
    return value if value == INF else np.int64(bits + (1 if bits >= 0 else -1)).view(np.float64)


@kernel
def has_smoothing(row: Row) -> bool:
    return row.smoothing_index != NO_SMOOTHING


@kernel
def logit_of(row: Row, raw: float) -> float:
    """Divides step by step as the reference does, so that raw logits and the list agree on ties."""
    if has_smoothing(row):  # Kept apart, so that this stays small enough to be inlined.
        return smoothed_logit_of(row, raw)
    for index in range(row.divisions):
        raw = affine(raw, 1.0, row.divisors[index], 0.0, 0.0)
    return raw


@kernel
def smoothed_logit_of(row: Row, raw: float) -> float:
    for index in range(row.divisions):
        if index == row.smoothing_index:
            raw = smoothed(raw, row.smoothing_top, row.smoothing_factor, row.smoothing_curve)
        else:
            raw = affine(raw, 1.0, row.divisors[index], 0.0, 0.0)
    return raw


@kernel
def cubic_at(row: Row, raw: float) -> tuple[float, float, float, float]:
    """The Smoothing as a series about `raw`: the scale of `x - raw`, and its powers' factors.

    Its terms all have one sign, so float32 loses nothing by cancellation.
    """
    # Any lower, and a term could overflow.
    d = max(-1e60, min(raw * row.smoothing_scale - row.smoothing_top, 0.0))
    third = row.smoothing_factor * (row.smoothing_curve - 1) / 2
    second = row.smoothing_factor * (row.smoothing_curve - 3) / 2
    return row.smoothing_scale, d * (3 * third * d + 2 * second), 3 * third * d + second, third


@kernel
def round_up(row: Row, raw: float) -> float:
    """The least number at the raw logits' precision that is not below `raw`."""
    if not row.single:
        return raw
    near = np.float32(raw)
    if near < raw:
        near = np.int32(np.float32(near).view(np.int32) + (1 if raw > 0 else -1)).view(np.float32)
    return np.float64(near)


@kernel
def least_raw(row: Row, level: float) -> float:
    """The least finite raw logit whose logit is at least `level`; inf if there is none."""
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
def ordinal_of(row: Row, raw: float) -> int:
    """A raw logit's ordinal among all the numbers of its precision, counted from zero."""
    size = abs(raw)
    bits = (
        np.int64(np.float32(size).view(np.int32)) if row.single else np.float64(size).view(np.int64)
    )
    return int(-bits if raw < 0 else bits)


@kernel
def raw_at_ordinal(row: Row, offset: int) -> float:
    bits = abs(offset)
    size = (
        np.float64(np.int32(bits).view(np.float32))
        if row.single
        else np.int64(bits).view(np.float64)
    )
    return -size if offset < 0 else size


@kernel
def first_ordinal(row: Row, level: float) -> int:
    """The first ordinal in a smoothed range whose logit reaches `level`, or the one after it."""
    under, over = ordinal_of(row, row.low), ordinal_of(row, row.high)
    if logit_of(row, row.high) < level:
        return over + 1
    if level == -INF or logit_of(row, row.low) >= level:
        return under
    while under + 1 < over:
        middle = (under >> 1) + (over >> 1) + (under & over & 1)  # Their sum could overflow.
        if logit_of(row, raw_at_ordinal(row, middle)) >= level:
            over = middle
        else:
            under = middle
    return over


@kernel
def raw_range(row: Row, least: float, most: float) -> tuple[float, float]:
    """The range that holds the dense tokens with logits in `[least, most]`."""
    if row.low > row.high:
        return INF, -INF
    if has_smoothing(row):
        first, last = first_ordinal(row, least), first_ordinal(row, above(most)) - 1
        return (
            (raw_at_ordinal(row, first), raw_at_ordinal(row, last))
            if first <= last
            else (INF, -INF)
        )
    return max(row.low, least_raw(row, least)), min(row.high, -least_raw(row, -most))


@kernel
def block_of(row: Row, block: int) -> RawLogits:
    if seldom(row.block_addresses[block] == UNOPENED):
        open_block(row, block)
    return raw_logits_at(row.block_addresses[block], row.maxima)


@kernel
def move_to_scratch(row: Row, block: int) -> RawLogits:
    """Make scratch memory the block's address, and return it for the caller to fill."""
    address: RawLogits = advance(row.scratch, block * BLOCK)
    row.block_addresses[block] = address_of(address)
    return address


@kernel
def empty_block(row: Row, block: int) -> None:
    row.block_addresses[block], row.maxima[block] = address_of(row.empty), -INF


@kernel
def find_block_max(row: Row, block: int) -> None:
    row.maxima[block] = blocks.max_up_to(block_of(row, block), row.high)


@kernel
def keep_within(row: Row, block: int, low: float, high: float) -> None:
    """Copy a block to scratch memory, without its raw logits outside this range."""
    raw_logits = block_of(row, block)
    blocks.copy_within(raw_logits, move_to_scratch(row, block), low, high)


@kernel
def top_raw(row: Row) -> float:
    """The largest raw logit in the range, or -inf if no token is dense."""
    best = -INF
    if row.low <= row.high:
        for start in range(0, row.blocks, BLOCK):
            best = max(best, blocks.maximum(advance(row.maxima, start)))
    return best if best >= row.low else -INF


@kernel
def top_logit(row: Row) -> float:
    raw = top_raw(row)
    best = logit_of(row, raw) if raw > -INF else -INF
    values = row.values
    for index in range(row.size):
        best = max(best, values[index])
    return best


@kernel
def best_token(row: Row) -> tuple[int, float]:
    """The top token, the lowest id among equals, and its logit."""
    token, best, raw = -1, -INF, top_raw(row)
    if raw > -INF:
        best = logit_of(row, raw)
        raw = raw_range(row, best, INF)[0]  # Division can make unequal float64 raw logits equal.
        block = 0
        while row.maxima[block] < raw:
            block += 1
        first, second = blocks.members(block_of(row, block), raw, row.high)
        token = block * BLOCK + pop_member(first, second)[0]
    for index in range(row.size):
        value = row.values[index]
        if value > best or (value == best and row.ids[index] < token):
            token, best = row.ids[index], value
    return token, best


@kernel
def pop_member(first: int, second: int) -> tuple[int, int, int]:
    """The lowest offset in the result of `blocks.members`, and that result without it."""
    if first:
        return lowest_set_bit(first), first & (first - 1), second
    return 64 + lowest_set_bit(second), first, second & (second - 1)


@kernel
def logit_of_token(row: Row, token: int) -> float:
    raw = np.float64(block_of(row, token // BLOCK)[token % BLOCK])
    if row.low <= raw <= row.high:
        return logit_of(row, raw)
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
        row.overflowed = 1


@kernel
def drop_removed(row: Row) -> None:
    """Close the list's gaps after an op has set some values to -inf."""
    ids, values, kept = row.ids, row.values, 0
    for index in range(row.size):
        ids[kept], values[kept] = ids[index], values[index]
        kept += values[kept] > -INF
    row.size = kept


@kernel
def move_to_list(row: Row, token: int) -> None:
    """Move a token to the list, if it is dense."""
    block, offset = token // BLOCK, token % BLOCK
    raw = np.float64(block_of(row, block)[offset])
    if row.low <= raw <= row.high:
        if row.block_addresses[block] != address_of(advance(row.scratch, block * BLOCK)):
            raw_logits = block_of(row, block)
            blocks.copy(raw_logits, move_to_scratch(row, block))
        block_of(row, block)[offset] = -INF
        push(row, token, logit_of(row, raw))
        if raw == row.maxima[block]:
            find_block_max(row, block)


@kernel
def copy_to_list(
    row: Row, start: int, stop: int, low: float, high: float, hole_low: float, hole_high: float
) -> None:
    """List these blocks' raw logits that are in the range but not in the hole.

    The caller must then take them out of the range.
    """
    for block in range(start, stop):
        if row.maxima[block] >= low:
            raw_logits = block_of(row, block)
            first, second = blocks.members(raw_logits, low, high)
            if hole_low <= hole_high:
                skip_first, skip_second = blocks.members(raw_logits, hole_low, hole_high)
                first, second = first & ~skip_first, second & ~skip_second
            while first | second:
                offset, first, second = pop_member(first, second)
                push(row, block * BLOCK + offset, logit_of(row, np.float64(raw_logits[offset])))


@kernel
def clear_range(row: Row) -> None:
    row.low, row.high = INF, -INF


@kernel
def make_sparse(row: Row) -> None:
    """List every token that is still dense."""
    copy_to_list(row, 0, row.blocks, row.low, row.high, INF, -INF)
    clear_range(row)


@kernel
def reset_range(row: Row) -> None:
    """Declare that every finite raw logit is a survivor's logit as it stands."""
    row.low, row.high, row.divisor, row.divisions = row.lowest, -row.lowest, 1.0, 0
    row.smoothing_index = NO_SMOOTHING


@kernel
def narrow_range(row: Row, low: float, high: float) -> None:
    """Shrink the row's range to one from `raw_range`."""
    if low > high:
        clear_range(row)
        return
    lowered = high < row.high
    row.low, row.high = low, high
    for block in range(row.blocks if lowered else 0):
        if row.maxima[block] > high:
            find_block_max(row, block)


@kernel
def keep_between(row: Row, least: float, most: float) -> None:
    """Remove every token whose logit is outside `[least, most]`."""
    low, high = raw_range(row, least, most)
    narrow_range(row, low, high)
    for index in range(row.size):
        if not least <= row.values[index] <= most:
            row.values[index] = -INF
    drop_removed(row)


@kernel
def divide(row: Row, temperature: float) -> None:
    most = MODERATE_IF_SMOOTHED if has_smoothing(row) else MODERATE
    if not 1 / most <= row.divisor * temperature <= most:
        make_sparse(row)
    if row.low <= row.high:
        row.divisors[row.divisions] = temperature
        row.divisions += 1
        row.divisor *= temperature
    for index in range(row.size):
        row.values[index] = affine(row.values[index], 1.0, temperature, 0.0, 0.0)
