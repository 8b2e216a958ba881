"""The values that bring an engine nearest to some stages: its profile, read backwards."""

import math
from collections.abc import Iterable
from typing import Any

from logitsieve.chain import Stage
from logitsieve.settings.profile import Mode, Profile, Setting, Slot
from logitsieve.stages.edit import Ban, LogitBias
from logitsieve.stages.parameters import ids_of
from logitsieve.stages.rank import Greedy, TopK

Values = dict[str, Any]

WHOLE_CONTEXT = 2**20
"""Stands for a whole history, since today's llama.cpp refuses a window of -1."""


def all_off(profile: Profile) -> Values:
    """The values that turn off every stage that can run, so that no default acts unseen."""
    switches = [slot.setting for mode in profile.modes for slot in mode.slots]
    switches += [name for mode in profile.modes for name in mode.when]
    return {
        name: setting.neutral
        for name, setting in profile.settings.items()
        if name in switches and profile.can_state(name) and setting.neutral not in (None, [])
    }


def fit(profile: Profile, stages: list[Stage], end_tokens: tuple[int, ...]) -> Values:
    mode, values = _mode_for(profile, stages), all_off(profile)
    filled: list[Slot] = []
    listed: list[str] = []
    for stage in stages:
        if isinstance(stage, Greedy):
            values |= profile.greedy
            listed += [slot.listed_as for slot in mode.listed if slot.setting in profile.greedy]
            continue
        if any(_is_always_there(profile, slot, stage) for slot in mode.slots):
            continue
        for slot in mode.slots:
            found = _values_for(profile, slot, stage, end_tokens)
            if found is None or not profile.can_state(slot.setting):
                continue
            if slot.stage is LogitBias:  # It can hold a ban as well as the biases.
                found[slot.setting] += values.get(slot.setting, [])
            elif slot in filled:
                continue
            values |= {name: value for name, value in found.items() if profile.can_state(name)}
            if slot.rule == "end tokens" and profile.family == "transformers":
                values["eos_token_id"] = list(end_tokens)  # The others ask the model.
            if slot.rule == "spare the newline":
                values["penalize_nl"] = True
            filled.append(slot)
            listed.append(slot.listed_as)
            break
    if profile.can_state(profile.order.setting) and mode.listed:
        values = {profile.order.setting: _order(profile, listed)} | values
    return values


def _is_always_there(profile: Profile, slot: Slot, stage: Stage) -> bool:
    is_fixed = slot.stage is TopK and not profile.can_state(slot.setting)
    return is_fixed and stage == TopK(profile.settings[slot.setting].default)


def _order(profile: Profile, listed: list[str]) -> list[Any]:
    names = list(dict.fromkeys(filter(None, listed)))
    if profile.order.setting == "samplers":
        return names or ["temperature"]
    # The other engines expect every stage in the list. Those that are off can stand anywhere.
    every = {str(name): name for name in profile.settings[profile.order.setting].default}
    indices = [index for index, name in enumerate(every) if name in names]
    order = list(every)
    for index, name in zip(indices, names, strict=True):
        order[index] = name
    return [every[name] for name in order]


def _mode_for(profile: Profile, stages: Iterable[Stage]) -> Mode:
    """The usual mode, unless a stage is found only in another."""
    usual = profile.modes[-1]
    lacking = {type(stage) for stage in stages} - {slot.stage for slot in usual.slots} - {Greedy}
    for mode in profile.modes:
        if any(slot.stage in lacking and profile.can_state(slot.setting) for slot in mode.slots):
            return mode
    return usual


def _values_for(
    profile: Profile, slot: Slot, stage: Stage, end_tokens: tuple[int, ...]
) -> Values | None:
    if isinstance(stage, Ban):
        return _values_for_ban(slot, stage, end_tokens)
    if type(stage) is not slot.stage:
        return None
    values: Values = {
        name: getattr(stage, parameter, True) for parameter, name in slot.takes.items()
    }
    if isinstance(stage, LogitBias):
        return _biases(slot, ((ids_of(key), amount) for key, amount in stage.bias.items()))
    if slot.rule == "ten-thousandths":
        values[slot.setting] = float(f"{values[slot.setting] * 1e4:.13g}")
    if slot.rule == "range around temperature":
        high, low = values["dynatemp_range"], values["temperature"]
        middle, reach = (high + low) / 2, (high - low) / 2
        values["temperature"], values["dynatemp_range"] = (
            float(f"{x:.13g}") for x in (middle, reach)
        )
    if (window := slot.takes.get("window")) and values[window] is None:
        takes_zero = profile.whole_history == 0 and profile.settings[window].clamp.holds(0)
        values[window] = 0 if takes_zero else WHOLE_CONTEXT
    if (keep := slot.takes.get("min_keep")) and values[keep] == 1:
        del values[keep]
    if breakers := slot.takes.get("breakers"):
        values[breakers] = [text for text in values[breakers] if isinstance(text, str)]
    return {name: _within(profile.settings[name], value) for name, value in values.items()}


def _within(setting: Setting, value: Any) -> Any:
    if isinstance(value, bool):
        return value
    if not isinstance(value, int | float):
        return list(value)
    low, high, ends = setting.valid
    return type(value)(min(max(value, low if ends[0] == "[" else low + 1e-9), high))


def _biases(slot: Slot, pairs: Iterable[tuple[tuple[int, ...], float]]) -> Values:
    takes_runs = slot.setting == "sequence_bias"
    return {slot.setting: [(ids, amount) for ids, amount in pairs if takes_runs or len(ids) == 1]}


def _values_for_ban(slot: Slot, ban: Ban, end_tokens: tuple[int, ...]) -> Values | None:
    runs = [ids_of(item) for item in ban.ids if not isinstance(item, str)]
    single = [ids[0] for ids in runs if len(ids) == 1]
    all_single = len(single) == len(list(ban.ids))
    if slot.setting == "logit_bias" and ban.until is None and runs:
        return _biases(slot, ((ids, -math.inf) for ids in runs))
    if slot.stage is not Ban:
        return None
    if "until" in slot.takes:
        fits = (
            ban.until and all_single and ban.count_prompt == slot.fixed.get("count_prompt", False)
        )
        if fits and set(single) == set(end_tokens):
            return {slot.setting: ban.until}
    elif ban.until == slot.fixed.get("until") and slot.rule != "end tokens":
        if slot.setting == "bad_words_ids":
            return None if all_single or not runs else {slot.setting: runs}
        if slot.setting == "bad_words":
            words = [item for item in ban.ids if isinstance(item, str)]
            return None if runs else {slot.setting: words}
        if all_single:
            return {slot.setting: single}
    return None
