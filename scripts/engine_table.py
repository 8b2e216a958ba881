"""Usage: python -m scripts.engine_table PAGE.md. Rewrites its tables from the profiles."""

import itertools
import json
import re
import sys
from pathlib import Path

import logitsieve as ls
from logitsieve.settings.engines import PROFILES
from logitsieve.settings.profile import Mode, Profile, Slot

START, END = "<!-- generated -->", "<!-- end of generated -->"


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(c.replace("|", "\\|") for c in line) + " |" for line in lines
    )


def _names(profile: Profile, slots: tuple[Slot, ...]) -> str:
    shown = (s.setting or "greedy" for s in slots if not s.setting or profile.can_state(s.setting))
    return ", ".join(dict.fromkeys(shown))


def _shortcut(profile: Profile, mode: Mode) -> str:
    ((name, limits),) = mode.when.items()
    is_flag = isinstance(profile.settings[name].default, bool)
    pairs = zip(mode.slots, profile.modes[-1].slots, strict=False)
    shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
    ending = _names(profile, mode.slots[shared:]) or "a plain draw"
    order = f"as far as {mode.slots[shared - 1].setting}, then {ending}"
    return f"`{name}` {'false' if is_flag else limits}: {order}"


def _windows(profile: Profile) -> str:
    groups: dict[str, list[str]] = {}
    for slot in profile.modes[-1].slots:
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
        for p in profiles
    ]
    orders = [
        [
            p.name,
            _names(p, p.modes[-1].slots),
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
