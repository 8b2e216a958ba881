"""Warnings that name the user's line, however many of our frames lie between."""

import inspect
import warnings

_OURS = ("logitsieve.", "torch._dynamo.")  # `eager` adds a frame of Dynamo's.


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(_OURS):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
