"""Declarations of stage parameters. Each checks a value, puts it in one form and describes itself.

A stage attaches them with `Annotated`; the listing of stages and the tests read them back.
"""

import math
import numbers
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np

from logitsieve.chain import Chain, Stage
from logitsieve.support.late_import import import_whole
from logitsieve.support.limits import MAX_MARKER_TOKENS, MAX_VOCABULARY

Phrase = int | tuple[int, ...]
"""A token id, or several in a row."""


class Domain(ABC):
    """The values that a parameter takes. `str()` completes the sentence "it must be ..."."""

    @abstractmethod
    def clean(self, value: Any) -> Any:
        """Return the value's canonical form, or raise `TypeError` or `ValueError`.

        The exception's argument is the part of the value that is at fault.
        """

    def check(self, name: str, value: Any) -> Any:
        try:
            return self.clean(value)
        except (TypeError, ValueError) as error:
            (culprit,) = error.args
            raise type(error)(f"{name} must be {self}, not {brief(culprit)}") from None


def brief(value: Any) -> str:
    if isinstance(value, int) and value.bit_length() > 256:
        return f"an integer of {value.bit_length()} bits"
    return reprlib.repr(value.item() if isinstance(value, np.generic) else value)


def _integer(value: Any, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(value)
    if not low <= int(value) <= high:
        raise ValueError(value)
    return int(value)


def _real(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(value)
    try:
        return float(value) + 0.0  # Adding zero turns -0.0 into 0.0.
    except OverflowError:
        raise ValueError(value) from None


@dataclass(frozen=True)
class Number(Domain):
    """A finite real number. `usual` is a value that people commonly choose."""

    low: float = -math.inf
    high: float = math.inf
    above_low: bool = False
    usual: float | None = None

    def clean(self, value: Any) -> float:
        number = _real(value)
        inside = math.isfinite(number) and self.low <= number <= self.high
        if not inside or (self.above_low and number == self.low):
            raise ValueError(value)
        return number

    def __str__(self) -> str:
        if math.isfinite(self.high):
            return f"a number in {'(' if self.above_low else '['}{self.low:g}, {self.high:g}]"
        if math.isfinite(self.low):
            return f"a finite number {'>' if self.above_low else '>='} {self.low:g}"
        return "a finite number"


@dataclass(frozen=True)
class Count(Domain):
    low: int = 0
    high: int = 2**63 - 1
    optional: bool = False
    usual: int | None = None
    stands_alone: bool = True
    """False if changing it is valid only once another parameter is given."""

    def clean(self, value: Any) -> int | None:
        return None if value is None and self.optional else _integer(value, self.low, self.high)

    def check(self, name: str, value: Any) -> Any:
        if isinstance(value, int) and value >= 2**63:
            raise ValueError(f"{name} must be {self} and below 2**63, not {brief(value)}")
        return super().check(name, value)

    def __str__(self) -> str:
        bounds = f">= {self.low}" if self.high == Count.high else f"in [{self.low}, {self.high}]"
        return f"an integer {bounds}{' or None' if self.optional else ''}"


@dataclass(frozen=True)
class Choice(Domain):
    options: tuple[Any, ...]

    def clean(self, value: Any) -> Any:
        value = value.item() if isinstance(value, np.generic) else value
        if type(value) is not type(self.options[0]):
            raise TypeError(value)
        if value not in self.options:
            raise ValueError(value)
        return value

    def __str__(self) -> str:
        return " or ".join(map(repr, self.options))


def _phrase(value: Any) -> Phrase:
    if not isinstance(value, tuple | list):
        return _integer(value, 0, MAX_VOCABULARY - 1)
    if not value:
        raise ValueError(value)
    ids = tuple(_integer(token, 0, MAX_VOCABULARY - 1) for token in value)
    return ids if len(ids) > 1 else ids[0]


def ids_of(phrase: Phrase) -> tuple[int, ...]:
    return phrase if isinstance(phrase, tuple) else (phrase,)


@dataclass(frozen=True)
class Tokens(Domain):
    """A set of token ids, kept sorted. With `phrases` it may also hold runs of ids, and text."""

    phrases: bool = False
    nonempty: bool = False

    def clean(self, value: Any) -> tuple[Phrase | str, ...]:
        items = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
            raise TypeError(value)
        texts, phrases = set(), set()
        for item in items:
            if not self.phrases:
                phrases.add(_phrase(_integer(item, 0, MAX_VOCABULARY - 1)))
            elif not isinstance(item, str):
                phrases.add(_phrase(item))
            elif item:
                texts.add(item)
            else:
                raise ValueError(item)
        if self.nonempty and not phrases:
            raise ValueError(value)
        return (*sorted(phrases, key=ids_of), *sorted(texts))

    def __str__(self) -> str:
        extra = ", tuples of ids, or text" if self.phrases else ""
        return f"a {'non-empty ' if self.nonempty else ''}list of token ids in [0, 2**24){extra}"


class BiasMap(Mapping[Phrase, float]):
    """A mapping that cannot change, so that a stage which holds it can be hashed."""

    def __init__(self, biases: Mapping[Phrase, float]) -> None:
        self._biases = {key: biases[key] for key in sorted(biases, key=ids_of)}

    def __getitem__(self, key: Phrase) -> float:
        return self._biases[key]

    def __iter__(self) -> Iterator[Phrase]:
        return iter(self._biases)

    def __len__(self) -> int:
        return len(self._biases)

    def __hash__(self) -> int:
        return hash(tuple(self._biases.items()))

    def __repr__(self) -> str:
        return repr(self._biases)


class Biases(Domain):
    def clean(self, value: Any) -> BiasMap:
        if not isinstance(value, Mapping):
            raise TypeError(value)
        biases: dict[Phrase, float] = {}
        for key, amount in value.items():
            phrase = _phrase(key)
            # `5` and `(5,)` name the same token, and biases on one token add up.
            biases[phrase] = biases.get(phrase, 0.0) + _real(amount)
            if not biases[phrase] < math.inf:
                raise ValueError(amount)
        return BiasMap(biases)

    def __str__(self) -> str:
        return "a mapping from token ids in [0, 2**24), or tuples of ids, to finite numbers or -inf"


@dataclass(frozen=True)
class Marker(Domain):
    """One run of tokens. `usual` is text that people commonly choose."""

    optional: bool = False
    usual: str | None = None

    def clean(self, value: Any) -> Phrase | str | None:
        if (value is None and self.optional) or (isinstance(value, str) and value):
            return value
        phrase = _phrase(value.tolist() if hasattr(value, "tolist") else value)
        if len(ids_of(phrase)) > MAX_MARKER_TOKENS:
            raise ValueError(value)
        return phrase

    def __str__(self) -> str:
        text = f"a token id in [0, 2**24), a tuple of up to {MAX_MARKER_TOKENS} ids, or text"
        return text + ", or None" * self.optional


class Branch(Domain):
    def clean(self, value: Any) -> Chain:
        if isinstance(value, str):
            try:  # The parser is built on the stages, so it cannot be imported with them.
                value = import_whole("logitsieve.syntax").parse(value)
            except ValueError:
                raise ValueError(value) from None
        if not isinstance(value, Stage | Chain):
            raise TypeError(value)
        if any(stage._chain_parameters for stage in Chain([value])):
            raise ValueError(value)
        return Chain([value])

    def __str__(self) -> str:
        return "a stage or a chain, with no Between in it"


# Options that several stages share. Each stands for a way in which engines differ.
MinKeep = Annotated[int, Count(1)]
Ties = Annotated[Literal["split", "keep"], Choice(("split", "keep"))]
Flag = Annotated[bool, Choice((False, True))]
Window = Annotated[int | None, Count(0, optional=True)]
HistoryScope = Annotated[Literal["all", "generated"], Choice(("all", "generated"))]
Exempt = Annotated[Iterable[int], Tokens()]
Phrases = Annotated[Iterable[Phrase | str], Tokens(phrases=True)]
