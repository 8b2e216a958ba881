"""The KV cache of one text."""

import sys
from abc import ABC, abstractmethod
from typing import Any, Self

from logitsieve.support.sequences import shared_length

_TEMPLATE_TAIL = 16
"""A chat's next turn can rewrite this many of a prompt's last tokens, such as an open `<think>`."""
_CHECKPOINT_INTERVAL, _RECENT_CHECKPOINTS = 32, 2
_PREFILL_SPEEDUP = 16
"""About how many tokens a prefill takes in the time of one decoding step."""


class KVCache(ABC):
    """It is always given the whole text, and runs the model on the part that it does not hold.

    Its logits are those of a forward pass with no cache. A recurrent state cannot drop tokens, so
    it goes back to a checkpoint: there are two at the end of the prompt, and two recent ones.
    """

    def __init__(
        self, can_rewind: bool, can_extend: bool = True, rope_switch: int = sys.maxsize
    ) -> None:
        self.ids: list[int] = []
        self.can_rewind = can_rewind
        """It can drop any number of tokens from its end, and needs no checkpoints."""
        self.reused = 0
        """How many tokens the last call took from the cache."""
        self._can_extend = can_extend
        """If not, a pass that continues the cache must have a single token."""
        self._rope_switch = rope_switch
        """LongRoPE encodes every position differently in a text that is longer than this."""
        self._checkpoints: dict[int, Any] = {}

    def reusable(self, ids: list[int], rows: int = 1) -> int:
        """How many of a text's tokens would come from the cache."""
        if not self._has_same_rope(len(self.ids), len(ids)):
            return 0
        kept = min(shared_length(self.ids, ids), len(ids) - rows)
        if kept < len(self.ids) and not self._can_crop(kept):
            kept = max((length for length in self._checkpoints if length <= kept), default=0)
        new = len(ids) - kept
        return kept if self._can_extend or new == 1 or new * _PREFILL_SPEEDUP <= len(ids) else 0

    def prefill_chunk(self, prompt: list[int], size: int) -> bool:
        """Run some of a long prompt, so that no pass is long. False once little is left."""
        end = self.reusable(prompt) + size
        if not self._has_same_rope(end, len(prompt)):
            end = self._rope_switch + 1
        if is_long := self._can_extend and end < len(prompt) - _TEMPLATE_TAIL:
            self.logits(prompt[:end])
        return is_long

    def logits(self, ids: list[int], rows: int = 1, prompt_length: int = 0) -> Any:
        """The logits after each of the last `rows` ids."""
        if not self._has_same_rope(len(ids) - rows + 1, len(ids)):
            later = len(ids) - self._rope_switch
            first = self.logits(ids[:-later], rows - later, prompt_length)
            return [*first, *self.logits(ids, later, prompt_length)]
        kept, known = self.reusable(ids, rows), len(self.ids)
        self.ids = []  # A pass that is interrupted leaves nothing to trust.
        self._checkpoints = {n: state for n, state in self._checkpoints.items() if n <= kept}
        if 0 < kept < known and not self._rewind(kept, self._checkpoints.get(kept)):
            kept = 0
        kept = self.reused = self._reserve(len(ids), kept)
        pinned = () if self.can_rewind else (prompt_length - _TEMPLATE_TAIL, prompt_length)
        for end in pinned:
            if kept < end <= len(ids) - rows and self._has_same_rope(end, len(ids)):
                self._extend(ids[:end], kept, 1)
                self._save_checkpoint(kept := end, pinned)
        logits = self._extend(ids, kept, rows)
        if pinned and (len(ids) in pinned or len(ids) % _CHECKPOINT_INTERVAL == 0):
            self._save_checkpoint(len(ids), pinned)
        self.ids = list(ids)
        return logits

    def _has_same_rope(self, length: int, other: int) -> bool:
        return (length > self._rope_switch) == (other > self._rope_switch)

    def _extend(self, ids: list[int], kept: int, rows: int) -> Any:
        if self._can_extend or not kept:
            return self._forward(ids, kept, rows)
        return [self._forward(ids[: n + 1], n, 1)[0] for n in range(kept, len(ids))][-rows:]

    def _save_checkpoint(self, length: int, pinned: tuple[int, ...]) -> None:
        self._checkpoints[length] = self._checkpoint()
        for old in sorted(self._checkpoints.keys() - pinned)[:-_RECENT_CHECKPOINTS]:
            del self._checkpoints[old]

    def _can_crop(self, length: int) -> bool:
        return self.can_rewind

    def _reserve(self, length: int, kept: int) -> int:
        """Make room for a text, and say how many of the kept tokens are still there."""
        return kept

    @abstractmethod
    def _checkpoint(self) -> Any:
        """A copy of the state that cropping would not bring back."""

    @abstractmethod
    def _rewind(self, length: int, checkpoint: Any) -> bool:
        """Keep only the first tokens, and say if that could be done."""

    @abstractmethod
    def _forward(self, ids: list[int], kept: int, rows: int) -> Any:
        """Run the ids after the first `kept`. If that is 0, what the cache held is void."""

    @abstractmethod
    def copy(self) -> Self: ...

    @property
    @abstractmethod
    def nbytes(self) -> int: ...
