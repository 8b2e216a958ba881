"""Guessing the next tokens, and judging how many guesses are worth a longer pass of the model."""

import itertools
import operator
from collections import defaultdict, deque

import numpy as np

from logitsieve.support.sequences import shared_length

_LENGTHS = (2, 4, 8, 16)
LONGEST_DRAFT = _LENGTHS[-1]
_LONGEST_MATCH = 8
"""Longer repeats than this are all taken to be equally sure."""
_WORTHWHILE = 1.15
"""The least gain that is taken for more than noise in the timings."""
_PRIOR_WEIGHT, _MEMORY = 4, 0.98


def look_up(ids: list[int], count: int) -> tuple[list[int], int]:
    """What followed the longest earlier copy of the text's ending, and that ending's length."""
    text = np.array(ids)
    ends, matched = np.arange(len(ids) - 1), 0
    while matched < min(_LONGEST_MATCH, len(ids) - 1):
        longer = ends[(ends >= matched) & (text[ends - matched] == text[-1 - matched])]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    following = ids[ends[-1] + 1 :][:count] if matched else []
    return list(itertools.islice(itertools.cycle(following), count)), matched


class DraftLengthController:
    """Learns how often guesses are right and what passes cost, as one reply is generated.

    Guesses are told apart by the length of the repeat that they extend. A model's have None.
    """

    def __init__(self) -> None:
        self._seconds = defaultdict[int, deque[float]](lambda: deque(maxlen=3))
        """The latest passes, by their number of drafts."""
        self._guess_seconds = 0.0
        self._right, self._tried = (
            defaultdict[int | None, float](float),
            defaultdict[int | None, float](float),
        )
        self._expected: tuple[int, list[int], int | None] = (0, [], None)
        self._most = _LENGTHS[1]

    def time_pass(self, drafts: int, seconds: float) -> None:
        self._seconds[drafts].append(seconds)

    def time_guess(self, seconds: float) -> None:
        self._guess_seconds = seconds

    def expect(self, tokens: list[int], guesses: list[int], matched: int | None) -> None:
        self._expected = len(tokens), guesses, matched

    def learn(self, tokens: list[int]) -> None:
        """Compare the last guesses with what was really drawn."""
        for counts in (self._right, self._tried):  # So that bad luck is forgotten, and retried.
            for kind in counts:
                counts[kind] *= _MEMORY
        start, guesses, matched = self._expected
        right = shared_length(guesses, tokens[start:])
        for index in range(min(right + 1, len(guesses), len(tokens) - start)):
            self._tried[_kind(matched, index)] += 1
            self._right[_kind(matched, index)] += index < right
        if guesses:
            self._most = 2 * right + _LENGTHS[1]

    def best_length(self, most: int, matched: int | None) -> int:
        """The number of drafts that should give the most tokens in a second."""
        if not self._seconds[0]:
            return 0
        chances = (self._chance(_kind(matched, index)) for index in range(min(most, self._most)))
        gains = list(itertools.accumulate(itertools.accumulate(chances, operator.mul), initial=1.0))
        speeds = {n: gains[n] / self._cost(n) for n in _LENGTHS if n < len(gains)}
        speeds[0] = _WORTHWHILE
        return max(speeds, key=speeds.__getitem__)

    def _chance(self, kind: int | None) -> float:
        prior = 0.8 if kind is None else kind / (kind + 2.5)
        return (self._right[kind] + _PRIOR_WEIGHT * prior) / (self._tried[kind] + _PRIOR_WEIGHT)

    def _cost(self, drafts: int) -> float:
        """In passes with no draft. Until it is measured, it is taken to be as on a small CPU."""
        plain = min(self._seconds[0])
        longer = [min(times) / plain for n, times in self._seconds.items() if n >= drafts and times]
        unmeasured = [] if self._seconds[drafts] else [1.6 + 0.05 * drafts]
        return min(longer + unmeasured) + drafts * self._guess_seconds / plain


def _kind(matched: int | None, index: int) -> int | None:
    return None if matched is None else min(matched + index, _LONGEST_MATCH)
