"""Running the model for a reply, over several drafted tokens at once where that pays."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np

from logitsieve.core.arrays import to_numpy, widen
from logitsieve.generation.cache import Cache
from logitsieve.generation.decoder import Decoder
from logitsieve.generation.drafting import LONGEST_DRAFT, Pace, look_up
from logitsieve.generation.model import Runner
from logitsieve.generation.task import Task

Caches = dict[tuple[str, int], Cache]
"""By "model" or "draft", and by the prompt's index. The next turn can be given the same ones."""
MAIN = ("model", 0)


class Reader:
    """Gives the logits after any tokens. A draft only decides which rows are worked out early."""

    def __init__(self, task: Task, caches: Caches) -> None:
        self._task, self._caches, self._pace = task, caches, Pace()
        self.cache = self._cache("model", task.model, 0)
        self.cached_tokens = self.cache.reusable(task.prompts[0])
        """How many of the prompt's tokens the model did not have to run."""
        self._first, self._ahead = 0, list[int]()
        self._tables: list[Any] = []
        """For each prompt, the rows after `_ahead[:_first]` and after each later token."""

    def _cache(self, role: str, model: Runner, index: int) -> Cache:
        if (role, index) not in self._caches:
            self._caches[role, index] = model.new_cache()
        return self._caches[role, index]

    def _run(self, role: str, model: Runner, tokens: list[int], rows: int) -> list[Any]:
        return [
            self._cache(role, model, index).logits(prompt + tokens, rows, len(prompt))
            for index, prompt in enumerate(self._task.prompts)
        ]

    def _has(self, tokens: list[int]) -> bool:
        is_within = bool(self._tables) and self._first <= len(tokens)
        return is_within and self._ahead[: len(tokens)] == tokens

    def _read(self, tokens: list[int], drafts: list[int]) -> None:
        tables = self._run("model", self._task.model, tokens + drafts, len(drafts) + 1)
        self._first, self._ahead, self._tables = len(tokens), tokens + drafts, tables
        if not tokens:
            self.cached_tokens = min(self.cached_tokens, self.cache.reused)

    def rows(self, tokens: list[int]) -> Sequence[Any]:
        if not self._has(tokens):
            self._read(tokens, [])
        return [table[len(tokens) - self._first] for table in self._tables]

    def prefill_chunk(self) -> bool:
        """Run some of a long prompt, so that no step is long. False once little is left."""
        task = self._task
        models = {"model": task.model}
        if isinstance(task.draft, Runner) and self._can_draft(task.draft, []):
            models["draft"] = task.draft
        for role, model in models.items():
            for index, prompt in enumerate(task.prompts):
                cache = self._cache(role, model, index)
                if cache.prefill_chunk(prompt, model.prefill_chunk_size):
                    if cache is self.cache:
                        self.cached_tokens = min(self.cached_tokens, cache.reused)
                    return True
        return False

    def _can_draft(self, draft: Runner, tokens: list[int]) -> bool:
        prompts = self._task.prompts
        fits = max(map(len, prompts)) + len(tokens) < draft.context_size
        is_known = max(map(max, filter(None, [*prompts, tokens]))) < draft.vocabulary
        can_rewind = self.cache.can_rewind and self._cache("draft", draft, 0).can_rewind
        return fits and is_known and can_rewind

    def read_ahead(self, decoder: Decoder) -> None:
        """Run the model for the decoder's next step, and on a draft of the steps after it."""
        task, tokens, pace = self._task, decoder.tokens, self._pace
        if task.draft is None or not tokens or not self.cache.can_rewind or self._has(tokens):
            return
        pace.learn(tokens)
        most = min(LONGEST_DRAFT, task.limit - len(tokens) - 1)
        if isinstance(task.draft, Runner):
            drafts = self._drafted_by(task.draft, decoder, most)
            pace.expect(tokens, drafts, None)
        else:
            guesses, matched = look_up(task.prompts[0] + tokens, most)
            # A guess that is not run still shows how good such guesses are.
            pace.expect(tokens, guesses, matched)
            drafts = guesses[: pace.best_length(len(guesses), matched)]
        started = perf_counter()
        self._read(tokens, drafts)
        pace.time_pass(len(drafts), perf_counter() - started)

    def _drafted_by(self, draft: Runner, decoder: Decoder, most: int) -> list[int]:
        task, stamps = self._task, []
        room = draft.context_size - max(map(len, task.prompts)) - len(decoder.tokens)
        count = self._pace.best_length(min(most, room), None)
        if not (count and self._can_draft(draft, decoder.tokens)):
            return []

        def rows(tokens: list[int]) -> list[Any]:
            tables = self._run("draft", draft, tokens, 1)
            stamps.append(perf_counter())
            return [_resized(table[0], task.model.vocabulary) for table in tables]

        drafts = decoder.guess(rows, count)
        if len(stamps) > 1:  # The first pass also had to catch up with the text.
            self._pace.time_guess(float(np.diff(stamps).min()))
        return drafts


def _resized(row: Any, size: int) -> Any:
    """Models with one tokenizer can pad their logits to different lengths."""
    if len(row) >= size:
        return row[:size]
    on_host = widen(to_numpy(row, "logits"), np.dtype(np.float32))
    return np.pad(on_host, (0, size - len(row)), constant_values=-np.inf)
