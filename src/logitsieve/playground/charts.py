"""An explanation as the numbers that the page draws."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from logitsieve.explaining import Explanation
from logitsieve.explaining.explanation import stages_that_ran, whole_row

_BARS, _POINTS = 12, 240


def charts_of(
    report: Explanation, text_of: Callable[[int], str], wanted: list[int]
) -> dict[str, Any]:
    """A token's `fate` is the index of the stage that removed it, or -1 if it is kept.

    That index is among the stages that ran, which follow the model in `funnel`. Each has its
    `position` in the whole chain, apart from the mask, which is first where the text went back.
    """
    probs, fates = whole_row(report)
    lost = np.bincount(fates + 1, probs, len(report.stages) + 1)[1:].tolist()
    left = itertools.accumulate(lost, lambda mass, gone: max(mass - gone, 0.0), initial=1.0)
    stages: list[dict[str, Any]] = [{"name": "Model", "kept": len(probs), "note": ""}]
    for found, planned in zip(report.stages, stages_that_ran(report), strict=True):
        where = {"position": planned.position, "side": planned.side} if planned else {}
        name = planned.name if planned else found.stage
        stages.append({"name": name, "kept": found.kept, "note": found.note} | where)
    ranks = np.unique(np.geomspace(1, len(probs), _POINTS).round().astype(int))
    points = np.argsort(-probs)[ranks - 1]
    return {
        "drawn": report.token,
        "tokens": [
            {
                "id": token.id,
                "text": text_of(token.id),
                "rank": token.rank,
                "before": token.before,
                "after": token.after,
                "fate": -1 if token.removed_at is None else token.removed_at,
            }
            for token in report.tokens(_BARS, wanted)
        ],
        "funnel": [stage | {"mass": mass} for stage, mass in zip(stages, left, strict=True)],
        "curve": list(
            zip(*(x.tolist() for x in (ranks, probs[points], fates[points])), strict=True)
        ),
    }
