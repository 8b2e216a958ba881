"""The bodies of replies, whole or streamed."""

import time
import uuid
from collections.abc import Iterator
from typing import Any

from logitsieve.server.orders import Order
from logitsieve.server.requests import ChatBody, CompletionBody
from logitsieve.server.writing import Part, Scored, Token

Json = dict[str, Any]


class Response:
    def __init__(self, order: Order) -> None:
        self._order, self._is_chat = order, isinstance(order.body, ChatBody)
        self._echoes = isinstance(order.body, CompletionBody) and bool(order.body.echo)
        options = order.body.stream_options
        self._has_usage = bool(options and options.include_usage)
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": order.tasks[0].model.name,
        }
        if self._is_chat:
            self._head["object"] = "chat.completion" + ".chunk" * bool(order.body.stream)
        self._cached: dict[int, int] = {}
        """For each choice that has begun."""
        self._tokens = 0

    def whole(self, parts: list[Part]) -> Json:
        choices = []
        for part in parts:
            text = self._take(part)
            message = {"role": "assistant", "content": text, "refusal": None}
            content: Json = {"message": message} if self._is_chat else {"text": text}
            choices.append(self._choice(part, content, self._logprobs(part), True))
        return self._head | {"choices": choices, "usage": self._usage()} | self._account()

    def chunks(self, part: Part) -> Iterator[Json]:
        is_first, head = part.choice not in self._cached, self._head.copy()
        head |= {"usage": None} if self._has_usage else {}
        text, logprobs, choices = self._take(part), self._logprobs(part), []
        if not self._is_chat:
            choices.append(self._choice(part, {"text": text}, logprobs, True))
        else:
            if is_first:
                opening = {"role": "assistant", "content": ""}
                choices.append(self._choice(part, {"delta": opening}, None, False))
            if text or part.scored:
                choices.append(self._choice(part, {"delta": {"content": text}}, logprobs, False))
            if part.finish_reason:
                choices.append(self._choice(part, {"delta": {}}, None, True))
        for choice in choices:
            is_an_edge = (is_first and choice is choices[0]) or choice["finish_reason"]
            yield head | {"choices": [choice]} | (self._account() if is_an_edge else {})

    def last_chunks(self) -> Iterator[Json]:
        if self._has_usage:
            yield self._head | {"choices": [], "usage": self._usage()} | self._account()

    def _take(self, part: Part) -> str:
        echoes = self._echoes and part.choice not in self._cached
        self._cached[part.choice] = part.cached_tokens
        self._tokens += part.tokens
        return self._order.prompt_texts[part.choice] * echoes + part.text

    def _account(self) -> Json:
        return {"logitsieve": self._order.account}

    def _choice(self, part: Part, content: Json, logprobs: Json | None, may_end: bool) -> Json:
        reason = part.finish_reason if may_end else None
        return {"index": part.choice, **content, "logprobs": logprobs, "finish_reason": reason}

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = [index for index, task in enumerate(self._order.tasks) if task.lane == 0]
        prompt = sum(len(self._order.tasks[index].prompts[0]) for index in firsts)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._tokens,
            "total_tokens": prompt + self._tokens,
            "prompt_tokens_details": {"cached_tokens": sum(map(self._cached.__getitem__, firsts))},
        }

    def _logprobs(self, part: Part) -> Json | None:
        if part.scored is None:
            return None
        if self._is_chat:
            return {"content": list(map(_chat_entry, part.scored)), "refusal": None}
        start = len(self._order.prompt_texts[part.choice])
        return {
            "tokens": [_text(one.token) for one in part.scored],
            "token_logprobs": [one.token.logprob for one in part.scored],
            "top_logprobs": [
                {_text(token): token.logprob for token in [*one.alternatives, one.token]}
                for one in part.scored
            ],
            "text_offset": [start + one.offset for one in part.scored],
        }


def _text(token: Token) -> str:
    return token.data.decode(errors="backslashreplace")


def _entry(token: Token) -> Json:
    return {"token": _text(token), "logprob": token.logprob, "bytes": list(token.data)}


def _chat_entry(scored: Scored) -> Json:
    return _entry(scored.token) | {"top_logprobs": list(map(_entry, scored.alternatives))}
