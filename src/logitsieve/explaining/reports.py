"""The facts in an explanation."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StageReport:
    """What one stage did. Probabilities are among the tokens that reached it."""

    stage: str
    """The stage's text, or "mask"."""
    kept: int
    """How many tokens are left after it."""
    mass_removed: float
    entropy: float
    """Of the tokens left, in nats."""
    floor: float | None
    """If it removed less likely tokens, the probability of the least likely that it kept."""
    ceiling: float | None
    """If it removed likelier tokens, the probability of the likeliest that it kept."""
    changed: bool
    note: str
    """A choice that it made, such as the side of XTC's coin or Mirostat's mu."""


@dataclass(frozen=True)
class TokenReport:
    """What became of one token."""

    id: int
    text: str | None
    rank: int
    """Its place under the model alone, from 1."""
    before: float
    """Its probability under the model alone."""
    after: float
    """Its probability in the draw."""
    removed_by: str | None
    """The stage's text, "mask", or "logits" if it came as -inf. None if it was kept."""
    removed_at: int | None
    """That stage's index in `Explanation.stages`."""
