"""The instruction that stages lower to. It says nothing about any device."""

import zlib
from enum import IntEnum
from typing import NamedTuple


class Kind(IntEnum):
    """What an op does to a row."""

    SCALE = 0  # Divides every logit by one number.
    PREFIX = 1  # Keeps the first tokens of an order.
    FLOOR = 2  # Keeps the tokens at or above a level.
    CEILING = 3  # Removes the tokens above a level.
    EDIT = 4  # Changes the logits of some listed tokens.
    REWRITE = 5  # Changes every logit.


class Op(NamedTuple):
    """One step of a lowered chain. `rule` names a formula; `a`, `b` and `k` are its numbers."""

    kind: Kind
    rule: str
    a: float = 0.0
    b: float = 0.0
    k: int = 0
    min_keep: int = 1
    keep_ties: bool = False
    strict: bool = False
    chance: float = 1.0
    """How often the op runs, decided by the stage's coin."""
    window: int = -1
    """How many of the latest tokens a history op sees; -1 is all of them."""
    sees_prompt: bool = True
    repeats: tuple[int, int] | None = None
    """For an op that looks for repeats: the shortest that counts, and the longest that differs."""
    sequences: tuple[tuple[int, ...], ...] = ()
    """The token ids that the stage names, sorted."""
    values: tuple[float, ...] = ()
    """The rule's further numbers, such as a bias for each sequence."""


def rule_code(rule: str) -> int:
    """The number by which kernels know a rule. Deriving it saves a table that all must share."""
    return zlib.crc32(rule.encode()) >> 1
