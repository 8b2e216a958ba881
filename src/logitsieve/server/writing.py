"""Writing an order's replies a step at a time, on the model's thread."""

import math
from collections.abc import Callable
from typing import NamedTuple

from logitsieve.generation.detokenizer import UNFINISHED
from logitsieve.generation.loop import FinishReason, Loop
from logitsieve.generation.model import Runner
from logitsieve.server.caches import CachePool
from logitsieve.server.orders import Order
from logitsieve.server.worker import Steps

_VERY_UNLIKELY = -9999.0  # OpenAI's stand-in, since JSON has no infinity.


class Token(NamedTuple):
    data: bytes
    logprob: float


class Scored(NamedTuple):
    token: Token
    offset: int
    alternatives: list[Token]


class Part(NamedTuple):
    """Some of a choice. Unless the reply is streamed, it is all of it."""

    choice: int
    text: str
    scored: list[Scored] | None
    finish_reason: FinishReason | None
    tokens: int
    cached_tokens: int


def write(order: Order, pool: CachePool, send: Callable[[Part], None]) -> Steps:
    for index, task in enumerate(order.tasks):
        with pool.lent(task.prompts[0]) as caches:
            loop = Loop(task, caches)
            while not loop.finish_reason and loop.reader.prefill_chunk():
                yield
            length = count = 0
            while True:
                if not loop.finish_reason:
                    loop.step()
                if loop.finish_reason or (order.body.stream and len(loop.text) > length):
                    scored = None if task.top is None else _scored(loop, count)
                    text, added = loop.text[length:], loop.count - count
                    cached = loop.reader.cached_tokens
                    send(Part(index, text, scored, loop.finish_reason, added, cached))
                    length, count = len(loop.text), loop.count
                if loop.finish_reason:
                    break
                yield
        if index + 1 < len(order.tasks):
            yield


def _scored(loop: Loop, first: int) -> list[Scored]:
    model, scored = loop.task.model, []
    for place in range(first, loop.count):
        draw = loop.decoder.draws[place]
        assert draw is not None
        best = zip(draw.top_tokens.tolist(), draw.top_logprobs.tolist(), strict=True)
        alternatives = [_token(model, token, logprob) for token, logprob in best if token >= 0]
        offset = loop.transcript.pieces.lengths[place]
        scored.append(Scored(_token(model, draw.token, draw.raw_logprob), offset, alternatives))
    return scored


def _token(model: Runner, token: int, logprob: float) -> Token:
    text = model.texts.text_of(token)
    is_whole = UNFINISHED not in text
    data = text.encode() if is_whole else model.grammar_tokenizer.decode_bytes([token])
    return Token(data, max(logprob, _VERY_UNLIKELY) if math.isfinite(logprob) else _VERY_UNLIKELY)
