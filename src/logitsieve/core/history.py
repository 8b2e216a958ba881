"""What a `Sampler` remembers: each row's tokens and feedback state, at every step so far."""

import array
import copy
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from logitsieve.chain import NO_IDS, Chain, Ids
from logitsieve.core import arguments
from logitsieve.core.arguments import Shape, State, of_row
from logitsieve.core.arrays import Array
from logitsieve.core.counts import Counts
from logitsieve.plan import Plan, plan_for
from logitsieve.plan.state import from_numbers, numbers_in
from logitsieve.stages.control import SpanTracker
from logitsieve.support.limits import MAX_VOCABULARY

KnownCounts = dict[bool, Ids]
"""By whether the prompt is counted too: `id << 32 | count` for each token of a row's history."""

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


class DeviceCopy(Protocol):
    """A history's copy on a GPU, which takes steps there without telling the host."""

    steps: int

    def catch_up(self) -> None:
        """Give the history, through `append`, the steps that it lacks."""

    def release(self, step: int) -> None:
        """Forget what follows `step`, which the host is about to change."""


class History:
    """The one owner of a sampler's tokens and state. Call `fit` or `caught_up` before reading it.

    Ctrl-C can come at any moment, so a step happens whole or not at all.
    A step first writes its tokens and states past the end, where nothing reads them. It then
    raises `steps`, which is one operation. A rewind only lowers it.
    """

    def __init__(self, prompt: Ids | list[Ids], chain: Chain | list[Chain]) -> None:
        self.prompt, self._chain = prompt, chain
        self.steps = self.vocabulary = 0
        self.device: DeviceCopy | None = None
        self._make_rows(0)

    def _make_rows(self, size: int) -> None:
        self.device, self.size = None, -1  # No batch fits until the rows are all there.
        self.prompts = [of_row(self.prompt, row) for row in range(size)]
        starts = [plan_for(of_row(self._chain, row)).initial_state for row in range(size)]
        self.largest_id = max((int(ids.max(initial=-1)) for ids in self.prompts), default=-1)
        """No row holds a larger id. It may be one that was rewound."""
        self._checkpoints = [_Checkpoint((), (0,) * size)]
        self._tokens = [NO_IDS] * size
        self._starts, flat = starts, list(map(numbers_in, starts))
        self._has_only_floats = all(type(entry) is float for start in starts for entry in start)
        self._states = array.array("d", itertools.chain(*flat))
        """All rows' states before the first step, then after it, and so on."""
        self._bounds = [0, *itertools.accumulate(map(len, flat))]
        self._last_written = 0, starts
        """A step and its states, since reading them back would slow the next step."""
        self._counts: dict[tuple[int, bool], tuple[Counts, int]] = {}
        """By row and whether the prompt is in them: counts, and how many generated they cover."""
        self._spans: dict[int, SpanTracker] = {}
        self.size = size

    def caught_up(self) -> "History":
        if self.device is not None:
            self.device.catch_up()
        return self

    def fit(self, shape: Shape, vocabulary: int) -> None:
        """Check the history against the logits that have come. The first step fixes their rows."""
        self.caught_up()
        if (size := math.prod(shape)) != self.size:
            if self.steps:
                raise ValueError(
                    f"logits has {size} rows, but this sampler has recorded steps for "
                    f"{self.size}: call reset() first, or make another sampler"
                )
            for name, value in (("chain", self._chain), ("prompt", self.prompt)):
                if isinstance(value, list):
                    arguments.one_for_each(name, value, shape)
            self._make_rows(size)
        if self.largest_id >= vocabulary > 0:  # That id may have been rewound since.
            for row, prompt in enumerate(self.prompts):
                arguments.check_ids("prompt", prompt, vocabulary)
                arguments.check_ids("generated", self.generated(row), vocabulary)
            self.largest_id = vocabulary - 1
        if vocabulary != self.vocabulary:
            self.device, self.vocabulary = None, vocabulary

    def checked_tokens(self, given: Array, shape: Shape, flag: bool) -> Ids:
        """Tokens that were chosen elsewhere, as one for each row. With `flag`, -1 means none."""
        tokens = np.asarray(arguments.read_history("token", given.ravel(), None))
        if given.ndim == 0:
            tokens = tokens.repeat(math.prod(shape))
        arguments.one_for_each("token", tokens.tolist(), shape)
        real = tokens[tokens != -1] if flag else tokens
        arguments.check_ids("token", real, self.vocabulary or MAX_VOCABULARY)
        return tokens

    @property
    def shape(self) -> Shape:
        return self._checkpoints[self.steps].shape

    def length(self, row: int, step: int) -> int:
        """How many tokens a row had generated at a step."""
        return step - self._checkpoints[step].skipped[row]

    def generated(self, row: int) -> Ids:
        return self._tokens[row][: self.steps - self._checkpoints[self.steps].skipped[row]]

    def states(self, step: int) -> list[State]:
        if step == self._last_written[0]:
            return self._last_written[1]
        start = step * self._bounds[-1]
        numbers = tuple(self._states[start : start + self._bounds[-1]])
        rows = [numbers[first:last] for first, last in itertools.pairwise(self._bounds)]
        return rows if self._has_only_floats else list(map(from_numbers, rows, self._starts))

    def branch(self, row: int, plan: Plan) -> Plan:
        """The plan that runs at a row's next step."""
        if not plan.between:
            return plan
        # It is taken out while it changes, so Ctrl-C can lose it but never spoil it.
        tracker = self._spans.pop(row, None) or plan.tracker()
        number = tracker.branch(self.prompts[row], self.generated(row))
        self._spans[row] = tracker
        return plan.branches[number]

    def record(self, shape: Shape, tokens: Sequence[int], states: list[State] | None) -> None:
        """Take a step. A row whose token is negative stays as it is; so do all states, if None."""
        if self.device is not None:
            self.device.release(self.caught_up().steps)
        self.append(shape, tokens, states)

    def append(self, shape: Shape, tokens: Sequence[int], states: list[State] | None) -> None:
        """`record`, for a step that any copy on a device has taken already."""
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
                self._states.extend(state if self._has_only_floats else numbers_in(state))
            self._last_written = step + 1, states.copy()
        if not is_usual:
            rows_skipped = zip(skipped, tokens, strict=True)
            checkpoint = _Checkpoint(shape, tuple(n + (token < 0) for n, token in rows_skipped))
        del self._checkpoints[step + 1 :]
        self._checkpoints.append(checkpoint)
        self.steps = step + 1

    def rewind_to(self, step: int) -> None:
        if self.device is not None:
            self.device.release(step)
        for row, with_prompt in list(self._counts):  # While the tokens are still there to remove.
            length = self.length(row, step)
            if self._counts[row, with_prompt][1] > length:
                self._move_counts(row, with_prompt, length)
        spans, self._spans = self._spans, {}
        for row, tracker in spans.items():
            tracker.rewind_to(len(self.prompts[row]) + self.length(row, step))
        self._spans = spans
        self._checkpoints[step] = self._checkpoints[step]._replace(shape=self.shape)
        self.steps = step

    def copy(self) -> "History":
        twin = copy.copy(self)
        twin._checkpoints, twin._states = self._checkpoints[:], self._states[:]
        twin._counts, twin._spans, twin.device = {}, {}, None
        twin._tokens = [self.generated(row).copy() for row in range(self.size)]
        return twin

    def selected(self, rows: list[int], chain: Chain | list[Chain]) -> "History":
        """A new history of these rows, whose chain is `chain`."""
        prompt = (
            [self.prompt[row] for row in rows] if isinstance(self.prompt, list) else self.prompt
        )
        chosen = History(prompt, chain)
        if self.steps:
            plain, new_rows = self.to_plain(), defaultdict(list)
            for index, row in enumerate(rows):
                new_rows[row].append(index)
            columns = [n for row in rows for n in range(self._bounds[row], self._bounds[row + 1])]
            plain["shape"], plain["states"] = (len(rows),), plain["states"][:, columns]
            plain["generated"] = [plain["generated"][row] for row in rows]
            plain["skips"] = [(step, at) for step, row in plain["skips"] for at in new_rows[row]]
            chosen.restore(plain)
        return chosen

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
            "prompt": self.prompt,
            "shape": self.shape,
            "vocabulary": self.vocabulary,
            "generated": [self.generated(row).copy() for row in range(self.size)],
            "skips": skips,
            "states": np.array(self._states[: (self.steps + 1) * width]).reshape(
                self.steps + 1, width
            ),
        }

    def restore(self, plain: dict[str, Any]) -> None:
        """Take a new history to the point that `to_plain` describes. Nothing of it is shared."""
        self._make_rows(len(plain["generated"]))
        self.vocabulary = plain["vocabulary"]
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
        if (length := self.length(row, self.steps)) + len(self.prompts[row]) <= SCAN_UP_TO:
            return {}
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
