"""The changes that make settings greedy. Each set is proved on the changed settings."""

from collections.abc import Collection
from typing import Any, NamedTuple

from logitsieve.settings.auditing.unknown_settings import could_overturn, is_argmax
from logitsieve.settings.engines import native_name, profile_of
from logitsieve.settings.settings import Settings, changed, provenance

Changes = dict[str, Any]


class Advice(NamedTuple):
    changes: Changes
    out_of_reach: tuple[str, ...] = ()
    """Settings that stand in the way, or could, and that this kind of source cannot give."""


def advise(settings: Settings) -> Advice:
    profile = profile_of(settings.engine)
    barred = {*provenance(settings).out_of_reach}
    barred |= {name for name in profile.settings if not profile.can_state(name)}
    changes = _fewest_changes(settings, barred)
    if changes is None:
        return Advice({}, tuple(n for n in _fewest_changes(settings, ()) or () if n in barred))
    greedy = changed(settings, changes)
    risks = could_overturn(greedy)
    pins = {name: _pinned(greedy, name) for name in risks if name not in barred}
    # What a reader saw and could not put into the values must simply go.
    from_values = changed(settings, {}).findings
    gone = {f.setting: None for f in settings.findings if f.moves_top and f not in from_values}
    return Advice(changes | pins | gone, tuple(name for name in risks if name in barred))


def _pinned(settings: Settings, name: str) -> Any:
    profile = profile_of(settings.engine)
    if name in profile.unmodelled:
        return profile.unmodelled[name]
    value = settings.values[name]
    return profile.settings[name].neutral if value is None else value


def _fewest_changes(settings: Settings, barred: Collection[str]) -> Changes | None:
    """Turn everything off, then take back each change that the proof does not need."""
    profile = profile_of(settings.engine)

    def proves(changes: Changes) -> bool:
        try:
            return is_argmax(changed(settings, changes))
        except ValueError:  # The engine refuses this mix of values.
            return False

    def without(name: str) -> Changes:
        return {key: value for key, value in changes.items() if key != name}

    if proves({}):
        return {}
    greedy = dict(profile.greedy)
    if any(name in barred for name in greedy):
        greedy = {native_name("temperature", profile) or "temperature": 0.0}
    changes = {name: setting.neutral for name, setting in profile.settings.items()}
    changes |= {
        f.setting: profile.unmodelled[f.setting]
        for f in settings.findings
        if f.moves_top and f.setting in profile.unmodelled
    }
    changes = {name: value for name, value in (changes | greedy).items() if name not in barred}
    if not proves(changes):
        return None
    # Secondary settings come late in a profile, and go first. What makes it greedy goes last.
    order = [*(name for name in reversed(changes) if name not in greedy), *greedy]
    while needless := next((n for n in order if n in changes and proves(without(n))), None):
        changes = without(needless)
    return changes
