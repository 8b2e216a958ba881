"""Opening the pickles of earlier releases."""

import sys
from types import ModuleType
from typing import Any

import numpy as np

from logitsieve.backends.arrays import Array

SAMPLER_FORMAT = 2


class _Transcript:
    """Stands in for a row of a format 1 sampler. Unpickling fills in these attributes."""

    state: tuple[float, ...]
    _tokens: Array
    _earlier_states: Any
    """The state before each token, end to end."""
    _skipped: list[int]
    """How many tokens it had at each step that gave it none."""

    def skips(self) -> list[int]:
        return [length + earlier for earlier, length in enumerate(self._skipped)]

    def states(self, steps: int) -> Array:
        table = np.array([*self._earlier_states, *self.state])
        by_length = table.reshape(len(self._tokens) + 1, len(self.state))
        every_step = np.arange(steps + 1)
        lengths: Array = every_step - np.searchsorted(self.skips(), every_step)
        return by_length[lengths]


def _alias(module: str, **members: Any) -> None:
    """Give a module that pickles name, and that is gone, to `import`."""
    vars(sys.modules.setdefault(module, ModuleType(module))).update(members)


_alias("logitsieve.transcript", Transcript=_Transcript)


def current_sampler(state: dict[str, Any]) -> dict[str, Any]:
    """A pickled sampler's state in today's format."""
    if "_rows" in state:  # Format 1 was the sampler's own attributes.
        return _from_format_1(dict(state))
    if state.get("format") != SAMPLER_FORMAT:
        raise ValueError(
            f"this sampler was pickled in format {state.get('format')}, and this version of "
            f"logitsieve reads formats 1 to {SAMPLER_FORMAT}: upgrade it"
        )
    return state


def _from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    rows, steps, _ = (old.pop(name) for name in ("_rows", "_steps", "_mirror"))
    history = {
        "shape": old.pop("_shape"),
        "generated": [row._tokens for row in rows],
        "skips": [(step, index) for index, row in enumerate(rows) for step in row.skips()],
        "states": np.hstack([np.empty((steps + 1, 0)), *(row.states(steps) for row in rows)]),
    }
    names = ("chain", "seed", "lane", "prompt", "backend", "flag", "vocabulary")
    return {name: old.pop(f"_{name}") for name in names} | {"history": history, "attributes": old}
