"""An engine's settings, with its defaults filled in and the chain that it really runs."""

import contextlib
import copy
import dataclasses
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from logitsieve.chain import Chain
from logitsieve.core.tokenizer import TokenTexts
from logitsieve.settings import names
from logitsieve.settings import values as forms
from logitsieve.settings.assembly import EngineStage, assemble
from logitsieve.settings.engines import older_than, profile_of
from logitsieve.settings.findings import Finding, Topic, findings_from, plain_findings, unread_in
from logitsieve.settings.profile import Profile, family_of
from logitsieve.settings.readers.source import Format, Source
from logitsieve.settings.rules import Assembly
from logitsieve.support.pickling import Plain, Versioned
from logitsieve.support.terminal import visible

Origin = Literal["stated", "base", "default"]

_END_TOKEN_USERS = ("min_new_tokens", "min_length", "min_tokens", "bad_words_ids")


@dataclass(frozen=True)
class Provenance:
    """How some settings came to be, which `audit` and `convert` need."""

    format: str
    steps: tuple[EngineStage, ...]
    origins: Mapping[str, Origin]
    end_tokens: tuple[int, ...]
    has_base: bool
    """The model's own settings were read, or do not count."""
    older: tuple["Settings", ...] = ()
    """What older versions of the engine make of the same source, where that differs."""


@dataclass(frozen=True, eq=False, repr=False)
class Settings(Versioned):
    """An engine's sampling settings, as `load_settings` and `parse_settings` return them.

    Attributes:
        engine: The engine's name, such as "llama.cpp", with its version if one was named.
        stated: The sampling settings that the source gave, under the engine's names.
        values: Every setting as the engine uses it, whether stated, taken from `base` or a default.
        chain: The stages that the engine runs with these values, in its order. If a part of the
            source was not read, this may not be the whole chain, and using it gives a warning.
        findings: A `Finding` for each thing noticed in reading. `audit` reports these and more.
    """

    engine: str
    stated: dict[str, Any]
    values: dict[str, Any]
    chain: Chain
    findings: tuple[Finding, ...] = field(repr=False, compare=False)
    _provenance: Provenance = field(repr=False, compare=False)

    def __getattribute__(self, name: str) -> Any:
        if name == "chain" and (unread := unread_in(self.findings)):
            parts = visible("; ".join(map(str, unread)))
            warnings.warn(f"the chain may be wrong, since this was not read: {parts}", stacklevel=2)
        return super().__getattribute__(name)

    def _shown(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("engine", "stated", "values", "chain")}

    def __eq__(self, other: object) -> bool:
        return self._shown() == other._shown() if isinstance(other, Settings) else NotImplemented

    def __repr__(self) -> str:
        return f"Settings({', '.join(f'{k}={v!r}' for k, v in self._shown().items())})"

    def _to_plain(self) -> Plain:
        known = vars(self._provenance) | {"steps": list(map(tuple, self._provenance.steps))}
        return {"findings": plain_findings(self.findings), "_provenance": known}

    def _from_plain(self, version: int) -> None:
        if version > 1:
            plain = vars(self)
            steps = tuple(EngineStage(*step) for step in plain["_provenance"]["steps"])
            plain["_provenance"] = Provenance(**plain["_provenance"] | {"steps": steps})
            plain["findings"] = findings_from(plain["findings"])


def provenance(settings: Settings) -> Provenance:
    return settings._provenance


def chain_of(settings: Settings) -> Chain:
    """The chain with no warning, for callers that report the unread parts themselves."""
    chain: Chain = vars(settings)["chain"]
    return chain


