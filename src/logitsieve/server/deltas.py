"""Generating a request's choices a step at a time, on the model's thread."""

import math
from collections.abc import Callable
from typing import NamedTuple

from logitsieve.generation.cache_pool import CachePool
from logitsieve.generation.detokenizer import UNFINISHED
from logitsieve.generation.loop import FinishReason, GenerationLoop
from logitsieve.generation.model import LoadedModel
from logitsieve.server.parsing import ParsedRequest
from logitsieve.server.scheduler import Steps

_VERY_UNLIKELY = -9999.0  # OpenAI's stand-in, since JSON has no infinity.


class TokenLogprob(NamedTuple):
    data: bytes
    logprob: float


class TokenLogprobs(NamedTuple):
    token: TokenLogprob
    offset: int
    alternatives: list[TokenLogprob]


class Delta(NamedTuple):
    """Some of a choice. Unless the reply is streamed, it is all of it."""

    choice: int
    text: str
    scored: list[TokenLogprobs] | None
    finish_reason: FinishReason | None
    tokens: int
    cached_tokens: int


def generate_deltas(parsed: ParsedRequest, pool: CachePool, send: Callable[[Delta], None]) -> Steps:
    for index, request in enumerate(parsed.requests):
        with pool.lent(request.prompts[0]) as caches:
            loop = GenerationLoop(request, caches)
            while not loop.finish_reason and loop.runner.prefill_chunk():
                yield
            length = count = 0
            while True:
                if not loop.finish_reason:
                    loop.step()
                if loop.finish_reason or (parsed.body.stream and len(loop.text) > length):
                    scored = None if request.top is None else _scored(loop, count)
                    text, added = loop.text[length:], loop.count - count
                    cached = loop.runner.cached_tokens
                    send(Delta(index, text, scored, loop.finish_reason, added, cached))
                    length, count = len(loop.text), loop.count
                if loop.finish_reason:
                    break
                yield
        if index + 1 < len(parsed.requests):
            yield


def _scored(loop: GenerationLoop, first: int) -> list[TokenLogprobs]:
    model, scored = loop.request.model, []
    for position in range(first, loop.count):
        draw = loop.sampler.draws[position]
        assert draw is not None
        best = zip(draw.top_tokens.tolist(), draw.top_logprobs.tolist(), strict=True)
        alternatives = [_token(model, token, logprob) for token, logprob in best if token >= 0]
        offset = loop.output.detokenizer.lengths[position]
        scored.append(
            TokenLogprobs(_token(model, draw.token, draw.raw_logprob), offset, alternatives)
        )
    return scored


def _token(model: LoadedModel, token: int, logprob: float) -> TokenLogprob:
    text = model.texts.text_of(token)
    is_whole = UNFINISHED not in text
    data = text.encode() if is_whole else model.grammar_tokenizer.decode_bytes([token])
    return TokenLogprob(
        data, max(logprob, _VERY_UNLIKELY) if math.isfinite(logprob) else _VERY_UNLIKELY
    )
