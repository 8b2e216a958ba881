"""Checks a stated value, and puts it in the one form that the profiles use."""

import json
import math
import numbers
import re
from collections.abc import Callable, Mapping
from typing import Any

from logitsieve.settings.findings import Finding, Topic
from logitsieve.settings.profile import Profile, Range
from logitsieve.stages.parameters import brief
from logitsieve.support.limits import MAX_STAGES, MAX_VOCABULARY
from logitsieve.syntax import closest

MAX_BREAKERS = 64


class SettingError(ValueError):
    """A value that a setting cannot have."""

    def __init__(self, setting: str, problem: str) -> None:
        super().__init__(setting, problem)
        self.setting = setting

    def __str__(self) -> str:
        return " ".join(self.args)


class _WrongFormError(Exception):
    """Its argument completes the sentence "it must be ..."."""


def _number(value: Any) -> float:
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_real or not abs(value) <= 1e308:
        raise _WrongFormError("a finite number")
    return float(value)


def _integer(value: Any) -> int:
    whole = isinstance(value, numbers.Integral) or (isinstance(value, float) and value.is_integer())
    if isinstance(value, bool) or not whole or not -(2**63) <= value < 2**64:
        raise _WrongFormError("an integer")
    return int(value)


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise _WrongFormError("true or false")
    return value


def _list(value: Any, of: str) -> list[Any]:
    if not isinstance(value, list | tuple):
        raise _WrongFormError(f"a list of {of}")
    return list(value)


def _id(value: Any) -> int:
    if type(value) is not int or not 0 <= value < MAX_VOCABULARY:
        raise _WrongFormError("made of token ids in [0, 2**24)")
    return value


def _ids(value: Any) -> list[int]:
    return [_id(value)] if type(value) is int else list(map(_id, _list(value, "token ids")))


def _run_of_ids(value: Any) -> tuple[int, ...]:
    if not (ids := _ids(value)):
        raise _WrongFormError("made of lists that each hold a token id or more")
    return tuple(ids)


def _texts(value: Any) -> list[str]:
    if not all(isinstance(text, str) and text for text in _list(value, "strings")):
        raise _WrongFormError("a list of strings that are not empty")
    return list(value)


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise _WrongFormError("a string")
    return value


