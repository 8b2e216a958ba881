"""An engine's settings, with its defaults filled in and the chain that it really runs."""

import copy
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from logitsieve.chain import Chain
from logitsieve.core.tokenizer import TokenTexts
from logitsieve.settings import names
from logitsieve.settings import values as forms
from logitsieve.settings.assembly import EngineStage, assemble
from logitsieve.settings.engines import PROFILES, profile_of
from logitsieve.settings.findings import Finding, Topic, findings_from, plain_findings
from logitsieve.settings.profile import Profile
from logitsieve.settings.readers.source import Source
from logitsieve.settings.rules import Assembly
from logitsieve.support.pickling import Plain, Versioned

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


@dataclass(frozen=True)
class Settings(Versioned):
    """An engine's sampling settings, as `load_settings` and `parse_settings` return them.

    Attributes:
        engine: The engine's name, such as "llama.cpp".
        stated: The sampling settings that the source gave, under the engine's names.
        values: Every setting as the engine uses it, whether stated, taken from `base` or a default.
        chain: The stages that the engine runs with these values, in its order.
        findings: A `Finding` for each thing noticed in reading. `audit` reports these and more.
    """

    engine: str
    stated: dict[str, Any]
    values: dict[str, Any]
    chain: Chain
    findings: tuple[Finding, ...] = field(repr=False, compare=False)
    _provenance: Provenance = field(repr=False, compare=False)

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


def build(source: Source, engine: str | None, base: Settings | None, tokenizer: Any) -> Settings:
    profile = profile_of(engine or source.engine)
    findings = list(source.findings)
    if engine is None and source.reason:
        message = f"taken for {profile.name} settings, because {source.reason}"
        findings.insert(0, Finding(Topic.ASSUMED, "", message))
    stated, effective = names.sort_out(profile, source, findings)
    layers: list[tuple[Origin, Mapping[str, Any]]] = [
        ("base", {} if base is None else _inherit(profile, base, findings)),
        ("default", profile.openai_defaults if source.openai_style else {}),
        ("stated", effective),
    ]
    values = {name: copy.copy(setting.default) for name, setting in profile.settings.items()}
    origins: dict[str, Origin] = dict.fromkeys(values, "default")
    for origin, layer in layers:
        for name, value in layer.items():
            values[name], origins[name] = forms.clean(profile, name, value, findings), origin
    if origins.get("samplers") == "stated":
        stated["samplers"] = list(values["samplers"])

    ends = source.end_tokens or (base and provenance(base).end_tokens) or _end_of(tokenizer)
    end_tokens = tuple(forms.read_ids("eos_token_id", ends))
    if source.end_tokens and any(stated.get(name) for name in _END_TOKEN_USERS):
        stated["eos_token_id"] = source.end_tokens
    texts = None if tokenizer is None else TokenTexts(tokenizer)
    steps = tuple(assemble(Assembly(profile, values, end_tokens, texts, findings)))
    return Settings(
        profile.name,
        stated,
        values,
        Chain(step.runnable for step in steps),
        tuple(dict.fromkeys(findings)),
        Provenance(source.format, steps, origins, end_tokens, base is not None),
    )


def _end_of(tokenizer: Any) -> list[int]:
    token = getattr(tokenizer, "eos_token_id", None)
    return [] if token is None else [token]


def _inherit(profile: Profile, base: Settings, findings: list[Finding]) -> dict[str, Any]:
    origins = provenance(base).origins
    given = {name: base.values[name] for name, origin in origins.items() if origin != "default"}
    if base.engine != profile.name:
        return names.from_model(profile, given, findings)
    findings += [
        finding
        for finding in base.findings
        if finding.topic == Topic.UNKNOWN or finding.setting in profile.unmodelled
    ]
    return given


def changed(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """The same settings with some values replaced. Text is left unresolved."""
    profile, earlier = PROFILES[settings.engine], provenance(settings)
    values = settings.values | {k: v for k, v in changes.items() if k in profile.settings}
    kept = [f for f in settings.findings if f.setting in profile.unmodelled.keys() - changes.keys()]
    steps = tuple(assemble(Assembly(profile, values, earlier.end_tokens, None, kept)))
    chain, later = Chain(step.runnable for step in steps), dataclasses.replace(earlier, steps=steps)
    return Settings(settings.engine, settings.stated, values, chain, tuple(kept), later)
