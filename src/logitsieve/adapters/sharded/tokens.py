"""This rank's part of the vocabulary, and the tokens of it that a row still has."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from logitsieve.backends.arrays import Array
from logitsieve.chain import Ids


class Tokens(NamedTuple):
    """Tokens by rising id. Neither array is ever modified, so a cut can hold on to them."""

    ids: Ids
    values: Array

    @property
    def are_gone(self) -> bool:
        return bool(self.values.max(initial=-math.inf) == -math.inf)

    def where(self, kept: Array) -> "Tokens":
        places = np.flatnonzero(kept)
        return Tokens(self.ids[places], self.values[places])

    def from_level(self, level: float) -> "Tokens":
        """Those at or above `level`, once it is rounded to the type of the values."""
        with np.errstate(over="ignore", under="ignore"):
            return self.where(self.values >= level)

    def before(self, value: float, token: int) -> "Tokens":
        """Those that rank before a token with this value."""
        near = self.from_level(value)
        return near.where((near.values > value) | (near.ids < token))

    def best(self, count: int) -> "Tokens":
        """The first `count` of the ranking, and any that tie with the last."""
        if len(self.ids) <= count:
            return self
        return self.from_level(np.partition(self.values, -count)[-count])


class Layout:
    """How one call's vocabulary is split."""

    def __init__(self, widths: Ids, own: int) -> None:
        self.widths, self.own, self.vocabulary = widths, own, int(widths.sum())
        first = int(widths[:own].sum())
        self.span = slice(first, first + int(widths[own]))
        self.ids = np.arange(self.span.start, self.span.stop)
        self._blank_rows: dict[np.dtype[Any], Array] = {}

    def places(self, tokens: Tokens) -> slice | Ids:
        return self.span if len(tokens.ids) == len(self.ids) else tokens.ids

    @contextlib.contextmanager
    def whole_row(self, tokens: Tokens) -> Iterator[Array]:
        """A row with all other tokens masked, in which ids, and so noises, are the true ones.

        The rows of a call take turns with it, so memory follows the slice and not the vocabulary.
        """
        kind, places = tokens.values.dtype, self.places(tokens)
        if kind not in self._blank_rows:
            self._blank_rows[kind] = np.full(self.vocabulary, -math.inf, kind)
        row = self._blank_rows[kind]
        row[places] = tokens.values
        yield row
        row[places] = -math.inf
