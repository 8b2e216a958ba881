"""An engine's settings, with its defaults filled in and the chain that it really runs."""

import contextlib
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
from logitsieve.settings.engines import older_than, profile_of
from logitsieve.settings.findings import (
    Finding,
    Topic,
    findings_from,
    missing_from_chain,
    plain_findings,
    unread_in,
)
from logitsieve.settings.profile import Profile, family_of
from logitsieve.settings.readers.source import MODEL_FILES, Format, Source
from logitsieve.settings.rules import Assembly
from logitsieve.settings.writers import Spelling
from logitsieve.support.pickling import Plain, Versioned, public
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
    unseen: tuple[str, ...] = ()
    """Settings that have their defaults here, though the model or the server may give others."""
    out_of_reach: tuple[str, ...] = ()
    """Settings that the engine has, and does not take from this kind of source."""
    spelling: Spelling | None = None
    is_server: bool = False


@public
@dataclass(frozen=True, eq=False, repr=False)
class Settings(Versioned):
    """An engine's sampling settings, as `load_settings` and `parse_settings` return them.

    Attributes:
        engine: The engine's name, such as "llama.cpp", with its version if one was named.
        stated: The sampling settings that the source gave, under the engine's names.
        values: Every setting as the engine uses it, whether stated, taken from `base` or a default.
        chain: The stages that the engine runs with these values, in its order. Without a tokenizer,
            banned words and DRY's breakers stay as text, for `resolve_text`. Reading it raises a
            `ValueError` if a part of the source was not read, or cannot be put in a chain.
        findings: A `Finding` for each thing noticed in reading. `audit` reports these and more.
    """

    engine: str
    stated: dict[str, Any]
    values: dict[str, Any]
    chain: Chain
    findings: tuple[Finding, ...] = field(repr=False, compare=False)
    _provenance: Provenance = field(repr=False, compare=False)

    def __getattribute__(self, name: str) -> Any:
        if name == "chain" and (missing := missing_from_chain(self.findings)):
            parts = visible("; ".join(map(str, missing)))
            problem = "not read" if unread_in(missing) else "left out"
            raise ValueError(
                f"the engine's chain is not known, since a part was {problem}: {parts}. "
                "Use .partial_chain for the chain without it"
            )
        return super().__getattribute__(name)

    @property
    def partial_chain(self) -> Chain:
        """The chain without whatever makes `chain` raise. It can differ from the engine's."""
        chain: Chain = vars(self)["chain"]
        return chain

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
        plain = vars(self)
        if version > 1:
            steps = tuple(EngineStage(*step) for step in plain["_provenance"]["steps"])
            plain["_provenance"] = Provenance(**plain["_provenance"] | {"steps": steps})
            plain["findings"] = findings_from(plain["findings"])
        # Earlier releases took text out of the chain, but kept it in the steps.
        dropped = [f for f in self.findings if "a tokenizer, so the chain runs" in f.message]
        if dropped:
            steps = tuple(step._replace(runnable=step.stage) for step in self._provenance.steps)
            plain["_provenance"] = dataclasses.replace(self._provenance, steps=steps)
            plain["chain"] = Chain(step.stage for step in steps)
            plain["findings"] = tuple(f for f in self.findings if f not in dropped)


