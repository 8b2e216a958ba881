"""The instruction that stages lower to. It says nothing about any device."""

from enum import IntEnum, auto
from typing import NamedTuple


class Kind(IntEnum):
    """What an op does to a row."""

    SCALE = 0  # Divides every logit by one number.
    PREFIX = 1  # Keeps the first tokens of an order.
    FLOOR = 2  # Keeps the tokens at or above a level.
    CEILING = 3  # Removes the tokens above a level.
    EDIT = 4  # Changes the logits of some listed tokens.
    REWRITE = 5  # Changes every logit, by something from outside the row.
    CURVE = 6  # Maps every logit by one formula, which each backend has in its `curves.py`.


class Rule(IntEnum):
    """The formula that an op applies."""

    TOP_K = auto()
    TOP_P = auto()
    TYPICAL = auto()
    XTC = auto()
    TAIL_FREE = auto()
    TOP_H = auto()
    MIROSTAT_1 = auto()
    MIROSTAT_2 = auto()
    MIN_P = auto()
    TOP_A = auto()
    EPSILON = auto()
    ETA = auto()
    P_LESS = auto()
    TOP_N_SIGMA = auto()
    TEMPERATURE = auto()
    DYNAMIC = auto()
    REPETITION = auto()
    FREQUENCY = auto()
    PRESENCE = auto()
    DRY = auto()
    NO_REPEAT = auto()
    BIAS = auto()
    ALLOW = auto()
    GUIDANCE = auto()
    ADAPTIVE_P = auto()
    SMOOTHING = auto()
    SLOPED_REPETITION = auto()  # The penalty is `a` under the age `k` (-1: half way), and then `b`.
    FADING_REPETITION = auto()  # It is `a` up to the age `k`, and then goes to 1 over `b` tokens.


class Op(NamedTuple):
    """One step of a lowered chain. `rule` names a formula; `a`, `b` and `k` are its numbers."""

    kind: Kind
    rule: Rule
    a: float = 0.0
    b: float = 0.0
    k: int = 0
    min_keep: int = 1
    keep_ties: bool = False
    strict: bool = False
    chance: float = 1.0
    """How often the op runs, decided by the stage's random gate."""
    window: int = -1
    """How many of the latest tokens a history op sees; -1 is all of them."""
    sees_prompt: bool = True
    repeats: tuple[int, int] | None = None
    """For an op that looks for repeats: the shortest that counts, and the longest that differs."""
    sequences: tuple[tuple[int, ...], ...] = ()
    """The token ids that the stage names, sorted."""
    values: tuple[float, ...] = ()
    """The rule's further numbers, such as a bias for each sequence."""
