"""What the built-in stages share: checked parameters, a registry and the shape of a cut."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeVar, dataclass_transform

import numpy as np
from numpy.typing import NDArray

from logitsieve.chain import Chain, Context, Floats, Stage
from logitsieve.stages.op import Op
from logitsieve.stages.parameters import Biases, BiasMap, Domain, Phrase, Tokens, ids_of
from logitsieve.stages.rowmath import survivors
from logitsieve.support.pickling import LEFT_OUT, Plain, Versioned

Selection = NDArray[np.intp] | NDArray[np.bool_]


class Vocabulary(Protocol):
    """How a stage turns the text that it names into ids."""

    def spellings(self, word: str) -> list[Phrase]: ...
    def breakers(self, text: str) -> list[Phrase]: ...
    def marker(self, text: str) -> tuple[int, ...]: ...


class Traits(NamedTuple):
    """What `audit` may assume of a stage. The defaults are the worst case."""

    keeps_top: bool = False
    """A token that is ahead of all others before it still is after it."""
    can_empty: bool = True
    """It can remove any token, even the last."""
    can_tie: bool = True
    """It can make unequal logits equal, other than by rounding or coincidence."""


KEEPS_TOP = Traits(keeps_top=True, can_empty=False, can_tie=False)
MOVES_TOP = Traits(can_empty=False, can_tie=False)
BANS = Traits(can_tie=False)


@dataclass(frozen=True, repr=False)
class Builtin(Stage, Versioned):
    """A stage of ours. It needs only `apply`. `lower` makes it fast, and `_traits` auditable."""

    _traits: ClassVar[Traits] = Traits()
    _home: ClassVar[str]
    """The module that defines it. Its `__module__` is the public one."""
    _added_later: ClassVar[tuple[str, ...]] = ()
    """Parameters that release 1 lacked. At its default, one is left out of a pickle."""

    def __post_init__(self) -> None:
        for name, domain in self.domains().items():
            value = domain.check(f"{type(self).__name__}: {name}", getattr(self, name))
            object.__setattr__(self, name, value)

    def _to_plain(self) -> Plain:
        biases = {k: dict(v) for k, v in vars(self).items() if isinstance(v, BiasMap)}
        unused = [k for k in self._added_later if getattr(self, k) == self._default(k)]
        # Backends keep a plan here, and it holds addresses.
        return biases | dict.fromkeys(["_plan", *unused], LEFT_OUT)

    def _from_plain(self, version: int) -> None:
        for name in self._added_later:
            vars(self).setdefault(name, self._default(name))
        for name, domain in self.domains().items():
            if isinstance(domain, Biases):
                vars(self)[name] = BiasMap(vars(self)[name])

    @classmethod
    def _default(cls, name: str) -> Any:
        """As the built-in class has it, since a user's subclass may have another."""
        return getattr(next(base for base in cls.__mro__ if base in STAGES.values()), name)

    def _own_traits(self) -> Traits:
        """A stage whose traits depend on its parameters overrides this."""
        return self._traits

    @classmethod
    def domains(cls) -> dict[str, Domain]:
        """Each parameter's declaration."""
        notes = {field.name: getattr(field.type, "__metadata__", ()) for field in fields(cls)}
        return {name: n[0] for name, n in notes.items() if n and isinstance(n[0], Domain)}

    def lower(self) -> list[Op] | None:
        """The ops that do what `apply` does, or None if only the reference can run it."""
        return None

    def note(self, logits: Floats, context: Context) -> str:
        """What `explain` should say of a choice that the stage made on this row."""
        return ""

    def resolved(self, vocabulary: Vocabulary) -> Self:
        """This stage with ids in place of any text that it names."""
        return self

    def _with_ids(self, name: str, lookup: Any) -> Self:
        items = getattr(self, name)
        found = [p for item in items for p in (lookup(item) if isinstance(item, str) else [item])]
        return replace(self, **{name: found})

    def _sequences(self, phrases: Iterable[Phrase | str]) -> tuple[tuple[int, ...], ...]:
        sequences = []
        for phrase in phrases:
            if isinstance(phrase, str):
                raise ValueError(
                    f"{type(self).__name__} names the text {phrase!r}, which needs token ids: "
                    "use logitsieve.resolve_text(chain, tokenizer)"
                )
            sequences.append(ids_of(phrase))
        return tuple(sequences)


class Truncation(Builtin):
    """A stage that removes tokens and leaves the other logits as they are."""

    @abstractmethod
    def keeps(self, x: Floats, context: Context) -> Selection:
        """Choose among the surviving logits `x`, which are finite and in order of id."""

    def apply(self, logits: Floats, context: Context) -> Floats:
        return keep_only(logits, self.keeps(survivors(logits), context))


def keep_only(logits: Floats, chosen: Selection) -> Floats:
    """Remove all but the `chosen` of the survivors."""
    kept = np.flatnonzero(logits > -np.inf)[chosen]
    result = np.full_like(logits, -np.inf)
    result[kept] = logits[kept]
    return result


class Feedback(Builtin):
    """A stage with one number of state, which moves once for each accepted token."""

    learns_from_output: ClassVar[bool]
    """Whether `update` wants the token's probability after this stage, or before it."""

    @property
    @abstractmethod
    def initial_state(self) -> float: ...

    @abstractmethod
    def update(self, state: float, logprob: float) -> float:
        """The state after a token with this log-probability is accepted."""

    def current(self, context: Context) -> float:
        return self.initial_state if context.state is None else context.state


STAGES: dict[str, type[Builtin]] = {}
_S = TypeVar("_S", bound=Builtin)


@dataclass_transform(frozen_default=True)
def builtin(cls: type[_S]) -> type[_S]:
    """Make a stage a frozen dataclass, known to the parser, the listing and the shared tests."""
    if parents := [parent.__name__ for parent in cls.__mro__ if parent in STAGES.values()]:
        raise TypeError(f"{cls.__name__} would inherit the ops and the traits of {parents[0]}")
    cls._home = cls.__module__
    STAGES[cls.__name__] = dataclass(frozen=True, repr=False)(cls)
    return cls


def with_ids(stages: Iterable[Stage], vocabulary: Vocabulary) -> Chain:
    """The stages with ids in place of any text that they name."""
    return Chain(one.resolved(vocabulary) if isinstance(one, Builtin) else one for one in stages)


def is_builtin(stage: Stage) -> bool:
    """False for a user's subclass of a built-in stage too, whose `apply` may differ."""
    return STAGES.get(type(stage).__name__) is type(stage)


def traits_of(stage: Stage) -> Traits:
    return stage._own_traits() if isinstance(stage, Builtin) and is_builtin(stage) else Traits()


def named_ids(stage: Stage) -> list[tuple[int, ...]]:
    """The ids, and runs of ids, in a stage's declared parameters."""
    if not isinstance(stage, Builtin):
        return []
    lists = (name for name, kind in stage.domains().items() if isinstance(kind, Tokens | Biases))
    return [ids for name in lists for ids in stage._sequences(getattr(stage, name))]


def family_of(cls: type[Stage]) -> str:
    is_ours = issubclass(cls, Builtin) and cls in STAGES.values()
    return vars(cls)["_home"].rpartition(".")[2] if is_ours else "plugins"


def summary_of(cls: type[Stage]) -> str:
    """The first line of its own docstring, if it has one."""
    summary = (vars(cls).get("__doc__") or "").strip().partition("\n")[0]
    return "" if summary.startswith(f"{cls.__name__}(") else summary  # A dataclass's stand-in.
