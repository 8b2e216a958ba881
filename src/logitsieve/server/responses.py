"""The bodies of replies, whole or streamed."""

import time
import uuid
from collections.abc import Iterator
from typing import Any

from logitsieve.server.deltas import Delta, TokenLogprob, TokenLogprobs
from logitsieve.server.parsing import ParsedRequest
from logitsieve.server.requests import ChatBody, CompletionBody

Json = dict[str, Any]


class ResponseBuilder:
    def __init__(self, parsed: ParsedRequest) -> None:
        self._parsed, self._is_chat = parsed, isinstance(parsed.body, ChatBody)
        self._echoes = isinstance(parsed.body, CompletionBody) and bool(parsed.body.echo)
        options = parsed.body.stream_options
        self._has_usage = bool(options and options.include_usage)
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": parsed.requests[0].model.name,
        }
        if self._is_chat:
            self._head["object"] = "chat.completion" + ".chunk" * bool(parsed.body.stream)
        self._cached: dict[int, int] = {}
        """For each choice that has begun."""
        self._tokens = 0

    def whole(self, deltas: list[Delta]) -> Json:
        choices = []
        for delta in deltas:
            text = self._take(delta)
            message = {"role": "assistant", "content": text, "refusal": None}
            content: Json = {"message": message} if self._is_chat else {"text": text}
            choices.append(self._choice(delta, content, self._logprobs(delta), True))
        return self._head | {"choices": choices, "usage": self._usage()} | self._metadata()

    def chunks(self, delta: Delta) -> Iterator[Json]:
        is_first, head = delta.choice not in self._cached, self._head.copy()
        head |= {"usage": None} if self._has_usage else {}
        text, logprobs, choices = self._take(delta), self._logprobs(delta), []
        if not self._is_chat:
            choices.append(self._choice(delta, {"text": text}, logprobs, True))
        else:
            if is_first:
                opening = {"role": "assistant", "content": ""}
                choices.append(self._choice(delta, {"delta": opening}, None, False))
            if text or delta.scored:
                choices.append(self._choice(delta, {"delta": {"content": text}}, logprobs, False))
            if delta.finish_reason:
                choices.append(self._choice(delta, {"delta": {}}, None, True))
        for choice in choices:
            is_an_edge = (is_first and choice is choices[0]) or choice["finish_reason"]
            yield head | {"choices": [choice]} | (self._metadata() if is_an_edge else {})

    def last_chunks(self) -> Iterator[Json]:
        if self._has_usage:
            yield self._head | {"choices": [], "usage": self._usage()} | self._metadata()

    def _take(self, delta: Delta) -> str:
        echoes = self._echoes and delta.choice not in self._cached
        self._cached[delta.choice] = delta.cached_tokens
        self._tokens += delta.tokens
        return self._parsed.prompt_texts[delta.choice] * echoes + delta.text

    def _metadata(self) -> Json:
        return {"logitsieve": self._parsed.metadata}

    def _choice(self, delta: Delta, content: Json, logprobs: Json | None, may_end: bool) -> Json:
        reason = delta.finish_reason if may_end else None
        return {"index": delta.choice, **content, "logprobs": logprobs, "finish_reason": reason}

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = [index for index, request in enumerate(self._parsed.requests) if request.lane == 0]
        prompt = sum(len(self._parsed.requests[index].prompts[0]) for index in firsts)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._tokens,
            "total_tokens": prompt + self._tokens,
            "prompt_tokens_details": {"cached_tokens": sum(map(self._cached.__getitem__, firsts))},
        }

    def _logprobs(self, delta: Delta) -> Json | None:
        if delta.scored is None:
            return None
        if self._is_chat:
            return {"content": list(map(_chat_entry, delta.scored)), "refusal": None}
        start = len(self._parsed.prompt_texts[delta.choice])
        return {
            "tokens": [_text(one.token) for one in delta.scored],
            "token_logprobs": [one.token.logprob for one in delta.scored],
            "top_logprobs": [
                {_text(token): token.logprob for token in [*one.alternatives, one.token]}
                for one in delta.scored
            ],
            "text_offset": [start + one.offset for one in delta.scored],
        }


def _text(token: TokenLogprob) -> str:
    return token.data.decode(errors="backslashreplace")


def _entry(token: TokenLogprob) -> Json:
    return {"token": _text(token), "logprob": token.logprob, "bytes": list(token.data)}


def _chat_entry(scored: TokenLogprobs) -> Json:
    return _entry(scored.token) | {"top_logprobs": list(map(_entry, scored.alternatives))}
