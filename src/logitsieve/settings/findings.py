"""Things worth telling the user about some settings."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any


class Topic(StrEnum):
    ASSUMED = "assumed"
    """A guess that had to be made, such as the engine."""
    HIDDEN_DEFAULT = "hidden default"
    NO_EFFECT = "no effect"
    UNKNOWN = "unknown"
    """A name that the engine does not have."""
    SPELLING = "spelling"
    """Read as it was meant, though the engine would not read it so."""
    OUT_OF_RANGE = "out of range"
    LEFT_OUT = "left out"
    """The engine acts on it, but the chain does not."""
    UNREAD = "unread"
    """A part of the source that could hold a sampling setting, and was not understood."""
    NOTE = "note"


@dataclass(frozen=True)
class Finding:
    """Something worth knowing about some settings, such as a value that has no effect.

    Attributes:
        topic: The kind of finding. It equals one of "assumed", "hidden default", "no effect",
            "unknown", "spelling", "out of range", "left out", "unread" and "note".
        setting: The setting, stage or part of the source that it is about, or "" for the whole.
        message: The finding in words.
        moves_top: Whether the setting is left out of the chain, yet could by itself keep the engine
            from drawing the top token.
    """

    topic: Topic
    setting: str
    message: str
    moves_top: bool = False

    def __str__(self) -> str:
        return f"{self.setting}: {self.message}" if self.setting else self.message


def unread_in(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.topic == Topic.UNREAD]


def missing_from_chain(findings: Iterable[Finding]) -> list[Finding]:
    """What keeps a chain from being the one that the engine runs."""
    return [finding for finding in findings if finding.topic in (Topic.UNREAD, Topic.LEFT_OUT)]


def plain_findings(findings: Iterable[Finding]) -> list[dict[str, Any]]:
    return [vars(finding) | {"topic": finding.topic.value} for finding in findings]


def findings_from(plain: list[dict[str, Any]]) -> tuple[Finding, ...]:
    return tuple(replace(Finding(**fields), topic=Topic(fields["topic"])) for fields in plain)
