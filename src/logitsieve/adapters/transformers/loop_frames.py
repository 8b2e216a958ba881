"""Finds the decoding loop of transformers that is calling a logits processor.

A processor is given only ids and scores, and no argument of `generate` shows it the rest of the
call. A callable `custom_generate` would, but `generate` then withholds the streamer, the assistant,
`synced_gpus` and the tokenizer that stop strings need. So the loop's arguments are read from the
stack, and transformers runs the call as it always does.
"""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from logitsieve.adapters.transformers.options import other_way_error

_LOOPS = {"_sample", "_assisted_decoding", "_beam_search"}
_LOOP_ARGUMENTS = {"self", "logits_processor", "stopping_criteria", "generation_config"}


class DecodingLoop(NamedTuple):
    """One run of a loop. transformers makes the config and both lists for that run alone."""

    model: Any
    config: Any
    logits_processor: list[Any]
    stopping_criteria: list[Any]
    kwargs: dict[str, Any]
    """The keyword arguments of `generate`, among them the masks and the cache as they came."""
    unfinished: Any
    """For each row, whether it is still generating at this step. None if the loop does not say."""


def own_loop_error(model: Any) -> ValueError:
    return ValueError(
        f"logitsieve cannot run {type(model).__name__}.generate: it chooses tokens in its own way"
    )


def current_loop() -> DecodingLoop | None:
    """None if transformers is not the caller. An assistant's drafts belong to the loop above it."""
    frames, is_drafting = _generation_frames(), False
    for frame in frames:
        given = frame.f_locals
        if frame.f_code.co_name == "generate":
            if is_drafting:
                continue
            if given.get("custom_generate") is not None:
                raise other_way_error("custom_generate")
            raise own_loop_error(given.get("self"))
        if is_drafting := given["generation_config"].is_assistant:
            continue
        if frame.f_code.co_name == "_beam_search":
            raise other_way_error("num_beams")
        if given.get("assistant_tokenizer") is not None:
            raise other_way_error("assistant_tokenizer")
        caller = next(frames, None)
        return DecodingLoop(
            given["self"],
            given["generation_config"],
            given["logits_processor"],
            given["stopping_criteria"],
            caller.f_locals.get("kwargs", {}) if caller else {},
            given.get("unfinished_sequences"),
        )
    return None


def _generation_frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        code = frame.f_code
        if code.co_name == "generate":
            if frame.f_globals.get("__name__", "").startswith("transformers."):
                yield frame
        elif code.co_name in _LOOPS and _LOOP_ARGUMENTS.issubset(code.co_varnames):
            yield frame  # A model's own code may override a loop.
