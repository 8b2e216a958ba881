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
    NOTE = "note"


@dataclass(frozen=True)
class Finding:
    topic: Topic
    setting: str
    """The setting or stage that it is about, or ""."""
    message: str
    moves_top: bool = False
    """Whether something left out could, by itself, keep the top token from being drawn."""

    def __str__(self) -> str:
        return f"{self.setting}: {self.message}" if self.setting else self.message


def plain_findings(findings: Iterable[Finding]) -> list[dict[str, Any]]:
    return [vars(finding) | {"topic": finding.topic.value} for finding in findings]


def findings_from(plain: list[dict[str, Any]]) -> tuple[Finding, ...]:
    return tuple(replace(Finding(**fields), topic=Topic(fields["topic"])) for fields in plain)
