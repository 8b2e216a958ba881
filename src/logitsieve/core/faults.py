"""How a backend reports a row that has no token."""

from enum import IntEnum
from typing import Protocol

import numpy as np

from logitsieve.core.arguments import Shape, of_row
from logitsieve.core.plan import Plan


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


class CallShape(Protocol):
    """What an error must know of a call."""

    shape: Shape
    vocabulary: int
    plan: Plan | list[Plan]


class RowError(ValueError):
    """A row that cannot be sampled. A caller that has cut up its rows can name it afresh."""

    row: int
    cause: str


def row_error(row: int, cause: Fault | str, where: str = "") -> RowError:
    words = _CAUSES[cause] if isinstance(cause, Fault) else cause
    error = RowError(f"row {row}{where}: {words}")
    error.row, error.cause = row, words
    return error


def fault_error(batch: CallShape, row: int, token: int) -> ValueError:
    index, fault = divmod(-token, FAULTS)
    cause = _CAUSES[Fault(fault)]
    if batch.vocabulary == 0:
        cause = "the vocabulary is empty (V == 0), so no token is left"
    elif "{stage}" in cause:
        text = str(of_row(batch.plan, row).chain[index])
        brief = text if len(text) <= 80 else f"{text[:76]}...)"
        cause = cause.format(stage=f"stage {index + 1}, {brief}")
    place = tuple(map(int, np.unravel_index(row, batch.shape))) if len(batch.shape) > 1 else None
    return row_error(row, cause, f" at {place}" if place else "")