def build(source: Source, engine: str | None, base: Settings | None, tokenizer: Any) -> Settings:
    profile, is_named = profile_of(engine or source.engine), engine is not None
    ends = next((layer.end_tokens for layer in source.layers()[::-1] if layer.end_tokens), None)
    is_ready = isinstance(tokenizer, TokenTexts | None)  # One that is kept has read the vocabulary.
    texts = tokenizer if is_ready else TokenTexts(tokenizer)
    ends = ends or (base and provenance(base).end_tokens) or _end_of(texts and texts.tokenizer)
    end_tokens = tuple(forms.read_ids("eos_token_id", ends))

    def built(version: Profile) -> Settings:
        return _built(Assembly(version, {}, end_tokens, texts), source, is_named, base)

    newest, older = built(profile), []
    for version in older_than(profile):
        with contextlib.suppress(ValueError):  # That version refuses these settings.
            older.append(built(version))
    differing = tuple(one for one in older if chain_of(one) != chain_of(newest))
    vars(newest)["_provenance"] = dataclasses.replace(provenance(newest), older=differing)
    return newest


def _built(at: Assembly, source: Source, is_named: bool, base: Settings | None) -> Settings:
    profile, findings, layers = at.profile, at.findings, source.layers()
    if not is_named and source.reason:
        message = f"taken for {profile.name} settings, because {source.reason}"
        findings.append(Finding(Topic.ASSUMED, "", message))
    if profile.assumes:
        findings.append(Finding(Topic.ASSUMED, "", profile.assumes))
    values = {name: copy.copy(setting.default) for name, setting in profile.settings.items()}
    origins: dict[str, Origin] = dict.fromkeys(values, "default")

    def lay(origin: Origin, given: Mapping[str, Any], in_request: bool = False) -> None:
        for name, value in given.items():
            if (clean := forms.clean(profile, name, value, findings, in_request)) is not None:
                values[name], origins[name] = clean, origin

    stated, sorted_out = dict[str, Any](), []
    for layer in layers:
        findings += layer.findings
        sorted_out.append(names.sort_out(profile, layer, is_named, findings))
    uses_model = all(layer.uses_model for layer in layers)
    if base is not None and uses_model:
        lay("base", _inherit(profile, base, findings))
    elif base is not None:
        message = "the model's own settings do not apply here, so only its end tokens were taken"
        findings.append(Finding(Topic.NOTE, "", message))
    for layer, (its_own, effective) in zip(layers, sorted_out, strict=True):
        lay("default", profile.openai_defaults if layer.openai_style else {})
        lay("stated", effective, layer.format in (Format.REQUEST, Format.SILLYTAVERN))
        stated |= {k: v for k, v in its_own.items() if v is not None or k not in stated}
    if origins.get(order := profile.order.setting) == "stated":
        stated[order] = list(values[order])
    if source.end_tokens and any(stated.get(name) for name in _END_TOKEN_USERS):
        stated["eos_token_id"] = source.end_tokens

    at.values = values
    steps = tuple(assemble(at))
    has_base = base is not None or not uses_model
    return Settings(
        profile.name,
        stated,
        values,
        Chain(step.runnable for step in steps),
        tuple(dict.fromkeys(findings)),
        Provenance(source.format.value, steps, origins, at.end_tokens, has_base),
    )


def _end_of(tokenizer: Any) -> list[int]:
    token = getattr(tokenizer, "eos_token_id", None)
    return [] if token is None else [token]


def _inherit(profile: Profile, base: Settings, findings: list[Finding]) -> dict[str, Any]:
    origins = provenance(base).origins
    given = {name: base.values[name] for name, origin in origins.items() if origin != "default"}
    findings += unread_in(base.findings)
    if family_of(base.engine) != profile.family:
        return names.from_model(profile, given, findings)
    findings += [
        finding
        for finding in base.findings
        if finding.topic == Topic.UNKNOWN or finding.setting in profile.unmodelled
    ]
    return given


def changed(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """The same settings with some values replaced. Text is left unresolved."""
    profile, earlier = profile_of(settings.engine), provenance(settings)
    values = settings.values | {k: v for k, v in changes.items() if k in profile.settings}
    kept = [f for f in settings.findings if f.setting in profile.unmodelled.keys() - changes.keys()]
    steps = tuple(assemble(Assembly(profile, values, earlier.end_tokens, None, kept)))
    chain, later = Chain(step.runnable for step in steps), dataclasses.replace(earlier, steps=steps)
    return Settings(settings.engine, settings.stated, values, chain, tuple(kept), later)
