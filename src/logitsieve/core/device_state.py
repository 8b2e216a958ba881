"""Feedback state that has not left its device."""

from collections.abc import Iterator, Sequence
from typing import Any


class DeviceState(Sequence[Any]):
    """Reads like the tuple or list of tuples that `draw` gives elsewhere.

    Passing it back as `state=` costs nothing. Reading it waits for the device.
    """

    def __init__(self, tensor: Any, lengths: list[int], is_batch: bool) -> None:
        self.tensor = tensor
        """float64, with a line for each row and a column for each feedback stage."""
        self.lengths, self._is_batch = lengths, is_batch

    def to_host(self) -> Any:
        rows = [tuple(row[:n]) for row, n in zip(self.tensor.tolist(), self.lengths, strict=True)]
        return rows if self._is_batch else rows[0]

    def __len__(self) -> int:
        return len(self.lengths) if self._is_batch else self.lengths[0]

    def __getitem__(self, index: Any) -> Any:
        if self._is_batch and not isinstance(index, slice):
            return tuple(self.tensor[index, : self.lengths[index]].tolist())
        return self.to_host()[index]

    def __iter__(self) -> Iterator[Any]:
        yield from self.to_host()

    def __eq__(self, other: object) -> bool:
        return bool(self.to_host() == other)

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        """A pickle holds the numbers, and so opens where there is no device."""
        numbers = self.to_host()
        return type(numbers), (numbers,)

    def __repr__(self) -> str:
        return repr(self.to_host())
