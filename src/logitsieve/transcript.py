"""What a `Sampler` remembers of one sequence."""

import array
from typing import Any

import numpy as np

from logitsieve.backends.arguments import State
from logitsieve.backends.batch import Tallies
from logitsieve.backends.program import Plan
from logitsieve.chain import Ids
from logitsieve.tallies import Counts, Repeats, Tally

SCAN_UP_TO = 1024
"""A backend scans a history this short in less time than it takes to keep a tally."""

TallyKey = tuple[bool, tuple[int, int] | None]


class Transcript:
    def __init__(self, prompt: Ids, start: State) -> None:
        self.prompt, self.state = prompt, start
        self.length = 0
        self.largest_id = int(prompt.max(initial=-1))
        self._tokens = np.empty(64, np.int64)
        self._earlier_states = array.array("d")
        self._skipped: list[int] = []  # The length at each step that gave this row no token.
        self._tallies: dict[TallyKey, Tally] = {}

    @property
    def generated(self) -> Ids:
        return self._tokens[: self.length]

    def record(self, token: int, state: State) -> None:
        """Record a step. A negative token marks one on which this row was flagged."""
        if token < 0:
            self._skipped.append(self.length)
            return
        if self.length == len(self._tokens):
            self._tokens = np.concatenate([self._tokens, np.empty(self.length + 64, np.int64)])
        self._tokens[self.length] = token
        self.length += 1
        if token > self.largest_id:
            self.largest_id = token
        if state:
            self._earlier_states.extend(self.state)
            self.state = state

    def undo(self) -> None:
        if self._skipped and self._skipped[-1] == self.length:
            self._skipped.pop()
            return
        for key, tally in list(self._tallies.items()):
            is_current = tally.length == self._seen_length(key[0])
            if is_current and not tally.pop(int(self._tokens[self.length - 1])):
                del self._tallies[key]
        self.length -= 1
        if self.state:
            self.state = tuple(self._earlier_states[-len(self.state) :])
            del self._earlier_states[-len(self.state) :]

    def _seen_length(self, sees_prompt: bool) -> int:
        return self.length + sees_prompt * len(self.prompt)

    def tallies(self, plan: Plan) -> Tallies:
        """Bring up to date the tally of each op that sees a whole long history."""
        tables = {}
        for index in plan.unwindowed:
            op = plan.program[index].op
            if self._seen_length(op.sees_prompt) <= SCAN_UP_TO:
                continue
            repeats = op.repeats if op.repeats and op.repeats[1] > 0 else None
            if (tally := self._tallies.get(key := (op.sees_prompt, repeats))) is None:
                tally = self._tallies[key] = Repeats(*repeats) if repeats else Counts()
            skipped = op.sees_prompt * len(self.prompt)
            missing = self.prompt[tally.length : skipped].tolist()
            for token in missing + self.generated[max(tally.length - skipped, 0) :].tolist():
                tally.push(token)
            tables[index] = tally.table()
        return tables

    def __getstate__(self) -> dict[str, Any]:
        # Tallies can be rebuilt, and the unused end of the buffer holds nothing of ours.
        return vars(self) | {"_tallies": {}, "_tokens": self.generated}
