"""How a backend reports a row that has no token."""

from enum import IntEnum
from typing import Protocol

import numpy as np

from logitsieve.core.arguments import Shape, of_row
from logitsieve.plan import Plan


class ErrorCode(IntEnum):
    """Why a row has no token. Its token is then `-(error_code + ERROR_CODES * stage)`."""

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


ERROR_CODES = 16

_CAUSES = {
    ErrorCode.NAN: "the logits hold NaN",
    ErrorCode.INFINITE: "the logits hold +inf",
    ErrorCode.ALL_MASKED: "no token is left, since every logit is -inf",
    ErrorCode.MASK_LEFT_NONE: "no token is left after the mask",
    ErrorCode.STAGE_LEFT_NONE: "no token is left after {stage}",
    ErrorCode.NEGATIVE_NAN: "the negative logits hold NaN",
    ErrorCode.NEGATIVE_INFINITE: "the negative logits hold +inf",
    ErrorCode.STAGE_GAVE_NAN: "{stage} returned NaN or +inf",
    ErrorCode.UNKNOWN_RULE: "this backend has no op for {stage}",
    ErrorCode.BAD_ARGUMENT: "a token id, seed, step or lane is out of range",
}


def error_token(error_code: ErrorCode, stage: int = 0) -> int:
    return -(error_code + ERROR_CODES * stage)


class CallShape(Protocol):
    """What an error must know of a call."""

    shape: Shape
    vocabulary: int
    plan: Plan | list[Plan]


class RowError(ValueError):
    """A row that cannot be sampled. A caller that has cut up its rows can name it afresh."""

    row: int
    cause: str
    stage: int | None
    """The index in the chain of the stage to blame."""
    position: int | None = None
    """Its index in `Plan.all_stages`, which tells apart the stages inside a `Between`."""


def row_error(
    row: int, cause: ErrorCode | str, where: str = "", stage: int | None = None
) -> RowError:
    words = _CAUSES[cause] if isinstance(cause, ErrorCode) else cause
    error = RowError(f"row {row}{where}: {words}")
    error.row, error.cause, error.stage = row, words, stage
    return error


def error_for_token(batch: CallShape, row: int, token: int) -> RowError:
    position, error_code = divmod(-token, ERROR_CODES)
    cause, stage = _CAUSES[ErrorCode(error_code)], None
    if batch.vocabulary == 0:
        cause = "the vocabulary is empty (V == 0), so no token is left"
    elif "{stage}" in cause:
        planned = of_row(batch.plan, row).all_stages[position]
        if planned.is_between:
            cause = "the budget of {stage} is spent, and the token that it must force is masked"
        cause, stage = (
            cause.format(stage=planned.label + "," * planned.is_between),
            planned.index_in_chain,
        )
    index = tuple(map(int, np.unravel_index(row, batch.shape))) if len(batch.shape) > 1 else None
    error = row_error(row, cause, f" at {index}" if index else "", stage)
    error.position = None if stage is None else position
    return error
