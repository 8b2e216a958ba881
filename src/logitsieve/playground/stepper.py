"""Drawing and explaining at a point in a text."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from cachetools import LRUCache

from logitsieve.chain import Stage
from logitsieve.core.arrays import Array
from logitsieve.core.errors import RowError
from logitsieve.explaining import tables
from logitsieve.generation.detokenizer import Detokenizer
from logitsieve.generation.loop import GenerationLoop, NoTokenError, UnavoidablePhraseError
from logitsieve.generation.model import LoadedModel
from logitsieve.generation.phrases import avoided_phrases
from logitsieve.generation.request import GenerationRequest
from logitsieve.plan import plan_for
from logitsieve.playground.chains import PageChain
from logitsieve.playground.charts import charts_of
from logitsieve.playground.logits_cache import Ids, LogitsCache
from logitsieve.playground.messages import (
    MAX_PROMPT_TOKENS,
    MAX_TOKENS,
    PageState,
    StageError,
    StepRequest,
    TextError,
)
from logitsieve.sampling import logprobs, sample

_CONTEXT = 8  # Tokens before one, which its text can depend on.
_MOST_DRAWS = 400
"""In one request, which nobody can stop, while it looks for a way round the phrases."""


class Replay(NamedTuple):
    max_tokens: int
    departure: int | None
    """The first of the page's tokens that it would not write."""


