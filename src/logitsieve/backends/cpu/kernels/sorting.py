"""A radix sort, for the few cuts that need logits in order. Its time is linear at any length."""

from logitsieve.backends.cpu.build.functions import kernel
from logitsieve.backends.cpu.build.memory import address_of, int32s_at, int64s_at
from logitsieve.backends.cpu.layout import Row

SIGN = -(2**63)
DIGIT_BITS = 8
DIGITS = 2**DIGIT_BITS
"""A count for each fits in the row's spare blocks."""


@kernel
def falling_key(bits: int) -> int:
    """Read as unsigned, this rises as the float64 with these bits falls. Its low zeros stay."""
    return bits if bits < 0 else -bits ^ SIGN


@kernel
def sort_weights(row: Row, count: int) -> None:
    """Put the first `count` of `row.weights` in falling order."""
    values, offsets = int64s_at(address_of(row.weights)), int32s_at(address_of(row.spare))
    source, target, varying = values, int64s_at(address_of(row.amounts)), 0
    for index in range(count):
        varying |= falling_key(values[index]) ^ falling_key(values[0])
    for shift in range(0, 64, DIGIT_BITS):
        if (varying >> shift) % DIGITS == 0:  # As with the lowest digits of float32 logits.
            continue
        for digit in range(DIGITS):
            offsets[digit] = 0
        for index in range(count):
            offsets[(falling_key(source[index]) >> shift) & (DIGITS - 1)] += 1
        start = 0
        for digit in range(DIGITS):
            offsets[digit], start = start, start + offsets[digit]
        for index in range(count):
            digit = (falling_key(source[index]) >> shift) & (DIGITS - 1)
            target[offsets[digit]] = source[index]
            offsets[digit] += 1
        source, target = target, source
    for index in range(count):
        values[index] = source[index]
