"""One step of writing: from the tokens so far, through the masks and the chain, to the next."""

import dataclasses
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from logitsieve.core.arrays import Array, to_numpy
from logitsieve.core.faults import RowError
from logitsieve.core.plan import plan_for
from logitsieve.core.results import Draw
from logitsieve.explaining import Explanation
from logitsieve.generation.cache import shared_length
from logitsieve.generation.task import Task
from logitsieve.sampler import Sampler
from logitsieve.sampling import draw

Rows = Callable[[list[int]], Sequence[Any]]
"""Gives the logits after some tokens: a row for each of a task's prompts."""


class Decoder:
    """The model's cache and the schema's matcher follow `tokens`, so all rewind together."""

    def __init__(self, task: Task, rows: Rows) -> None:
        self.task, self._rows = task, rows
        # Lane 0 is a single row's default, which has a quicker way through the sampler.
        self.sampler = Sampler(
            task.chain, seed=task.seed, lane=task.lane or None, prompt=task.prompts[0]
        )
        self.grammar = task.grammar and task.grammar.fresh(task.end_tokens)
        self.tokens: list[int] = []
        self.draws: list[Draw | None] = []
        self.masked: dict[int, dict[int, str]] = {}
        """For a place in the text, the tokens that led to an avoided phrase, and those phrases."""
        self.sampling_seconds = 0.0

    def draw(self) -> int:
        arguments, top = self._arguments(self.tokens), self.task.top
        started = time.perf_counter()
        result = None if top is None else self.sampler.draw(**arguments, top=top)
        token = int(self.sampler(**arguments) if result is None else result.token)
        self.draws.append(result and self._on_host(result, arguments["logits"]))
        self.tokens.append(token)
        self.sampling_seconds += time.perf_counter() - started
        return token

    def accept(self, token: int) -> None:
        """Take a token as if it had been drawn."""
        learns = plan_for(self.task.chain).feedback
        self.sampler.accept(token, **(self._arguments(self.tokens) if learns else {}))
        self.draws.append(None)
        self.tokens.append(token)

    def rewind_to(self, count: int) -> None:
        self.sampler.rewind(len(self.tokens) - count)
        del self.tokens[count:], self.draws[count:]

    def forget_masks_from(self, first: int) -> None:
        """A rewind keeps them, since the text may come the same way again."""
        self.masked = {place: ids for place, ids in self.masked.items() if place < first}

    def go_to(self, tokens: list[int], masked: Mapping[int, list[int]]) -> None:
        """Be as if these tokens had been drawn, under these masks."""
        places = self.masked.keys() | masked.keys()
        changed = (at for at in places if [*self.masked.get(at, ())] != masked.get(at, []))
        self.rewind_to(max(min([shared_length(self.tokens, tokens), *changed]), 0))
        self.masked = {at: dict.fromkeys(ids, "") for at, ids in masked.items()}
        for token in tokens[len(self.tokens) :]:
            self.accept(token)

    def explain(self, place: int, tokenizer: Any) -> Explanation:
        """The draw at a place in the text, or with `len(tokens)` the next one."""
        sampler = self.sampler
        if place < len(self.tokens):
            sampler = sampler.copy()
            sampler.rewind(len(self.tokens) - place)
        report = sampler.explain(**self._arguments(self.tokens[:place]), tokenizer=tokenizer)
        assert isinstance(report, Explanation)
        return report

    def guess(self, rows: Rows, count: int) -> list[int]:
        """What other logits would give next. They share the noise, so they agree more often."""
        guesses: list[int] = []
        try:
            while len(guesses) < count:
                guesses.append(int(self.sampler(**self._arguments(self.tokens + guesses, rows))))
                if guesses[-1] in self.task.end_tokens:
                    break
        except RowError:
            pass  # The model itself may have a token here, and if not it will say so.
        self.sampler.rewind(len(guesses))
        return guesses

    def _arguments(self, tokens: list[int], rows: Rows | None = None) -> dict[str, Any]:
        logits, *negative = (rows or self._rows)(tokens)
        mask = self.grammar.allowed(tokens) if self.grammar else None
        if masked := self.masked.get(len(tokens)):
            mask = _without(mask, list(masked), logits.shape[-1])
        return {"logits": logits, "negative": negative[0] if negative else None, "mask": mask}

    def _on_host(self, result: Draw, logits: Any) -> Draw:
        best = result
        if self.task.top and self.task.top_is_raw:
            best = draw(logits, "", seed=0, top=self.task.top)
        count = self.task.top
        return dataclasses.replace(
            result,
            token=int(result.token),
            logprob=float(result.logprob),
            raw_logprob=float(result.raw_logprob),
            top_tokens=to_numpy(best.top_tokens, "top") if count else np.empty(0, np.int64),
            top_logprobs=to_numpy(best.top_logprobs, "top") if count else np.empty(0, np.float32),
        )


def _without(mask: Array | None, tokens: list[int], vocabulary: int) -> Array:
    words = np.full(-(-vocabulary // 32), 2**32 - 1, np.uint32) if mask is None else mask.copy()
    ids = np.array(tokens, np.uint32)
    np.bitwise_and.at(words, ids // 32, ~(np.uint32(1) << ids % 32))
    return words
