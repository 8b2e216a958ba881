"""What each stage does, as far as `kept` and gradients care, and the chains that follow from it."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from logitsieve.chain import Chain, Stage
from logitsieve.stages.base import Builtin, Feedback, is_builtin, traits_of
from logitsieve.stages.edit import Guidance
from logitsieve.stages.history import RepetitionPenalty
from logitsieve.stages.op import Kind, Rule
from logitsieve.stages.rank import XTC
from logitsieve.stages.scale import DynamicTemperature, Temperature


class Role(Enum):
    NONE = auto()
    CUT = auto()
    """It removes tokens by their logits."""
    POINTWISE = auto()
    """It scales, shifts or bans each logit whatever the others are."""
    READER = auto()
    """What it makes of a logit depends on the other survivors."""
    UNKNOWN = auto()


def role_of(stage: Stage) -> Role:
    ops = stage.lower() if isinstance(stage, Builtin) and is_builtin(stage) else None
    if not ops:
        return Role.UNKNOWN if ops is None else Role.NONE
    is_cold = isinstance(stage, DynamicTemperature) and stage.high == 0
    if is_cold or ops[0].kind in (Kind.PREFIX, Kind.FLOOR, Kind.CEILING):
        return Role.CUT
    is_pointwise = ops[0].kind == Kind.EDIT or ops[0].rule in (Rule.TEMPERATURE, Rule.ALLOW)
    return Role.POINTWISE if is_pointwise else Role.READER


def refuse_a_gradient(chain: Chain) -> None:
    for stage in chain:
        if role_of(stage) in (Role.READER, Role.UNKNOWN):
            raise ValueError(
                f"score has no gradient through {type(stage).__name__}, only through cuts, "
                "Temperature, penalties and biases: detach the logits, or use torch.no_grad()"
            )


def temperature_of(chain: Chain) -> float:
    """The product of its fixed temperatures."""
    return math.prod(stage.t for stage in chain if type(stage) is Temperature and stage.t)


class Uncut(NamedTuple):
    """A chain without its cuts, in two parts: before and after the kept sets act."""

    before: Chain
    after: Chain
    slots: tuple[int, ...]
    """Which numbers of the whole chain's state it still needs."""

    @property
    def may_cut_first(self) -> bool:
        """Whether cutting before the first stage gives the same."""
        return all(role_of(stage) == Role.POINTWISE for stage in self.before)

    @property
    def only_scales(self) -> bool:
        stages = [*self.before, *self.after]
        if not all(type(stage) is Temperature for stage in stages):
            return False
        return sum(abs(math.log10(vars(stage)["t"])) for stage in stages) < 30  # No overflow.


def uncut(chain: Chain) -> Uncut:
    roles = list(map(role_of, chain))
    cuts = [place for place, role in enumerate(roles) if role == Role.CUT]
    for place in range(cuts[0] if cuts else len(chain), len(chain)):
        _refuse_between_cuts(chain[place], roles[place], chain[place + 1 :])
    last = cuts[-1] if cuts else len(chain)
    if not cuts and Role.UNKNOWN in roles:
        # A user's stage may be a cut, so the stages after it must see only the rollout's survivors.
        last = max(place for place, stage in enumerate(chain) if traits_of(stage).can_empty)
    left = [place for place, role in enumerate(roles) if role not in (Role.CUT, Role.NONE)]
    feedback = [place for place, stage in enumerate(chain) if isinstance(stage, Feedback)]
    return Uncut(
        Chain(chain[place] for place in left if place <= last),
        Chain(chain[place] for place in left if place > last),
        tuple(slot for slot, place in enumerate(feedback) if place in left),
    )


def _refuse_between_cuts(stage: Stage, role: Role, later: Chain) -> None:
    """The last survivors do not show which tokens such a stage saw."""
    if role == Role.UNKNOWN:
        raise ValueError(
            f"kept cannot stand for this chain's cuts, since {type(stage).__name__} comes after "
            "one, and may read or remove its survivors: score without kept"
        )
    # Guidance only shifts all logits alike, which matters to nothing but a penalty's sign.
    if isinstance(stage, Guidance) and not any(isinstance(s, RepetitionPenalty) for s in later):
        return
    removing = (s for s in later if role_of(s) == Role.CUT or traits_of(s).can_empty)
    if role == Role.READER and (remover := next(removing, None)):
        raise ValueError(
            f"kept cannot stand for this chain's cuts, since {type(stage).__name__} reads the "
            f"survivors between an earlier cut and {type(remover).__name__}: score without kept"
        )


def _is_uncertain(stage: Stage) -> bool:
    return isinstance(stage, XTC) and 0 < stage.probability < 1


def up_to_feedback(chain: Chain) -> Chain:
    """The part that moves the state."""
    last = max(place for place, stage in enumerate(chain) if isinstance(stage, Feedback))
    if any(map(_is_uncertain, chain[:last])):
        raise ValueError(
            f"the state of {type(chain[last]).__name__} depends on how the coin of the XTC before "
            "it fell, which the tokens do not show: give score the kept sets from draw"
        )
    return chain[: last + 1]


def branches(chain: Chain) -> Iterator[tuple[float, Chain]]:
    """Each way that its coins can fall: the chance of it, and a chain that always does that."""
    ways: list[list[tuple[float, list[Stage]]]] = [
        [(s.probability, [dataclasses.replace(s, probability=1.0)]), (1 - s.probability, [])]
        if isinstance(s, XTC) and _is_uncertain(s)
        else [(1.0, [s])]
        for s in chain
    ]
    for way in itertools.product(*ways):
        yield math.prod(chance for chance, _ in way), Chain(s for _, one in way for s in one)
