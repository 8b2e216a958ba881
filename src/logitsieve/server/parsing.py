"""From the body of an HTTP request to the generation requests that it asks for."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from logitsieve.generation.grammar import Grammar
from logitsieve.generation.model import LoadedModel
from logitsieve.generation.phrases import avoided_phrases, read_strings, stop_strings
from logitsieve.generation.request import Draft, GenerationRequest, checked_chain
from logitsieve.plan import plan_for
from logitsieve.server.chains import ResolvedChain, check_mixture, choose_chain
from logitsieve.server.errors import ApiError, as_api_error
from logitsieve.server.limits import MAX_CHOICES, check_schema
from logitsieve.server.requests import ChatBody, CompletionBody

_COMPLETION_TOKENS = 16  # OpenAI's default for that route.
_T = TypeVar("_T")


@dataclass(frozen=True)
class ServerConfig:
    """What the command was given."""

    model: LoadedModel
    choice: ResolvedChain | None = None
    seed: int | None = None
    avoid: tuple[str, ...] = ()
    draft: Draft = None
    negative_prompt: str | None = None


@dataclass(frozen=True)
class ParsedRequest:
    body: ChatBody | CompletionBody
    requests: list[GenerationRequest]
    """One for each choice: all those of the first prompt, then the next one's."""
    prompt_texts: list[str]
    """For each generation request of a completion."""
    metadata: dict[str, Any]
    """What ran, and what was unused."""


def parse_request(config: ServerConfig, body: ChatBody | CompletionBody) -> ParsedRequest:
    model, copies, is_chat = config.model, body.n or 1, isinstance(body, ChatBody)
    choice, unused = choose_chain(model, body.chain, config.choice, body.extras, is_chat)
    if body.top is not None and choice is not config.choice:
        check_mixture(choice.chain)
    negative = config.negative_prompt if body.negative_prompt is None else body.negative_prompt
    if not plan_for(choice.chain).needs_negative:
        negative = None
        unused |= {"negative_prompt": "the chain has no Guidance"} if body.negative_prompt else {}
    if body.model not in (None, model.name):
        unused["model"] = "this server has one model"
    max_tokens = body.max_completion_tokens or body.max_tokens
    if body.max_tokens not in (None, max_tokens):
        unused["max_tokens"] = "max_completion_tokens overrides it"

    if isinstance(body, ChatBody):
        messages, texts = body.plain_messages(), [""]
        prompts = [_about("messages", model.encode, messages)]
        against: Any = [*messages[:-1], {"role": "user", "content": negative}]
    else:
        if len(given := body.prompts()) * copies > MAX_CHOICES:
            raise ApiError(f"a request is limited to {MAX_CHOICES} choices in all", "prompt")
        prompts = [
            _about("prompt", model.encode if isinstance(one, str) else model.fitted, one)
            for one in given
        ]
        texts = [one if isinstance(one, str) else model.tokenizer.decode(one) for one in given]
        against, max_tokens = negative, _COMPLETION_TOKENS if max_tokens is None else max_tokens
    others = []
    if negative is not None:
        others.append(_about("negative_prompt", model.encode, against, "negative prompt"))

    schema = body.response_format.wanted() if body.response_format else None
    if schema is not None:
        _about("response_format", check_schema, schema)
    phrases = config.avoid + _about("avoid", read_strings, "avoid", body.avoid)
    request = GenerationRequest(
        model,
        [],
        _about("chain", checked_chain, model, choice.chain, negative is not None),
        _seed(body.seed, config.seed),
        max_tokens=max_tokens,
        stops=_about("stop", stop_strings, body.stop),
        phrases=_about("avoid", avoided_phrases, phrases),
        grammar=None if schema is None else _about("response_format", Grammar, model, schema),
        draft=config.draft,
        top=body.top,
        top_is_raw=True,
        is_chat=is_chat,
    )
    return ParsedRequest(
        body,
        [
            replace(request, prompts=[ids, *others], lane=n)
            for ids in prompts
            for n in range(copies)
        ],
        [text for text in texts for _ in range(copies)],
        {"chain": str(choice.shown), "seed": request.seed, "unused": unused},
    )


def _about(param: str, function: Callable[..., _T], *arguments: Any) -> _T:
    try:
        return function(*arguments)
    except ValueError as error:
        raise as_api_error(error, param) from None


def _seed(given: int | None, servers: int | None) -> int:
    seed = servers if given is None else given
    # Front ends send -1 for a fresh seed. A larger one would not survive JavaScript's numbers.
    return secrets.randbits(32) if seed is None or seed == -1 else seed % 2**64
