"""Running the model for a reply, over several drafted tokens at once where that pays."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np

from logitsieve.core.arrays import to_numpy, widen
from logitsieve.generation.constrained_sampler import ConstrainedSampler
from logitsieve.generation.drafting import LONGEST_DRAFT, DraftLengthController, look_up
from logitsieve.generation.kv_cache import KVCache
from logitsieve.generation.model import LoadedModel
from logitsieve.generation.request import GenerationRequest

KVCaches = dict[tuple[str, int], KVCache]
"""By "model" or "draft", and by the prompt's index. The next turn can be given the same ones."""
MAIN = ("model", 0)


class ModelRunner:
    """Gives the logits after any tokens. A draft only decides which rows are worked out early."""

    def __init__(self, request: GenerationRequest, caches: KVCaches) -> None:
        self._request, self._caches, self._controller = request, caches, DraftLengthController()
        self.cache = self._cache("model", request.model, 0)
        self.cached_tokens = self.cache.reusable(request.prompts[0])
        """How many of the prompt's tokens the model did not have to run."""
        self._first, self._ahead = 0, list[int]()
        self._tables: list[Any] = []
        """For each prompt, the rows after `_ahead[:_first]` and after each later token."""

    def _cache(self, role: str, model: LoadedModel, index: int) -> KVCache:
        if (role, index) not in self._caches:
            self._caches[role, index] = model.new_cache()
        return self._caches[role, index]

    def _run(self, role: str, model: LoadedModel, tokens: list[int], rows: int) -> list[Any]:
        return [
            self._cache(role, model, index).logits(prompt + tokens, rows, len(prompt))
            for index, prompt in enumerate(self._request.prompts)
        ]

    def _has(self, tokens: list[int]) -> bool:
        is_within = bool(self._tables) and self._first <= len(tokens)
        return is_within and self._ahead[: len(tokens)] == tokens

    def _forward(self, tokens: list[int], drafts: list[int]) -> None:
        tables = self._run("model", self._request.model, tokens + drafts, len(drafts) + 1)
        self._first, self._ahead, self._tables = len(tokens), tokens + drafts, tables
        if not tokens:
            self.cached_tokens = min(self.cached_tokens, self.cache.reused)

    def rows(self, tokens: list[int]) -> Sequence[Any]:
        if not self._has(tokens):
            self._forward(tokens, [])
        return [table[len(tokens) - self._first] for table in self._tables]

    def prefill_chunk(self) -> bool:
        """Run some of a long prompt, so that no step is long. False once little is left."""
        request = self._request
        models = {"model": request.model}
        if isinstance(request.draft, LoadedModel) and self._can_draft(request.draft, []):
            models["draft"] = request.draft
        for role, model in models.items():
            for index, prompt in enumerate(request.prompts):
                cache = self._cache(role, model, index)
                if cache.prefill_chunk(prompt, model.prefill_chunk_size):
                    if cache is self.cache:
                        self.cached_tokens = min(self.cached_tokens, cache.reused)
                    return True
        return False

    def _can_draft(self, draft: LoadedModel, tokens: list[int]) -> bool:
        prompts = self._request.prompts
        fits = max(map(len, prompts)) + len(tokens) < draft.context_size
        is_known = max(map(max, filter(None, [*prompts, tokens]))) < draft.vocabulary
        can_rewind = self.cache.can_rewind and self._cache("draft", draft, 0).can_rewind
        return fits and is_known and can_rewind

    def speculate(self, sampler: ConstrainedSampler) -> None:
        """Run the model for the decoder's next step, and on a draft of the steps after it."""
        request, tokens, controller = self._request, sampler.tokens, self._controller
        if request.draft is None or not tokens or not self.cache.can_rewind or self._has(tokens):
            return
        controller.learn(tokens)
        most = min(LONGEST_DRAFT, request.limit - len(tokens) - 1)
        if isinstance(request.draft, LoadedModel):
            drafts = self._drafted_by(request.draft, sampler, most)
            controller.expect(tokens, drafts, None)
        else:
            guesses, matched = look_up(request.prompts[0] + tokens, most)
            # A guess that is not run still shows how good such guesses are.
            controller.expect(tokens, guesses, matched)
            drafts = guesses[: controller.best_length(len(guesses), matched)]
        started = perf_counter()
        self._forward(tokens, drafts)
        controller.time_pass(len(drafts), perf_counter() - started)

    def _drafted_by(self, draft: LoadedModel, sampler: ConstrainedSampler, most: int) -> list[int]:
        request, stamps = self._request, []
        room = draft.context_size - max(map(len, request.prompts)) - len(sampler.tokens)
        count = self._controller.best_length(min(most, room), None)
        if not (count and self._can_draft(draft, sampler.tokens)):
            return []

        def rows(tokens: list[int]) -> list[Any]:
            tables = self._run("draft", draft, tokens, 1)
            stamps.append(perf_counter())
            return [_resized(table[0], request.model.vocabulary) for table in tables]

        drafts = sampler.guess(rows, count)
        if len(stamps) > 1:  # The first pass also had to catch up with the text.
            self._controller.time_guess(float(np.diff(stamps).min()))
        return drafts


def _resized(row: Any, size: int) -> Any:
    """Models with one tokenizer can pad their logits to different lengths."""
    if len(row) >= size:
        return row[:size]
    on_host = widen(to_numpy(row, "logits"), np.dtype(np.float32))
    return np.pad(on_host, (0, size - len(row)), constant_values=-np.inf)
