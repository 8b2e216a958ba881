"""Asks for completions within the budget, and holds what is known of the server so far."""

import itertools
import json
import math
from typing import Any, Literal

from logitsieve.probing.apis import MALFORMED, Fields, api_at, merged
from logitsieve.probing.client import Client, ServerError, StatusError
from logitsieve.probing.completion import TIE, Completion

_NO_NOISE = 0.003  # So little seldom splits two greedy texts.
_END_TOKENS = 2  # Some servers count an end token or a marker on top of the limit.


class OutOfBudgetError(Exception):
    pass


class Session:
    def __init__(self, client: Client, budget: int) -> None:
        self.client, self.api, self.budget = client, api_at(client.url), budget
        self.tokens = self.prompt_tokens = self.requests = 0
        self.model: str | None = None
        self.context: Fields = {}
        """The user's fields that have nothing to do with sampling."""
        self.length_field = self.api.length_field
        self.sends_seeds = False
        self.alternatives = 0
        self.logprobs_fault: str | None = "the log-probabilities were not checked"
        """Why they cannot be relied on, or None if they are the model's own."""
        self.distances: list[float] = []
        """How much the log-probabilities differed, at each step that two requests shared."""
        self.thinks = False
        self.thinking_switch: Fields = {}
        self.thinking_tokens: int | None = None
        self.skips_reasoning = False
        """Whether only answers are measured, because the reasoning is hidden or never varies."""
        self.cache_ignores: Literal["nothing", "the seed", "every field"] = "nothing"
        """What a cache of whole replies leaves out of its key."""
        self._overrun, self._seeds = 0, itertools.count(1)
        self._sent: set[tuple[str, int, str]] = set()

    @property
    def left(self) -> int:
        return self.budget - self.tokens - self._overrun

    @property
    def has_logprobs(self) -> bool:
        return self.logprobs_fault is None

    @property
    def noise(self) -> float:
        return math.hypot(*self.distances) / math.sqrt(len(self.distances) or 1)

    @property
    def is_quiet(self) -> bool:
        return self.has_logprobs and self.noise < _NO_NOISE

    @property
    def near_tie(self) -> float:
        """Tokens this close may swap places in another request."""
        return TIE + 3 * self.noise

    def new_seed(self) -> int:
        return next(self._seeds)

    def ask(
        self,
        prompt: str,
        length: int,
        fields: Fields | None = None,
        *,
        seed: int | None = None,
        body: Fields | None = None,
        uncached: bool = False,
    ) -> Completion:
        """Get a completion with these sampling fields, or with `body`, which is sent as it is.

        A cache of whole replies must not answer, so a request that was sent before asks for one
        more token. With `uncached`, so does any that repeats a prompt and a length.
        """
        if self.skips_reasoning:
            length += self.thinking_tokens or 0
        body = self._body(fields or {}, body)
        # What a cache might take for the same request.
        unseeded = json.dumps(body, sort_keys=True)
        seed = seed or self.new_seed()
        keys = {"nothing": f"{seed} {unseeded}", "the seed": unseeded, "every field": ""}
        key = "" if uncached else keys[self.cache_ignores]
        while (prompt, length, key) in self._sent:
            length += 1
        reply = self._complete(self._whole(body, prompt, length, seed), prompt, length)
        self._sent |= {(prompt, length, key) for key in keys.values()}
        return reply.without_reasoning() if self.skips_reasoning else reply

    def _body(self, fields: Fields, body: Fields | None) -> Fields:
        if body is not None:
            return body
        return merged(self.context, self.thinking_switch, self.api.as_body(fields))

    def _whole(self, body: Fields, prompt: str, length: int, seed: int | None = None) -> Fields:
        ours: Fields = {self.length_field: length}
        if self.sends_seeds and seed is not None:
            ours["seed"] = seed
        body = merged(body, self.api.as_body(ours))
        if self.alternatives:
            body |= {"logprobs": True, "top_logprobs": self.alternatives}
        body |= {"messages": [{"role": "user", "content": prompt}], "stream": False}
        return body if self.model is None else {"model": self.model} | body

    def _complete(self, body: Fields, prompt: str, length: int) -> Completion:
        if length > self.left:
            raise OutOfBudgetError
        self.requests += 1
        self.tokens += length  # If the reply is lost, the server may still have generated it.
        try:
            data = self.client.send(self.api.chat_route, body)
        except StatusError:
            self.tokens -= length
            raise
        reply, prompt_tokens = self._read(data, prompt, length)
        self.tokens += reply.tokens - length
        self.prompt_tokens += prompt_tokens
        if reply.tokens > length + _END_TOKENS:
            raise ServerError(
                f"the server generated {reply.tokens:,} tokens when {self.length_field} was "
                f"{length}, so the probe could not keep to its budget"
            )
        self._overrun = max(self._overrun, reply.tokens - length)
        return reply

    def _read(self, data: Any, prompt: str, length: int) -> tuple[Completion, int]:
        try:
            return self.api.read(data, prompt, length)
        except MALFORMED:
            text = self.client.quote(json.dumps(data, ensure_ascii=False))
            raise ServerError(f"the reply is not a chat completion: {text}") from None

    def send(self, fields: Fields) -> None:
        """Send the fields in the cheapest request there is, so that a refusal is raised."""
        body = self._body(fields, None)
        self._complete(self._whole(body, f"Hi {self.requests}", 1), "", 1)

    def accepted(self, fields: Fields) -> Fields:
        """Those of the fields that the server does not answer with an error."""
        try:
            self.send(fields)
        except StatusError as error:
            if not (error.is_refusal or error.status == 500):
                raise
            if len(fields) == 1:
                return {}
            return merged(*(self.accepted({name: fields[name]}) for name in fields))
        return fields
