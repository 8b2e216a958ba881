"""A plan for a smaller vocabulary, which has only some of the tokens, in the same order."""

import dataclasses
from typing import Any

import numpy as np

from logitsieve.chain import Ids
from logitsieve.plan.lowering import PlannedStage
from logitsieve.plan.plan import Plan
from logitsieve.stages.base import Builtin
from logitsieve.stages.parameters import Biases, Tokens, ids_of

_MOST_NAMED = 1024
"""More would take longer to renumber than whole rows take to run."""


def required_ids(plan: Plan) -> Ids | None:
    """The ids that a smaller vocabulary must have, or None if the plan needs the whole one."""
    if plan.unlowered or plan.stateful or plan.needs_negative:
        return None
    named = [token for op, *_ in plan.program for ids in op.sequences for token in ids]
    return np.array(named, np.int64) if len(named) <= _MOST_NAMED else None


def renumbered(plan: Plan, vocabulary: Ids) -> Plan:
    """The plan in which token `vocabulary[n]` is called n. `vocabulary` is ascending."""

    def new(phrase: Any) -> tuple[int, ...]:
        return tuple(vocabulary.searchsorted(ids_of(phrase)).tolist())

    def renumber(one: PlannedStage) -> PlannedStage:
        if not any(op.sequences for op in one.ops or ()):
            return one
        stage = one.stage
        assert isinstance(stage, Builtin)
        changes: dict[str, Any] = {}
        for name, domain in stage.domains().items():
            if isinstance(domain, Biases):
                changes[name] = {new(key): value for key, value in getattr(stage, name).items()}
            elif isinstance(domain, Tokens):
                found = map(new, getattr(stage, name))
                changes[name] = [ids if domain.phrases else ids[0] for ids in found]
        ops = (op._replace(sequences=tuple(map(new, op.sequences))) for op in one.ops or ())
        return one._replace(stage=dataclasses.replace(stage, **changes), ops=tuple(ops))

    derived = plan.with_stages(map(renumber, plan.stages))
    derived.largest_id = -1  # The caller has checked the real ids against the real vocabulary.
    return derived
