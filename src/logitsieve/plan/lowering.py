"""From stages to ops, which any fast backend can run."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from logitsieve.chain import Chain, Context, Floats, Stage
from logitsieve.stages.base import Builtin, Feedback, Traits, is_builtin, traits_of
from logitsieve.stages.edit import Guidance
from logitsieve.stages.op import Kind, Op, Rule
from logitsieve.stages.rank import XTC

_EXCERPT = 80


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

    @property
    def name(self) -> str:
        return type(self.stage).__name__

    @property
    def is_custom(self) -> bool:
        return not is_builtin(self.stage)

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
        if not self.ops:
            return Role.UNKNOWN if self.ops is None else Role.NO_OP
        op = self.ops[0]
        is_greedy = op.rule == Rule.DYNAMIC and op.b == 0
        if is_greedy or op.kind in (Kind.PREFIX, Kind.FLOOR, Kind.CEILING):
            return Role.CUT
        is_pointwise = op.kind == Kind.EDIT or op.rule in (Rule.TEMPERATURE, Rule.ALLOW)
        return Role.POINTWISE if is_pointwise else Role.NOT_POINTWISE

    @property
    def label(self) -> str:
        """How an error names it."""
        text = str(self.stage)
        text = text if len(text) <= _EXCERPT else f"{text[: _EXCERPT - 4]}...)"
        return f"stage {self.position + 1}, {text}"

    def note(self, logits: Floats, context: Context, has_acted: bool) -> str:
        """What `explain` says of a choice that it made on this row."""
        if self.gate >= 0:
            return "fired" if has_acted else "did not fire"
        return self.stage.note(logits, context) if isinstance(self.stage, Builtin) else ""

    def instructions(self) -> list[Instruction]:
        gate, ops = self.gate if self.is_random else -1, self.ops if self.chance else None
        return [Instruction(op, self.position, gate, self.slot) for op in ops or ()]


def lower(chain: Chain) -> Iterator[PlannedStage]:
    gates = slots = 0
    for position, stage in enumerate(chain):
        ops = stage.lower() if isinstance(stage, Builtin) else None
        # A user's subclass inherits ops that may be wrong for it.
        is_lowered = ops is not None and is_builtin(stage)
        planned = PlannedStage(stage, position, tuple(ops or ()) if is_lowered else None)
        if isinstance(stage, XTC):
            planned, gates = planned._replace(gate=gates, chance=stage.probability), gates + 1
        if isinstance(stage, Feedback):
            planned, slots = planned._replace(slot=slots), slots + 1
        yield planned
