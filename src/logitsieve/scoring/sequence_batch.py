"""The arguments of `score` and `verify`, checked. No logit is read or copied here."""

import contextlib
import copy
import math
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from logitsieve.backends.dispatch import check_name
from logitsieve.backends.host import SHORT_LIST
from logitsieve.chain import Ids
from logitsieve.core import arguments
from logitsieve.core.arguments import Shape, of_row
from logitsieve.core.arrays import (
    BFLOAT16,
    FLOAT32,
    FLOAT64,
    MARKED_BFLOAT16,
    check_tensor,
    is_tensor,
    read_logits,
    to_numpy,
)
from logitsieve.core.batch import Batch
from logitsieve.core.errors import RowError
from logitsieve.core.request import Request


class SequenceBatch:
    """Logits for B sequences of T positions, with their masks and negative logits."""

    def __init__(self, request: Request) -> None:
        check_name(request.backend)
        self.logits = _unread(request.logits, "logits")
        if self.logits.ndim < 2:
            raise ValueError(
                f"logits must have shape (..., T, V), with a row for each position of a text, "
                f"not {tuple(self.logits.shape)}"
            )
        *leading, self.length, self.vocabulary = map(int, self.logits.shape)
        self.shape: Shape = tuple(leading)
        self.size = math.prod(leading)
        self.device = self.logits.device if is_tensor(self.logits) else None
        self.result_type = FLOAT64 if self.logits.itemsize == 8 else FLOAT32
        is_short_list = isinstance(request.logits, list | tuple) and self.vocabulary <= SHORT_LIST
        backend = "reference" if is_short_list and request.backend == "auto" else request.backend
        self.request = request._replace(logits=None, mask=None, negative=None, backend=backend)
        self.mask: Any = None
        self.negative: Any = None
        self.invalid_rows: tuple[int, ...] = ()
        """Sequences with a bad id in a tensor, which are to be flagged."""
        if request.negative is not None:
            table = _unread(request.negative, "negative")
            self.negative = arguments.negative_rows(table, self.positions, self.vocabulary)

    @property
    def positions(self) -> Shape:
        return (*self.shape, self.length)

    def with_rows(self, logits: Any, mask: Any) -> Self:
        """A copy that has these logits and this packed mask."""
        twin = copy.copy(self)
        twin.logits, twin.mask = logits, mask
        return twin

    def read_mask(self, mask: Any, on_host: bool) -> None:
        if mask is None:
            return
        if is_tensor(mask) and not on_host:
            packed = str(mask.dtype).endswith("int32")
            self.mask = arguments.mask_rows(mask, packed, self.positions, self.vocabulary)
        else:
            self.mask = arguments.read_mask(mask, self.positions, self.vocabulary)

    def read_tokens(self, name: str, tokens: Any, length: int, check: bool = True) -> Ids:
        """A line for each sequence. Any negative id is padding."""
        table = to_numpy(tokens, name)
        self.check_shape(name, table.shape, length)
        ids = np.array(arguments.read_history(name, table.ravel(), None))
        if check:
            arguments.check_ids(name, ids[ids >= 0], self.vocabulary)
        return ids.reshape(self.size, length)

    def check_shape(self, name: str, shape: Shape, length: int) -> None:
        if tuple(shape) != (*self.shape, length):
            raise ValueError(
                f"{name} has shape {tuple(shape)}, but logits of shape "
                f"{tuple(self.logits.shape)} need {(*self.shape, length)}"
            )

    def starts(self) -> list[Request]:
        """For each sequence, all that holds at its first position."""
        blank = np.broadcast_to(np.empty(self.vocabulary, FLOAT32), (*self.shape, self.vocabulary))
        negative = None if self.negative is None else np.empty(self.vocabulary, FLOAT32)
        batch = Batch(self.request._replace(logits=blank, negative=negative))
        chains = self.request.chain
        chains = list(chains) if isinstance(chains, tuple) else chains

        def start(index: int) -> Request:
            row = batch.row(index)
            return self.request._replace(
                chain=of_row(chains, index),
                seed=row.seed,
                lane=row.lane,
                step=row.step,
                prompt=of_row(row.prompt, 0).copy(),
                generated=of_row(row.generated, 0),
                state=row.state[0] if row.state else (),
            )

        self.invalid_rows = batch.invalid_rows
        return list(map(start, range(self.size)))

    def index(self, sequence: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(sequence, self.shape))) if self.shape else ()

    def of_sequence(self, sequence: int, where: int | slice) -> dict[str, Any]:
        """The rows of one sequence, at one position or at a run of them."""

        def rows(table: Any) -> Any:
            if table is None or len(table) == 1:
                return None if table is None else table[0]
            return table[sequence * self.length : (sequence + 1) * self.length][where]

        logits = self.logits[(*self.index(sequence), where)]
        return {"logits": logits, "mask": rows(self.mask), "negative": rows(self.negative)}

    def of_position(self, position: int) -> dict[str, Any]:
        """The rows of all sequences at one position."""

        def rows(table: Any) -> Any:
            if table is None or len(table) == 1:
                return None if table is None else table[0]
            return table[position :: self.length]

        logits = self.logits[..., position, :]
        return {"logits": logits, "mask": rows(self.mask), "negative": rows(self.negative)}

    @contextlib.contextmanager
    def naming(self, sequence: int, first: int) -> Iterator[None]:
        """Make an error about a row name its position in the caller's logits."""
        try:
            yield
        except RowError as error:
            where = f"sequence {sequence}, " * bool(self.shape) + f"position {first + error.row}"
            raise ValueError(f"{where}: {error.cause}") from None


def _unread(logits: Any, name: str) -> Any:
    """Something that can be sliced, of a type that a backend takes."""
    if is_tensor(logits):
        check_tensor(logits, name)
        return logits.detach()
    if type(logits) is np.ndarray and logits.ndim:
        read_logits(logits[(slice(0, 0),) * (logits.ndim - 1)], name)
        return logits
    array, _ = read_logits(logits, name)
    return array.view(MARKED_BFLOAT16) if array.dtype == BFLOAT16 else array
