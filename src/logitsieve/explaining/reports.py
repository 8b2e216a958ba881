"""The facts in an explanation."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StageReport:
    """What one stage did. Its probabilities are normalised over the tokens that reached the stage.

    Attributes:
        stage: The stage as chain text, or "mask".
        kept: How many tokens are left after it.
        mass_removed: The total probability of the tokens that it removed.
        entropy: The entropy of the distribution after it, in nats.
        floor: The lowest probability that it kept, if it removed a token at or below that, or None.
        ceiling: The highest probability that it kept, if it removed a likelier token, or None.
        changed: Whether it removed any token or changed any logit.
        note: A choice that it made, such as whether `XTC` acted or the mu of `Mirostat`, or "".
    """

    stage: str
    kept: int
    mass_removed: float
    entropy: float
    floor: float | None
    ceiling: float | None
    changed: bool
    note: str


@dataclass(frozen=True)
class TokenReport:
    """What became of one token.

    Attributes:
        id: The token's id.
        text: Its text, or None if no tokenizer gave one.
        rank: Its rank under the model alone, from 1. Equal logits rank by lower id.
        before: Its probability under the model alone.
        after: Its probability in the draw, after the mask and the chain.
        removed_by: The stage that removed it, as chain text; "mask"; "logits" if its logit was
            already `-inf`; or None if it was kept.
        removed_at: The index in `Explanation.stages` of the stage or mask that removed it, or None.
    """

    id: int
    text: str | None
    rank: int
    before: float
    after: float
    removed_by: str | None
    removed_at: int | None
