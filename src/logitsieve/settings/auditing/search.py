"""Looks for small logits and a history on which a chain does not give the top token."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from logitsieve.chain import Chain, Floats, Ids
from logitsieve.plan import Plan, plan_for
from logitsieve.plan.queries import between_in, one_side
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


class Side(NamedTuple):
    """A flat chain that can run, and the prompt that makes it do so."""

    stages: Chain
    prompt: list[int]


def sides_of(chain: Chain) -> list[Side]:
    if (between := between_in(chain)) is None:
        return [Side(chain, [])]
    inside = Side(one_side(chain, "inside"), list(between.markers.start))
    return [Side(one_side(chain, "outside"), []), *[inside] * (between.budget != 0)]


def find(
    chain: Chain, sides: list[Side], shows: Callable[[Counterexample], bool]
) -> Counterexample | None:
    return next(filter(None, (_find(chain, side, shows) for side in sides)), None)


def _find(
    chain: Chain, side: Side, shows: Callable[[Counterexample], bool], plain: bool = False
) -> Counterexample | None:
    spent = 0
    for logits, generated, negative in _candidates(plan_for(chain), side.stages, plain):
        if shows(found := _tried(chain, logits, side.prompt, generated, negative)):
            return found
        spent += max(len(logits), _LEAST_COST) * max(len(side.stages), 1)
        if spent > _BUDGET:
            # A large id makes every try dear, and histories can use it up before many shapes.
            return None if plain else _find(chain, side, shows, plain=True)
    return None


def forced(chain: Chain) -> Counterexample | None:
    """A step at which a spent budget forces another token than the top one."""
    plan = plan_for(chain)
    if (between := plan.between) is None or between.budget is None or between.budget > _LARGEST_ROW:
        return None
    top = min(set(range(len(markers := _marker_ids(plan)) + 1)) - set(markers))
    logits = np.full(max(plan.largest_id, top) + 1, FILLER)
    logits[top] = 5.0
    negative = np.zeros(len(logits)) if plan.needs_negative else None
    found = _tried(chain, logits, list(between.markers.start), [top] * between.budget, negative)
    return found if can_differ(found) else None


def _marker_ids(plan: Plan) -> list[int]:
    return [token for ids in plan.between.markers for token in ids] if plan.between else []


def _tried(
    chain: Chain, logits: Floats, prompt: list[int], generated: list[int], negative: Floats | None
) -> Counterexample:
    try:
        given: dict[str, Any] = {"prompt": prompt, "generated": generated, "negative": negative}
        result = probs(logits, chain, backend="reference", **given)
    except (ValueError, IndexError):  # No token was left, or a user's stage needs more ids.
        result = np.zeros(len(logits))
    return Counterexample(logits, prompt, generated, negative, result)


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


def _casts(plan: Plan, markers: list[int], longest: int) -> list[_Cast]:
    """Tokens that the chain says nothing of; then each of a few that it names, first or second."""
    listed = [op for op, *_ in plan.program if op.rule != Rule.ALLOW]
    named = markers + [token for op in listed for ids in op.sequences for token in ids]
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


def _candidates(
    whole: Plan, chain: Chain, plain: bool
) -> Iterator[tuple[Floats, list[int], Floats | None]]:
    """Logits, the tokens generated and the negative logits, the simplest first."""
    plan, shapes = plan_for(chain), _shapes(chain)
    casts, histories = _casts(plan, _marker_ids(whole), max(map(len, shapes))), _histories(plan)
    # At 0 the smallest gaps can be written, and the repetition penalty multiplies.
    tries_zero = any(isinstance(stage, RepetitionPenalty | Temperature) for stage in chain)
    tops = [5.0, 0.0] if tries_zero else [5.0]
    if plain:
        casts, histories, tops = casts[:1], histories[:1], tops[:1]

    indices = itertools.product(*(range(len(axis)) for axis in (shapes, casts, histories, tops)))
    for shape, cast, history, top in sorted(indices, key=_complexity):
        ids, (who, times) = casts[cast].ids[: len(shapes[shape])], histories[history]
        logits = np.full(max(whole.largest_id, ids.max()) + 1, FILLER)
        logits[ids] = tops[top] - shapes[shape][: len(ids)]
        if np.count_nonzero(logits == logits.max()) > 1:
            continue
        negative = None
        if whole.needs_negative:
            negative = np.zeros(len(logits))
            negative[ids[(shape + who) % 2]] = 10.0
        yield logits, [int(ids[who])] * times + casts[cast].ending, negative


def _complexity(index: tuple[int, ...]) -> int:
    shape, cast, history, top = index
    return shape + (cast > 0) + (history > 0) + 3 * top