class TextStepper:
    def __init__(self, model: LoadedModel, stages: Sequence[type[Stage]] = ()) -> None:
        self.model, self._stages, self._rows = model, stages, LogitsCache(model)
        self._encode = functools.lru_cache(16)(self._encode_prompt)
        self._loops, self._lock = LRUCache[Any, GenerationLoop](8), threading.Lock()
        # This loads or compiles the kernel, which no slider should wait for.
        sample(self._rows.after(self._encode("a", False, "prompt"), ()), "")

    def explain(self, page: StepRequest) -> dict[str, Any]:
        self._check(page)
        texts = self.model.texts
        asked = texts.first_tokens(page.word) if page.word else []
        with self._loop_for(page) as loop:
            loop.sampler.go_to(list(page.tokens), page.masked)
            report = loop.sampler.explain(len(page.tokens), None)
        label = self._labels(page, page.tokens)
        written = [] if page.token is None else [page.token]
        avoided = page.masked.get(len(page.tokens), [])
        charts = charts_of(report, label, [*asked, *written, *avoided])
        data = report.to_dict(0, asked) if asked else {"tokens": []}
        for token in data["tokens"]:
            token["text"] = label(token["id"])
        return charts | {"answers": [tables.answer(data, token) for token in asked]}

    def step(self, page: StepRequest) -> dict[str, Any]:
        """The next token: the one chosen, or else the chain's draw.

        With phrases to avoid, several can become final at once. The others are in `more`.
        """
        self._check(page)
        if page.token is not None:
            return self._describe(page, page.tokens, page.token)
        with self._loop_for(page) as loop:
            loop.go_to(list(page.tokens), page.masked)
            tokens = tuple(_advance(loop))
            first, *more = (
                self._describe(page, tokens[:at], tokens[at]) | _backtracks(loop, at)
                for at in range(len(page.tokens), len(tokens))
            )
        return first | {"more": more}

    def repeat(self, page: PageState) -> Replay:
        """How `generate` comes closest to writing these tokens."""
        self._check_ids(page.tokens)
        exact, _ = self._repeat(page, len(page.tokens))
        if exact.departure is None or not page.phrases:
            return exact
        # The page looked past the text for phrases that start in it, and so must the program.
        longer, furthest = self._repeat(page, MAX_TOKENS)
        return exact if longer.departure is not None else Replay(furthest + 2, None)

    def _repeat(self, page: PageState, max_tokens: int) -> tuple[Replay, int]:
        """And the furthest position at which a token was drawn."""
        loop, positions = self._new_loop(page, max_tokens), [0]
        loop.on_draw = positions.append
        written: list[int] = []
        while (
            not loop.finish_reason
            and len(written) < len(page.tokens)
            and tuple(written) == page.tokens[: len(written)]
        ):
            written = _advance(loop)
        differing = (at for at, token in enumerate(page.tokens) if written[at : at + 1] != [token])
        return Replay(max_tokens, next(differing, None)), max(positions)

    def _describe(self, page: PageState, before: Ids, token: int) -> dict[str, Any]:
        logprob = float(logprobs(self._rows.after(self._prompt(page), before), "")[token])
        is_last = len(before) + 1 == self._room(page)
        is_end = token in self.model.end_tokens_for(page.chat)
        return {
            "id": token,
            "text": self._labels(page, before, whole=True)(token),
            "surprise": min(-logprob / math.log(2), 1e6),  # JSON has no infinity.
            "stop": "end" if is_end else "limit" if is_last else None,
        }

    def _room(self, page: PageState) -> int:
        return min(MAX_TOKENS, self.model.context_size - len(self._prompt(page)))

    def _check_ids(self, ids: Sequence[int]) -> None:
        if (largest := max(ids, default=0)) >= self.model.vocabulary:
            raise TextError(f"this model has no token {largest}: clear the text")

    def _check(self, page: StepRequest) -> None:
        masked = [token for ids in page.masked.values() for token in ids]
        self._check_ids([page.token or 0, *page.tokens, *masked])
        if len(page.tokens) >= (room := self._room(page)):
            raise TextError(f"the text after this prompt is limited to {room:,} tokens")

    def _prompt(self, page: PageState) -> Ids:
        return self._encode(page.prompt, page.chat, "prompt")

    def _encode_prompt(self, text: str, chat: bool, name: str) -> Ids:
        try:
            ids = self.model.encode(self.model.as_prompt(text, chat), name)
        except ValueError as error:
            raise TextError(str(error)) from None
        if len(ids) > MAX_PROMPT_TOKENS:
            raise TextError(
                f"the {name} has {len(ids):,} tokens, and the limit is {MAX_PROMPT_TOKENS:,}"
            )
        return tuple(ids)

    @contextlib.contextmanager
    def _loop_for(self, page: StepRequest) -> Iterator[GenerationLoop]:
        """It is one request's alone while in use, and is kept so that the next need not replay."""
        key = (page.chain, page.seed, page.prompt, page.negative, page.chat, page.avoid)
        with self._lock:
            loop = self._loops.pop(key, None)
        loop = loop or self._new_loop(page, MAX_TOKENS)
        if len(page.tokens) >= loop.request.room:
            raise TextError("the negative prompt and the text fill this model's context")
        try:
            yield loop
        except UnavoidablePhraseError as error:
            raise TextError(str(error)) from None
        except (RowError, NoTokenError) as error:
            if error.stage is None:
                raise
            raise StageError(error.cause, error.stage) from None
        with self._lock:
            self._loops[key] = loop

    def _new_loop(self, page: PageState, max_tokens: int) -> GenerationLoop:
        chain = PageChain(page.chain, self._stages, self.model).runnable()
        prompts = [self._prompt(page)]
        if plan_for(chain).needs_negative:
            prompts.append(self._encode(page.negative, page.chat, "negative prompt"))
        try:
            phrases = avoided_phrases(page.phrases)
        except ValueError as error:
            raise TextError(str(error)) from None

        def rows(tokens: list[int]) -> list[Array]:
            return [self._rows.after(prompt, tuple(tokens)) for prompt in prompts]

        request = GenerationRequest(
            self.model, list(map(list, prompts)), chain, page.seed, is_chat=page.chat
        )
        return GenerationLoop(replace(request, max_tokens=max_tokens, phrases=phrases), rows=rows)

    def _labels(self, page: PageState, tokens: Ids, whole: bool = False) -> Callable[[int], str]:
        """What each token adds to the text. A character of several tokens comes with the last."""
        before = [*self._prompt(page), *tokens[:-_CONTEXT]]
        pieces = Detokenizer(self.model.texts, before, skip_special=False)
        for token in (recent := tokens[-_CONTEXT:]):
            pieces.add(token)

        def label(token: int) -> str:
            pieces.rewind_to(len(recent))
            return pieces.add(token) + ("" if whole else pieces.unfinished)

        return label


def _advance(loop: GenerationLoop) -> list[int]:
    """Go on until some more tokens are final, and give them all, with any end token."""
    start = loop.count
    for _ in range(_MOST_DRAWS):
        loop.step()
        if loop.finish_reason or loop.request.phrases is None:
            return list(loop.sampler.tokens)
        if loop.count > start:
            return loop.tokens
    raise TextError(f"no way round the phrases to avoid was found in {_MOST_DRAWS} draws")


def _backtracks(loop: GenerationLoop, position: int) -> dict[str, Any]:
    masked = loop.sampler.masked.get(position, {})
    return {"masked": list(masked), "avoided": list(dict.fromkeys(masked.values()))}
