"""From stages to ops, which any fast backend can run."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

from logitsieve.chain import Chain, Context, Floats, Stage
from logitsieve.custom import Bias, Cut
from logitsieve.plan.state import conformed
from logitsieve.stages.base import Builtin, Feedback, Traits, is_builtin, traits_of
from logitsieve.stages.control import Between
from logitsieve.stages.edit import Allow, Guidance
from logitsieve.stages.op import Kind, Op, Rule
from logitsieve.stages.rank import XTC
from logitsieve.stages.rowmath import log_softmax

_EXCERPT = 80
_SIDES = {
    "inside": "inside",
    "outside": "outside",
    "forced": "forced, since the budget is spent",
}


class Role(Enum):
    """What a stage does to the logits, as far as kept sets and gradients are concerned."""

    NO_OP = auto()
    CUT = auto()
    """It removes tokens by their logits."""
    POINTWISE = auto()
    """It scales, shifts or bans each logit whatever the others are."""
    NOT_POINTWISE = auto()
    UNKNOWN = auto()


class Instruction(NamedTuple):
    """An op, with the numbers of the `PlannedStage` that it comes from."""

    op: Op
    stage: int
    gate: int
    slot: int


class PlannedStage(NamedTuple):
    """A stage, with all that a backend must know of it."""

    stage: Stage
    position: int
    """Its index among all of the chain's stages, by which a kernel names it in an error."""
    ops: tuple[Op, ...] | None
    """None if only its own `apply` can run it."""
    gate: int = -1
    """Which of the chain's random gates decides whether it acts, or -1."""
    chance: float = 1.0
    slot: int = -1
    """Where its state is, or -1."""
    index_in_chain: int = 0
    """A stage in a `Between` has that of the `Between`."""
    side: str = ""
    """Which side of a `Between` it is on. For the `Between` in a branch, which side runs."""

    @property
    def name(self) -> str:
        return type(self.stage).__name__

    @property
    def is_custom(self) -> bool:
        return not is_builtin(self.stage)

    @property
    def is_between(self) -> bool:
        return isinstance(self.stage, Between)

    @property
    def text(self) -> str:
        """Its chain text, without any stages that are nested in it."""
        return str(self.stage.header if isinstance(self.stage, Between) else self.stage)

    @property
    def is_feedback(self) -> bool:
        """Whether its state moves by `update`, and not by `advance`."""
        return isinstance(self.stage, Feedback)

    @property
    def initial_state(self) -> Any:
        given = self.stage.initial_state
        if (entry := conformed(given, given)) is None:
            raise ValueError(
                f"{self.name}.initial_state must be a finite number or a tuple of them, with "
                f"integers of at most 2**53, not {given!r:.60}"
            )
        return entry

    @property
    def is_random(self) -> bool:
        return 0 < self.chance < 1

    @property
    def needs_negative(self) -> bool:
        return isinstance(self.stage, Guidance)

    @property
    def traits(self) -> Traits:
        return traits_of(self.stage)

    @property
    def role(self) -> Role:
        if self.ops is None:
            declared = {Cut.apply: Role.CUT, Bias.apply: Role.POINTWISE}
            return declared.get(type(self.stage).apply, Role.UNKNOWN)
        if not self.ops:
            return Role.NO_OP
        op = self.ops[0]
        is_greedy = op.rule == Rule.DYNAMIC and op.b == 0
        if is_greedy or op.kind in (Kind.PREFIX, Kind.FLOOR, Kind.CEILING):
            return Role.CUT
        is_pointwise = op.kind == Kind.EDIT or op.rule in (Rule.TEMPERATURE, Rule.ALLOW)
        return Role.POINTWISE if is_pointwise else Role.NOT_POINTWISE

    @property
    def number(self) -> str:
        """Where people find it in the chain."""
        side = f" ({self.side})" * bool(self.side and not self.is_between)
        return f"stage {self.index_in_chain + 1}{side}"

    @property
    def label(self) -> str:
        """How an error names it."""
        text = self.text
        text = text if len(text) <= _EXCERPT else f"{text[: _EXCERPT - 4]}...)"
        return f"{self.number}, {text}"

    def note(self, logits: Floats, context: Context, has_acted: bool) -> str:
        """What `explain` says of a choice that it made on this row."""
        if self.is_between:
            return _SIDES[self.side]
        if self.slot >= 0 and not self.is_feedback:
            entry = context.state
            shown = ", ".join(f"{n:.4g}" for n in (entry if type(entry) is tuple else [entry]))
            return f"state {shown}"
        if self.gate >= 0:
            return "fired" if has_acted else "did not fire"
        return self.stage.note(logits, context) if isinstance(self.stage, Builtin) else ""

    def apply(self, logits: Floats, context: Context) -> Floats:
        """A built-in stage's definition. In a branch, a `Between` can only force a token."""
        if not self.is_between:
            return self.stage.apply(logits, context)
        return Allow(self.ops[0].sequences[0]).apply(logits, context) if self.ops else logits

    def update(self, state: float, token: int, before: Floats, after: Floats) -> float:
        """A feedback stage's next state, from the rows that it was given and that it left."""
        assert isinstance(self.stage, Feedback)
        watched = after if self.stage.learns_from_output else before
        return self.stage.update(state, float(log_softmax(watched)[token]))

    def instructions(self) -> list[Instruction]:
        gate, ops = self.gate if self.is_random else -1, self.ops if self.chance else None
        return [Instruction(op, self.position, gate, self.slot) for op in ops or ()]


def lower(chain: Chain) -> Iterator[PlannedStage]:
    """A `Between` has no op of its own, and is followed by its `inside` and then its `outside`."""
    gates = slots = 0
    for position, (index, side, stage) in enumerate(_numbered(chain)):
        ops = stage.lower() if isinstance(stage, Builtin) else None
        ops = [] if isinstance(stage, Between) else ops
        # A user's subclass inherits ops that may be wrong for it.
        lowered = tuple(ops) if ops is not None and is_builtin(stage) else None
        planned = PlannedStage(stage, position, lowered, index_in_chain=index, side=side)
        if isinstance(stage, XTC):
            planned, gates = planned._replace(gate=gates, chance=stage.probability), gates + 1
        if stage.initial_state is not None:
            planned, slots = planned._replace(slot=slots), slots + 1
        elif type(stage).advance is not Stage.advance:
            raise ValueError(f"{planned.name} defines advance, so it needs an initial_state")
        yield planned


def _numbered(chain: Chain) -> Iterator[tuple[int, str, Stage]]:
    for index, stage in enumerate(chain):
        yield index, "", stage
        for side in stage._chain_parameters:
            yield from ((index, side, nested) for nested in getattr(stage, side))
