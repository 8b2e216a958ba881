"""Comparing sequences."""

import itertools
import operator
from collections.abc import Sequence


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """How many items two sequences begin with in common."""
    most = min(len(one), len(other))
    if one[:most] == other[:most]:  # This is usual, and many times quicker to find out.
        return most
    return sum(itertools.takewhile(bool, map(operator.eq, one, other)))
