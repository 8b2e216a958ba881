"""Teacher forcing: each position sees the given tokens before it, and the state that they left."""

from typing import Any, Self

import numpy as np

from logitsieve.backends.dispatch import backend_for
from logitsieve.chain import Ids
from logitsieve.core.request import Request


class TeacherForcing:
    """Goes along one sequence on the host, or along a whole batch of them on a device."""

    def __init__(self, start: Request, text: Any, lengths: Any) -> None:
        """`text` has the generated tokens, and `lengths` how many precede each position."""
        self.start, self.state = start, start.state
        self._text, self._lengths = text, lengths

    @classmethod
    def along(cls, start: Request, tokens: Ids) -> Self:
        """One sequence, in which a negative token is padding."""
        before, is_real = np.asarray(start.generated, np.int64), tokens >= 0
        lengths = len(before) + np.concatenate([[0], np.cumsum(is_real)])
        return cls(start, np.concatenate([before, tokens[is_real]]), lengths.tolist())

    def generated(self, position: int) -> Any:
        return self._text[..., : self._lengths[position]]

    def steps(self, span: slice) -> Ids:
        """The step at which each position was drawn. Padding takes no step."""
        return np.array(self._lengths[span])

    def at(self, position: int, **rows: Any) -> Request:
        """The request for a position, given its `logits`, and its `mask` and `negative` if any."""
        step = None if self.start.step is None else self.start.step + position
        generated = self.generated(position)
        return self.start._replace(generated=generated, step=step, state=self.state, **rows)

    def advance(self, request: Request, token: int | None = None) -> Any:
        """Take this token, or draw if it is None, and move the state by it."""
        given = None if token is None else np.array([token])
        tokens, self.state = backend_for(request).advance(request, given)
        return tokens
