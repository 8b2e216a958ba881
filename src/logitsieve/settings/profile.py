"""The shape of an engine's profile. The profiles themselves, in `engines/`, are plain data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from logitsieve.stages.base import Builtin


def family_of(engine: str) -> str:
    """An engine's name without its version."""
    return engine.partition("@")[0]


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
    honoured: Range = ANY
    """The engine passes over values outside this, and keeps the one that it had."""
    remark: tuple[Any, str] | None = None
    """A value that deserves a finding, and the finding."""
    form: str = ""
    """Names a check in `values.py`, where the setting's name and default do not choose it."""

    @property
    def neutral(self) -> Any:
        return self.default if self.off is _AS_DEFAULT else self.off


@dataclass(frozen=True)
class Slot:
    """A position for a stage in an engine's order."""

    stage: type[Builtin]
    takes: Mapping[str, str]
    """Which setting each parameter comes from. The first turns the stage on."""
    when: Mapping[str, Range] = field(default_factory=dict)
    """It runs only while these settings are in these ranges, and the first is not neutral."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    rule: str = ""
    """Names a function in `rules.py`, where the parameters need more than copying."""
    listed_as: str = ""
    """Its name in the setting that gives the engine's order."""
    draws: bool = False
    """It picks the token, so nothing after it counts."""
    departs: str = ""
    """How the engine's rule departs from the stage's."""

    @property
    def setting(self) -> str:
        return next(iter(self.takes.values()), "")


@dataclass(frozen=True)
class Mode:
    """An order of stages. An engine takes the first of its modes whose conditions hold."""

    order: tuple[Slot, ...]
    when: Mapping[str, Range] = field(default_factory=dict)
    listed: tuple[Slot, ...] = ()
    """These follow `order`, as and where the profile's `order` names them."""
    last: tuple[Slot, ...] = ()
    """These end the chain: always, or if they have a name and it is listed anywhere."""

    @property
    def slots(self) -> tuple[Slot, ...]:
        return self.order + self.listed + self.last


class Order(NamedTuple):
    """The setting by which a user orders an engine's stages."""

    setting: str = "samplers"
    sorts: bool = False
    """It only sorts: each stage runs once, and those that it leaves out come first."""
    moves_last: Mapping[str, tuple[str, ...]] = {}
    """Switches that move some stages to the end."""
    exact_in_requests: bool = False
    """A request must spell each name exactly."""


@dataclass(frozen=True)
class Profile:
    name: str
    """With `@` and a version, if it is not simply the newest."""
    version: str
    checked: str
    settings: Mapping[str, Setting]
    modes: tuple[Mode, ...]
    greedy: Mapping[str, Any]
    """With all else off, these give the top token."""
    releases: tuple[str, str] = ("", "")
    """The first and last versions that it is known to hold for."""
    assumes: str = ""
    """What else must be so for it to hold."""
    order: Order = Order()  # noqa: RUF009 (a tuple cannot change)
    aliases: Mapping[str, str] = field(default_factory=dict)
    ignores: Mapping[str, str] = field(default_factory=dict)
    """Names that the engine takes and does nothing with, and why."""
    unmodelled: Mapping[str, Any] = field(default_factory=dict)
    """Settings that change the tokens in ways that no chain can, and their off values."""
    only_from_model: frozenset[str] = frozenset()
    """Settings that a model's file can hold, but a user cannot state."""
    from_model: frozenset[str] = frozenset()
    """The settings that it takes from a model's own file."""
    from_native_model: frozenset[str] = frozenset()
    """What else it takes from a model whose settings are in its own format."""
    sampler_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For each name in the order: its letter, if it has one, then its other names."""
    environment: frozenset[str] = frozenset()
    """The settings that it takes from environment variables."""
    signature: Mapping[str, Any] = field(default_factory=dict)
    """Harmless values by which its JSON is told from other engines'."""
    openai_defaults: Mapping[str, Any] = field(default_factory=dict)
    """Defaults that differ in a chat or OpenAI-style request."""
    openai_aliases: Mapping[str, str] = field(default_factory=dict)
    """Names that stand in for its own in such a request, where those are absent."""
    openai_only: frozenset[str] | None = None
    """All that it takes from such a request, if that is less than usual."""
    openai_resets: frozenset[str] = frozenset()
    """The server's own settings that such a request puts back to their defaults."""
    whole_history: int = -1
    """The window that means all of it."""
    biases_add_up: bool = False

    @property
    def family(self) -> str:
        return family_of(self.name)

    def can_state(self, name: str) -> bool:
        name = self.aliases.get(name, name)
        return name in self.settings and name not in self.only_from_model

    def knows(self, name: str) -> bool:
        return self.can_state(name) or name in self.unmodelled
