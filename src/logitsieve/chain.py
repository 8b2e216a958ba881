"""What a stage is, and how stages join into a chain."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ClassVar, overload

import numpy as np
from numpy.typing import NDArray

from logitsieve.support.limits import MAX_GATES, MAX_STAGES

Floats = NDArray[np.float64]
Ids = NDArray[np.int64]

NO_IDS: Ids = np.empty(0, np.int64)
NO_IDS.flags.writeable = False


@dataclass(frozen=True, eq=False)
class Context:
    """What a stage may know besides the logits. The arrays are read-only.

    Attributes:
        prompt: The prompt's token ids.
        generated: The token ids generated so far.
        negative: The negative prompt's logits, or None if the caller gave none.
        state: The stage's own state in this row, or None for a stage that has none.
    """

    prompt: Ids = field(default_factory=lambda: NO_IDS)
    generated: Ids = field(default_factory=lambda: NO_IDS)
    negative: Floats | None = None
    state: Any = None


RUNNING: ContextVar[object] = ContextVar("running", default=None)
"""The user's stage whose method logitsieve is calling."""


class StageAssignmentError(AttributeError, ValueError):
    def __init__(self, stage: object, detail: object) -> None:
        super().__init__(
            f"{type(stage).__name__} assigns to itself while it runs ({detail}), but all rows "
            "share a stage, and a rewind cannot undo that. Keep state with initial_state and "
            "advance, or a value that never changes with functools.cached_property"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return AttributeError, self.args


def literal(value: Any) -> str:
    """A parameter's value as chain text."""
    return repr(list(value) if isinstance(value, tuple) else value)


class Stage(ABC):
    """One rule in a chain. Subclass it and define `apply` to make your own.

    Join stages into a `Chain` with `|`. A stage that only removes tokens is better written as a
    `Cut`, and one that only adds to logits as a `Bias`, since `score` can then train through it.
    A stage must not assign to its own attributes while it runs: it keeps state with `advance`.

    Attributes:
        initial_state: The state that each row starts with: a number, or a tuple of numbers. It is
            None for a stage that has no state.

    Examples:
        >>> from dataclasses import dataclass
        >>> @dataclass(frozen=True)
        ... class Within(ls.Stage):
        ...     gap: float
        ...     def apply(self, logits, context):
        ...         return np.where(logits >= logits.max() - self.gap, logits, -np.inf)
        >>> print(Within(2.0) | Within(1.0))
        Within(2.0) | Within(1.0)
    """

    initial_state: Any = None
    _has_gate: ClassVar[bool] = False
    _chain_parameters: ClassVar[tuple[str, ...]] = ()
    """The names of those parameters that are chains."""

    @abstractmethod
    def apply(self, logits: Floats, context: Context) -> Floats:
        """Transform one row of logits.

        Args:
            logits: A read-only float64 row, with `-inf` for the tokens that are already removed.
            context: The row's prompt, generated tokens, negative logits and state.

        Returns:
            A row of the same length, with `-inf` for each token to remove, and no NaN or `+inf`. A
                token that was already removed stays removed, whatever value it is given.
        """

    def advance(self, state: Any, token: int, logits: Floats, context: Context) -> Any:
        """Return the row's state after a token is drawn. Only a stage with state needs this.

        Args:
            state: The state before the token.
            token: The id of the token that the whole chain drew.
            logits: The row that `apply` was given.
            context: The context that `apply` was given. Its `generated` lacks `token`.

        Returns:
            Finite numbers in the form of `initial_state`.
        """
        return state

    def __setattr__(self, name: str, value: Any) -> None:
        if RUNNING.get() is self:
            raise StageAssignmentError(self, f"self.{name}")
        super().__setattr__(name, value)

    def __or__(self, other: Stage | Chain) -> Chain:
        return Chain([self]).__or__(other)

    def __eq__(self, other: object) -> bool:
        return vars(self) == vars(other) if type(other) is type(self) else NotImplemented

    def __hash__(self) -> int:
        return hash(type(self))

    def __str__(self) -> str:
        """The call that makes this stage, with defaults left out."""
        arguments = []
        for name, parameter in inspect.signature(type(self)).parameters.items():
            value = getattr(self, name, parameter.default)
            required = parameter.default is parameter.empty
            if repr(value) == repr(parameter.default):  # `==` fails on arrays.
                continue
            positional = required and parameter.kind is not parameter.KEYWORD_ONLY
            arguments.append(literal(value) if positional else f"{name}={literal(value)}")
        return f"{type(self).__name__}({', '.join(arguments)})"

    def __repr__(self) -> str:
        return str(self)


def flattened(stages: Iterable[Stage]) -> list[Stage]:
    """Each stage, followed by those that are nested in it."""
    found = []
    for stage in stages:
        found.append(stage)
        for name in stage._chain_parameters:
            found += getattr(stage, name)
    return found


class Chain:
    """Stages that apply from left to right. Build one with `|`, `parse` or `Chain(stages)`.

    A chain cannot be changed. It can be iterated, indexed and sliced like a tuple, and `str` gives
    the text that `parse` reads. A chain of one stage equals that stage. The empty chain leaves the
    model's distribution alone.

    Args:
        stages: Stages, or chains whose stages are spliced in. There can be 256 stages in all,
            counting those inside a `Between`. Four of them can be `XTC`, and one a `Between`.
    """

    __slots__ = ("_plan", "_stages")
    _plan: Any  # Backends keep their lowered form here, so that a call need not hash the chain.

    def __init__(self, stages: Iterable[Stage | Chain] = ()) -> None:
        flat: list[Stage] = []
        for item in stages:
            if not isinstance(item, Stage | Chain):
                raise TypeError(f"a chain is made of stages such as TopK(40), not {item!r}")
            flat.extend(item if isinstance(item, Chain) else [item])
            if len(flat) > MAX_STAGES:
                raise ValueError(f"a chain holds at most {MAX_STAGES} stages")
        every = flattened(flat)
        if len(every) > MAX_STAGES:
            raise ValueError(f"a chain holds at most {MAX_STAGES} stages")
        if sum(bool(stage._chain_parameters) for stage in every) > 1:
            raise ValueError("a chain holds at most one Between")
        if sum(stage._has_gate for stage in every) > MAX_GATES:
            raise ValueError(f"a chain holds at most {MAX_GATES} XTC stages")
        self._stages = tuple(flat)

    @property
    def stages(self) -> tuple[Stage, ...]:
        """The stages, in the order in which they apply."""
        return self._stages

    def __or__(self, other: Stage | Chain) -> Chain:
        return Chain([self, other]) if isinstance(other, Stage | Chain) else NotImplemented

    def __iter__(self) -> Iterator[Stage]:
        return iter(self._stages)

    def __len__(self) -> int:
        return len(self._stages)

    @overload
    def __getitem__(self, index: int) -> Stage: ...
    @overload
    def __getitem__(self, index: slice) -> Chain: ...
    def __getitem__(self, index: int | slice) -> Stage | Chain:
        return Chain(self._stages[index]) if isinstance(index, slice) else self._stages[index]

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Stage):
            return self._stages == (other,)
        return self._stages == other._stages if isinstance(other, Chain) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._stages[0] if len(self._stages) == 1 else self._stages)

    def __reduce__(self) -> tuple[type[Chain], tuple[tuple[Stage, ...]]]:
        return Chain, (self._stages,)

    def __str__(self) -> str:
        return " | ".join(map(str, self._stages))

    def __repr__(self) -> str:
        return str(self) or "Chain()"
