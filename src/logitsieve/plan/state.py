"""A row's state: an entry for each stage that has any. An entry is a number or a tuple of them."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

State = tuple[Any, ...]


def conformed(value: Any, initial: Any) -> Any:
    """An entry in the form of `initial`, or None if it has another form.

    Entries are stored as float64. One that starts as an int comes back as an int while it is whole,
    so it can index an array.
    """
    value = value.tolist() if isinstance(value, np.ndarray | np.bool_) else value
    if isinstance(initial, tuple):
        if not isinstance(value, tuple | list) or len(value) != len(initial):
            return None
        parts = [
            None if type(a) is tuple else conformed(b, a)
            for a, b in zip(initial, value, strict=True)
        ]
        return None if None in parts else tuple(parts)
    if isinstance(value, numbers.Integral) and abs(int(value)) > 2**53:
        return None
    if not isinstance(value, numbers.Real) or not math.isfinite(number := float(value)):
        return None
    is_whole = (
        isinstance(initial, numbers.Integral) and number.is_integer() and abs(number) <= 2**53
    )
    return int(number) if is_whole else number


def numbers_in(state: State) -> list[float]:
    return [n for entry in state for n in (entry if type(entry) is tuple else (entry,))]


def from_numbers(flat: Iterable[float], initial: State) -> State:
    rest = iter(flat)
    return tuple(
        conformed([next(rest) for _ in one] if type(one) is tuple else next(rest), one)
        for one in initial
    )
