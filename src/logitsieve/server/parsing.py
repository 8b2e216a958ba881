"""From the body of an HTTP request to the generation requests that it asks for."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from logitsieve.chain import Chain
from logitsieve.generation.chains import ThinkingOptions, with_thinking
from logitsieve.generation.chat_options import unread_options
from logitsieve.generation.grammar import Grammar
from logitsieve.generation.messages import ChatOptions, OptionError
from logitsieve.generation.model import LoadedModel, ReplyStart
from logitsieve.generation.phrases import avoided_phrases, read_strings, stop_strings
from logitsieve.generation.reply_grammar import reply_rules
from logitsieve.generation.request import Draft, GenerationRequest, checked_chain
from logitsieve.plan import plan_for
from logitsieve.plan.queries import between_in
from logitsieve.server import limits
from logitsieve.server.chains import ResolvedChain, check_mixture, choose_chain, from_text
from logitsieve.server.errors import ApiError, as_api_error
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
    thinking: bool | str | None = None
    thinking_chain: ResolvedChain | None = None
    thinking_budget: int | None = None
    """These three are for a chat whose request does not say."""
    say: Callable[[str], None] = lambda text: None


@dataclass(frozen=True)
class ParsedRequest:
    body: ChatBody | CompletionBody
    requests: list[GenerationRequest]
    """One for each choice: all those of the first prompt, then the next one's."""
    prompt_texts: list[str]
    """For each generation request of a completion."""
    metadata: dict[str, Any]
    """What ran, and what was unused."""

    @property
    def echoes(self) -> bool:
        return isinstance(self.body, CompletionBody) and bool(self.body.echo)


def parse_request(config: ServerConfig, body: ChatBody | CompletionBody) -> ParsedRequest:
    model, copies, is_chat = config.model, body.n or 1, isinstance(body, ChatBody)
    stop_tokens = _stop_tokens(body.stop_token_ids or [], model)
    # `min_tokens` holds back the stop tokens too, but `ignore_eos` leaves them be.
    ends = [*model.end_tokens_for(is_chat), *stop_tokens * bool(body.extras.get("min_tokens"))]
    choice = choose_chain(model, body.chain, config.choice, body.extras, ends)
    (shown, chain), unused = _with_thinking(config, body, choice.resolved), choice.unused
    if body.top is not None and (choice.resolved is not config.choice or body.thinking_chain):
        check_mixture(chain)
    negative = body.negative_prompt or config.negative_prompt or body.negative_prompt
    if not plan_for(chain).needs_negative:
        negative = None
        unused |= {"negative_prompt": "the chain has no Guidance"} if body.negative_prompt else {}
    if body.model not in (None, "", model.name):
        unused["model"] = "this server has one model"

    start, others = None, []
    if isinstance(body, ChatBody):
        messages, texts, options = body.plain_messages(), [""], _chat_options(config, body, unused)
        ids, start = _about("messages", model.encode_chat, messages, options)
        prompts = [ids]
        if body.tools and body.tool_choice != "none" and not start.tool_use.tools:
            unused["tools"] = "this model's chat template has no tools"
        if negative is not None:
            against = _with_user_text(messages, negative, start.is_continued)
            others.append(
                _about("negative_prompt", model.encode_chat, against, options, "negative prompt")[0]
            )
    else:
        if len(given := body.prompts()) * copies > limits.MAX_CHOICES:
            raise limits.exceeded("prompt", limits.MAX_CHOICES, "choices in all")
        prompts = [
            _about("prompt", model.encode if isinstance(one, str) else model.fitted, one)
            for one in given
        ]
        texts = [one if isinstance(one, str) else model.tokenizer.decode(one) for one in given]
        if negative is not None:
            others.append(_about("negative_prompt", model.encode, negative, "negative prompt"))

    phrases = config.avoid + _about("avoid", read_strings, "avoid", body.phrases)
    request = GenerationRequest(
        model,
        [],
        _about("chain", checked_chain, model, chain, negative is not None),
        _seed(choice.seed if body.seed is None else body.seed, config.seed),
        max_tokens=_max_tokens(body, unused),
        stops=_about("stop", stop_strings, body.stops),
        phrases=_about("avoid", avoided_phrases, phrases),
        grammar=_grammar(model, body, start),
        draft=config.draft,
        top=body.top,
        top_is_raw=True,
        is_chat=is_chat,
        start=start,
        stop_tokens=stop_tokens,
        skip_special_tokens=body.skip_special_tokens is not False,
    )
    return ParsedRequest(
        body,
        [
            replace(request, prompts=[ids, *others], lane=n)
            for ids in prompts
            for n in range(copies)
        ],
        [text for text in texts for _ in range(copies)],
        {"chain": str(shown), "seed": request.seed, "unused": unused}
        | ({"defaults": choice.defaults} if choice.defaults else {}),
    )


