"""What the commands need of a model, whichever engine runs it."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np


class Model(ABC):
    tokenizer: Any
    context_size: int
    start_token: int | None
    has_chat_template: bool

    @abstractmethod
    def tokens_of(self, prompt: str, chat_template: bool) -> list[int]: ...

    @abstractmethod
    def is_end(self, token: int) -> bool: ...

    @abstractmethod
    def next_logits(self, ids: list[int], cache: Any = None) -> tuple[Any, Any]:
        """The logits after `ids`, and the cache to pass along with the ids that follow them."""

    def next_batch(self, rows: list[list[int]], cache: Any = None) -> tuple[Any, Any]:
        """Like `next_logits`, for rows of one length."""
        results = map(self.next_logits, rows, cache or [None] * len(rows))
        logits, caches = zip(*results, strict=True)
        return np.stack(logits), caches

    def encode(self, prompt: str, chat_template: bool, name: str = "prompt") -> list[int]:
        try:
            prompt.encode()
        except UnicodeEncodeError:
            raise ValueError(f"the {name} is not valid text in this terminal's encoding") from None
        ids = self.tokens_of(prompt, chat_template)
        if len(ids) >= self.context_size:
            raise ValueError(
                f"the {name} is too long: it has {len(ids):,} tokens, and this model's context "
                f"holds {self.context_size:,}, the answer included"
            )
        if ids:
            return ids
        if self.start_token is None:
            raise ValueError(f"the {name} is empty, and this model has no start token")
        return [self.start_token]


class Continuation:
    """A model's place in one text."""

    def __init__(self, model: Model, prompt: list[int]) -> None:
        self._model, self._unread, self._cache = model, list(prompt), None

    def add(self, token: int) -> None:
        self._unread.append(token)

    def logits(self) -> Any:
        logits, self._cache = self._model.next_logits(self._unread, self._cache)
        if self._cache is not None:  # Without one, the model must read it all again.
            self._unread = []
        return logits
