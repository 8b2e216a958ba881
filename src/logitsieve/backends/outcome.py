"""What a backend gives back, and how it reports a row that has no token."""

from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np

from logitsieve.backends.arguments import Shape
from logitsieve.backends.arrays import Array
from logitsieve.backends.batch import Batch, of_row
from logitsieve.backends.program import Plan
from logitsieve.chain import Floats, Ids

TOSS = -1
"""As `coins`: toss each XTC's coin. Any other value is a bit set of the coins that fire."""


class Fault(IntEnum):
    """Why a row has no token. Its token is then `-(fault + FAULTS * stage)`."""

    NAN = 1
    INFINITE = 2
    ALL_MASKED = 3
    MASK_LEFT_NONE = 4
    STAGE_LEFT_NONE = 5
    NEGATIVE_NAN = 6
    NEGATIVE_INFINITE = 7
    STAGE_GAVE_NAN = 8
    UNKNOWN_RULE = 9
    BAD_ARGUMENT = 10


FAULTS = 16

_CAUSES = {
    Fault.NAN: "the logits hold NaN",
    Fault.INFINITE: "the logits hold +inf",
    Fault.ALL_MASKED: "no token is left, since every logit is -inf",
    Fault.MASK_LEFT_NONE: "no token is left after the mask",
    Fault.STAGE_LEFT_NONE: "no token is left after {stage}",
    Fault.NEGATIVE_NAN: "the negative logits hold NaN",
    Fault.NEGATIVE_INFINITE: "the negative logits hold +inf",
    Fault.STAGE_GAVE_NAN: "{stage} returned NaN or +inf",
    Fault.UNKNOWN_RULE: "this backend has no op for {stage}",
    Fault.BAD_ARGUMENT: "a token id, seed, step or lane is out of range",
}


def fault_token(fault: Fault, stage: int = 0) -> int:
    return -(fault + FAULTS * stage)


class Rows(Protocol):
    """What an error must know of a call."""

    shape: Shape
    vocabulary: int
    plan: Plan | list[Plan]


def fault_error(batch: Rows, row: int, token: int) -> ValueError:
    index, fault = divmod(-token, FAULTS)
    cause = _CAUSES[Fault(fault)]
    if batch.vocabulary == 0:
        cause = "the vocabulary is empty (V == 0), so no token is left"
    elif "{stage}" in cause:
        text = str(of_row(batch.plan, row).chain[index])
        brief = text if len(text) <= 80 else f"{text[:76]}...)"
        cause = cause.format(stage=f"stage {index + 1}, {brief}")
    place = tuple(map(int, np.unravel_index(row, batch.shape))) if len(batch.shape) > 1 else None
    return ValueError(f"row {row}{f' at {place}' if place else ''}: {cause}")


class Scores(NamedTuple):
    """A token for each row and what is known of it. Only `token` is defined for a faulty row."""

    token: Ids
    logprob: Floats
    raw_logprob: Floats
    learned: Floats
    """The token's log-probability at each feedback stage."""
    top_tokens: Ids
    top_logprobs: Floats

    @classmethod
    def blank(cls, batch: Batch, top: int) -> "Scores":
        rows, slots = batch.size, max((len(plan.feedback) for plan in batch.plans), default=0)
        return cls(
            np.zeros(rows, np.int64),
            np.full(rows, -np.inf),
            np.full(rows, -np.inf),
            np.full((rows, slots), -np.inf),
            np.full((rows, top), -1, np.int64),
            np.full((rows, top), -np.inf),
        )


class Backend(Protocol):
    """Each call follows one branch of a chain's coins; `mixture.py` joins the branches."""

    def pick(self, batch: Batch) -> Ids:
        """Draw a token for each row."""

    def score(
        self, batch: Batch, top: int, tokens: Ids | None, coins: int, raw: bool = False
    ) -> Scores:
        """Describe `tokens`, or the ones drawn if it is None, and list the `top` likeliest.

        `raw_logprob` is defined only if `raw` asks for it, since it takes a pass of its own.
        """

    def logprobs(self, batch: Batch, coins: int) -> tuple[Array, Ids]:
        """Whole rows of log-probabilities, and for each row 0 or its fault."""