def _about(param: str, function: Callable[..., _T], *arguments: Any) -> _T:
    try:
        return function(*arguments)
    except OptionError as error:
        names = {"thinking": "reasoning_effort", "template_options": "chat_template_kwargs"}
        raise ApiError(str(error), names.get(error.name, error.name)) from None
    except ValueError as error:
        raise as_api_error(error, param) from None


def _with_thinking(
    config: ServerConfig, body: ChatBody | CompletionBody, choice: ResolvedChain
) -> ResolvedChain:
    # A chain that has a `Between` says all that there is to say about the reasoning.
    inherits = isinstance(body, ChatBody) and not between_in(choice.chain)
    inside = config.thinking_chain if inherits and body.chain is None else None
    if body.thinking_chain is not None:
        inside = from_text(config.model, body.thinking_chain, "thinking_chain")
    param, budget = body.budget or ("thinking_chain", config.thinking_budget if inherits else None)
    budget = None if budget == -1 else budget
    if inside is None and budget is None:
        return choice

    def joined(outside: Chain, its_inside: Chain | None) -> Chain:
        message = body.reasoning_budget_message or ""
        options = ThinkingOptions(its_inside, budget, message)
        return _about(param, with_thinking, config.model, outside, options)

    shown, chain = (joined(*pair) for pair in zip(choice, inside or (None, None), strict=True))
    return ResolvedChain(shown, _about(param, config.model.texts.resolve, chain))


def _chat_options(config: ServerConfig, body: ChatBody, unused: dict[str, str]) -> ChatOptions:
    options, model = body.options, config.model
    variables = dict(options.template_options)
    if len(variables) > limits.MAX_EXTRA_FIELDS:
        raise limits.exceeded("chat_template_kwargs", limits.MAX_EXTRA_FIELDS, "names here")
    # Clients send the names of several families at once.
    for name in unread_options(model.chat_template, variables) if model.has_chat_template else ():
        unused[f"chat_template_kwargs.{name[:80]}"] = "this model's chat template does not read it"
        del variables[name]
    is_stated = variables.keys() & {"enable_thinking", "thinking", "reasoning_effort"}
    thinking = options.thinking or (None if is_stated else config.thinking)
    return replace(options, thinking=thinking, template_options=variables)


def _with_user_text(
    messages: list[dict[str, Any]], text: str, is_continued: bool
) -> list[dict[str, Any]]:
    """The text takes the place of the last whole message."""
    last = len(messages) - 1 - is_continued
    return [*messages[:last], {"role": "user", "content": text}, *messages[last + 1 :]]


def _grammar(
    model: LoadedModel, body: ChatBody | CompletionBody, start: ReplyStart | None
) -> Grammar | None:
    schema = body.response_format.wanted() if body.response_format else None
    if schema is not None:
        limits.check_schema(schema)
    param = "tool_choice" if start and start.tool_use.required else "response_format"
    if (rules := _about(param, reply_rules, model, start, schema)) is None:
        return None
    _about(param, limits.check_grammar, rules, param)
    return _about(param, Grammar, model, rules)


def _stop_tokens(given: list[int], model: LoadedModel) -> tuple[int, ...]:
    if not all(0 <= token < model.vocabulary for token in given):
        message = f"stop_token_ids must be token ids below {model.vocabulary:,}"
        raise ApiError(message, "stop_token_ids")
    return tuple(given)


def _max_tokens(body: ChatBody | CompletionBody, unused: dict[str, str]) -> int | None:
    name = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    most: int | None = getattr(body, name)
    if body.max_tokens not in (None, most):
        unused["max_tokens"] = "max_completion_tokens overrides it"
    if most == 0 and isinstance(body, ChatBody):
        raise ApiError(f"{name} must be 1 or more in a chat, or -1 for no limit", name)
    if most is None and isinstance(body, CompletionBody):
        return _COMPLETION_TOKENS
    return None if most == -1 else most


def _seed(given: int | None, servers: int | None) -> int:
    seed = servers if given is None else given
    # Front ends send -1 for a fresh seed. A larger one would not survive JavaScript's numbers.
    return secrets.randbits(32) if seed is None or seed == -1 else seed % 2**64
