"""Usage: python -m scripts.engine_table PAGE.md. Rewrites its tables from the profiles."""

import itertools
import json
import re
import sys
from pathlib import Path

import logitsieve as ls
from logitsieve.settings.assembly import slots_in_order
from logitsieve.settings.engines import OLDER, PROFILES
from logitsieve.settings.profile import Mode, Profile, Slot

START, END = "<!-- generated -->", "<!-- end of generated -->"


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(c.replace("|", "\\|") for c in line) + " |" for line in lines
    )


def _in_order(profile: Profile, mode: Mode) -> list[Slot]:
    """Its slots in the default order, with those that run only if they are listed at the end."""
    defaults = {name: setting.default for name, setting in profile.settings.items()}
    running = list(slots_in_order(profile, mode, defaults))
    return running + [slot for slot in mode.slots if slot not in running]


def _names(profile: Profile, slots: list[Slot]) -> str:
    def name(slot: Slot) -> str:
        if slot.stage is ls.Greedy:
            return "greedy"
        if slot.stage is ls.TopK and not profile.can_state(slot.setting):
            return f"a top-k of {profile.settings[slot.setting].default}"
        return slot.setting if profile.can_state(slot.setting) else ""

    return ", ".join(dict.fromkeys(filter(None, map(name, slots))))


def _shortcut(profile: Profile, mode: Mode) -> str:
    ((name, limits),) = mode.when.items()
    is_flag = isinstance(profile.settings[name].default, bool)
    slots, usual = _in_order(profile, mode), _in_order(profile, profile.modes[-1])
    pairs = zip(slots, usual, strict=False)
    shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
    ending = _names(profile, slots[shared:]) or "a plain draw"
    order = f"as far as {slots[shared - 1].setting}, then {ending}"
    return f"`{name}` {'false' if is_flag else limits}: {order}"


def _windows(profile: Profile) -> str:
    groups: dict[str, list[str]] = {}
    for slot in _in_order(profile, profile.modes[-1]):
        if "window" in slot.stage.domains() and profile.can_state(slot.setting):
            history = slot.fixed.get("history", slot.stage.__dataclass_fields__["history"].default)
            window = slot.takes.get("window")
            last = f"the last {profile.settings[window].default}" if window else "all"
            seen = "prompt and output" if history == "all" else "the output"
            groups.setdefault(f"{last} of {seen}", []).append(slot.setting)
    return "<br>".join(f"{', '.join(names)}: {seen}" for seen, names in groups.items())


def _ties(profile: Profile) -> str:
    options = (
        f"{slot.setting}: `{name}={json.dumps(slot.fixed[name]).replace('true', 'True')}`"
        for slot in profile.modes[-1].slots
        for name in ("ties", "strict")
        if name in slot.fixed and profile.can_state(slot.setting)
    )
    return "<br>".join(options)


def tables() -> str:
    profiles = list(PROFILES.values())
    defaults = [
        [p.name, f"`{ls.parse_settings({}, p.name).chain or '(empty)'}`", p.version, p.checked]
        for p in sorted([*profiles, *OLDER], key=lambda p: list(PROFILES).index(p.family))
    ]
    orders = [
        [
            p.name,
            _names(p, _in_order(p, p.modes[-1])),
            "<br>".join(_shortcut(p, m) for m in p.modes[:-1] if p.can_state(next(iter(m.when)))),
        ]
        for p in profiles
    ]
    details = [[p.name, _windows(p), _ties(p)] for p in profiles]
    return "\n\n".join(
        [
            "## Defaults",
            _table(["Engine", "With nothing stated", "Version", "Checked"], defaults),
            "## Order",
            _table(["Engine", "Usual order", "Shortcuts"], orders),
            "## History and ties",
            _table(["Engine", "What the penalties see", "Ties and boundaries"], details),
        ]
    )


def updated(page: str) -> str:
    return re.sub(f"(?s){START}.*{END}", lambda _: f"{START}\n\n{tables()}\n\n{END}", page)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(updated(path.read_text()))
