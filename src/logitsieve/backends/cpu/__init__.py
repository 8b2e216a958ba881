"""The CPU backend: one Numba kernel that interprets lowered programs. `row.py` has the idea."""

from logitsieve.backends.cpu.calls import logprobs, pick, pick_one, score

__all__ = ["logprobs", "pick", "pick_one", "score"]
