"""Drawing and explaining at a point in a text."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache

from logitsieve.chain import Stage
from logitsieve.core.arrays import Array
from logitsieve.core.errors import RowError
from logitsieve.explaining import Explanation
from logitsieve.explaining.explanation import rename_stages
from logitsieve.explaining.tables import quoted
from logitsieve.explaining.words import Spelling, follow, spellings_after
from logitsieve.generation.detokenizer import Detokenizer
from logitsieve.generation.loop import GenerationLoop, NoTokenError, UnavoidablePhraseError
from logitsieve.generation.messages import ChatOptions
from logitsieve.generation.model import LoadedModel
from logitsieve.generation.phrases import avoided_phrases
from logitsieve.generation.request import GenerationRequest, encode_prompt
from logitsieve.plan import plan_for
from logitsieve.playground.chains import PageChain
from logitsieve.playground.charts import charts_of
from logitsieve.playground.logits_cache import Ids, LogitsCache
from logitsieve.playground.messages import (
    MAX_PROMPT_TOKENS,
    MAX_TOKENS,
    MAX_WORD_TOKENS,
    PageState,
    StageError,
    StepRequest,
    TextError,
)
from logitsieve.sampling import logprobs, sample
from logitsieve.stages.control import FORCED, OUTSIDE, Between

_CONTEXT = 8  # Tokens before one, which its text can depend on.
_MOST_DRAWS = 400
"""In one request, which nobody can stop, while it looks for a way round the phrases."""


class Replay(NamedTuple):
    max_tokens: int
    departure: int | None
    """The first of the page's tokens that it would not write."""


class _NamedLoop(NamedTuple):
    loop: GenerationLoop
    names: list[str]
    """Its stages as they were written, by position."""


