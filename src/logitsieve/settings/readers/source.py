"""What a reader finds, before any engine's rules are applied."""

from dataclasses import dataclass, field
from typing import Any

from logitsieve.settings.findings import Finding, Topic
from logitsieve.stages.parameters import brief

MOST_NOTES = 200
MODEL_FILES = ("GGUF", "generation config")
"""The formats in which a model brings its own settings."""


@dataclass
class Source:
    format: str
    engine: str = ""
    """The engine that usually reads this."""
    reason: str = ""
    entries: dict[str, Any] = field(default_factory=dict)
    """All that might be a sampling setting."""
    findings: list[Finding] = field(default_factory=list)
    end_tokens: Any = None
    openai_style: bool = False

    def note(self, topic: Topic, setting: str, message: str) -> None:
        if len(self.findings) < MOST_NOTES:
            self.findings.append(Finding(topic, setting[:80], message))
        elif len(self.findings) == MOST_NOTES:
            self.findings.append(Finding(Topic.NOTE, "", "there are more findings than are listed"))

    def set(self, name: str, value: Any) -> None:
        if name in self.entries and self.entries[name] != value:
            earlier = brief(self.entries[name])
            self.note(Topic.NO_EFFECT, name, f"{earlier} is overridden by the later {brief(value)}")
        self.entries[name] = value


def number(text: str) -> Any:
    """The number that a text format spells, or the text, which the setting's check will refuse."""
    for kind in (int, float):
        try:
            return kind(text) if len(text) < 100 else text
        except ValueError:
            pass
    return text
