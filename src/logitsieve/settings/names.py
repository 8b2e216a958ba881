"""Which of a source's names an engine acts on. All the others become findings."""

import copy
from collections.abc import Mapping
from typing import Any

from logitsieve.settings.engines import PROFILES, native_name
from logitsieve.settings.findings import Finding, Topic
from logitsieve.settings.profile import Profile
from logitsieve.settings.readers import leftovers
from logitsieve.settings.readers.source import MODEL_FILES, Format, Source
from logitsieve.stages.parameters import brief
from logitsieve.syntax import closest

MOST_SUGGESTIONS = 50
RESET = "the OpenAI-style routes put their own default in its place"

Values = dict[str, Any]


def sort_out(
    profile: Profile, source: Source, is_named: bool, findings: list[Finding]
) -> tuple[Values, Values]:
    """What the source states under this engine's names, and the part of it that takes effect."""
    if source.format in MODEL_FILES and source.engine != profile.family:
        taken = from_model(profile, source.entries, findings)
        return taken, {name: value for name, value in taken.items() if value is not None}
    ignores_unknown = source.ignores_unknown or (
        is_named and source.engine not in ("", profile.family)
    )
    stated: Values = {}
    effective, unknown = {}, []
    for name, value in source.entries.items():
        own = _own_name(profile, source, name)
        part = leftovers.unknown_in(value)
        if own and (why := _why_not_taken(profile, source, own)):
            if value is not None:
                findings.append(Finding(Topic.NO_EFFECT, name, why))
        elif own and part and _is_beside_the_point(own, source):
            findings.append(Finding(Topic.NOTE, name, "its value is not in the text"))
        elif own and part:
            message = f"it gives {name}, and its value is not in the text"
            findings.append(Finding(Topic.UNREAD, part.text[:80], message))
        elif own:
            if stated.get(own) not in (None, value) and value is not None:
                message = f"{own} is given twice, as {brief(stated[own])} and {brief(value)}"
                findings.append(Finding(Topic.UNREAD, name, message))
            stated[own] = copy.copy(value)
            if value is not None:
                effective[own] = value
        elif name in profile.unmodelled:
            if value not in (None, profile.unmodelled[name]) and value not in ([], "", {}):
                stated[name] = part.text if part else value
                findings.append(_lacking(name))
        elif name in profile.ignores and (ignores_unknown or not _is_in_doubt(source, name)):
            stated[name] = part.text if part else value
            findings.append(Finding(Topic.NO_EFFECT, name, profile.ignores[name]))
        elif value is not None:
            unknown.append(name)
    findings += _unknown_names(profile, source, unknown, ignores_unknown)
    return stated, effective


def _own_name(profile: Profile, source: Source, name: str) -> str | None:
    if profile.can_state(name) or (source.format == Format.GGUF and name in profile.from_model):
        return profile.aliases.get(name, name)
    own = profile.openai_aliases.get(name) if source.openai_style else None
    return None if own in source.entries else own


def _why_not_taken(profile: Profile, source: Source, name: str) -> str | None:
    if source.format == Format.ENVIRONMENT and name not in profile.environment:
        return f"{profile.name} does not take it from the environment"
    if source.openai_style and name not in (profile.openai_only or (name,)):
        return f"{profile.name} does not take it from an OpenAI-style request"
    return None


def out_of_reach(profile: Profile, source: Source) -> tuple[str, ...]:
    """The settings that would have no effect if they were added to this source."""
    is_anothers = source.format == Format.GENERATION_CONFIG and profile.family != "transformers"
    return tuple(
        name
        for name in profile.settings
        if not profile.can_state(name)
        or (source.openai_style and _why_not_taken(profile, source, name))
        or (is_anothers and profile.from_model and name not in profile.from_model)
    )


def as_written(profile: Profile, source: Source) -> dict[str, str]:
    """The name under which the source gives each setting, which may be an alias."""
    owns = {name: _own_name(profile, source, name) for name in source.entries}
    return {own: name for name, own in owns.items() if own}


def _is_beside_the_point(name: str, source: Source) -> bool:
    """Whether the chain is the same for any value."""
    holds_back_the_end = source.entries.keys() & {"min_tokens", "min_new_tokens"}
    return "seed" in name or (name == "stop_token_ids" and not holds_back_the_end)


def _lacking(name: str) -> Finding:
    if "processor" in name or name in ("custom_generate", "prefix_allowed_tokens_fn"):
        return Finding(Topic.UNREAD, name, "it is code, which could do anything to the logits")
    return Finding(Topic.LEFT_OUT, name, "no chain can do this", True)


def _is_in_doubt(source: Source, name: str) -> bool:
    """Whether a name that the assumed engine ignores would decide the matter in another."""
    return name == "do_sample" and source.entries[name] is not True


def is_off(name: str, value: Any) -> bool:
    """Whether the value does nothing in every engine that has the name."""
    offs = [p.settings[name].neutral for p in PROFILES.values() if name in p.settings]
    offs += [p.unmodelled[name] for p in PROFILES.values() if name in p.unmodelled]
    if not isinstance(value, int | float):
        return isinstance(value, str | list | tuple | Mapping) and not value
    return bool(offs) and all(value == off for off in offs)


def _unknown_names(
    profile: Profile, source: Source, names: list[str], ignores_unknown: bool
) -> list[Finding]:
    findings, rest = list[Finding](), []
    for count, name in enumerate(names):
        value, is_listed = source.entries[name], count < MOST_SUGGESTIONS
        # A wrapper is another program's doing, so what the engine would ignore is no guide.
        is_wrapper = name not in leftovers.known_names()
        inner = next(leftovers.suspects_in(value, name), None) if is_wrapper else None
        in_doubt = not ignores_unknown and leftovers.is_suspect(name, or_misspelled=is_listed)
        if not inner and (not in_doubt or is_off(name, value)):
            findings += [_unknown(profile, name, Topic.UNKNOWN)] if is_listed else []
            rest += [] if is_listed else [name]
        elif len(findings) < 2 * MOST_SUGGESTIONS:
            message = f"it could hold sampling settings: {(inner or '')[:120]}"
            wrapped = Finding(Topic.UNREAD, name[:80], message)
            findings.append(wrapped if inner else _unknown(profile, name, Topic.UNREAD))
    if rest:
        message = f"{len(rest):,} more names are unknown: {brief(rest)}"
        findings.append(Finding(Topic.UNKNOWN, "", message))
    return findings


def _unknown(profile: Profile, name: str, topic: Topic) -> Finding:
    message, own = f"{profile.name} has no such setting", native_name(name, profile)
    others = [other.name for other in PROFILES.values() if other.knows(name)]
    if own and profile.can_state(own):
        message += f"; it calls it {own}"
    elif others:
        message += f"; it belongs to {', '.join(others)}"
    elif near := closest(name, filter(profile.can_state, profile.settings), cutoff=0.75):
        message += f"; did you mean {near}?"
    return Finding(topic, name[:80], message)


def from_model(profile: Profile, given: Mapping[str, Any], findings: list[Finding]) -> Values:
    """The part of a model's own settings that this engine picks up."""
    taken, not_taken = {}, f"{profile.name} does not take it from a model's file"
    for name, value in given.items():
        own = native_name(name, profile)
        if own and own in profile.from_model:
            taken[own] = value
        elif value is not None:
            findings.append(
                Finding(Topic.NO_EFFECT, name[:80], profile.ignores.get(name, not_taken))
            )
    return taken