def _or_in_text(form: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The same list, which may also be a string of JSON, with or without its brackets."""

    def unpacked(value: Any) -> Any:
        if not isinstance(value, str):
            return form(value)
        try:
            return form(json.loads(value if value.lstrip().startswith("[") else f"[{value}]"))
        except (ValueError, RecursionError):
            raise _WrongFormError("a list, or a string that holds one in JSON") from None

    return unpacked


def _stage_numbers(value: Any) -> list[int]:
    numbers = _list(value, "numbers")
    if not 0 < len(numbers) <= 7 or any(type(n) is not int or not 0 <= n < 7 for n in numbers):
        raise _WrongFormError("a list of 1 to 7 numbers from 0 to 6")
    return numbers


def _biases(value: Any) -> list[tuple[Any, float]]:
    """Pairs of a token (an id, a run of ids, or text) and an amount."""
    is_mapping = isinstance(value, Mapping)
    pairs = []
    for pair in value.items() if is_mapping else _list(value, "[token, bias] pairs"):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise _WrongFormError("a mapping from token to bias, or a list of [token, bias] pairs")
        token, amount = pair
        if is_mapping and isinstance(token, str) and token.removeprefix("-").isdecimal():
            token = int(token[:20])  # JSON's keys are always strings.
        token = token if isinstance(token, str) and token else _run_of_ids(token)
        pairs.append(
            (token, -math.inf if amount is False or amount == -math.inf else _number(amount))
        )
    return pairs


_FORMS: dict[str, Callable[[Any], Any]] = {
    "logit_bias": _biases,
    "sequence_bias": _biases,
    "bad_words_ids": lambda value: list(map(_run_of_ids, _list(value, "lists of token ids"))),
    "bad_words": _texts,
    "dry_sequence_breakers": _texts,
    "seed": _integer,
    "sampling_seed": _integer,
    "sampler_seed": _integer,
    "newline_id": _id,
    "sampler_order": _stage_numbers,
    "custom_token_bans": _or_in_text(_ids),
    "any": lambda value: _list(value, "token ids"),
    "texts in text": _or_in_text(_texts),
}
_FORMS_BY_DEFAULT: dict[type, Callable[[Any], Any]] = {
    bool: _flag,
    int: _integer,
    list: _ids,
    str: _text,
}


def read_ids(name: str, value: Any) -> list[int]:
    return list(_checked(name, value, _ids))


def _checked(name: str, value: Any, form: Callable[[Any], Any]) -> Any:
    try:
        return form(value)
    except _WrongFormError as error:
        raise SettingError(name, f"must be {error}, not {brief(value)}") from None


def clean(
    profile: Profile, name: str, value: Any, findings: list[Finding], in_request: bool = False
) -> Any:
    """The value as the engine will use it, or None if it passes it over.

    One that the engine would refuse is an error.
    """
    if name == profile.order.setting and profile.sampler_names:
        return _sampler_names(profile, value, findings, in_request)
    setting = profile.settings[name]
    form = _FORMS.get(setting.form or name) or _FORMS_BY_DEFAULT.get(type(setting.default), _number)
    value = _checked(name, value, form)
    if setting.remark and value == setting.remark[0] and (in_request or value != []):
        findings.append(Finding(Topic.OUT_OF_RANGE, name, setting.remark[1]))
    if name == "logit_bias":
        return [
            (token, _clamped(profile, name, amount, setting.clamp, findings))
            for token, amount in value
        ]
    if name == "dry_sequence_breakers" and len(value) > MAX_BREAKERS:
        raise SettingError(name, f"holds {len(value)} strings; the limit is {MAX_BREAKERS}")
    if isinstance(value, list | bool | str):
        return value
    if not setting.honoured.holds(value):
        message = f"{profile.name} ignores {value:g}, since it is not {setting.honoured}"
        findings.append(Finding(Topic.OUT_OF_RANGE, name, message))
        return None
    if not setting.valid.holds(value):
        raise SettingError(name, f"must be {setting.valid} in {profile.name}, not {value}")
    return _clamped(profile, name, value, setting.clamp, findings)


def _clamped(
    profile: Profile, name: str, value: Any, limits: Range, findings: list[Finding]
) -> Any:
    if limits.holds(value):
        return value
    held = float(min(max(value, limits.low), limits.high))
    findings.append(Finding(Topic.OUT_OF_RANGE, name, f"{profile.name} treats {value} as {held:g}"))
    return int(held) if isinstance(value, int) and held.is_integer() else held


def _sampler_names(
    profile: Profile, value: Any, findings: list[Finding], in_request: bool
) -> list[str]:
    """A list of names, or one string of letters or of names, as the engine's own names."""
    order = profile.order
    if order.sorts and isinstance(value, str):
        value = re.findall(r"[^\s,]+", value)
    by_letter = isinstance(value, str)
    items = value if by_letter else _checked(order.setting, value, _texts)
    if len(items) > MAX_STAGES:
        raise SettingError(order.setting, f"has {len(items):,} entries; the limit is {MAX_STAGES}")
    if order.sorts and not items:
        raise SettingError(order.setting, "must name at least one stage")
    spellings = {
        spelling: name
        for name, (letter, *aliases) in profile.sampler_names.items()
        for spelling in ((letter,) if by_letter else (name, *aliases))
    }
    is_exact = order.sorts or (order.exact_in_requests and in_request and not by_letter)
    names = []
    for item in items:
        known = closest(item.strip(), spellings, cutoff=1)
        if known and (item == spellings[known] or not is_exact):
            names.append(spellings[known])
            continue
        near = None if by_letter else closest(item, spellings)
        hint = f"; did you mean {spellings[near]}?" if near else ""
        message = f"{profile.name} has no stage {brief(item)} and drops it{hint}"
        findings.append(Finding(Topic.UNKNOWN, order.setting, message))
    return names
