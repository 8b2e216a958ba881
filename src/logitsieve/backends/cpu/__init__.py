"""The CPU backend: one compiled kernel that interprets lowered programs."""

from logitsieve.backends.cpu.backend import logits, logprobs, pick, prepare, probs, score
from logitsieve.backends.cpu.encoding import RULES
from logitsieve.backends.cpu.loading import KernelError

__all__ = ["RULES", "KernelError", "logits", "logprobs", "pick", "prepare", "probs", "score"]
