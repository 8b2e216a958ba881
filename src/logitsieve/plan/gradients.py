"""The derivative of a chain's logits by the model's, with the survivors held fixed."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from logitsieve.chain import Context, Floats, Ids
from logitsieve.plan.lowering import PlannedStage, Role
from logitsieve.plan.plan import Plan
from logitsieve.plan.state import State
from logitsieve.stages.history import RepetitionPenalty
from logitsieve.stages.op import Rule
from logitsieve.stages.scale import Temperature


def check_differentiable(plan: Plan) -> None:
    for one in plan.stages:
        if one.role in (Role.NOT_POINTWISE, Role.UNKNOWN):
            raise ValueError(
                f"score has no gradient through {one.name}, only through cuts, "
                "Temperature, penalties and biases: detach the logits, or use torch.no_grad()"
                + ". A stage of your own can be a Cut or a Bias"
                * one.is_custom
            )


def temperatures(plan: Plan) -> list[float]:
    """Its fixed temperatures, other than 0 and 1."""
    return [op.a for op, *_ in plan.program if op.rule == Rule.TEMPERATURE]


def has_repetition_penalty(stages: Iterable[PlannedStage]) -> bool:
    return any(isinstance(one.stage, RepetitionPenalty) for one in stages)


def penalty_slopes(plan: Plan, row: Floats, ids: Ids, context: Context, state: State) -> Floats:
    """What the repetition penalties multiply these tokens' logits by.

    That turns on a logit's sign as it reaches a penalty, so the earlier edits are made again.
    """
    slopes = np.ones(len(ids))
    stages = [one for one in plan.stages if one.role == Role.POINTWISE]
    while has_repetition_penalty(stages):
        stage, slot = stages[0].stage, stages.pop(0).slot
        context = dataclasses.replace(context, state=state[slot] if slot >= 0 else None)
        if isinstance(stage, Temperature):
            with np.errstate(over="ignore", under="ignore"):
                row[ids] /= stage.t
            continue
        if isinstance(stage, RepetitionPenalty):
            signs = np.zeros(len(row))
            signs[ids] = np.where(row[ids] > 0, 1.0, -1.0)
            slopes *= np.abs(stage.apply(signs, context)[ids])
        if has_repetition_penalty(stages):
            row = np.array(stage.apply(row, context))
    return slopes
