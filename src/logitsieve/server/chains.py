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
from logitsieve.settings.assembly import why_unused
from logitsieve.settings.engines import native_name
from logitsieve.settings.engines.llama import LLAMA_CPP
from logitsieve.settings.findings import Topic
from logitsieve.settings.profile import ANY
from logitsieve.settings.readers.source import Format, Source
from logitsieve.settings.settings import build, provenance
from logitsieve.settings.values import SettingError
from logitsieve.stages.parameters import brief
from logitsieve.support.limits import is_over
from logitsieve.syntax import parse

_ALL_OFF = {
    name: one.neutral for name, one in LLAMA_CPP.settings.items() if one.neutral != one.default
}
# llama-server refuses these values, but front ends send them and their meaning is plain.
_TOLERATED = {setting.remark[1] for setting in LLAMA_CPP.settings.values() if setting.remark}
_TURNED_OFF = "this value turns it off"


class ResolvedChain(NamedTuple):
    shown: Chain
    """With text where it names any."""
    chain: Chain


def choose_chain(
    model: LoadedModel,
    text: str | None,
    servers: ResolvedChain | None,
    fields: Mapping[str, Any],
    is_chat: bool,
) -> tuple[ResolvedChain, dict[str, str]]:
    """The chain, and the reason for each of the fields that has no part in it."""
    sampling = {name: value for name, value in fields.items() if LLAMA_CPP.can_state(name)}
    unused = {name: _why_unknown(name) for name in fields if name not in sampling}
    if text is not None:
        return _from_text(model, text), unused | dict.fromkeys(sampling, "the request has a chain")
    if servers is not None:
        return servers, unused | dict.fromkeys(sampling, "the server has a chain")
    choice, idle = _from_fields(model, sampling, model.end_tokens_for(is_chat))
    return choice, unused | idle


def _why_unknown(name: str) -> str:
    own = native_name(name, LLAMA_CPP)
    has_it = own is not None and LLAMA_CPP.can_state(own)
    return f"this server calls it {own}" if has_it else "this server has no use for it"


def _from_text(model: LoadedModel, text: str) -> ResolvedChain:
    if is_over(text, limits.MAX_CHAIN_BYTES):
        raise limits.exceeded("chain", limits.MAX_CHAIN_BYTES, "bytes of chain text")
    try:
        shown = parse(text)  # With no plugin's stages: those are for the server's own chain.
        _check_stages(shown, "chain")
        return ResolvedChain(shown, MeteredTokenizer(model.texts).resolve(shown))
    except (ValueError, TypeError) as error:
        raise ApiError(f"chain: {error}", "chain") from None


def _from_fields(
    model: LoadedModel, fields: Mapping[str, Any], end_tokens: list[int]
) -> tuple[ResolvedChain, dict[str, str]]:
    sizes = {name: len(json.dumps(value)) for name, value in fields.items()}
    if sum(sizes.values()) > limits.MAX_SAMPLING_BYTES:
        largest = max(sizes, key=sizes.__getitem__)
        raise limits.exceeded(largest, limits.MAX_SAMPLING_BYTES, "bytes of sampling fields")
    _check_biases(fields.get("logit_bias"), model.vocabulary)
    source = Source(Format.REQUEST, entries=_ALL_OFF | dict(fields), end_tokens=end_tokens)
    try:
        settings = build(source, LLAMA_CPP.name, None, MeteredTokenizer(model.texts))
    except SettingError as error:
        raise ApiError(str(error), error.setting if error.setting in fields else None) from None
    _check_stages(settings.partial_chain, "samplers")
    unused = {}
    for finding in settings.findings:
        name = finding.setting
        if finding.topic == Topic.OUT_OF_RANGE and finding.message not in _TOLERATED:
            setting = LLAMA_CPP.settings[name]
            bounds = setting.honoured if setting.clamp == ANY else setting.clamp
            raise ApiError(f"{name} must be {bounds}, not {brief(fields[name])}", name)
        if finding.topic in (Topic.LEFT_OUT, Topic.UNREAD):
            raise ApiError(str(finding), name)
        if finding.topic == Topic.UNKNOWN:
            unused[name] = finding.message
    steps = provenance(settings).steps
    for name in fields.keys() - {name for step in steps for name in step.settings}:
        why = why_unused(LLAMA_CPP, settings.values, name)
        if why not in (None, _TURNED_OFF) and fields[name] not in ({}, []):
            unused[name] = str(why)
    return ResolvedChain(Chain(step.stage for step in steps), settings.chain), dict(
        sorted(unused.items())
    )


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
