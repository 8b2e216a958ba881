"""Drawing and explaining at a point in a text."""

import contextlib
import functools
import math
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from cachetools import LRUCache

from logitsieve.chain import Stage
from logitsieve.core.arrays import Array
from logitsieve.core.plan import plan_for
from logitsieve.explaining import tables
from logitsieve.generation.detokenizer import Detokenizer
from logitsieve.generation.loop import DeadEndError, Loop
from logitsieve.generation.model import Runner
from logitsieve.generation.phrases import avoided_phrases
from logitsieve.generation.task import Task
from logitsieve.playground.chains import PageChain
from logitsieve.playground.charts import charts_of
from logitsieve.playground.messages import (
    MAX_PROMPT_TOKENS,
    MAX_TOKENS,
    Place,
    Setup,
    StageError,
    TextError,
)
from logitsieve.playground.rows import Ids, LogitsCache
from logitsieve.sampling import logprobs, sample

_CONTEXT = 8  # Tokens before one, which its text can depend on.
_MOST_DRAWS = 400
"""In one request, which nobody can stop, while it looks for a way round the phrases."""


class Repeat(NamedTuple):
    max_tokens: int
    departure: int | None
    """The first of the page's tokens that it would not write."""


class Writer:
    def __init__(self, model: Runner, stages: Sequence[type[Stage]] = ()) -> None:
        self.model, self._stages, self._rows = model, stages, LogitsCache(model)
        self._encode = functools.lru_cache(16)(self._encode_prompt)
        self._loops, self._lock = LRUCache[Any, Loop](8), threading.Lock()
        # This loads or compiles the kernel, which no slider should wait for.
        sample(self._rows.after(self._encode("a", False, "prompt"), ()), "")

    def explain(self, place: Place) -> dict[str, Any]:
        self._check(place)
        texts = self.model.texts
        asked = texts.first_tokens(place.word) if place.word else []
        with self._loop_for(place) as loop:
            loop.decoder.go_to(list(place.tokens), place.masked)
            report = loop.decoder.explain(len(place.tokens), None)
        label = self._labels(place, place.tokens)
        written = [] if place.token is None else [place.token]
        avoided = place.masked.get(len(place.tokens), [])
        charts = charts_of(report, label, [*asked, *written, *avoided])
        data = report.to_dict(0, asked) if asked else {"tokens": []}
        for token in data["tokens"]:
            token["text"] = label(token["id"])
        return charts | {"answers": [tables.answer(data, token) for token in asked]}

    def step(self, place: Place) -> dict[str, Any]:
        """The next token: the one chosen, or else the chain's draw.

        With phrases to avoid, several can become final at once. The others are in `more`.
        """
        self._check(place)
        if place.token is not None:
            return self._describe(place, place.tokens, place.token)
        with self._loop_for(place) as loop:
            loop.go_to(list(place.tokens), place.masked)
            tokens = tuple(_advance(loop))
            first, *more = (
                self._describe(place, tokens[:at], tokens[at]) | _detours(loop, at)
                for at in range(len(place.tokens), len(tokens))
            )
        return first | {"more": more}

    def repeat(self, setup: Setup) -> Repeat:
        """How `generate` comes closest to writing these tokens."""
        self._check_ids(setup.tokens)
        exact, _ = self._repeat(setup, len(setup.tokens))
        if exact.departure is None or not setup.phrases:
            return exact
        # The page looked past the text for phrases that start in it, and so must the program.
        longer, furthest = self._repeat(setup, MAX_TOKENS)
        return exact if longer.departure is not None else Repeat(furthest + 2, None)

    def _repeat(self, setup: Setup, max_tokens: int) -> tuple[Repeat, int]:
        """And the furthest place at which a token was drawn."""
        loop, places = self._new_loop(setup, max_tokens), [0]
        loop.on_draw = places.append
        written: list[int] = []
        while (
            not loop.finish_reason
            and len(written) < len(setup.tokens)
            and tuple(written) == setup.tokens[: len(written)]
        ):
            written = _advance(loop)
        differing = (at for at, token in enumerate(setup.tokens) if written[at : at + 1] != [token])
        return Repeat(max_tokens, next(differing, None)), max(places)

    def _describe(self, setup: Setup, before: Ids, token: int) -> dict[str, Any]:
        logprob = float(logprobs(self._rows.after(self._prompt(setup), before), "")[token])
        is_last = len(before) + 1 == self._room(setup)
        is_end = token in self.model.end_tokens_for(setup.chat)
        return {
            "id": token,
            "text": self._labels(setup, before, whole=True)(token),
            "surprise": min(-logprob / math.log(2), 1e6),  # JSON has no infinity.
            "stop": "end" if is_end else "limit" if is_last else None,
        }

    def _room(self, setup: Setup) -> int:
        return min(MAX_TOKENS, self.model.context_size - len(self._prompt(setup)))

    def _check_ids(self, ids: Sequence[int]) -> None:
        if (largest := max(ids, default=0)) >= self.model.vocabulary:
            raise TextError(f"this model has no token {largest}: clear the text")

    def _check(self, place: Place) -> None:
        masked = [token for ids in place.masked.values() for token in ids]
        self._check_ids([place.token or 0, *place.tokens, *masked])
        if len(place.tokens) >= (room := self._room(place)):
            raise TextError(f"the text after this prompt is limited to {room:,} tokens")

    def _prompt(self, setup: Setup) -> Ids:
        return self._encode(setup.prompt, setup.chat, "prompt")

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
    def _loop_for(self, place: Place) -> Iterator[Loop]:
        """It is one request's alone while in use, and is kept so that the next need not replay."""
        key = (place.chain, place.seed, place.prompt, place.negative, place.chat, place.avoid)
        with self._lock:
            loop = self._loops.pop(key, None)
        loop = loop or self._new_loop(place, MAX_TOKENS)
        if len(place.tokens) >= loop.task.room:
            raise TextError("the negative prompt and the text fill this model's context")
        try:
            yield loop
        except DeadEndError as error:
            raise TextError(str(error)) from None
        except ValueError as error:
            # The page has neither rows nor a count of tokens.
            cause = re.sub(r"^(row 0:?|after \d+ tokens,) ", "", str(error))
            if found := re.search(r"stage (\d+),", cause):
                raise StageError(cause, int(found[1]) - 1) from None
            raise
        with self._lock:
            self._loops[key] = loop

    def _new_loop(self, setup: Setup, max_tokens: int) -> Loop:
        chain = PageChain(setup.chain, self._stages, self.model).runnable()
        prompts = [self._prompt(setup)]
        if plan_for(chain).needs_negative:
            prompts.append(self._encode(setup.negative, setup.chat, "negative prompt"))
        try:
            phrases = avoided_phrases(setup.phrases)
        except ValueError as error:
            raise TextError(str(error)) from None

        def rows(tokens: list[int]) -> list[Array]:
            return [self._rows.after(prompt, tuple(tokens)) for prompt in prompts]

        task = Task(self.model, list(map(list, prompts)), chain, setup.seed, is_chat=setup.chat)
        return Loop(replace(task, max_tokens=max_tokens, phrases=phrases), rows=rows)

    def _labels(self, setup: Setup, tokens: Ids, whole: bool = False) -> Callable[[int], str]:
        """What each token adds to the text. A character of several tokens comes with the last."""
        before = [*self._prompt(setup), *tokens[:-_CONTEXT]]
        pieces = Detokenizer(self.model.texts, before, skip_special=False)
        for token in (recent := tokens[-_CONTEXT:]):
            pieces.add(token)

        def label(token: int) -> str:
            pieces.rewind_to(len(recent))
            return pieces.add(token) + ("" if whole else pieces.unfinished)

        return label


def _advance(loop: Loop) -> list[int]:
    """Go on until some more tokens are final, and give them all, with any end token."""
    start = loop.count
    for _ in range(_MOST_DRAWS):
        loop.step()
        if loop.finish_reason or loop.task.phrases is None:
            return list(loop.decoder.tokens)
        if loop.count > start:
            return loop.tokens
    raise TextError(f"no way round the phrases to avoid was found in {_MOST_DRAWS} draws")


def _detours(loop: Loop, place: int) -> dict[str, Any]:
    masked = loop.decoder.masked.get(place, {})
    return {"masked": list(masked), "avoided": list(dict.fromkeys(masked.values()))}