def provenance(settings: Settings) -> Provenance:
    return settings._provenance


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
    differing = tuple(one for one in older if one.partial_chain != newest.partial_chain)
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
        lay("base", _inherit(profile, base, layers, findings))
    elif base is not None:
        message = "the model's own settings do not apply here, so only its end tokens were taken"
        findings.append(Finding(Topic.NOTE, "", message))
    for layer, (its_own, effective) in zip(layers, sorted_out, strict=True):
        inherited = tuple(name for name, origin in origins.items() if origin != "default")
        lay("default", profile.openai_defaults if layer.openai_style else {})
        lay("stated", effective, layer.format in (Format.REQUEST, Format.SILLYTAVERN))
        stated |= {k: v for k, v in its_own.items() if v is not None or k not in stated}
    if origins.get(order := profile.order.setting) == "stated":
        stated[order] = list(values[order])
    if source.end_tokens and any(stated.get(name) for name in _END_TOKEN_USERS):
        stated["eos_token_id"] = source.end_tokens

    at.values = values
    steps = tuple(assemble(at))
    has_base = not uses_model or (base is not None and _covers_the_model(base))
    forced = profile.openai_defaults if source.openai_style else {}
    unseen = _unseen(profile, layers, base if uses_model else None, has_base)
    unseen -= {name for name, origin in origins.items() if origin != "default"}
    unseen -= {*forced, *_overridden(profile, layers)}
    is_for_generate = profile.family == "transformers" and not source.is_models_own
    known = Provenance(
        source.format.value,
        steps,
        origins,
        at.end_tokens,
        has_base,
        unseen=tuple(name for name in (*values, *profile.unmodelled) if name in unseen),
        out_of_reach=names.out_of_reach(profile, source),
        spelling=Spelling(
            parent_key=source.parent_key,
            is_python=source.is_python or is_for_generate,
            written=names.as_written(profile, source),
            inherited=(*inherited, *sorted(unseen), *_unmodelled_in(profile, base)),
        ),
        is_server=any(layer.is_server for layer in layers),
    )
    chain = Chain(step.runnable for step in steps)
    return Settings(profile.name, stated, values, chain, tuple(dict.fromkeys(findings)), known)


def _covers_the_model(base: Settings) -> bool:
    """A server's command has the model's settings beneath it in turn."""
    return provenance(base).has_base or not provenance(base).is_server


def _unseen(
    profile: Profile, layers: list[Source], base: Settings | None, has_base: bool
) -> set[str]:
    unseen = {name for layer in layers for name in layer.unseen}
    if base is not None and provenance(base).is_server:
        unseen.update(provenance(base).unseen)
    is_own = any(layer.is_models_own for layer in layers)
    if not has_base and not is_own:
        unseen |= profile.from_native_model
    is_whole = layers[-1].format in MODEL_FILES and (is_own or profile.family != "transformers")
    return unseen if has_base or is_whole else unseen | profile.from_model


def _overridden(profile: Profile, layers: list[Source]) -> set[str]:
    """The settings beyond any chain that the source gives, if only to turn them off."""
    return {name for layer in layers for name in layer.entries if name in profile.unmodelled}


def _unmodelled_in(profile: Profile, base: Settings | None) -> list[str]:
    return [f.setting for f in (base.findings if base else ()) if f.setting in profile.unmodelled]


def _end_of(tokenizer: Any) -> list[int]:
    token = getattr(tokenizer, "eos_token_id", None)
    return [] if token is None else [token]


def _inherit(
    profile: Profile, base: Settings, layers: list[Source], findings: list[Finding]
) -> dict[str, Any]:
    known = provenance(base)
    given = {name: base.values[name] for name, how in known.origins.items() if how != "default"}
    findings += unread_in(base.findings)
    if family_of(base.engine) != profile.family:
        return names.from_model(profile, given, findings)
    if known.is_server and layers[-1].openai_style:
        for name in sorted(profile.openai_resets & base.stated.keys() & given.keys()):
            findings.append(Finding(Topic.NO_EFFECT, name, names.RESET))
            del given[name]
    overridden, from_values = _overridden(profile, layers), changed(base, {}).findings
    for finding in base.findings:
        # What follows from the values will be found again, if it still holds.
        is_beyond = finding.setting in profile.unmodelled or (
            finding.topic == Topic.LEFT_OUT and finding not in from_values
        )
        if finding.topic == Topic.UNKNOWN or (is_beyond and finding.setting not in overridden):
            findings.append(finding)
    return given


def changed(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """The same settings with some values replaced. Text is left unresolved."""
    profile, earlier = profile_of(settings.engine), provenance(settings)
    values = settings.values | {k: v for k, v in changes.items() if k in profile.settings}
    kept = [f for f in settings.findings if f.setting in profile.unmodelled.keys() - changes.keys()]
    steps = tuple(assemble(Assembly(profile, values, earlier.end_tokens, None, kept)))
    unseen = tuple(name for name in earlier.unseen if name not in changes)
    later = dataclasses.replace(earlier, steps=steps, unseen=unseen)
    chain = Chain(step.runnable for step in steps)
    return Settings(settings.engine, settings.stated, values, chain, tuple(kept), later)
