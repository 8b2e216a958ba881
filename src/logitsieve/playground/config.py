"""What `logitsieve play` was given."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from logitsieve.chain import Stage


@dataclass(frozen=True)
class PlaygroundConfig:
    model: str
    device: str | None = None
    plugins: Sequence[Path] = ()
    stages: Sequence[type[Stage]] = ()
    chain: str = ""
    """The one that a new page starts with."""
