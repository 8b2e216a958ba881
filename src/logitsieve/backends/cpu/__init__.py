"""The CPU backend: one compiled kernel that interprets lowered programs."""

from logitsieve.backends.cpu.backend import (
    address_of,
    logprobs,
    pick,
    prepare,
    probs,
    run_one,
    score,
)
from logitsieve.backends.cpu.encoding import RULES
from logitsieve.backends.cpu.loading import KernelError

__all__ = [
    "RULES",
    "KernelError",
    "address_of",
    "logprobs",
    "pick",
    "prepare",
    "probs",
    "run_one",
    "score",
]
