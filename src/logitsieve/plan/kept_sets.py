"""The plan that scores a rollout, in which the rollout's kept sets replace the chain's cuts."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from logitsieve.plan.gradients import has_repetition_penalty, temperatures
from logitsieve.plan.lowering import PlannedStage, Role
from logitsieve.plan.plan import Plan, are_moderate
from logitsieve.plan.renumbering import required_ids
from logitsieve.stages.edit import Allow


class KeptPlan:
    """Raises if the kept sets do not tell what the chain did."""

    def __init__(self, whole: Plan) -> None:
        stages = whole.stages
        cuts = [index for index, one in enumerate(stages) if one.role == Role.CUT]
        for index in range(cuts[0] if cuts else len(stages), len(stages)):
            _refuse_between_cuts(stages[index], stages[index + 1 :])
        if not cuts and any(one.role == Role.UNKNOWN for one in stages):
            # A user's stage may be a cut, so the stages after it must see only the kept tokens.
            cuts = [index for index, one in enumerate(stages) if one.traits.can_empty]
        end = cuts[-1] + 1 if cuts else len(stages)
        before, after = (
            [one for one in part if one.role not in (Role.CUT, Role.NO_OP)]
            for part in (stages[:end], stages[end:])
        )
        self.plan, self._cut_index = whole.with_stages(before + after), len(before)
        self.may_cut_first = all(one.role == Role.POINTWISE and one.slot < 0 for one in before)
        """Whether cutting before the first stage gives the same, so only kept logits matter."""
        factors = temperatures(self.plan)
        self.only_scales = len(factors) == len(self.plan.stages) and are_moderate(factors)
        self.required_ids = required_ids(self.plan)

    def with_cut(self, plan: Plan, ids: NDArray[Any] | None) -> Plan:
        """`plan`, which is its own or derived from it, with a cut to these ids where it belongs."""
        if ids is None:
            return plan
        before, after = plan.stages[: self._cut_index], plan.stages[self._cut_index :]
        cut = PlannedStage(allow := Allow(ids.tolist()), before[-1].position, tuple(allow.lower()))
        return plan.with_stages([*before, cut, *after])


def _refuse_between_cuts(stage: PlannedStage, later: Sequence[PlannedStage]) -> None:
    """The last survivors do not show which tokens such a stage saw."""
    if stage.role == Role.UNKNOWN:
        raise ValueError(
            f"kept cannot stand for this chain's cuts, since {stage.name} comes after "
            "one, and may read or remove its survivors: make it a Cut or a Bias, or score "
            "without kept"
        )
    # Guidance only shifts all logits alike, which matters to nothing but a penalty's sign.
    if stage.needs_negative and not has_repetition_penalty(later):
        return
    removing = (one for one in later if one.role == Role.CUT or one.traits.can_empty)
    # The state of a Bias moves by the logits that reach it.
    reads_survivors = stage.role == Role.NOT_POINTWISE or (
        stage.role == Role.POINTWISE and stage.slot >= 0
    )
    if reads_survivors and (remover := next(removing, None)):
        raise ValueError(
            f"kept cannot stand for this chain's cuts, since {stage.name} reads the "
            f"survivors between an earlier cut and {remover.name}: score without kept"
        )


def up_to_last_state(plan: Plan, has_seed: bool) -> Plan:
    """The part that moves the state. A seed tells how its random gates fell."""
    last = plan.stateful[-1]
    stages = [one for one in plan.stages if one.position <= last.position]
    if not has_seed and any(one.is_random for one in stages):
        raise ValueError(
            f"the state of {last.name} depends on whether the XTC before it acted, which the "
            "tokens do not show: give score the kept sets from draw, or the seed"
        )
    return plan.with_stages(stages)
