"""Pickles that outlive our layout, and all that is needed to open those of earlier releases."""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

FORMAT = 2
Plain = dict[str, Any]
LEFT_OUT = object()
"""As an attribute's plain form: it does not travel."""
_FORMAT_KEY = "pickle_format"
_Class = TypeVar("_Class", bound=type)

_MOVED = {
    "along.scoring": {"Scored": "logitsieve"},
    "along.verifying": {"Verified": "logitsieve"},
    "auditing.report": {"Audit": "logitsieve", "Link": "logitsieve.settings.auditing.report"},
    "auditing.search": {"Counterexample": "logitsieve.settings.auditing.search"},
    "backends.device_state": {"DeviceState": "logitsieve.core.device_state"},
    "results": {"Draw": "logitsieve"},
    "text": {"TokenTexts": "logitsieve.core.tokenizer"},
    "transcript": {"Transcript": __name__},
}
"""The modules that stored pickles name and that are gone, and where each class is today."""


def public(cls: _Class) -> _Class:
    """A pickle names each class's module, and must not depend on our layout."""
    cls.__module__ = "logitsieve"
    return cls


class Versioned:
    """Pickles as its attributes, made plain so that they name none of our private classes.

    The state stays a flat mapping, so that a subclass's own hooks can add to it and take from it.
    """

    def _to_plain(self) -> Plain:
        """The attributes that need another form in a pickle, in that form."""
        return {}

    def _from_plain(self, version: int) -> None:
        """Put the attributes, which are as a pickle of that format had them, in today's form."""

    def __getstate__(self) -> Plain:
        state = vars(self) | self._to_plain() | {_FORMAT_KEY: FORMAT}
        return {name: value for name, value in state.items() if value is not LEFT_OUT}

    def __setstate__(self, state: Plain) -> None:
        vars(self).update(state)
        self._unpack()

    def _unpack(self) -> None:
        if (version := vars(self).pop(_FORMAT_KEY, 1)) > FORMAT:
            raise ValueError(
                f"this {type(self).__name__} was pickled in format {version}, and this version of "
                f"logitsieve reads formats 1 to {FORMAT}: upgrade it"
            )
        self._from_plain(version)


def register_moved_classes() -> None:
    for old, classes in _MOVED.items():
        module = sys.modules[f"logitsieve.{old}"] = ModuleType(f"logitsieve.{old}")
        vars(module)["__getattr__"] = functools.partial(_moved_class, classes)


def _moved_class(classes: dict[str, str], name: str) -> Any:
    if name not in classes:
        raise AttributeError(name)
    return getattr(importlib.import_module(classes[name]), name)


class Transcript:  # Its name is in stored pickles.
    """Stands in for a row of a format 1 sampler. Unpickling fills in these attributes."""

    state: tuple[float, ...]
    _tokens: NDArray[np.int64]
    _earlier_states: Any
    """The state before each token, end to end."""
    _skipped: list[int]
    """How many tokens it had at each step that gave it none."""

    def skips(self) -> list[int]:
        return [length + earlier for earlier, length in enumerate(self._skipped)]

    def states(self, steps: int) -> Any:
        table = np.array([*self._earlier_states, *self.state])
        by_length = table.reshape(len(self._tokens) + 1, len(self.state))
        every_step = np.arange(steps + 1)
        return by_length[every_step - np.searchsorted(self.skips(), every_step)]


def take_format_1_history(attributes: Plain) -> Plain:
    """Take a sampler's history out of its attributes, and give it in today's plain form."""
    rows, steps, _ = (attributes.pop(name) for name in ("_rows", "_steps", "_mirror"))
    return {name: attributes.pop(f"_{name}") for name in ("prompt", "shape", "vocabulary")} | {
        "generated": [row._tokens for row in rows],
        "skips": [(step, index) for index, row in enumerate(rows) for step in row.skips()],
        "states": np.hstack([np.empty((steps + 1, 0)), *(row.states(steps) for row in rows)]),
    }
