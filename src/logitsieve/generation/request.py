"""The arguments of `generate`, checked."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from logitsieve.chain import Chain
from logitsieve.core.arguments import check_named_ids, fresh_seed, read_counters
from logitsieve.generation.chains import ThinkingOptions, models_chain, with_thinking
from logitsieve.generation.grammar import Grammar
from logitsieve.generation.messages import ChatOptions
from logitsieve.generation.model import LoadedModel, Prompt, ReplyStart, loaded_model
from logitsieve.generation.phrases import AvoidedPhrases, StopStrings, avoided_phrases, stop_strings
from logitsieve.generation.reply_grammar import reply_rules
from logitsieve.generation.response_formats import REASONING, ResponseFormat
from logitsieve.plan import ChainLike, plan_for
from logitsieve.plan.queries import between_in
from logitsieve.sampling import checked_top, sample
from logitsieve.stages.parameters import Count, brief

Draft = LoadedModel | Literal["lookup"] | None


@dataclass(frozen=True)
class GenerationRequest:
    model: LoadedModel
    prompts: list[list[int]]
    """The prompt's ids, and the negative prompt's if there is one."""
    chain: Chain
    seed: int
    lane: int = 0
    max_tokens: int | None = None
    stops: StopStrings | None = None
    phrases: AvoidedPhrases | None = None
    grammar: Grammar | None = None
    draft: Draft = None
    top: int | None = None
    top_is_raw: bool = False
    """The alternatives are the model's own likeliest, as OpenAI's are, and not the chain's."""
    is_chat: bool = False
    """The prompt came from the chat template."""
    start: ReplyStart | None = None
    """By default, that after a user's message with no options."""
    stop_tokens: tuple[int, ...] = ()
    skip_special_tokens: bool = True

    @functools.cached_property
    def end_tokens(self) -> list[int]:
        return [*self.model.end_tokens_for(self.is_chat), *self.stop_tokens]

    @property
    def room(self) -> int:
        """How many tokens the model's context has left."""
        return self.model.context_size - max(map(len, self.prompts))

    @property
    def limit(self) -> int:
        return self.room if self.max_tokens is None else min(self.max_tokens, self.room)

    @property
    def reply_start(self) -> ReplyStart:
        return self.start or ReplyStart(self.model.chat_template.usual_prefix)

    @functools.cached_property
    def format(self) -> ResponseFormat | None:
        """That by which the reply is split, if it can have more than an answer."""
        form = self.model.chat_template.format if self._has_template else None
        return (
            form if form and (REASONING in form.fields or self.reply_start.tool_use.tools) else None
        )

    @property
    def _has_template(self) -> bool:
        return self.is_chat and self.model.has_chat_template

    @property
    def hidden_tokens(self) -> set[int]:
        """The special tokens that the text leaves out."""
        is_unknown = self._has_template and not (self.format and REASONING in self.format.fields)
        shown = self.model.chat_template.unknown_markers if is_unknown else frozenset()
        return self.model.special_tokens.keys() - shown if self.skip_special_tokens else set()

    @property
    def history(self) -> list[int]:
        """The prompt as the chain sees it, without a marker that would wrongly open its span.

        A marker that is several plain tokens has the same ids when a user types it.
        """
        ids, between, form = self.prompts[0], between_in(self.chain), self.format
        if not (between and form and form.markers):
            return ids
        start, end, _ = (list(marker) for marker in between.markers)
        is_models = tuple(start) == self.model.texts.marker(form.markers.start)
        if not is_models or form.reasoning_in(self.reply_start.prefix) == "open":
            return ids
        ids = list(ids)
        for at in reversed(range(len(ids))):
            if ids[at : at + len(end)] == end:
                break
            if ids[at : at + len(start)] == start:
                del ids[at : at + len(start)]
        return ids


def make_request(
    model: LoadedModel,
    prompt: Prompt,
    chain: ChainLike | None,
    *,
    seed: int | None,
    max_tokens: int | None,
    stop: Any = (),
    avoid: Any = (),
    schema: Any = None,
    draft: Any = None,
    negative_prompt: Prompt | None = None,
    lane: int = 0,
    top: int | None = None,
    chat: ChatOptions = ChatOptions(),  # noqa: B008 (it is frozen)
    thinking: ThinkingOptions = ThinkingOptions(),  # noqa: B008
    name: str = "prompt",
) -> GenerationRequest:
    ids, start = encode_prompt(model, prompt, chat, name)
    prompts, is_chat = [ids], start is not None
    if negative_prompt is not None:
        options = ChatOptions() if isinstance(negative_prompt, str) else chat
        prompts.append(encode_prompt(model, negative_prompt, options, "negative prompt")[0])
    chain = models_chain(model, is_chat).chain if chain is None else chain
    rules = reply_rules(model, start, schema)
    return GenerationRequest(
        model,
        prompts,
        checked_chain(model, with_thinking(model, chain, thinking), negative_prompt is not None),
        _one_counter("seed", fresh_seed() if seed is None else seed, 64),
        _one_counter("lane", lane, 32),
        Count(optional=True).check("max_tokens", max_tokens),
        stop_strings(stop),
        avoided_phrases(avoid),
        None if rules is None else Grammar(model, rules),
        checked_draft(model, draft),
        None if top is None else checked_top(top),
        is_chat=is_chat,
        start=start,
    )


def encode_prompt(
    model: LoadedModel, prompt: Prompt, options: ChatOptions, name: str
) -> tuple[list[int], ReplyStart | None]:
    if not isinstance(prompt, str):
        return model.encode_chat(prompt, options, name)
    for option in ("thinking", "tools", "tool_choice", "template_options"):
        if getattr(options, option) not in (None, [], {}):
            raise ValueError(f"{option} needs the chat template, and this {name} is plain text")
    return model.encode(prompt, name), None


def _one_counter(name: str, value: Any, bits: int) -> int:
    if isinstance(value, list | tuple) or np.ndim(value):
        raise TypeError(f"{name} must be one integer, not {brief(value)}")
    return int(read_counters(name, value, bits, ()))


def checked_chain(model: LoadedModel, chain: ChainLike, has_negative: bool) -> Chain:
    """The chain with ids for its text."""
    resolved = model.texts.resolve(chain)
    plan = plan_for(resolved)
    check_named_ids(plan, model.vocabulary)
    if plan.needs_negative != has_negative:
        raise ValueError(
            'a negative prompt needs Guidance in the chain: "Guidance(1.5) | ..."'
            if has_negative
            else "Guidance needs a negative prompt"
        )
    return resolved


def checked_draft(model: LoadedModel, draft: Any) -> Draft:
    if draft is None:
        return None
    if isinstance(draft, str):
        if draft != "lookup":
            raise ValueError(f'draft must be "lookup" or a loaded model, not {brief(draft)}')
        return "lookup"
    runner = loaded_model(draft, "draft")
    if runner.token_names != model.token_names:
        raise ValueError(f"the draft model {runner.name!r} has another tokenizer than the model")
    return runner


def load_kernels(model: LoadedModel) -> None:
    """Do the slow part of a first draw now, so that no reply waits or is timed for it."""
    sample(model.blank_row(), "")
