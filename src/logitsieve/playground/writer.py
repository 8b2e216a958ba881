"""Drawing and explaining at a point in a text."""

import functools
import itertools
import math
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from cachetools import LRUCache

from logitsieve.along.walk import Walk
from logitsieve.chain import Chain, Stage
from logitsieve.core.arguments import State
from logitsieve.core.plan import plan_for
from logitsieve.core.request import Request
from logitsieve.core.tokenizer import TokenTexts
from logitsieve.explaining import explain
from logitsieve.generation import Model
from logitsieve.playground.charts import charts_of
from logitsieve.playground.messages import MAX_PROMPT_TOKENS, MAX_TOKENS, Place, TextError
from logitsieve.playground.rows import Ids, LogitsCache
from logitsieve.sampling import logprobs, sample
from logitsieve.syntax import parse

_CONTEXT = 8  # Tokens before one, which its text can depend on.
_UNFINISHED = "\ufffd"


class Writer:
    def __init__(self, model: Model, stages: Sequence[type[Stage]] = ()) -> None:
        self.model, self._stages, self._rows = model, stages, LogitsCache(model)
        self.texts = TokenTexts(model.tokenizer)
        self._encode = functools.lru_cache(16)(self._encode_prompt)
        self._replays, self._lock = LRUCache[Any, tuple[Ids, list[State]]](8), threading.Lock()
        first = self._rows.after(self._encode("a", False, "prompt"), ())
        self.vocabulary = len(first)
        sample(first, "")  # This loads or compiles the kernel, which no slider should wait for.

    def explain(self, place: Place) -> dict[str, Any]:
        self._check(place)
        report = explain(**self._arguments(place))
        return charts_of(report, self._labels(place), place.token)

    def step(self, place: Place) -> dict[str, Any]:
        """The next token: the one chosen, or else the chain's draw."""
        room, token = self._check(place), place.token
        if token is None:
            token = sample(**self._arguments(place))
        logprob = float(logprobs(self._rows.after(self._prompt(place), place.tokens), "")[token])
        return {
            "id": token,
            "text": self._labels(place)(token).rstrip(_UNFINISHED),
            "surprise": min(-logprob / math.log(2), 1e6),  # JSON has no infinity.
            "stop": "end" if self.model.is_end(token) else "limit" if room == 1 else None,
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
            ids = self.model.encode(text, chat, name)
        except ValueError as error:
            raise TextError(str(error)) from None
        if len(ids) > MAX_PROMPT_TOKENS:
            raise TextError(
                f"the {name} has {len(ids):,} tokens, and the limit is {MAX_PROMPT_TOKENS:,}"
            )
        return tuple(ids)

    def _logits(self, place: Place, chain: Chain, tokens: Ids) -> dict[str, Any]:
        given = {"logits": self._rows.after(self._prompt(place), tokens)}
        if plan_for(chain).needs_negative:
            negative = self._encode(place.negative, place.chat, "negative prompt")
            if len(negative) + len(place.tokens) >= self.model.context_size:
                raise TextError("the negative prompt and the text fill this model's context")
            given["negative"] = self._rows.after(negative, tokens)
        return given

    def _arguments(self, place: Place) -> dict[str, Any]:
        """Those of `sample`, for the draw at this place."""
        chain = self.texts.resolve(parse(place.chain, self._stages))
        return {
            "chain": chain,
            "seed": place.seed,
            "prompt": self._prompt(place),
            "generated": place.tokens,
            "state": self._state(place, chain) if plan_for(chain).feedback else None,
            **self._logits(place, chain, place.tokens),
        }

    def _state(self, place: Place, chain: Chain) -> State:
        """As if this chain had written the text so far."""
        key = (place.chain, place.seed, place.prompt, place.negative, place.chat)
        with self._lock:
            tokens, states = self._replays.get(key, ((), [plan_for(chain).start_state]))
        shared = sum(itertools.takewhile(bool, map(operator.eq, tokens, place.tokens)))
        states = states[: shared + 1]
        if shared < len(place.tokens):
            prompt = np.array(self._prompt(place))
            start = Request(None, chain, seed=place.seed, prompt=prompt, state=states[-1])
            walk = Walk.along(start, np.array(place.tokens))
            for position in range(shared, len(place.tokens)):
                rows = self._logits(place, chain, place.tokens[:position])
                walk.advance(walk.at(position, **rows), place.tokens[position])
                states.append(walk.state)
            with self._lock:
                self._replays[key] = place.tokens, states
        return states[-1]

    def _labels(self, place: Place) -> Callable[[int], str]:
        """What each token adds to the text. A character of several tokens comes with the last."""
        decode, size = self.model.tokenizer.decode, self.texts.size
        before = [n for n in [*self._prompt(place), *place.tokens][-_CONTEXT:] if n < size]
        old = decode(before).rstrip(_UNFINISHED)

        def label(token: int) -> str:
            if token >= size:
                return ""
            new = decode([*before, token])
            return str(new[len(old) :]) if new.startswith(old) else self.texts.text_of(token)

        return label
