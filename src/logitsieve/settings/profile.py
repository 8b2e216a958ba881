"""The shape of an engine's profile. The profiles themselves, in `engines/`, are plain data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from logitsieve.stages.base import Builtin


class Range(NamedTuple):
    """An interval of numbers. `ends` says in the usual notation which of them are included."""

    low: float = -math.inf
    high: float = math.inf
    ends: str = "[]"

    def holds(self, value: float) -> bool:
        over = value >= self.low if self.ends[0] == "[" else value > self.low
        return over and (value <= self.high if self.ends[1] == "]" else value < self.high)

    def __str__(self) -> str:
        if self.high == math.inf:
            return f"{'>=' if self.ends[0] == '[' else '>'} {self.low:g}"
        if self.low == -math.inf:
            return f"{'<=' if self.ends[1] == ']' else '<'} {self.high:g}"
        return f"in {self.ends[0]}{self.low:g}, {self.high:g}{self.ends[1]}"


ANY = Range()
POSITIVE, NOT_NEGATIVE = Range(0, ends="(]"), Range(0)
BELOW_ONE, SHARE = Range(high=1, ends="[)"), Range(0, 1)
_AS_DEFAULT: Any = object()


@dataclass(frozen=True)
class Setting:
    default: Any
    off: Any = _AS_DEFAULT
    """The value that turns it off, where that is not the default."""
    valid: Range = ANY
    """The engine refuses values outside this."""
    clamp: Range = ANY
    """The engine moves values into this."""

    @property
    def neutral(self) -> Any:
        return self.default if self.off is _AS_DEFAULT else self.off


@dataclass(frozen=True)
class Slot:
    """A place for a stage in an engine's order."""

    stage: type[Builtin]
    takes: Mapping[str, str]
    """Which setting each parameter comes from. The first turns the stage on."""
    when: Mapping[str, Range] = field(default_factory=dict)
    """It runs only while these settings are in these ranges, and the first is not neutral."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    rule: str = ""
    """Names a function in `rules.py`, where the parameters need more than copying."""
    listed_as: str = ""
    """Its name in llama.cpp's `samplers`."""

    @property
    def setting(self) -> str:
        return next(iter(self.takes.values()), "")


@dataclass(frozen=True)
class Mode:
    """An order of stages. An engine takes the first of its modes whose conditions hold."""

    order: tuple[Slot, ...]
    when: Mapping[str, Range] = field(default_factory=dict)
    listed: tuple[Slot, ...] = ()
    """These follow `order`, as and where the `samplers` setting names them."""
    last: tuple[Slot, ...] = ()
    """These end the chain if `samplers` names them anywhere."""

    @property
    def slots(self) -> tuple[Slot, ...]:
        return self.order + self.listed + self.last


@dataclass(frozen=True)
class Profile:
    name: str
    version: str
    checked: str
    settings: Mapping[str, Setting]
    modes: tuple[Mode, ...]
    greedy: Mapping[str, Any]
    """With all else off, these give the top token."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    ignores: Mapping[str, str] = field(default_factory=dict)
    """Names that the engine takes and does nothing with, and why."""
    unmodelled: Mapping[str, Any] = field(default_factory=dict)
    """Settings that change the tokens in ways that no chain can, and their off values."""
    only_from_model: frozenset[str] = frozenset()
    """Settings that a model's file can hold, but a user cannot state."""
    from_model: frozenset[str] = frozenset()
    """The settings that it takes from a model's own file."""
    sampler_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For each name in `samplers`: its letter, then its other names."""
    openai_defaults: Mapping[str, Any] = field(default_factory=dict)
    """Defaults that differ in a chat or OpenAI-style request."""
    whole_history: int = -1
    """The window that means all of it."""
    biases_add_up: bool = False

    def can_state(self, name: str) -> bool:
        name = self.aliases.get(name, name)
        return name in self.settings and name not in self.only_from_model

    def knows(self, name: str) -> bool:
        return self.can_state(name) or name in self.unmodelled
