"""The arguments of `generate`, checked."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from logitsieve.chain import Chain
from logitsieve.core.arguments import check_named_ids, fresh_seed, read_counters
from logitsieve.generation.grammar import Grammar
from logitsieve.generation.model import LoadedModel, Prompt, loaded_model
from logitsieve.generation.phrases import AvoidedPhrases, StopStrings, avoided_phrases, stop_strings
from logitsieve.plan import ChainLike, plan_for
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

    @functools.cached_property
    def end_tokens(self) -> list[int]:
        return self.model.end_tokens_for(self.is_chat)

    @property
    def room(self) -> int:
        """How many tokens the model's context has left."""
        return self.model.context_size - max(map(len, self.prompts))

    @property
    def limit(self) -> int:
        return self.room if self.max_tokens is None else min(self.max_tokens, self.room)


def make_request(
    model: LoadedModel,
    prompt: Prompt,
    chain: ChainLike,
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
) -> GenerationRequest:
    prompts = [model.encode(prompt)]
    if negative_prompt is not None:
        prompts.append(model.encode(negative_prompt, "negative prompt"))
    return GenerationRequest(
        model,
        prompts,
        checked_chain(model, chain, negative_prompt is not None),
        _one_counter("seed", fresh_seed() if seed is None else seed, 64),
        _one_counter("lane", lane, 32),
        Count(optional=True).check("max_tokens", max_tokens),
        stop_strings(stop),
        avoided_phrases(avoid),
        None if schema is None else Grammar(model, schema),
        checked_draft(model, draft),
        None if top is None else checked_top(top),
        is_chat=not isinstance(prompt, str),
    )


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
