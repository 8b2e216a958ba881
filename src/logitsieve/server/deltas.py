"""Generating a request's choices a step at a time, on the model's thread."""

import math
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

import numpy as np

from logitsieve.core.arrays import to_numpy
from logitsieve.generation.cache_pool import CachePool
from logitsieve.generation.detokenizer import UNFINISHED, Detokenizer
from logitsieve.generation.loop import FinishReason, GenerationLoop
from logitsieve.generation.model import LoadedModel
from logitsieve.generation.response_splitter import ToolCall
from logitsieve.sampling import logprobs
from logitsieve.server.parsing import ParsedRequest
from logitsieve.server.scheduler import Steps

_VERY_UNLIKELY = -9999.0  # OpenAI's stand-in, since JSON has no infinity.
_SCORED_AT_ONCE = 64


class TokenLogprob(NamedTuple):
    data: bytes
    logprob: float | None
    """None for the first token of a prompt, which nothing predicts."""


class TokenLogprobs(NamedTuple):
    token: TokenLogprob
    offset: int
    """Counted from the start of the prompt's text."""
    alternatives: list[TokenLogprob]


class Delta(NamedTuple):
    """Some of a choice. Unless the reply is streamed, it is all of it."""

    choice: int
    text: str
    reasoning: str
    tool_calls: dict[int, ToolCall]
    """By their index in the choice."""
    scored: list[TokenLogprobs] | None
    finish_reason: FinishReason | None
    tokens: int
    reasoning_tokens: int
    """These two count all of the choice so far."""
    cached_tokens: int


def generate_deltas(parsed: ParsedRequest, pool: CachePool, send: Callable[[Delta], None]) -> Steps:
    for index, request in enumerate(parsed.requests):
        with pool.lent(request.prompts[0]) as caches:
            loop, scored = GenerationLoop(request, caches), list[TokenLogprobs]()
            if parsed.echoes and request.top is not None:
                scored = yield from _scored_prompt(loop, parsed.prompt_texts[index])
            while not loop.finish_reason and loop.runner.prefill_chunk():
                yield
            sent, count = (0, 0, 0), 0
            while True:
                if not loop.finish_reason:
                    loop.step()
                sizes = len(loop.text), len(loop.reasoning), len(loop.tool_calls)
                if loop.finish_reason or (parsed.body.stream and sizes != sent):
                    if request.top is not None:
                        scored += _scored(loop, count, parsed, len(parsed.prompt_texts[index]))
                    send(
                        Delta(
                            index,
                            loop.text[sent[0] :],
                            loop.reasoning[sent[1] :],
                            dict(enumerate(loop.tool_calls[sent[2] :], sent[2])),
                            None if request.top is None else scored,
                            loop.finish_reason,
                            loop.count,
                            loop.reasoning_tokens,
                            loop.runner.cached_tokens,
                        )
                    )
                    sent, count, scored = sizes, loop.count, []
                if loop.finish_reason:
                    break
                yield
        if index + 1 < len(parsed.requests):
            yield


def _scored(
    loop: GenerationLoop, first: int, parsed: ParsedRequest, start: int
) -> Iterator[TokenLogprobs]:
    """The tokens of the answer, from a position in the reply on."""
    model, splitter, lengths = (
        loop.request.model,
        loop.output.splitter,
        loop.output.detokenizer.lengths,
    )
    # A client that scores a prompt drops one entry for the token that it had to ask for.
    end = loop.count + (parsed.echoes and loop.is_whole)
    for position, draw in enumerate(loop.sampler.draws[first:end], first):
        assert draw is not None
        if splitter and not splitter.is_in_answer(position):
            continue
        best = zip(draw.top_tokens.tolist(), draw.top_logprobs.tolist(), strict=True)
        alternatives = [_token(model, token, logprob) for token, logprob in best if token >= 0]
        token = _token(model, draw.token, draw.raw_logprob)
        if splitter and UNFINISHED not in model.texts.text_of(draw.token):
            # It can also hold the whitespace that sets the answer off.
            token = token._replace(
                data=splitter.text[lengths[position] : lengths[position + 1]].encode()
            )
        yield TokenLogprobs(token, start + lengths[position], alternatives)


def _scored_prompt(loop: GenerationLoop, text: str) -> Generator[None, None, list[TokenLogprobs]]:
    model, ids, top = loop.request.model, loop.request.prompts[0], loop.request.top or 0
    offsets = Detokenizer(model.texts, [], skip_special=False)
    offsets.add(ids[0])
    # The text lacks a start token that the tokenizer added.
    added = 0 if text.startswith(offsets.text) else len(offsets.text)
    scored = [TokenLogprobs(_token(model, ids[0], 0.0)._replace(logprob=None), 0, [])]
    loop.runner.cached_tokens = 0
    for first in range(1, len(ids), _SCORED_AT_ONCE):
        following = ids[first : first + _SCORED_AT_ONCE]
        rows = loop.runner.cache.logits(ids[: first + len(following) - 1], len(following))
        for token, logits in zip(following, rows, strict=True):
            row = logprobs(to_numpy(logits, "logits"), "")
            best = np.argpartition(-row, min(top, len(row) - 1))[:top].tolist()
            best.sort(key=lambda one: (-row[one], one))
            alternatives = [_token(model, one, float(row[one])) for one in best]
            own = _token(model, token, float(row[token]))
            scored.append(TokenLogprobs(own, len(offsets.text) - added, alternatives))
            offsets.add(token)
        yield
    return scored


def _token(model: LoadedModel, token: int, logprob: float) -> TokenLogprob:
    text = model.texts.text_of(token)
    is_whole = UNFINISHED not in text
    data = text.encode() if is_whole else model.grammar_tokenizer.decode_bytes([token])
    return TokenLogprob(
        data, max(logprob, _VERY_UNLIKELY) if math.isfinite(logprob) else _VERY_UNLIKELY
    )
