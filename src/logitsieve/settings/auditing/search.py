"""Looks for small logits and a history on which a chain does not give the top token."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from logitsieve.chain import Chain, Floats, Ids
from logitsieve.plan import Plan, plan_for
from logitsieve.sampling import probs
from logitsieve.stages.edit import Allow
from logitsieve.stages.history import RepetitionPenalty
from logitsieve.stages.op import Rule
from logitsieve.stages.scale import Temperature

FILLER = -100.0
"""The logit of each id that has no part in a counterexample."""
NOTICEABLE = 1e-4
"""A token counts as drawable if its probability is at least this."""

_LARGEST_ROW, _LONGEST_HISTORY = 2**18, 10_000
_BUDGET = 12_000_000  # Logits times stages, over all tries: a fraction of a second.
_LEAST_COST = 3000


@dataclass(frozen=True, eq=False)
class Counterexample:
    """An input on which a chain does not always give the top token.

    To see it happen, pass the first four fields to `probs` or `sample` with the chain.

    Attributes:
        logits: One row of logits. Ids that play no part have the logit -100.
        prompt: The prompt's token ids.
        generated: The token ids generated so far.
        negative: The negative prompt's logits if the chain has `Guidance`, and otherwise None.
        probs: The distribution that the chain gave for this input.
    """

    logits: Floats
    prompt: list[int]
    generated: list[int]
    negative: Floats | None
    probs: Floats


def can_differ(found: Counterexample) -> bool:
    return bool(
        np.count_nonzero(found.probs) == 1 and found.probs.argmax() != found.logits.argmax()
    )


def is_random(found: Counterexample) -> bool:
    return bool(np.count_nonzero(found.probs) > 1 and 1 - found.probs.max() >= NOTICEABLE)


def find(
    chain: Chain, shows: Callable[[Counterexample], bool], plain: bool = False
) -> Counterexample | None:
    spent = 0
    for logits, generated, negative in _candidates(chain, plain):
        try:
            given: dict[str, Any] = {"generated": generated, "negative": negative}
            result = probs(logits, chain, backend="reference", **given)
        except (ValueError, IndexError):  # No token was left, or a user's stage needs more ids.
            result = np.zeros(len(logits))
        found = Counterexample(logits, [], generated, negative, result)
        if shows(found):
            return found
        spent += max(len(logits), _LEAST_COST) * max(len(chain), 1)
        if spent > _BUDGET:
            # A large id makes every try dear, and histories can use it up before many shapes.
            return None if plain else find(chain, shows, plain=True)
    return None


def _numbers(chain: Chain, *names: str) -> list[float]:
    found = (getattr(stage, name, None) for stage in chain for name in names)
    return [value for value in found if isinstance(value, int | float) and value > 0]


def _shapes(chain: Chain) -> list[Floats]:
    """Gaps below the top, the simplest first. The chain's own numbers suggest sizes and slopes."""
    heat = math.prod(_numbers(chain, "t", "high"))
    slopes = [0.1, 1.0, 0.001, *([heat / 10] if 1e-300 < heat < 1e300 else []), 1e-6, 4.0]
    ramps = [slope * np.arange(size, dtype=float) for size in (2, 3, 5, 12) for slope in slopes]

    narrowest = min([1.0, *_numbers(chain, "p", "mass", "h")])
    counts = sorted(_numbers(chain, "min_keep", "top_k", "k"), reverse=True)[:2]
    sizes = [4, 2 / narrowest, *(4 * count for count in counts), 40]
    crowds = []
    for size in dict.fromkeys(math.ceil(size) for size in sizes if size <= _LARGEST_ROW):
        # A crowd behind the top token is the more typical, and may tie at a cut.
        crowd, far = np.arange(size) / (100 * size), math.log(size)
        rests = (
            0.01 + crowd,
            1 + crowd,
            far + crowd,
            np.full(size, 0.01),
            np.insert(far + crowd, 0, 0.1),
        )
        crowds += [np.insert(rest, 0, 0.0) for rest in rests]
    mixed = itertools.chain.from_iterable(itertools.zip_longest(crowds, ramps[3:]))
    return [*ramps[:3], *(shape for shape in mixed if shape is not None)]


class _Cast(NamedTuple):
    """The ids to give the logits to, best first, and how the history must end."""

    ids: Ids
    ending: list[int]


def _casts(plan: Plan, longest: int) -> list[_Cast]:
    """Tokens that the chain says nothing of; then each of a few that it names, first or second."""
    listed = [op for op, *_ in plan.program if op.rule != Rule.ALLOW]
    named = [token for op in listed for ids in op.sequences for token in ids]
    allowed = next((list(stage.ids) for stage in plan.chain if type(stage) is Allow), [])
    unnamed = np.setdiff1d(np.arange(longest + len(named) + len(allowed) + 2), named + allowed)
    usual = np.concatenate([allowed, unnamed]).astype(np.int64)
    casts = [_Cast(usual, [])]
    if allowed:
        casts.append(_Cast(np.concatenate([unnamed[:1], allowed]), []))
    for *ending, token in (ids for op in listed for ids in op.sequences[:2]):
        others = usual[usual != token]
        casts += [_Cast(np.insert(others, index, token), ending) for index in (0, 1)]
    return casts


def _histories(plan: Plan) -> list[tuple[int, int]]:
    """Whether the first or the second token was generated, and how many times."""
    if not plan.reads_history:
        return [(0, 0)]
    repeat = max([2, *_numbers(plan.chain, "allowed_length", "n")]) + 1
    wait = max([0, *_numbers(plan.chain, "until")])
    repeat, wait = (min(int(length), _LONGEST_HISTORY) for length in (repeat, wait))
    return list(dict.fromkeys([(0, 0), (0, 1), (1, 1), (0, repeat), (1, repeat), (0, wait)]))


def _candidates(chain: Chain, plain: bool) -> Iterator[tuple[Floats, list[int], Floats | None]]:
    """Logits, the tokens generated and the negative logits, the simplest first."""
    plan, shapes = plan_for(chain), _shapes(chain)
    casts, histories = _casts(plan, max(map(len, shapes))), _histories(plan)
    # At 0 the smallest gaps can be written, and the repetition penalty multiplies.
    tries_zero = any(isinstance(stage, RepetitionPenalty | Temperature) for stage in chain)
    tops = [5.0, 0.0] if tries_zero else [5.0]
    if plain:
        casts, histories, tops = casts[:1], histories[:1], tops[:1]

    indices = itertools.product(*(range(len(axis)) for axis in (shapes, casts, histories, tops)))
    for shape, cast, history, top in sorted(indices, key=_complexity):
        ids, (who, times) = casts[cast].ids[: len(shapes[shape])], histories[history]
        logits = np.full(max(plan.largest_id, ids.max()) + 1, FILLER)
        logits[ids] = tops[top] - shapes[shape][: len(ids)]
        if np.count_nonzero(logits == logits.max()) > 1:
            continue
        negative = None
        if plan.needs_negative:
            negative = np.zeros(len(logits))
            negative[ids[(shape + who) % 2]] = 10.0
        yield logits, [int(ids[who])] * times + casts[cast].ending, negative


def _complexity(index: tuple[int, ...]) -> int:
    shape, cast, history, top = index
    return shape + (cast > 0) + (history > 0) + 3 * top