class TextStepper:
    def __init__(
        self,
        model: LoadedModel,
        stages: Sequence[type[Stage]] = (),
        thinking: bool | str | None = None,
    ) -> None:
        self._options, self._start = ChatOptions(thinking), None
        if thinking is not None:
            self._start = model.encode_chat([{"role": "user", "content": "a"}], self._options)[1]
        self.model, self._stages, self._rows = model, stages, LogitsCache(model)
        self._encode = functools.lru_cache(16)(self._encode_prompt)
        self._loops, self._lock = LRUCache[Any, _NamedLoop](8), threading.Lock()
        # This loads or compiles the kernel, which no slider should wait for.
        sample(self._rows.after(self._encode("a", False, "prompt"), ()), "")

    def explain(self, page: StepRequest) -> dict[str, Any]:
        self._check(page)
        position = len(page.tokens)
        with self._loop_for(page) as (loop, names):
            masked, avoided = page.masked, []
            if loop.request.phrases:  # Only the tokens that follow tell whether this one can stay.
                _advance_from(page, loop)
                found = _backtracks(loop, position)
                masked, avoided = masked | {position: found["masked"]}, found["avoided"]

            @functools.cache
            def explain_after(start: Spelling) -> Explanation:
                loop.sampler.go_to([*page.tokens, *start], masked)
                report = loop.sampler.explain(position + len(start), None)
                rename_stages(report, names, mask="Avoid")
                return report

            report = explain_after(())
            answers = self._answers(page, loop, explain_after) if page.word else {}
            branches = _branches(loop.request, page.tokens + page.rest)
        written = [] if page.token is None else [page.token]
        wanted = [*(ids[0] for ids in answers), *written, *masked.get(position, [])]
        return charts_of(report, self._labels(page, page.tokens), wanted) | {
            "answers": list(answers.values()),
            "avoided": avoided,
            "inside": [branch != OUTSIDE for branch in branches],
        }

    def _answers(
        self,
        page: StepRequest,
        loop: GenerationLoop,
        explain_after: Callable[[Spelling], Explanation],
    ) -> dict[Spelling, str]:
        texts, answers = self.model.texts, {}
        most = min(MAX_WORD_TOKENS, loop.request.limit - len(page.tokens))
        for text, ids in spellings_after(
            [*self._prompt(page), *page.tokens], page.word, texts
        ).items():
            if len(ids) > most:
                answers[ids] = (
                    f"{quoted(text[:40])} is {len(ids):,} tokens, and the limit here is {most}."
                )
                continue
            word = follow(text, ids, explain_after)
            answers[ids] = word.answer(texts.text_of)
            if word.chance and (phrase := _phrase_made_by(ids, loop, page)):
                answers[ids] += f" But the text would go back, to avoid {quoted(phrase)}."
        return answers

    def step(self, page: StepRequest) -> dict[str, Any]:
        """The next token: the one chosen, or else the chain's draw."""
        self._check(page)
        if page.token is not None:
            return self._describe(page, page.token)
        position = len(page.tokens)
        with self._loop_for(page) as (loop, _):
            token = _advance_from(page, loop)[position]
            (branch,) = _branches(loop.request, page.tokens, position)
            marks = {
                "inside": branch != OUTSIDE,
                "forced": branch >= FORCED,
                "midword": loop.output.ends_in_a_phrase(position + 1),
            }
            return self._describe(page, token) | _backtracks(loop, position) | marks

    def repeat(self, page: PageState) -> Replay:
        """How `generate` comes closest to writing these tokens."""
        self._check_ids(page.tokens)
        exact, _ = self._repeat(page, len(page.tokens))
        if exact.departure is None or not page.phrases:
            return exact
        # The page looked past the text for phrases that start in it, and so must the program.
        longer, furthest = self._repeat(page, MAX_TOKENS)
        return exact if longer.departure is not None else Replay(furthest + 2, None)

    def _repeat(self, page: PageState, max_tokens: int) -> tuple[Replay, int]:
        """And the furthest position at which a token was drawn."""
        loop, positions = self._new_loop(page, max_tokens).loop, [0]
        loop.on_draw = positions.append
        written: list[int] = []
        while (
            not loop.finish_reason
            and len(written) < len(page.tokens)
            and tuple(written) == page.tokens[: len(written)]
        ):
            written = _advance(loop)
        differing = (at for at, token in enumerate(page.tokens) if written[at : at + 1] != [token])
        return Replay(max_tokens, next(differing, None)), max(positions)

    def _describe(self, page: PageState, token: int) -> dict[str, Any]:
        before = page.tokens
        logprob = float(logprobs(self._rows.after(self._prompt(page), before), "")[token])
        is_last = len(before) + 1 == self._room(page)
        is_end = token in self.model.end_tokens_for(page.chat)
        return {
            "id": token,
            "text": self._labels(page, before, whole=True)(token),
            "surprise": min(-logprob / math.log(2), 1e6),  # JSON has no infinity.
            "stop": "end" if is_end else "limit" if is_last else None,
        }

    def _room(self, page: PageState) -> int:
        return min(MAX_TOKENS, self.model.context_size - len(self._prompt(page)))

    def _check_ids(self, ids: Sequence[int]) -> None:
        if (largest := max(ids, default=0)) >= self.model.vocabulary:
            raise TextError(f"this model has no token {largest}: clear the text")

    def _check(self, page: StepRequest) -> None:
        masked = [token for ids in page.masked.values() for token in ids]
        self._check_ids([page.token or 0, *page.tokens, *masked])
        if len(page.tokens) >= (room := self._room(page)):
            raise TextError(f"the text after this prompt is limited to {room:,} tokens")
        if page.token is None and {*page.tokens} & {*self.model.end_tokens_for(page.chat)}:
            raise TextError("the text has ended, so no token can follow it")

    def _prompt(self, page: PageState) -> Ids:
        return self._encode(page.prompt, page.chat, "prompt")

    def _encode_prompt(self, text: str, chat: bool, name: str) -> Ids:
        if chat and not self.model.has_chat_template:
            raise TextError("this model has no chat template, so it can only continue the prompt")
        try:
            options = self._options if chat else ChatOptions()
            ids, _ = encode_prompt(self.model, self.model.as_prompt(text, chat), options, name)
        except ValueError as error:
            raise TextError(str(error)) from None
        if len(ids) > MAX_PROMPT_TOKENS:
            raise TextError(
                f"the {name} has {len(ids):,} tokens, and the limit is {MAX_PROMPT_TOKENS:,}"
            )
        return tuple(ids)

    @contextlib.contextmanager
    def _loop_for(self, page: StepRequest) -> Iterator[_NamedLoop]:
        """It is one request's alone while in use, and is kept so that the next need not replay."""
        key = (page.chain, page.seed, page.prompt, page.negative, page.chat, page.avoid)
        with self._lock:
            named = self._loops.pop(key, None)
        loop, names = named = named or self._new_loop(page, MAX_TOKENS)
        if len(page.tokens) >= loop.request.room:
            raise TextError("the negative prompt and the text fill this model's context")
        try:
            yield named
        except (RowError, NoTokenError) as error:
            if error.position is None:
                raise
            stage = plan_for(loop.request.chain).all_stages[error.position]
            cause = error.cause.replace(stage.label, f"{stage.number}, {names[error.position]}")
            raise StageError(cause, error.position) from None
        with self._lock:
            self._loops[key] = named

    def _new_loop(self, page: PageState, max_tokens: int) -> _NamedLoop:
        written = PageChain(page.chain, self._stages, self.model)
        chain = written.runnable()
        prompts = [self._prompt(page)]
        if plan_for(chain).needs_negative:
            prompts.append(self._encode(page.negative, page.chat, "negative prompt"))

        def rows(tokens: list[int]) -> list[Array]:
            return [self._rows.after(prompt, tuple(tokens)) for prompt in prompts]

        request = GenerationRequest(
            self.model,
            list(map(list, prompts)),
            chain,
            page.seed,
            max_tokens=max_tokens,
            phrases=avoided_phrases(page.phrases),
            is_chat=page.chat,
            start=self._start,
        )
        return _NamedLoop(GenerationLoop(request, rows=rows), written.names())

    def _labels(self, page: PageState, tokens: Ids, whole: bool = False) -> Callable[[int], str]:
        """What each token adds to the text. A character of several tokens comes with the last."""
        before = [*self._prompt(page), *tokens[:-_CONTEXT]]
        pieces = Detokenizer(self.model.texts, before, skip_special=False)
        for token in (recent := tokens[-_CONTEXT:]):
            pieces.add(token)

        def label(token: int) -> str:
            pieces.rewind_to(len(recent))
            return pieces.add(token) + ("" if whole else pieces.unfinished)

        return label


