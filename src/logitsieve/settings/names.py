"""Which of a source's names an engine acts on. All the others become findings."""

import copy
from collections.abc import Mapping
from typing import Any

from logitsieve.settings.engines import PROFILES, native_name
from logitsieve.settings.findings import Finding, Topic
from logitsieve.settings.profile import Profile
from logitsieve.settings.readers.source import MODEL_FILES, Source
from logitsieve.stages.parameters import brief
from logitsieve.syntax import closest

MOST_SUGGESTIONS = 50

Values = dict[str, Any]


def sort_out(profile: Profile, source: Source, findings: list[Finding]) -> tuple[Values, Values]:
    """What the source states under this engine's names, and the part of it that takes effect."""
    if source.format in MODEL_FILES and source.engine != profile.name:
        taken = from_model(profile, source.entries, findings)
        return taken, {name: value for name, value in taken.items() if value is not None}
    stated, effective, unknown = {}, {}, []
    for name, value in source.entries.items():
        if profile.can_state(name) or (source.format == "GGUF" and name in profile.from_model):
            own = profile.aliases.get(name, name)
            stated[own] = copy.copy(value)
            if value is not None:
                effective[own] = value
        elif name in profile.unmodelled:
            if value not in (None, profile.unmodelled[name]):
                stated[name] = value
                findings.append(Finding(Topic.LEFT_OUT, name, "no chain can do this", True))
        elif name in profile.ignores:
            stated[name] = value
            findings.append(Finding(Topic.NO_EFFECT, name, profile.ignores[name]))
        elif value is not None:
            unknown.append(name)
    findings += [_unknown(profile, name) for name in unknown[:MOST_SUGGESTIONS]]
    if rest := unknown[MOST_SUGGESTIONS:]:
        message = f"{len(rest):,} more names are unknown: {brief(rest)}"
        findings.append(Finding(Topic.UNKNOWN, "", message))
    return stated, effective


def _unknown(profile: Profile, name: str) -> Finding:
    message, own = f"{profile.name} has no such setting", native_name(name, profile)
    others = [other.name for other in PROFILES.values() if other.knows(name)]
    if own and profile.can_state(own):
        message += f"; it calls it {own}"
    elif others:
        message += f"; it belongs to {', '.join(others)}"
    elif near := closest(name, filter(profile.can_state, profile.settings), cutoff=0.75):
        message += f"; did you mean {near}?"
    return Finding(Topic.UNKNOWN, name[:80], message)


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
