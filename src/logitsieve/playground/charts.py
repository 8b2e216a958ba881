"""An explanation as the numbers that the page draws."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from logitsieve.explaining import Explanation
from logitsieve.explaining.explanation import whole_row

_BARS, _POINTS = 12, 240


def charts_of(
    report: Explanation, text_of: Callable[[int], str], wanted: list[int]
) -> dict[str, Any]:
    """A token's `fate` is the index of the stage that removed it, or -1 if it is kept.

    Where the text went back, the mask is stage 0, and the chain's stages follow it.
    """
    probs, fates = whole_row(report)
    lost = np.bincount(fates + 1, probs, len(report.stages) + 1)[1:].tolist()
    left = itertools.accumulate(lost, lambda mass, gone: max(mass - gone, 0.0), initial=1.0)
    names = [found.stage.partition("(")[0] for found in report.stages]
    if is_masked := names[:1] == ["mask"]:
        names[0] = "Avoid"
    stages = [("Model", len(probs), "")] + [
        (name, found.kept, found.note) for name, found in zip(names, report.stages, strict=True)
    ]
    ranks = np.unique(np.geomspace(1, len(probs), _POINTS).round().astype(int))
    points = np.argsort(-probs)[ranks - 1]
    return {
        "drawn": report.token,
        "masked": is_masked,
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
        "funnel": [
            {"name": name, "kept": kept, "mass": mass, "note": note}
            for (name, kept, note), mass in zip(stages, left, strict=True)
        ],
        "curve": list(
            zip(*(x.tolist() for x in (ranks, probs[points], fates[points])), strict=True)
        ),
    }
