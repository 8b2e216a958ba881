"""Drawing and explaining at a point in a text."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cachetools import LRUCache

from logitsieve.chain import Stage
from logitsieve.core.arrays import Array
from logitsieve.core.plan import plan_for
from logitsieve.generation.decoder import Decoder
from logitsieve.generation.detokenizer import Detokenizer
from logitsieve.generation.model import Runner
from logitsieve.generation.task import Task
from logitsieve.playground.charts import charts_of
from logitsieve.playground.messages import MAX_PROMPT_TOKENS, MAX_TOKENS, Place, TextError
from logitsieve.playground.rows import Ids, LogitsCache
from logitsieve.sampling import logprobs, sample
from logitsieve.syntax import parse

_CONTEXT = 8  # Tokens before one, which its text can depend on.


class Writer:
    def __init__(self, model: Runner, stages: Sequence[type[Stage]] = ()) -> None:
        self.model, self._stages, self._rows = model, stages, LogitsCache(model)
        self.texts, self.vocabulary = model.texts, model.vocabulary
        self._encode = functools.lru_cache(16)(self._encode_prompt)
        self._decoders, self._lock = LRUCache[Any, Decoder](8), threading.Lock()
        # This loads or compiles the kernel, which no slider should wait for.
        sample(self._rows.after(self._encode("a", False, "prompt"), ()), "")

    def explain(self, place: Place) -> dict[str, Any]:
        self._check(place)
        with self._decoder_at(place) as decoder:
            report = decoder.explain(len(place.tokens), None)
        return charts_of(report, self._labels(place), place.token)

    def step(self, place: Place) -> dict[str, Any]:
        """The next token: the one chosen, or else the chain's draw."""
        room, token = self._check(place), place.token
        if token is None:
            with self._decoder_at(place) as decoder:
                token = decoder.draw()
        logprob = float(logprobs(self._rows.after(self._prompt(place), place.tokens), "")[token])
        return {
            "id": token,
            "text": self._labels(place, whole=True)(token),
            "surprise": min(-logprob / math.log(2), 1e6),  # JSON has no infinity.
            "stop": "end" if token in self.model.end_tokens else "limit" if room == 1 else None,
        }

    def _check(self, place: Place) -> int:
        """Give the number of tokens that there is still room for."""
        if (largest := max(0, place.token or 0, *place.tokens)) >= self.vocabulary:
            raise TextError(f"this model has no token {largest}: clear the text")
        most = min(MAX_TOKENS, self.model.context_size - len(self._prompt(place)))
        if len(place.tokens) >= most:
            raise TextError(f"the text after this prompt is limited to {most:,} tokens")
        return most - len(place.tokens)

    def _prompt(self, place: Place) -> Ids:
        return self._encode(place.prompt, place.chat, "prompt")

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
    def _decoder_at(self, place: Place) -> Iterator[Decoder]:
        """As if this chain had written the text so far. It is one request's alone while in use."""
        key = (place.chain, place.seed, place.prompt, place.negative, place.chat)
        with self._lock:
            decoder = self._decoders.pop(key, None)
        decoder = decoder or self._new_decoder(place)
        if len(place.tokens) >= decoder.task.room:
            raise TextError("the negative prompt and the text fill this model's context")
        decoder.go_to(list(place.tokens))
        yield decoder
        with self._lock:
            self._decoders[key] = decoder

    def _new_decoder(self, place: Place) -> Decoder:
        chain, prompts = self.texts.resolve(parse(place.chain, self._stages)), [self._prompt(place)]
        if plan_for(chain).needs_negative:
            prompts.append(self._encode(place.negative, place.chat, "negative prompt"))

        def rows(tokens: list[int]) -> list[Array]:
            return [self._rows.after(prompt, tuple(tokens)) for prompt in prompts]

        return Decoder(Task(self.model, list(map(list, prompts)), chain, place.seed), rows)

    def _labels(self, place: Place, whole: bool = False) -> Callable[[int], str]:
        """What each token adds to the text. A character of several tokens comes with the last."""
        before = [*self._prompt(place), *place.tokens[:-_CONTEXT]]
        pieces = Detokenizer(self.texts, before, skip_special=False)
        for token in (recent := place.tokens[-_CONTEXT:]):
            pieces.add(token)

        def label(token: int) -> str:
            pieces.rewind_to(len(recent))
            return pieces.add(token) + ("" if whole else pieces.unfinished)

        return label
