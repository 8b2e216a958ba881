"""The bodies of replies, whole or streamed."""

import json
import time
import uuid
from collections.abc import Iterator
from typing import Any

from logitsieve.server.deltas import Delta, TokenLogprob, TokenLogprobs
from logitsieve.server.parsing import ParsedRequest
from logitsieve.server.requests import ChatBody

Json = dict[str, Any]


class ResponseBuilder:
    def __init__(self, parsed: ParsedRequest) -> None:
        self._parsed, self._is_chat = parsed, isinstance(parsed.body, ChatBody)
        self._has_reasoning = getattr(parsed.body, "include_reasoning", None) is not False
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
        self._latest: dict[int, Delta] = {}
        """For each choice that has begun."""

    def whole(self, deltas: list[Delta]) -> Json:
        choices = []
        for delta in deltas:
            text = self._take(delta)
            calls = list(map(_call, delta.tool_calls.values()))
            message: Json = {"role": "assistant", "content": text, "refusal": None}
            message |= self._reasoning(delta)
            message |= {"content": text or None, "tool_calls": calls} if calls else {}
            content: Json = {"message": message} if self._is_chat else {"text": text}
            choices.append(self._choice(delta, content, self._logprobs(delta), True))
        return self._head | {"choices": choices, "usage": self._usage()} | self._metadata()

    def chunks(self, delta: Delta) -> Iterator[Json]:
        is_first, head = delta.choice not in self._latest, self._head.copy()
        head |= {"usage": None} if self._has_usage else {}
        text, logprobs, choices = self._take(delta), self._logprobs(delta), []
        if not self._is_chat:
            choices.append(self._choice(delta, {"text": text}, logprobs, True))
        else:
            if is_first:
                opening = {"role": "assistant", "content": ""}
                choices.append(self._choice(delta, {"delta": opening}, None, False))
            if reasoning := self._reasoning(delta):
                choices.append(self._choice(delta, {"delta": reasoning}, None, False))
            if text or delta.scored:
                choices.append(self._choice(delta, {"delta": {"content": text}}, logprobs, False))
            for index, call in delta.tool_calls.items():
                calls = {"tool_calls": [{"index": index} | _call(call)]}
                choices.append(self._choice(delta, {"delta": calls}, None, False))
            if delta.finish_reason:
                choices.append(self._choice(delta, {"delta": {}}, None, True))
        for choice in choices:
            is_an_edge = (is_first and choice is choices[0]) or choice["finish_reason"]
            yield head | {"choices": [choice]} | (self._metadata() if is_an_edge else {})

    def last_chunks(self) -> Iterator[Json]:
        if self._has_usage:
            yield self._head | {"choices": [], "usage": self._usage()} | self._metadata()

    def _take(self, delta: Delta) -> str:
        echoes = self._parsed.echoes and delta.choice not in self._latest
        self._latest[delta.choice] = delta
        return self._parsed.prompt_texts[delta.choice] * echoes + delta.text

    def _reasoning(self, delta: Delta) -> Json:
        return (
            {"reasoning_content": delta.reasoning}
            if delta.reasoning and self._has_reasoning
            else {}
        )

    def _metadata(self) -> Json:
        return {"logitsieve": self._parsed.metadata}

    def _choice(self, delta: Delta, content: Json, logprobs: Json | None, may_end: bool) -> Json:
        reason = delta.finish_reason if may_end else None
        return {"index": delta.choice, **content, "logprobs": logprobs, "finish_reason": reason}

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = [index for index, request in enumerate(self._parsed.requests) if request.lane == 0]
        prompt = sum(len(self._parsed.requests[index].prompts[0]) for index in firsts)
        written = sum(delta.tokens for delta in self._latest.values())
        reasoning = sum(delta.reasoning_tokens for delta in self._latest.values())
        cached = sum(self._latest[index].cached_tokens for index in firsts)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }

    def _logprobs(self, delta: Delta) -> Json | None:
        if delta.scored is None:
            return None
        if self._is_chat:
            return {"content": list(map(_chat_entry, delta.scored)), "refusal": None}
        return {
            "tokens": [_text(one.token) for one in delta.scored],
            "token_logprobs": [one.token.logprob for one in delta.scored],
            "top_logprobs": list(map(_by_text, delta.scored)),
            "text_offset": [one.offset for one in delta.scored],
        }


def _call(call: Json) -> Json:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _by_text(scored: TokenLogprobs) -> Json | None:
    """Where two tokens have one text, the likelier stays."""
    found: Json = {}
    for token in [*scored.alternatives, scored.token]:
        found.setdefault(_text(token), token.logprob)
    return None if scored.token.logprob is None else found


def _text(token: TokenLogprob) -> str:
    return token.data.decode(errors="backslashreplace")


def _entry(token: TokenLogprob) -> Json:
    return {"token": _text(token), "logprob": token.logprob, "bytes": list(token.data)}


def _chat_entry(scored: TokenLogprobs) -> Json:
    return _entry(scored.token) | {"top_logprobs": list(map(_entry, scored.alternatives))}
