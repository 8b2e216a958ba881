"""Whether two chains give the same distribution, by rewrites that each keep it."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from logitsieve.chain import Stage
from logitsieve.settings.auditing.bounds import carry, is_neutral
from logitsieve.stages.base import Builtin, is_builtin, traits_of
from logitsieve.stages.edit import Allow, Ban, LogitBias
from logitsieve.stages.history import (
    DRY,
    FrequencyPenalty,
    NoRepeatNGram,
    PresencePenalty,
    RepetitionPenalty,
)
from logitsieve.stages.parameters import Phrase
from logitsieve.stages.rank import Greedy, TopK
from logitsieve.stages.scale import DynamicTemperature, Temperature
from logitsieve.stages.threshold import MinP, TopNSigma

_REMOVES = (Ban, Allow, NoRepeatNGram)
_ADDS = (LogitBias, FrequencyPenalty, PresencePenalty, DRY)
# Any stage of the first kinds can change places with any of the second.
_COMMUTING: tuple[tuple[tuple[type, ...], tuple[type, ...]], ...] = (
    (_ADDS + _REMOVES, _ADDS + _REMOVES),
    (_REMOVES, (RepetitionPenalty,)),
    ((Temperature,), (*_REMOVES, RepetitionPenalty, TopK, TopNSigma)),
    ((TopK,), (MinP,)),
)


def _commute(a: Stage, b: Stage) -> bool:
    return any(
        (type(a) in these and type(b) in those) or (type(b) in these and type(a) in those)
        for these, those in _COMMUTING
    )


def without_tie_rules(stage: Stage) -> Stage:
    """Options that matter only when logits are equal or a sum lands exactly on its limit."""
    if not (is_builtin(stage) and isinstance(stage, Builtin)):
        return stage
    plain: dict[str, Any] = {"ties": "split", "strict": False}
    return dataclasses.replace(stage, **{k: v for k, v in plain.items() if k in stage.domains()})


def _plainest(stage: Stage) -> list[Stage]:
    match stage:
        case TopK(k) if is_builtin(stage):
            return [TopK(max(k, stage.min_keep), ties=stage.ties)]
        case DynamicTemperature(low, high) if low == high and is_builtin(stage):
            return [Temperature(low)]
        case LogitBias(bias) if is_builtin(stage):
            banned: list[Phrase] = [key for key, amount in bias.items() if amount == -float("inf")]
            return [
                Ban(banned),
                LogitBias({k: v for k, v in bias.items() if v and k not in banned}),
            ]
    return [stage]


def simplified(stages: Iterable[Stage]) -> list[Stage]:
    """Drop what cannot change the draw, and write what is left in one way."""
    result: list[Stage] = []
    for stage in (part for whole in stages for part in _plainest(whole)):
        most = carry(result, ties=False)[-1].most
        if is_neutral(stage) or (most == 1 and not traits_of(stage).can_empty):
            continue
        if traits_of(stage).keeps_top and carry([*result, stage], ties=False)[-1].most == 1:
            while result and traits_of(result[-1]).keeps_top:
                result.pop()
            stage = Greedy()
        result.append(stage)
        _merge_last(result)
    return result


def _merge_last(stages: list[Stage]) -> None:
    """Join the last stage to an earlier one of its kind, if it can be moved next to it."""
    last = stages[-1]
    for index in reversed(range(len(stages) - 1)):
        match stages[index], last:
            case Temperature(a), Temperature(b) if 0 < a * b < float("inf"):
                joined: Stage = Temperature(a * b)
            case TopK(a), TopK(b):
                joined = min(stages[index], last, key=lambda stage: vars(stage)["k"])
            case ((Ban(a) as earlier), Ban(b)) if dataclasses.replace(earlier, ids=b) == last:
                joined = dataclasses.replace(earlier, ids=[*a, *b])
            case earlier, _ if _commute(earlier, last):
                continue
            case _:
                return
        if is_builtin(stages[index]) and is_builtin(last):
            stages.pop()
            stages[index : index + 1] = [] if is_neutral(joined) else [joined]
        return


def same_order(these: list[Stage], those: list[Stage]) -> bool:
    """Whether swapping neighbours that commute turns one list into the other."""
    rest = list(those)
    for stage in these:
        if stage not in rest:
            return False
        index = rest.index(stage)
        if not all(_commute(stage, earlier) for earlier in rest[:index]):
            return False
        del rest[index]
    return not rest