def _advance(loop: GenerationLoop) -> list[int]:
    """Go on until some more tokens are final, and give them all, with any end token."""
    start = loop.count
    for _ in range(_MOST_DRAWS):
        loop.step()
        if loop.finish_reason or loop.request.phrases is None:
            return list(loop.sampler.tokens)
        if loop.count > start:
            return loop.tokens
    raise TextError(f"no way round the phrases to avoid was found in {_MOST_DRAWS} draws")


def _advance_from(page: StepRequest, loop: GenerationLoop) -> list[int]:
    loop.go_to(list(page.tokens), page.masked, page.midword)
    try:
        return _advance(loop)
    except (UnavoidablePhraseError, TextError) as error:
        advice = ". The last token began a longer word: click it, and choose another"
        raise TextError(f"{error}{advice * page.midword}") from None


def _backtracks(loop: GenerationLoop, position: int) -> dict[str, Any]:
    masked = loop.sampler.masked.get(position, {})
    return {"masked": list(masked), "avoided": list(dict.fromkeys(filter(None, masked.values())))}


def _phrase_made_by(word: Spelling, loop: GenerationLoop, page: StepRequest) -> str | None:
    """The phrase to avoid that the text would hold if it went on with this word."""
    if loop.request.phrases is None:
        return None
    loop.go_to(list(page.tokens), page.masked, page.midword)
    matches = [loop.output.add(token, count == len(word)) for count, token in enumerate(word, 1)]
    loop.output.rewind_to(len(page.tokens))
    return next((match.phrase for match in matches if match), None)


def _branches(request: GenerationRequest, tokens: Ids, first: int = 0) -> list[int]:
    """Which branch of the chain's `Between` runs at each token from `first` on, and after the last.

    A chain without one is taken to have one at the markers of the model's reasoning.
    """
    plan, markers = plan_for(request.chain), request.format and request.format.markers
    if plan.between is None and markers:
        request = replace(request, chain=request.model.texts.resolve(Between(*markers)))
        plan = plan_for(request.chain)
    counts = range(first, len(tokens) + 1)
    if plan.between is None:
        return [OUTSIDE] * len(counts)
    tracker, prompt, text = plan.tracker(), np.array(request.history), np.array(tokens, np.int64)
    return [tracker.branch(prompt, text[:count]) for count in counts]
