"""What a call asks for. Every public call makes one, and a backend takes nothing else."""

from typing import Any, NamedTuple

from logitsieve.core.history import History

NOTHING = ()
"""The default prompt and generated tokens, known by its identity."""


class Request(NamedTuple):
    """The arguments of `sample`. Arrays and ids are checked where they are, on the host or not."""

    logits: Any
    chain: Any
    backend: str = "auto"
    flag: bool = False
    """Whether a bad row gets token -1, in place of an error."""
    mask: Any = None
    negative: Any = None
    seed: Any = None
    lane: Any = None
    step: Any = None
    prompt: Any = NOTHING
    generated: Any = NOTHING
    state: Any = None
    history: History | None = None
    """A sampler's. It stands for the four fields above, and tokens that are drawn go into it."""
