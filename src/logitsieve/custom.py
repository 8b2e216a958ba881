"""Base classes for stages of one's own that `score` can train through."""

from abc import abstractmethod
from typing import Any

import numpy as np

from logitsieve.chain import Context, Floats, Stage


class Cut(Stage):
    """A stage that only removes tokens. Subclass it and define `keep`.

    `score` holds its survivors fixed for the gradient, and `kept` replaces it, as for `TopP`.

    Examples:
        >>> class AboveMean(ls.Cut):
        ...     def keep(self, logits, context):
        ...         return logits >= logits[logits > -np.inf].mean()
        >>> ls.probs([3.0, 3.0, 0.0], AboveMean())
        array([0.5, 0.5, 0. ])
    """

    @abstractmethod
    def keep(self, logits: Floats, context: Context) -> Any:
        """Return a boolean for each token, which is True if it stays.

        Args:
            logits: A read-only float64 row, with `-inf` for the tokens that are already removed.
            context: The row's prompt, generated tokens, negative logits and state.
        """

    def apply(self, logits: Floats, context: Context) -> Floats:
        """Remove the tokens that `keep` does not choose.

        Args:
            logits: As for `keep`.
            context: As for `keep`.
        """
        kept = checked_row(self.keep(logits, context), len(logits), "b", "booleans", self, "keep")
        return np.where(kept, logits, -np.inf)


class Bias(Stage):
    """A stage that adds amounts which do not depend on the logits. Subclass it and define `bias`.

    The gradient of `score` passes through it, as through `LogitBias`.

    Examples:
        >>> class FavourEven(ls.Bias):
        ...     def bias(self, size, context):
        ...         return np.log(3) * (np.arange(size) % 2 == 0)
        >>> ls.probs([0.0, 0.0], FavourEven())
        array([0.75, 0.25])
    """

    @abstractmethod
    def bias(self, size: int, context: Context) -> Any:
        """Return a number for each token. `-inf` bans it.

        Args:
            size: How many tokens there are.
            context: The row's prompt, generated tokens, negative logits and state.
        """

    def apply(self, logits: Floats, context: Context) -> Floats:
        """Add what `bias` gives.

        Args:
            logits: A read-only float64 row, with `-inf` for the tokens that are already removed.
            context: As for `bias`.
        """
        given = self.bias(len(logits), context)
        amounts = checked_row(given, len(logits), "fiub", "numbers", self, "bias")
        with np.errstate(invalid="ignore", over="ignore"):  # The backend names a bad result.
            return logits + amounts  # type: ignore[no-any-return]


def checked_row(given: Any, size: int, kinds: str, what: str, stage: Stage, method: str) -> Any:
    """What a user's method returned, as an array with one of NumPy's `kinds` of value."""
    row = np.asarray(given)
    if row.shape != (size,) or row.dtype.kind not in kinds:
        found = "None" if given is None else f"{row.dtype} values of shape {row.shape}"
        raise ValueError(
            f"{type(stage).__name__}.{method} must return a row of {size} {what}, not {found}"
        )
    return row
