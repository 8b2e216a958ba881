"""Looks for small logits and a history on which a chain does not give the top token."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from logitsieve.backends.program import plan_for
from logitsieve.chain import Chain, Floats
from logitsieve.sampling import probs
from logitsieve.stages.edit import Allow, Ban
from logitsieve.stages.history import RepetitionPenalty

FILLER = -100.0
"""The logit of each id that has no part in a counterexample."""
NOTICEABLE = 1e-4
"""A token counts as drawable if its probability is at least this."""

_LARGEST_ROW = 2**20
_BUDGET = 12_000_000  # Logits times stages, over all tries: a fraction of a second.
_LEAST_COST = 3000


@dataclass(frozen=True, eq=False)
class Counterexample:
    """Pass these to `probs` or `sample` with the chain to see it."""

    logits: Floats
    prompt: list[int]
    generated: list[int]
    negative: Floats | None
    """The second set of logits, if the chain has `Guidance`."""
    probs: Floats
    """What the chain gave."""


def can_differ(found: Counterexample) -> bool:
    return bool(
        np.count_nonzero(found.probs) == 1 and found.probs.argmax() != found.logits.argmax()
    )


def is_random(found: Counterexample) -> bool:
    return bool(np.count_nonzero(found.probs) > 1 and 1 - found.probs.max() >= NOTICEABLE)


def find(chain: Chain, shows: Callable[[Counterexample], bool]) -> Counterexample | None:
    spent = 0
    for logits, prompt, generated, negative in _candidates(chain):
        try:
            given: dict[str, Any] = {"prompt": prompt, "generated": generated, "negative": negative}
            result = probs(logits, chain, backend="reference", **given)
        except (ValueError, IndexError):  # No token was left, or a user's stage needs more ids.
            result = np.zeros(len(logits))
        found = Counterexample(logits, prompt, generated, negative, result)
        if shows(found):
            return found
        spent += max(len(logits), _LEAST_COST) * max(len(chain), 1)
        if spent > _BUDGET:
            break
    return None


def _numbers(chain: Chain, *names: str) -> list[float]:
    found = (getattr(stage, name, None) for stage in chain for name in names)
    return [value for value in found if isinstance(value, int | float) and value > 0]


def _shapes(chain: Chain) -> list[Floats]:
    """Gaps below the top, the simplest first. The chain's own numbers suggest sizes and slopes."""
    heat = math.prod(_numbers(chain, "t", "high"))
    slopes = [0.1, 1.0, 0.001, *([heat / 10] if 1e-300 < heat < 1e300 else []), 1e-6, 4.0]
    narrowest = min([1.0, *_numbers(chain, "p", "mass", "h")])
    counts = sorted(map(int, _numbers(chain, "min_keep", "top_k", "k")), reverse=True)[:2]
    wide = [
        n
        for n in (math.ceil(min(2 / narrowest, 1e9)), *(4 * c for c in counts))
        if n <= _LARGEST_ROW
    ]
    shapes: list[Any] = [slope * np.arange(size) for size in (2, 3, 5, 12) for slope in slopes]
    # One token ahead of a crowd: the crowd is the more typical, and may tie at a cut.
    crowds = [
        np.concatenate([[0], lead + slope * np.arange(size)])
        for size in dict.fromkeys([4, *wide, 40])
        for lead, slope in (
            (0.01, 0.01 / size),
            (1.0, 0.01 / size),
            (math.log(size), 0.1 / size),
            (0.01, 0.0),
        )
    ]
    return shapes[:3] + [
        shape
        for pair in itertools.zip_longest(crowds, shapes[3:])
        for shape in pair
        if shape is not None
    ]


def _candidates(chain: Chain) -> Iterator[tuple[Floats, list[int], list[int], Floats | None]]:
    plan = plan_for(chain)
    runs = [ids for op, *_ in plan.program if op.rule != "allow" for ids in op.sequences[:2]]
    allowed = next((list(stage.ids) for stage in chain if type(stage) is Allow), [])
    named = {token for op, *_ in plan.program for ids in op.sequences for token in ids}
    free = list(itertools.islice((t for t in itertools.count() if t not in named), 2))
    # The two leading tokens, and a history that must come first.
    leaders = [(allowed[:2] + free)[:2], *([[free[0], allowed[0]]] if allowed else [])]
    casts: list[tuple[list[int], list[int]]] = [(pair, []) for pair in leaders]
    for *before, token in runs:
        casts += [([token, free[0]], before), ([free[0], token], before)]

    watches = plan.reads_history or plan.custom is not None
    length = min(int(max([2, *_numbers(chain, "allowed_length", "n")])) + 1, 10_000)
    until = min(int(max([0, *(s.until or 0 for s in chain if isinstance(s, Ban))])), 10_000)
    # Which leader the history repeats, and how often.
    histories = [
        (0, 0),
        *([(0, 1), (1, 1), (0, length), (1, length), (0, until)] if watches else []),
    ]
    minds_sign = any(isinstance(stage, RepetitionPenalty) for stage in chain)
    tops = [5.0, 0.0] if minds_sign or _numbers(chain, "t") else [5.0]

    axes = (_shapes(chain), casts, histories, tops)
    places = itertools.product(*(range(len(axis)) for axis in axes))
    for shape, cast, history, top in sorted(
        places, key=lambda p: p[0] + (p[1] > 0) + (p[2] > 0) + 3 * p[3]
    ):
        gaps, (pair, before), (who, times) = axes[0][shape], casts[cast], histories[history]
        size = max(plan.largest_id + 1, len(gaps) + len(named), *(t + 1 for t in pair))
        others = np.setdiff1d(
            np.arange(size), [*pair, *(() if allowed else named)], assume_unique=False
        )
        others = others[np.argsort(~np.isin(others, allowed), kind="stable")] if allowed else others
        ids = np.concatenate([pair, others])[: len(gaps)].astype(np.int64)
        logits = np.full(size, FILLER)
        logits[ids] = tops[top] - gaps[: len(ids)]
        if np.count_nonzero(logits == logits.max()) > 1:
            continue
        negative = None
        if plan.needs_negative:
            negative = np.zeros(size)
            negative[pair[(shape + who) % 2]] = 10.0
        yield logits, [], [pair[who]] * times + before, negative
