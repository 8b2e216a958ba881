"""What a reader finds, before any engine's rules are applied."""

import re
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from logitsieve.settings.findings import Finding, Topic, unread_in
from logitsieve.stages.parameters import brief

MOST_NOTES = 200


class Format(StrEnum):
    """How the settings are written, as far as that bears on their meaning or on advice."""

    COMMAND_LINE = "command line"
    ENVIRONMENT = "environment"
    PRESETS = "presets"
    REQUEST = "request"
    NAMES = "names and values"
    MODELFILE = "Modelfile"
    SILLYTAVERN = "SillyTavern preset"
    GGUF = "GGUF"
    GENERATION_CONFIG = "generation config"


MODEL_FILES = (Format.GGUF, Format.GENERATION_CONFIG)
"""The formats in which a model brings its own settings."""


class NotThisFormatError(ValueError):
    """The text only began like a reader's format, so the next reader may try."""


@dataclass(frozen=True)
class Unknown:
    """Stands for a value that only running the source would give."""

    text: str


@dataclass
class ReadOptions:
    """What the user said about the source."""

    engine: str | None = None
    """Without its version."""
    pick: str | None = None
    was_picked: bool = False

    def choose(self, names: list[str], kind: str) -> int:
        """The place of the one model, service or slot that is meant."""
        if self.pick in names:
            self.was_picked = True
            return names.index(self.pick)
        if len(names) == 1 and self.pick is None:
            return 0
        listed = ", ".join(name[:80] for name in names[:MOST_NOTES])
        if self.pick is not None:
            raise ValueError(f"there is no {kind} {self.pick!r}; the choices are {listed}")
        raise ValueError(f"there are {len(names)} {kind}s, so pick one: {listed}")


@dataclass
class Source:
    format: Format
    engine: str = ""
    """The engine that usually reads this."""
    reason: str = ""
    entries: dict[str, Any] = field(default_factory=dict)
    """All that might be a sampling setting."""
    findings: list[Finding] = field(default_factory=list)
    end_tokens: Any = None
    openai_style: bool = False
    ignores_unknown: bool = False
    """The engine is certain, and passes over names that it lacks. Otherwise they are unread."""
    uses_model: bool = True
    """The model's own settings still lie beneath these."""
    is_guess: bool = False
    """Nothing in it rules out another engine."""
    is_server: bool = False
    """It is an engine's command or report, over which requests are laid."""
    is_models_own: bool = False
    """It is certain to hold the settings that come with the model."""
    model: str = ""
    """The path or hub name of the model that it names."""
    unseen: tuple[str, ...] = ()
    """Settings that the engine may have been given, and that this kind of source never shows."""
    parent_key: str = ""
    """The flag or key inside which the engine looks for settings."""
    is_python: bool = False
    """The settings are keyword arguments."""
    beneath: "Source | None" = None
    """What these override, such as a server's command under a request."""

    def layers(self) -> list["Source"]:
        return [*(self.beneath.layers() if self.beneath else ()), self]

    def named_model(self) -> str:
        """A server's command counts for more than a request, which may use any name for it."""
        servers = [layer for layer in self.layers()[::-1] if layer.is_server]
        return next((layer.model for layer in servers or [self] if layer.model), "")

    def note(self, topic: Topic, setting: str, message: str) -> None:
        # However many notes there are, one must show that something was not read.
        is_first_unread = topic == Topic.UNREAD and not unread_in(self.findings[MOST_NOTES:])
        if len(self.findings) == MOST_NOTES:
            self.findings.append(Finding(Topic.NOTE, "", "there are more findings than are listed"))
        if len(self.findings) < MOST_NOTES or is_first_unread:
            self.findings.append(Finding(topic, setting[:80], message))

    def unread(self, part: str, why: str) -> None:
        self.note(Topic.UNREAD, part.strip()[:200].replace("\n", " "), why)

    def set(self, name: str, value: Any) -> None:
        if name in self.entries and self.entries[name] != value:
            earlier = brief(self.entries[name])
            self.note(Topic.NO_EFFECT, name, f"{earlier} is overridden by the later {brief(value)}")
        self.entries[name] = value


_PLACEHOLDER = re.compile(r"\$[{(]?[A-Za-z_]\w*[})]?|\{\{[^{}]{1,80}\}\}|%[A-Za-z_]\w*%")


def number(text: str) -> Any:
    """The number that a text format spells, or the text, which the setting's check will refuse."""
    for kind in (int, float):
        try:
            return kind(text) if len(text) < 100 else text
        except ValueError:
            pass
    found = _PLACEHOLDER.search(text[:200])
    return Unknown(found[0]) if found else text
