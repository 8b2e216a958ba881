"""The draws of one run of a decoding loop, with their scores and errors."""

import contextvars
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from logitsieve.adapters._tracker import TokenTracker
from logitsieve.adapters.transformers.loop_frames import DecodingLoop, own_loop_error
from logitsieve.adapters.transformers.options import token_ids, torch
from logitsieve.backends.custom_stages import one_step
from logitsieve.chain import Ids
from logitsieve.core.arrays import Array
from logitsieve.core.errors import RowError, row_error
from logitsieve.sampler import Sampler

Negative = Callable[[Any], Any]

_MASKED = -1e4  # Some processors mask with a large negative number.
_TOO_LATE = (
    "a logits processor that runs after logitsieve's has removed the token that it drew. Put it "
    "first in the list, or give it to logitsieve.adapters.transformers.generate as before="
)


class OneHotScores:
    """Makes new scores in which only the tokens drawn are finite. `output_logits` holds the old."""

    def __init__(self) -> None:
        self._spare: deque[Array] = deque(maxlen=2)

    def __call__(self, tokens: Any, scores: Any) -> Any:
        return self._empty_like(scores).fill_(-np.inf).scatter_(1, tokens[:, None], 0.0)

    def _empty_like(self, scores: Any) -> Any:
        """Fresh pages can cost more than the draw, so memory that no tensor uses comes back."""
        if scores.device.type != "cpu" or scores.dtype != torch.float32:
            return torch.empty_like(scores)
        memory = self._spare.pop() if self._spare else None
        if memory is None or memory.shape != scores.shape:
            memory = np.empty(scores.shape, np.float32)
        view = memory.view()
        weakref.finalize(view, self._spare.append, memory)
        return torch.from_numpy(view)


class _Step(NamedTuple):
    tokens: Ids
    logprobs: Any
    errors: dict[int, ValueError]
    """By row. One counts only if the row has not finished, and the step is not a rejected draft."""


class LoopSampler:
    """Draws for a logits processor, and is the stopping criterion that sees what was written.

    Only the loop's list of stopping criteria holds it, so no other call can meet its state.
    """

    def __init__(
        self,
        processor: object,
        loop: DecodingLoop,
        tracker: TokenTracker,
        negative: Negative | None,
    ) -> None:
        self.processor, self._model = processor, loop.model
        self._tracker, self._negative, self._force = tracker, negative, OneHotScores()
        config = loop.config
        self._ends = token_ids(config.eos_token_id)
        self._pad = next(iter(token_ids(config.pad_token_id) + self._ends), None)
        self._keeps_scores = config.output_scores and config.return_dict_in_generate
        self._looks_up = config.prompt_lookup_num_tokens is not None
        self._steps: dict[int, _Step] = {}
        """Those that are not yet confirmed, by the index of their token."""
        self._finished: Array | Any = np.False_

    def draw(self, input_ids: Any, scores: Any) -> Any:
        tracker, length = self._tracker, input_ids.shape[1]
        if self._looks_up and _are_stand_ins(scores):
            self._steps.pop(length, None)
            return scores
        if length == tracker.prompt_length:
            tracker.rewind_to(length)
        else:
            tracker.follow(length, input_ids[:, -1].numpy(force=True))
        negative = self._negative and self._negative(input_ids[:, tracker.prompt_length :])
        with one_step():
            logprobs = _logprobs(tracker.sampler, scores, negative) if self._keeps_scores else None
            tokens, errors = tracker.draw(scores, negative=negative), dict[int, ValueError]()
        if (failed := tracker.newest < 0).any():
            rows = np.flatnonzero(failed & ~self._finished).tolist()
            errors = {row: _error(tracker.sampler, row, scores, negative) for row in rows}
            # Any token will do that can be told from padding.
            tokens = tokens.where(tokens >= 0, int(self._pad == 0))
        self._steps[length] = _Step(tokens.numpy(force=True), logprobs, errors)
        return self._force(tokens, scores)

    def check_later_processors(self, input_ids: Any, scores: Any) -> Any:
        """A logits processor that notes the rows whose token another one has overruled."""
        if (step := self._steps.get(input_ids.shape[1])) is None:
            return scores
        tokens, (top, chosen) = torch.as_tensor(step.tokens, device=scores.device), scores.max(1)
        for row in ((chosen != tokens) | ~(top > _MASKED)).nonzero()[:, 0].tolist():
            step.errors.setdefault(row, ValueError(_TOO_LATE))
        return self._force(tokens, scores)

    def __call__(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        """Once transformers has written the tokens, raise their errors and give their scores."""
        steps, self._steps, length = self._steps, {}, input_ids.shape[1]
        if not steps:
            raise own_loop_error(self._model)
        for index in range(min(steps), length):
            step, written = steps[index], input_ids[:, index].numpy(force=True)
            self._finished = self._finished | (written != step.tokens)
            if self._pad is not None and (written[self._finished] != self._pad).any():
                raise own_loop_error(self._model)
            for row, error in step.errors.items():
                if not self._finished[row]:
                    raise error
            if scores:
                kept = scores[index - length]
                kept.copy_(step.logprobs)
                if (padded := np.flatnonzero(self._finished)).size:
                    kept[padded], kept[padded, written[padded]] = -np.inf, 0.0  # Padding is sure.
            self._finished |= np.isin(written, self._ends)
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)


def _are_stand_ins(scores: Any) -> bool:
    """A lookup asks what is allowed with scores of 1. A draw from those would leave it no draft."""
    return bool(scores.max() == 1 and ((scores == 1) | scores.isneginf()).all())


def _logprobs(sampler: Sampler, scores: Any, negative: Any) -> Any:
    try:
        return sampler.logprobs(scores, negative=negative)
    except RowError:  # It may not count, so score the other rows.
        found = torch.full_like(scores, -np.inf)
        rows = (sampler.copy()(scores, negative=negative) >= 0).nonzero()[:, 0].tolist()
        if rows:
            # In a context of its own, since its rows have other indices than the step's.
            found[rows] = contextvars.Context().run(_logprobs_of, rows, sampler, scores, negative)
        return found


def _logprobs_of(rows: list[int], sampler: Sampler, scores: Any, negative: Any) -> Any:
    twin = sampler.copy()
    twin.select(rows)
    against = None if negative is None else torch.as_tensor(negative).expand_as(scores)[rows]
    return twin.logprobs(scores[rows], negative=against)


def _error(sampler: Sampler, row: int, scores: Any, negative: Any) -> ValueError:
    """Why a row has no token."""
    try:
        _logprobs_of([row], sampler, scores, negative)
    except RowError as error:
        return row_error(row, error.cause)
    return row_error(row, "no token is left")
