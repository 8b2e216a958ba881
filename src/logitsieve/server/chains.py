"""Which chain a request runs, and which of its fields that leaves unused."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from logitsieve.chain import Chain
from logitsieve.generation.model import Runner
from logitsieve.server.errors import ApiError
from logitsieve.settings.assembly import why_unused
from logitsieve.settings.engines import native_name
from logitsieve.settings.engines.llama import LLAMA_CPP
from logitsieve.settings.findings import Topic
from logitsieve.settings.profile import ANY
from logitsieve.settings.readers.source import Format, Source
from logitsieve.settings.settings import build, provenance
from logitsieve.settings.values import MAX_BREAKERS
from logitsieve.stages.history import DRY
from logitsieve.stages.parameters import brief
from logitsieve.syntax import parse

_ALL_OFF = {
    name: one.neutral for name, one in LLAMA_CPP.settings.items() if one.neutral != one.default
}
# llama-server refuses these values, but front ends send them and their meaning is plain.
_TOLERATED = {setting.remark[1] for setting in LLAMA_CPP.settings.values() if setting.remark}
_TURNED_OFF = "this value turns it off"


class Choice(NamedTuple):
    shown: Chain
    """With text where it names any."""
    chain: Chain


def choose_chain(
    model: Runner, text: str | None, servers: Choice | None, fields: Mapping[str, Any]
) -> tuple[Choice, dict[str, str]]:
    """The chain, and the reason for each of the fields that has no part in it."""
    sampling = {name: value for name, value in fields.items() if LLAMA_CPP.can_state(name)}
    unused = {name: _why_unknown(name) for name in fields if name not in sampling}
    if text is not None:
        return _from_text(model, text), unused | dict.fromkeys(sampling, "the request has a chain")
    if servers is not None:
        return servers, unused | dict.fromkeys(sampling, "the server has a chain")
    choice, idle = _from_fields(model, sampling)
    return choice, unused | idle


def _why_unknown(name: str) -> str:
    own = native_name(name, LLAMA_CPP)
    has_it = own is not None and LLAMA_CPP.can_state(own)
    return f"this server calls it {own}" if has_it else "this server has no use for it"


def _from_text(model: Runner, text: str) -> Choice:
    try:
        shown = parse(text)  # With no plugin's stages: those are for the server's own chain.
        breakers = {one for stage in shown if isinstance(stage, DRY) for one in stage.breakers}
        if sum(isinstance(one, str) for one in breakers) > MAX_BREAKERS:  # Each is slow to find.
            raise ValueError(f"a request is limited to {MAX_BREAKERS} breakers that are text")
        return Choice(shown, model.texts.resolve(shown))
    except (ValueError, TypeError) as error:
        raise ApiError(f"chain: {error}", "chain") from None


def _from_fields(model: Runner, fields: Mapping[str, Any]) -> tuple[Choice, dict[str, str]]:
    _check_biases(fields.get("logit_bias"), model.vocabulary)
    source = Source(Format.REQUEST, entries=_ALL_OFF | dict(fields), end_tokens=model.end_tokens)
    try:
        settings = build(source, LLAMA_CPP.name, None, model.texts)
    except ValueError as error:
        name = str(error).partition(" ")[0]
        raise ApiError(str(error), name if name in fields else None) from None
    unused = {}
    for finding in settings.findings:
        name = finding.setting
        if finding.topic == Topic.OUT_OF_RANGE and finding.message not in _TOLERATED:
            setting = LLAMA_CPP.settings[name]
            limits = setting.honoured if setting.clamp == ANY else setting.clamp
            raise ApiError(f"{name} must be {limits}, not {brief(fields[name])}", name)
        if finding.topic in (Topic.LEFT_OUT, Topic.UNREAD):
            raise ApiError(str(finding), name)
        if finding.topic == Topic.UNKNOWN:
            unused[name] = finding.message
    steps = provenance(settings).steps
    for name in fields.keys() - {name for step in steps for name in step.settings}:
        why = why_unused(LLAMA_CPP, settings.values, name)
        if why not in (None, _TURNED_OFF) and fields[name] not in ({}, []):
            unused[name] = str(why)
    return Choice(Chain(step.stage for step in steps), settings.chain), dict(sorted(unused.items()))


def _check_biases(biases: Any, vocabulary: int) -> None:
    """OpenAI's rules, for its form of the field. llama.cpp's list of pairs has its own."""
    for token, amount in biases.items() if isinstance(biases, dict) else ():
        if not (token.isdecimal() and len(token) < 10 and int(token) < vocabulary):
            message = f"logit_bias must have token ids below {vocabulary:,}, not {brief(token)}"
            raise ApiError(message, "logit_bias")
        if isinstance(amount, int | float) and not -100 <= amount <= 100:
            raise ApiError(f"logit_bias must be in [-100, 100], not {amount}", "logit_bias")
