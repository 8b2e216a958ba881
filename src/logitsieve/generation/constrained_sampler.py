"""One decoding step: from the tokens so far, through the masks and the chain, to the next."""

import dataclasses
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from logitsieve.core.arrays import Array, to_numpy
from logitsieve.core.errors import RowError
from logitsieve.core.results import Draw
from logitsieve.explaining import Explanation
from logitsieve.generation.request import GenerationRequest
from logitsieve.plan import plan_for
from logitsieve.sampler import Sampler
from logitsieve.sampling import draw
from logitsieve.support.sequences import shared_length

Rows = Callable[[list[int]], Sequence[Any]]
"""Gives the logits after some tokens: a row for each of a request's prompts."""


class ConstrainedSampler:
    """The model's cache and the schema's matcher follow `tokens`, so all rewind together."""

    def __init__(self, request: GenerationRequest, rows: Rows) -> None:
        self.request, self._rows = request, rows
        # Lane 0 is a single row's default, which has a quicker way through the sampler.
        self.sampler = Sampler(
            request.chain, seed=request.seed, lane=request.lane or None, prompt=request.history
        )
        self.grammar = request.grammar and request.grammar.fresh(request.end_tokens)
        self.tokens: list[int] = []
        self.draws: list[Draw | None] = []
        self.masked: dict[int, dict[int, str]] = {}
        """By position in the text, the tokens that led to an avoided phrase, and those phrases."""
        self.sampling_seconds = 0.0

    def draw(self) -> int:
        arguments, top = self._arguments(self.tokens), self.request.top
        started = time.perf_counter()
        result = None if top is None else self.sampler.draw(**arguments, top=top)
        token = int(self.sampler(**arguments) if result is None else result.token)
        self.draws.append(result and self._on_host(result, arguments["logits"]))
        self.tokens.append(token)
        self.sampling_seconds += time.perf_counter() - started
        return token

    def accept(self, token: int) -> None:
        """Take a token as if it had been drawn."""
        learns = plan_for(self.request.chain).initial_state
        self.sampler.accept(token, **(self._arguments(self.tokens) if learns else {}))
        self.draws.append(None)
        self.tokens.append(token)

    def rewind_to(self, count: int) -> None:
        self.sampler.rewind(len(self.tokens) - count)
        del self.tokens[count:], self.draws[count:]

    def forget_masks_from(self, first: int) -> None:
        """A rewind keeps them, since the text may come the same way again."""
        self.masked = {position: ids for position, ids in self.masked.items() if position < first}

    def go_to(self, tokens: list[int], masked: Mapping[int, list[int]]) -> None:
        """Be as if these tokens had been drawn, under these masks."""
        positions = self.masked.keys() | masked.keys()
        changed = (at for at in positions if [*self.masked.get(at, ())] != masked.get(at, []))
        self.rewind_to(max(min([shared_length(self.tokens, tokens), *changed]), 0))
        self.masked = {at: dict.fromkeys(ids, "") for at, ids in masked.items()}
        for token in tokens[len(self.tokens) :]:
            self.accept(token)

    def explain(self, position: int, tokenizer: Any) -> Explanation:
        """The draw at a position in the text, or with `len(tokens)` the next one."""
        sampler = self.sampler
        if position < len(self.tokens):
            sampler = sampler.copy()
            sampler.rewind(len(self.tokens) - position)
        report = sampler.explain(**self._arguments(self.tokens[:position]), tokenizer=tokenizer)
        assert isinstance(report, Explanation)
        return report

    def guess(self, rows: Rows, count: int) -> list[int]:
        """What other logits would give next. They share the noise, so they agree more often."""
        guesses: list[int] = []
        try:
            while len(guesses) < count:
                guesses.append(int(self.sampler(**self._arguments(self.tokens + guesses, rows))))
                if guesses[-1] in self.request.end_tokens:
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
        if self.request.top and self.request.top_is_raw:
            best = draw(logits, "", seed=0, top=self.request.top)
        count = self.request.top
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
