"""What a backend must do."""

from typing import Any, Protocol

from logitsieve.chain import Ids
from logitsieve.core.arrays import Array
from logitsieve.core.batch import Batch
from logitsieve.core.request import Request
from logitsieve.core.results import Draw, Outputs, RowResults

RANDOM_GATES = -1
"""As `gates`: draw each XTC's gate. Any other value is a bit set of the gates that are open."""


class Backend(Protocol):
    """All that the public calls know of a backend. `host.py` is one, and `gpu/backend.py` another.

    Results have the kind and device of the logits. If the request has a history, `sample`, `draw`
    and `accept` record a step in it.
    """

    def sample(self, request: Request) -> Any:
        """Draw a token for each row."""

    def draw(self, request: Request, outputs: Outputs) -> Draw:
        """Draw, and describe each token.

        With `kept`, log-probabilities are those of the outcome drawn, and otherwise the mixture's.
        """

    def advance(self, request: Request, given: Ids | None) -> tuple[Any, Any]:
        """These tokens, or drawn ones if None, and the state after them as `draw` gives it.

        The request has no history. The tokens are flat, and stay wherever the backend works.
        """

    def logprobs_of(self, request: Request, tokens: Ids) -> Array:
        """The log-probability of one token in each row, on the host."""

    def logprobs(self, request: Request, exponentiate: bool) -> Any:
        """Whole rows of log-probabilities, or of probabilities."""

    def accept(self, request: Request, given: Array) -> None:
        """Record tokens that were chosen elsewhere, and move feedback state by them."""


class HostKernel(Protocol):
    """The arithmetic under `host.py`: the reference, or the CPU kernel.

    Some stages, such as XTC, act only with some probability. `gates` says which of them act, and
    the kernel computes that one case. `random_gates.py` weighs the cases together.
    """

    def pick(self, batch: Batch) -> Ids:
        """Draw a token for each row."""

    def score(self, batch: Batch, tokens: Ids | None, gates: int, outputs: Outputs) -> RowResults:
        """Describe `tokens`, or the ones drawn if it is None. State needs `RANDOM_GATES`."""

    def logprobs(self, batch: Batch, gates: int) -> tuple[Array, Ids]:
        """Whole rows of log-probabilities, and for each row 0 or its error code."""
