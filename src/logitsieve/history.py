"""What a `Sampler` remembers: each row's tokens and feedback state, at every step so far."""

import array
import copy
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from logitsieve.backends.arguments import Shape, State
from logitsieve.backends.batch import KnownCounts
from logitsieve.chain import NO_IDS, Ids
from logitsieve.counts import Counts

SCAN_UP_TO = 1024
"""A backend scans a history this short in less time than it takes to keep counts."""
_RECOUNT_SHARE = 64
"""Moving the counts by one token costs about as much as counting this many afresh."""


class _Checkpoint(NamedTuple):
    """What holds after a step. Most steps share the one before them."""

    shape: Shape
    """The leading axes of the logits."""
    skipped: tuple[int, ...]
    """For each row, how many steps have given it no token."""


class History:
    """Ctrl-C can come at any moment, so a step happens whole or not at all.

    A step first writes its tokens and states past the end, where nothing reads them. It then
    raises `steps`, which is one operation. A rewind only lowers it.
    """

    def __init__(self, prompts: list[Ids], starts: list[State]) -> None:
        self.prompts, self.size, self.steps = prompts, len(prompts), 0
        self.largest_id = max((int(ids.max(initial=-1)) for ids in prompts), default=-1)
        """No row holds a larger id. It may be one that was rewound."""
        self._checkpoints = [_Checkpoint((), (0,) * self.size)]
        self._tokens = [NO_IDS] * self.size
        self._states = array.array("d", itertools.chain(*starts))
        """All rows' states before the first step, then after it, and so on."""
        self._bounds = [0, *itertools.accumulate(map(len, starts))]
        self._last_written = 0, starts
        """A step and its states, since reading them back would slow the next step."""
        self._counts: dict[tuple[int, bool], tuple[Counts, int]] = {}
        """By row and whether the prompt is in them: counts, and how many generated they cover."""

    @property
    def shape(self) -> Shape:
        return self._checkpoints[self.steps].shape

    def length(self, row: int, step: int) -> int:
        """How many tokens a row had generated at a step."""
        return step - self._checkpoints[step].skipped[row]

    def generated(self, row: int) -> Ids:
        return self._tokens[row][: self.length(row, self.steps)]

    def states(self, step: int) -> list[State]:
        if step == self._last_written[0]:
            return self._last_written[1]
        start = step * self._bounds[-1]
        numbers = tuple(self._states[start : start + self._bounds[-1]])
        return [numbers[first:last] for first, last in itertools.pairwise(self._bounds)]

    def record(self, shape: Shape, tokens: Sequence[int], states: list[State] | None) -> None:
        """Take a step. A row whose token is negative stays as it is; so do all states, if None."""
        step = self.steps
        earlier_shape, skipped = checkpoint = self._checkpoints[step]
        is_usual = shape == earlier_shape
        for row, token in enumerate(tokens):
            if token < 0:
                is_usual = False
                continue
            ids, length = self._tokens[row], step - skipped[row]
            if length == len(ids):
                ids = self._tokens[row] = np.resize(ids, 2 * length + 64)
            ids[length] = token
            if token > self.largest_id:
                self.largest_id = token
        if width := self._bounds[-1]:
            if states is None or not is_usual:
                rows = zip(tokens, self.states(step), states or self.states(step), strict=True)
                states = [old if token < 0 else new for token, old, new in rows]
            del self._states[(step + 1) * width :]
            for state in states:
                self._states.extend(state)
            self._last_written = step + 1, states.copy()
        if not is_usual:
            rows_skipped = zip(skipped, tokens, strict=True)
            checkpoint = _Checkpoint(shape, tuple(n + (token < 0) for n, token in rows_skipped))
        self._checkpoints[step + 1 :] = (checkpoint,)
        self.steps = step + 1

    def rewind_to(self, step: int) -> None:
        for row, with_prompt in list(self._counts):  # While the tokens are still there to remove.
            length = self.length(row, step)
            if self._counts[row, with_prompt][1] > length:
                self._move_counts(row, with_prompt, length)
        self._checkpoints[step] = self._checkpoints[step]._replace(shape=self.shape)
        self.steps = step

    def copy(self) -> "History":
        twin = copy.copy(self)
        twin._checkpoints, twin._states, twin._counts = self._checkpoints[:], self._states[:], {}
        twin._tokens = [self.generated(row).copy() for row in range(self.size)]
        return twin

    def to_plain(self) -> dict[str, Any]:
        """Lists and new arrays. `skips` has the step and row of each token that was not given."""
        checkpoints = self._checkpoints[: self.steps + 1]
        skips = [
            (step, row)
            for step, (before, after) in enumerate(itertools.pairwise(checkpoints))
            if before is not after
            for row in range(self.size)
            if after.skipped[row] > before.skipped[row]
        ]
        width = self._bounds[-1]
        return {
            "shape": self.shape,
            "generated": [self.generated(row).copy() for row in range(self.size)],
            "skips": skips,
            "states": np.array(self._states[: (self.steps + 1) * width]).reshape(
                self.steps + 1, width
            ),
        }

    def restore(self, plain: dict[str, Any]) -> None:
        """Take a new history to the point that `to_plain` describes. Nothing of it is shared."""
        self._tokens = [np.array(ids, np.int64) for ids in plain["generated"]]
        self.largest_id = max(
            [self.largest_id, *(int(ids.max(initial=-1)) for ids in self._tokens)]
        )
        self._states = array.array("d", np.asarray(plain["states"], np.float64).tobytes())
        shape, skipped = tuple(plain["shape"]), [0] * self.size
        checkpoints = [_Checkpoint(shape, tuple(skipped))]
        for step, skips in itertools.groupby(sorted(plain["skips"]), operator.itemgetter(0)):
            for _, row in skips:
                skipped[row] += 1
            checkpoints += checkpoints[-1:] * (step + 1 - len(checkpoints))
            checkpoints.append(_Checkpoint(shape, tuple(skipped)))
        self.steps = len(plain["states"]) - 1
        self._checkpoints = checkpoints + checkpoints[-1:] * (self.steps + 1 - len(checkpoints))

    def counts(self, row: int, wanted: Iterable[bool]) -> KnownCounts:
        """A row's counts with the prompt (True) or without it, where the history is long."""
        length = self.length(row, self.steps)
        return {
            with_prompt: self._move_counts(row, with_prompt, length).table
            for with_prompt in wanted
            if length + with_prompt * len(self.prompts[row]) > SCAN_UP_TO
        }

    def _move_counts(self, row: int, with_prompt: bool, length: int) -> Counts:
        # They are taken out while they change, so Ctrl-C can lose them but never spoil them.
        counts, counted = self._counts.pop((row, with_prompt), (None, 0))
        prompt, tokens = self.prompts[row] if with_prompt else NO_IDS, self._tokens[row]
        if counts is None or abs(length - counted) * _RECOUNT_SHARE > len(prompt) + length:
            counts = Counts(np.concatenate([prompt, tokens[:length]]))
        elif length > counted:
            for token in tokens[counted:length].tolist():
                counts.add(token)
        else:
            for token in tokens[length:counted].tolist():
                counts.remove(token)
        self._counts[row, with_prompt] = counts, length
        return counts
