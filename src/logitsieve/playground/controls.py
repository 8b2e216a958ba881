"""Stages as the page's controls, made from their declarations. Values are chain text."""

import inspect
import math
from typing import Any

from logitsieve.chain import Stage, literal
from logitsieve.stages.base import Builtin, family_of, summary_of
from logitsieve.stages.edit import Allow, LogitBias
from logitsieve.stages.parameters import (
    Biases,
    Branch,
    Choice,
    Count,
    Domain,
    Marker,
    Number,
    Tokens,
)

_HOLDS: dict[type, str] = {
    Number: "number",
    Count: "integer",
    Tokens: "list",
    Biases: "mapping",
    Marker: "marker",
    Branch: "chain",
}
_MEANING_OF_NONE = {"budget": "no limit", "closing": "the end marker"}
_STARTS: dict[type[Stage], Any] = {Allow: ["yes", "no"], LogitBias: {"the": 2.0}}


def describe(cls: type[Stage]) -> dict[str, Any]:
    domains = cls.domains() if issubclass(cls, Builtin) else {}
    return {
        "name": cls.__name__,
        "family": family_of(cls),
        "goes_first": cls is Allow,  # After a cut, its tokens would seldom be left.
        "summary": summary_of(cls).replace("`", ""),
        "parameters": [
            _control(parameter, domains.get(name), _STARTS.get(cls))
            for name, parameter in inspect.signature(cls).parameters.items()
        ],
    }


def _control(parameter: inspect.Parameter, domain: Domain | None, words: Any) -> dict[str, Any]:
    is_required, usual = parameter.default is parameter.empty, getattr(domain, "usual", None)
    plainest = words or ([] if isinstance(domain, Tokens) else 1)
    start = usual if usual is not None else plainest if is_required else parameter.default
    return {
        "name": parameter.name,
        "hint": "words or token ids" if words else str(domain or ""),
        "holds": _HOLDS.get(type(domain), "value"),
        "placeholder": _MEANING_OF_NONE.get(parameter.name, "None") * (parameter.default is None),
        "default": None if is_required else literal(parameter.default),
        "start": literal(start),
        "positional": is_required and parameter.kind is not parameter.KEYWORD_ONLY,
        "main": is_required
        or usual is not None
        or domain is None
        or parameter.name in _MEANING_OF_NONE,
        "choices": list(map(literal, domain.options)) if isinstance(domain, Choice) else None,
        "slider": _slider(domain, start),
    }


def _slider(domain: Domain | None, start: Any) -> dict[str, float] | None:
    """The range that people use. The field beside a slider takes any value."""
    if isinstance(domain, Count) and domain.stands_alone and not domain.optional:
        return {"min": domain.low, "max": min(domain.high, max(10, 5 * start)), "step": 1}
    if not isinstance(domain, Number):
        return None
    high = min(domain.high, 30 * start if 0 < start < 0.01 else max(2, 3 * start))
    step = 10.0 ** (math.floor(math.log10(high) + 0.1) - 2)
    low = max(domain.low + step * domain.above_low, -high)
    return {"min": low, "max": round(high, 9), "step": step}
