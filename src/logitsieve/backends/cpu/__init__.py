"""The CPU backend: one compiled kernel that interprets lowered programs."""

from logitsieve.backends.cpu.calls import logprobs, pick, pick_one, prepare, probs, score
from logitsieve.backends.cpu.encoding import RULES
from logitsieve.backends.cpu.loading import KernelError, fill_cache, start_loading

__all__ = [
    "RULES",
    "KernelError",
    "fill_cache",
    "logprobs",
    "pick",
    "pick_one",
    "prepare",
    "probs",
    "score",
    "start_loading",
]
