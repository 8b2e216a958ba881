"""From an engine's values to the stages that it runs."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from logitsieve.settings.profile import Mode, Profile, Range, Slot
from logitsieve.settings.rules import RULES, Assembly
from logitsieve.settings.values import SettingError
from logitsieve.stages.base import Builtin

TURNED_OFF = "this value turns it off"


class EngineStage(NamedTuple):
    """A stage of an engine's chain, and where it came from."""

    stage: Builtin
    """As the settings give it. It may name text."""
    runnable: Builtin
    """With ids for that text, if there is a tokenizer."""
    settings: tuple[str, ...]
    """Those that it is made from, the one that turned it on first."""


Step = EngineStage  # Pickles of format 1 name it so.


def _holds(conditions: Mapping[str, Range], values: Mapping[str, Any]) -> bool:
    return all(limits.holds(values[name]) for name, limits in conditions.items())


def mode_of(profile: Profile, values: Mapping[str, Any]) -> Mode:
    return next(mode for mode in profile.modes if _holds(mode.when, values))


def slots_in_order(profile: Profile, mode: Mode, values: Mapping[str, Any]) -> Iterator[Slot]:
    yield from mode.order
    names = list(map(str, values[profile.order.setting])) if mode.listed else []
    for switch, moved in profile.order.moves_last.items():
        if values[switch]:
            names = [*(name for name in names if name not in moved), *moved]
    if profile.order.sorts:
        names = list(dict.fromkeys(names))
        yield from (slot for slot in mode.listed if slot.listed_as not in names)
    for name in names:
        yield from (slot for slot in mode.listed if slot.listed_as == name)
    yield from (slot for slot in mode.last if slot.listed_as in (*names, ""))


def _why_off(profile: Profile, slot: Slot, values: Mapping[str, Any]) -> str | None:
    """The setting whose value keeps this slot from running, if any."""
    if slot.setting and values[slot.setting] in (None, profile.settings[slot.setting].neutral):
        return slot.setting
    window = slot.takes.get("window")
    if window and values[window] == 0 != profile.whole_history:
        return window
    return next(
        (name for name, limits in slot.when.items() if not limits.holds(values[name])), None
    )


def assemble(at: Assembly) -> list[EngineStage]:
    mode, steps = mode_of(at.profile, at.values), []
    if mode.listed and "infill" in at.values[at.profile.order.setting]:
        at.leave_out("samplers", "the infill stage has no counterpart in logitsieve")
    for slot in slots_in_order(at.profile, mode, at.values):
        if _why_off(at.profile, slot, at.values):
            continue
        given = {parameter: at.values[name] for parameter, name in slot.takes.items()}
        if "min_keep" in given:
            given["min_keep"] = max(given["min_keep"], 1)
        if given.get("window") == at.profile.whole_history:
            given["window"] = None
        parameters = RULES[slot.rule](at, slot, {**given, **slot.fixed})
        if parameters is not None:
            try:
                stage = slot.stage(**parameters)
            except ValueError as error:
                raise SettingError(slot.setting, f"is out of range: {error}") from None
            sources = tuple(slot.takes.values() or slot.when or mode.when)
            resolved = stage.resolved(at.texts) if at.texts else stage
            steps.append(EngineStage(stage, resolved, sources))
            if slot.departs:
                at.leave_out(slot.setting, slot.departs, moves_top=False)
            if slot.draws:
                break
    return steps


def why_unused(profile: Profile, values: Mapping[str, Any], name: str) -> str | None:
    """Why a setting that made no stage made none. None if no stage ever takes it."""
    mode, order = mode_of(profile, values), profile.order.setting
    if name in mode.when:
        return None
    users = [slot for slot in mode.slots if name in slot.takes.values()]
    if not users:
        elsewhere = (slot for other in profile.modes for slot in other.slots)
        if name != order and all(name not in slot.takes.values() for slot in elsewhere):
            return None
        if name == order and mode.listed:
            return None
        if mode.when:
            because = " and ".join(f"{key} is {str(values[key]).lower()}" for key in mode.when)
            return f"{profile.name} skips it when {because}"
        return TURNED_OFF if not values[name] else "mirostat is off"
    causes = {_why_off(profile, slot, values) for slot in users}
    if name in causes:
        return TURNED_OFF
    if None not in causes and len(causes) > 1:
        return "every stage that uses it is off"
    if None not in causes:
        return f"{causes.pop()} is off"
    running = list(slots_in_order(profile, mode, values))
    if all(slot not in running for slot in users):
        return f"{users[0].listed_as} is not in {order}"
    drawing = (slot for slot in running if slot.draws and not _why_off(profile, slot, values))
    return next((f"{slot.setting} has already drawn the token" for slot in drawing), None)
