"""Settings that go to the target by name, since no stage holds all that they mean."""

from typing import Any, NamedTuple

from logitsieve.settings.converting.fitting import WHOLE_CONTEXT, all_off
from logitsieve.settings.engines import native_name, profile_of
from logitsieve.settings.findings import Topic
from logitsieve.settings.profile import Profile
from logitsieve.settings.settings import Settings, provenance

_SEEDS = ("seed", "sampling_seed", "sampler_seed")
_NEGATIVE_PROMPTS = ("cfg_negative_prompt", "negative_prompt")


class Carried(NamedTuple):
    sources: set[str]
    """Their names in the source."""
    values: dict[str, Any]
    """Their values, under the target's names."""


def carried_over(source: Settings, target: Profile) -> Carried:
    own, known = profile_of(source.engine), provenance(source)
    running = {step.settings[0] for step in known.steps}
    running |= {finding.setting for finding in source.findings if finding.topic == Topic.LEFT_OUT}
    # An engine knows its model's end tokens, so these hold for any model, as ids would not.
    ends = running & _banning_end_tokens(own)
    if source.values.get("stop_token_ids") and ends:
        ends = {*ends, "stop_token_ids"} if target.can_state("stop_token_ids") else set()
    names = {name: native_name(name, target) for name in (*_SEEDS, *_NEGATIVE_PROMPTS, *ends)}
    takers = {*_SEEDS, *_NEGATIVE_PROMPTS, *_banning_end_tokens(target), "stop_token_ids"}
    names = {name: theirs for name, theirs in names.items() if theirs in takers}
    if "penalize_nl" in running and target.can_state("penalize_nl"):
        names["penalize_nl"] = "penalize_nl"
    given = {
        name: theirs
        for name, theirs in names.items()
        if theirs and target.can_state(theirs) and source.values.get(name) not in (None, "")
    }
    values = {theirs: source.values[name] for name, theirs in given.items()}
    if target.family == "transformers" and ends & given.keys() and known.end_tokens:
        values["eos_token_id"] = list(known.end_tokens)
    return Carried(set(given), values)


def _banning_end_tokens(profile: Profile) -> set[str]:
    return {slot.setting for slot in profile.modes[-1].slots if slot.rule == "end tokens"}


def own_values(source: Settings, profile: Profile) -> dict[str, Any]:
    """Settings for their own engine: all that was given, and every default that could act."""
    known = provenance(source)
    used = {name for step in known.steps for name in step.settings}
    given = {name for name, origin in known.origins.items() if origin != "default"}
    wanted = used | given | {profile.order.setting, *all_off(profile)}
    values = {
        name: source.values[name]
        for name in filter(profile.can_state, profile.settings)
        if name in wanted and source.values.get(name) is not None
    }
    for slot in profile.modes[-1].slots:
        if (window := slot.takes.get("window")) and values.get(window) == -1:
            is_refused = profile.settings[window].remark is not None
            values[window] = WHOLE_CONTEXT if is_refused else -1
    if "dry_sequence_breakers" not in used:
        values.pop("dry_sequence_breakers", None)
    beside = (
        *profile.unmodelled,
        "ignore_eos",
        "eos_token_id" * (profile.family == "transformers"),
    )
    return values | {name: source.stated[name] for name in beside if name in source.stated}
