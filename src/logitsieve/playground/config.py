"""What `logitsieve play` was given."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from logitsieve.chain import Stage
from logitsieve.generation.chains import ThinkingOptions
from logitsieve.generation.model import LoadOptions


@dataclass(frozen=True)
class PlaygroundConfig:
    model: str
    loading: LoadOptions = LoadOptions()  # noqa: RUF009 (a tuple cannot change)
    plugins: Sequence[Path] = ()
    stages: Sequence[type[Stage]] = ()
    chain: str = ""
    """The one that a new page starts with, unless the model has settings of its own."""
    thinking: bool | str | None = None
    thinking_options: ThinkingOptions = ThinkingOptions()  # noqa: RUF009
