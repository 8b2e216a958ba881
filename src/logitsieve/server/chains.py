"""Which chain a request runs, and which of its fields that leaves unused."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from logitsieve.chain import Chain, flattened
from logitsieve.generation.metered_tokenizer import MeteredTokenizer
from logitsieve.generation.model import LoadedModel
from logitsieve.plan import plan_for
from logitsieve.server import limits
from logitsieve.server.errors import ApiError
from logitsieve.settings.request_fields import chain_of_fields, is_sampling_field, stored_fields
from logitsieve.settings.values import SettingError
from logitsieve.stages.parameters import brief
from logitsieve.support.limits import is_over
from logitsieve.syntax import parse


class ResolvedChain(NamedTuple):
    shown: Chain
    """With text where it names any."""
    chain: Chain


class ChainChoice(NamedTuple):
    resolved: ResolvedChain
    unused: dict[str, str]
    """The reason for each of the fields that has no part in it."""
    seed: int | None = None
    """One that came under another engine's name."""
    defaults: str | None = None
    """The model's file whose settings lie beneath the request's."""


OVERRIDDEN = "the server has a chain"


def choose_chain(
    model: LoadedModel,
    text: str | None,
    servers: ResolvedChain | None,
    fields: Mapping[str, Any],
    end_tokens: list[int],
) -> ChainChoice:
    sampling = list(filter(is_sampling_field, fields))
    unused = {name: "this server has no use for it" for name in fields if name not in sampling}
    if text is not None:
        unused |= dict.fromkeys(sampling, "the request has a chain")
        return ChainChoice(from_text(model, text, "chain"), unused)
    if servers is not None:
        unused |= dict.fromkeys(sampling, OVERRIDDEN)
        return ChainChoice(servers, unused)
    sizes = {name: len(json.dumps(fields[name])) for name in sampling}
    if sum(sizes.values()) > limits.MAX_SAMPLING_BYTES:
        largest = max(sizes, key=sizes.__getitem__)
        raise limits.exceeded(largest, limits.MAX_SAMPLING_BYTES, "bytes of sampling fields")
    _check_biases(fields.get("logit_bias"), model.vocabulary)
    stored, _ = stored_fields(model.stored_settings)
    try:
        found = chain_of_fields(fields, stored, end_tokens, MeteredTokenizer(model.texts))
    except SettingError as error:
        raise ApiError(str(error), error.setting if error.setting in fields else None) from None
    _check_stages(found.chain, "samplers")
    defaults = model.settings_file if stored else None
    return ChainChoice(
        ResolvedChain(found.shown, found.chain), unused | found.unused, found.seed, defaults
    )


def from_text(model: LoadedModel, text: str, param: str) -> ResolvedChain:
    if is_over(text, limits.MAX_CHAIN_BYTES):
        raise limits.exceeded(param, limits.MAX_CHAIN_BYTES, "bytes of chain text")
    try:
        shown = parse(text)  # With no plugin's stages: those are for the server's own chain.
        _check_stages(shown, param)
        return ResolvedChain(shown, MeteredTokenizer(model.texts).resolve(shown))
    except (ValueError, TypeError) as error:
        raise ApiError(f"{param}: {error}", param) from None


def _check_stages(chain: Chain, param: str) -> None:
    if len(flattened(chain)) > limits.MAX_STAGES:
        raise limits.exceeded(param, limits.MAX_STAGES, "stages")


def check_mixture(chain: Chain) -> None:
    """For `logprobs`, the chain runs once for each way in which its XTC stages can fire."""
    gates = sum(0 < chance < 1 for chance in plan_for(chain).chances)
    if len(flattened(chain)) * 2**gates > limits.MAX_MIXTURE_STAGES:
        most = limits.MAX_MIXTURE_STAGES // 2**gates
        raise limits.exceeded("logprobs", most, f"stages if it has logprobs and {gates} XTC stages")


def _check_biases(biases: Any, vocabulary: int) -> None:
    """OpenAI's rules, for its form of the field. llama.cpp's list of pairs has its own."""
    for token, amount in biases.items() if isinstance(biases, dict) else ():
        if not (token.isdecimal() and len(token) < 10 and int(token) < vocabulary):
            message = f"logit_bias must have token ids below {vocabulary:,}, not {brief(token)}"
            raise ApiError(message, "logit_bias")
        if isinstance(amount, int | float) and not -100 <= amount <= 100:
            raise ApiError(f"logit_bias must be in [-100, 100], not {amount}", "logit_bias")
