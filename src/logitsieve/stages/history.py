"""Stages that penalise what has come before.

Each sees the last `window` tokens (all, if None) of the prompt and the generated tokens
(`history="all"`) or of the generated tokens alone (`history="generated"`).
"""

import math
from dataclasses import KW_ONLY
from typing import Annotated, Any, Self

import numpy as np

from logitsieve.chain import Context, Floats, Ids
from logitsieve.stages.base import BANS, MOVES_TOP, Builtin, Vocabulary, builtin
from logitsieve.stages.op import Kind, Op, Rule
from logitsieve.stages.parameters import Count, Exempt, HistoryScope, Number, Phrases, Window
from logitsieve.stages.rowmath import affine, replaced

__all__ = ["DRY", "FrequencyPenalty", "NoRepeatNGram", "PresencePenalty", "RepetitionPenalty"]

LOG_FLOAT32_MAX = 88.7228391
"""llama.cpp caps DRY's power at the largest float32, and so do we."""
LONGER_THAN_ANY_HISTORY = 2**40


class HistoryDependent(Builtin):
    window: int | None
    history: str

    @property
    def _span(self) -> int | None:
        """How many of the latest tokens it reads; None is all of them."""
        return self.window

    def _seen(self, context: Context) -> Ids:
        ids = context.generated
        if self.history == "all":
            ids = np.concatenate([context.prompt, ids])
        return ids if self._span is None else ids[max(len(ids) - self._span, 0) :]

    def _edit(self, rule: Rule, **fields: Any) -> list[Op]:
        window = -1 if self._span is None else self._span
        return [Op(Kind.EDIT, rule, window=window, sees_prompt=self.history == "all", **fields)]


class Penalty(HistoryDependent):
    exempt: Exempt

    def _counts(self, context: Context) -> tuple[Ids, Ids]:
        """The tokens to penalise, and how often each was seen."""
        seen = self._seen(context)
        return np.unique(seen[~np.isin(seen, list(self.exempt))], return_counts=True)

    def _penalty(self, rule: Rule, amount: float, **fields: Any) -> list[Op]:
        return self._edit(rule, a=amount, sequences=self._sequences(self.exempt), **fields)


@builtin
class RepetitionPenalty(Penalty):
    """Divide the logit of each token seen by `r`, or multiply it if it is negative.

    A token is penalised once however often it occurs. From Keskar et al., "CTRL: A Conditional
    Transformer Language Model", arXiv 1909.05858.

    Either `slope` or `decay` can make the penalty depend on a token's age, which is the number of
    tokens that follow its newest place in the history.

    Args:
        r: The penalty, above 0. At 1 nothing changes, and a value below 1 rewards repeats.
        window: How many of the latest tokens to look at, at least 0. None looks at all of them.
        history: "all" looks at the prompt and the generated tokens, "generated" at the latter only.
        exempt: Token ids that are never penalised.
        slope: At least 0. As in KoboldCpp, a token whose age is at least `w - w // 2` gets
            `1 + (r - 1) * slope` in place of `r`, and that must be above 0. Here w is `window`, or
            the length of the history if `window` is None.
        decay: How many more tokens to look at beyond `window`, at least 0. As in ExLlamaV2, a token
            among them gets `r + (1 - r) * (age - window) / decay`. It needs a `window`.

    Examples:
        >>> ls.probs([2.0, 1.0, -1.0], RepetitionPenalty(2.0), prompt=[0, 2]).round(3)
        array([0.488, 0.488, 0.024])
        >>> ls.probs([2.0, 1.0, -1.0], RepetitionPenalty(2.0, slope=0), prompt=[0, 2]).round(3)
        array([0.721, 0.265, 0.013])
    """

    r: Annotated[float, Number(0, above_low=True, usual=1.1)]
    window: Window = None
    _: KW_ONLY
    history: HistoryScope = "all"
    exempt: Exempt = ()
    slope: Annotated[float, Number(0)] = 1.0
    decay: Annotated[int, Count(0, stands_alone=False)] = 0

    _traits = MOVES_TOP
    _added_later = ("slope", "decay")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.decay and self.window is None:
            raise ValueError(
                f"RepetitionPenalty: decay={self.decay} fades the penalty beyond the window, so it "
                "needs one: give window, which may be 0"
            )
        if self.decay and self.slope != 1:
            raise ValueError(
                f"RepetitionPenalty: slope={self.slope} and decay={self.decay} are two ways to "
                "weaken the penalty on older tokens: give only one"
            )
        if not 0 < self._older_r < math.inf:
            raise ValueError(
                "RepetitionPenalty: the older tokens' penalty, 1 + (r - 1) * slope, must be finite "
                f"and above 0, not {self._older_r:g}: bring r ({self.r}) or slope ({self.slope}) "
                "nearer to 1"
            )

    @property
    def _older_r(self) -> float:
        return self.r if self.slope == 1 else 1 + (self.r - 1) * self.slope

    @property
    def _span(self) -> int | None:
        return None if self.window is None else min(self.window + self.decay, Count.high)

    def _penalties(self, ages: Ids, length: int) -> Floats:
        w = length if self.window is None else self.window
        if self.decay:
            return self.r + (1 - self.r) * (np.maximum(ages - w, 0) / float(self.decay))
        return np.where(ages < w - w // 2, self.r, self._older_r)

    def apply(self, logits: Floats, context: Context) -> Floats:
        seen = self._seen(context)
        ids, ages = np.unique(seen[::-1], return_index=True)
        due = ~np.isin(ids, list(self.exempt))
        x, r = logits[ids[due]], self._penalties(ages[due], len(seen))
        return replaced(logits, ids[due], np.where(x > 0, affine(x, over=r), affine(x, times=r)))

    def lower(self) -> list[Op]:
        if self.decay:
            return self._penalty(Rule.FADING_REPETITION, self.r, b=float(self.decay), k=self.window)
        if self._older_r != self.r:
            newer = -1 if self.window is None else self.window - self.window // 2
            return self._penalty(Rule.SLOPED_REPETITION, self.r, b=self._older_r, k=newer)
        return self._penalty(Rule.REPETITION, self.r)


@builtin
class FrequencyPenalty(Penalty):
    """Subtract `f` from a token's logit for each time it was generated.

    The rule is that of OpenAI's API.

    Args:
        f: The penalty, any finite number. A negative value rewards repeats.
        window: How many of the latest tokens to look at, at least 0. None looks at all of them.
        history: "all" looks at the prompt and the generated tokens, "generated" at the latter only.
        exempt: Token ids that are never penalised.

    Examples:
        >>> ls.probs([2.0, 1.0, 0.0], FrequencyPenalty(0.5), generated=[0, 0]).round(3)
        array([0.422, 0.422, 0.155])
    """

    f: Annotated[float, Number(usual=0.2)]
    window: Window = None
    _: KW_ONLY
    history: HistoryScope = "generated"
    exempt: Exempt = ()

    _traits = MOVES_TOP

    def apply(self, logits: Floats, context: Context) -> Floats:
        ids, counts = self._counts(context)
        return replaced(logits, ids, affine(logits[ids], plus=-self.f, repeats=counts))

    def lower(self) -> list[Op]:
        return self._penalty(Rule.FREQUENCY, self.f)


@builtin
class PresencePenalty(Penalty):
    """Subtract `p` from the logit of each token that was generated, once.

    The rule is that of OpenAI's API.

    Args:
        p: The penalty, any finite number. A negative value rewards repeats.
        window: How many of the latest tokens to look at, at least 0. None looks at all of them.
        history: "all" looks at the prompt and the generated tokens, "generated" at the latter only.
        exempt: Token ids that are never penalised.

    Examples:
        >>> ls.probs([2.0, 1.0, 0.0], PresencePenalty(1.0), generated=[0, 0]).round(3)
        array([0.422, 0.422, 0.155])
    """

    p: Annotated[float, Number(usual=0.5)]
    window: Window = None
    _: KW_ONLY
    history: HistoryScope = "generated"
    exempt: Exempt = ()

    _traits = MOVES_TOP

    def apply(self, logits: Floats, context: Context) -> Floats:
        ids, _ = self._counts(context)
        return replaced(logits, ids, affine(logits[ids], plus=-self.p))

    def lower(self) -> list[Op]:
        return self._penalty(Rule.PRESENCE, self.p)


@builtin
class DRY(HistoryDependent):
    """Don't repeat yourself: penalise a token that would extend a repeat of earlier text.

    If the last L tokens occurred before, the logit of the token that followed them loses
    `multiplier * base ** (L - allowed_length)`. The longest such repeat counts. The rule is
    llama.cpp's, whose default breakers are a newline, `:`, `"` and `*`; here there are none by
    default.

    Args:
        multiplier: The penalty for extending a repeat of `allowed_length` tokens, at least 0.
        base: The factor by which each further token of the repeat raises the penalty, at least 1.
        allowed_length: The smallest L that is penalised, at least 0.
        breakers: Ids, tuples of ids, or text for `resolve_text`. A repeat cannot reach back over a
            breaker, and a breaker of one token is never penalised.
        window: How many of the latest tokens to look at, at least 0. None looks at all of them.
        history: "all" looks at the prompt and the generated tokens, "generated" at the latter only.

    Examples:
        >>> ls.probs([0.0, 0.0, 0.0], DRY(1.0), generated=[0, 1, 2, 0, 1]).round(3)
        array([0.422, 0.422, 0.155])
    """

    multiplier: Annotated[float, Number(0, usual=0.8)]
    base: Annotated[float, Number(1)] = 1.75
    allowed_length: Annotated[int, Count(0)] = 2
    _: KW_ONLY
    breakers: Phrases = ()
    window: Window = None
    history: HistoryScope = "all"

    _traits = MOVES_TOP

    @property
    def _longest(self) -> int:
        """The length past which a repeat costs no more."""
        if self.base == 1:
            return self.allowed_length
        if self.base <= 1.000001:
            return max(LONGER_THAN_ANY_HISTORY, self.allowed_length)
        return self.allowed_length + int(LOG_FLOAT32_MAX / math.log(self.base))

    def apply(self, logits: Floats, context: Context) -> Floats:
        seen, breakers = self._seen(context), self._sequences(self.breakers)
        if len(seen) <= self.allowed_length:
            return logits
        reach = min(_tokens_since_breaker(seen.tolist(), breakers), self._longest)
        lengths = repeat_lengths(seen, reach, len(logits))
        lengths[[ids[0] for ids in breakers if len(ids) == 1]] = -1
        ids = np.flatnonzero(lengths >= self.allowed_length)
        power = self.base ** (lengths[ids] - self.allowed_length)
        return replaced(logits, ids, affine(logits[ids], plus=-self.multiplier, repeats=power))

    def resolved(self, vocabulary: Vocabulary) -> Self:
        return self._with_ids("breakers", vocabulary.breakers)

    def lower(self) -> list[Op]:
        shortest, longest = (
            min(length, LONGER_THAN_ANY_HISTORY) for length in (self.allowed_length, self._longest)
        )
        breakers = self._sequences(self.breakers)
        return self._edit(
            Rule.DRY,
            a=self.multiplier,
            b=self.base,
            repeats=(shortest, longest),
            sequences=breakers,
        )


@builtin
class NoRepeatNGram(HistoryDependent):
    """Ban every token that would complete a run of `n` tokens which has occurred before.

    The rule is transformers' `no_repeat_ngram_size`.

    Args:
        n: The length of the run, at least 1. At 1, every token seen is banned.
        window: How many of the latest tokens to look at, at least 0. None looks at all of them.
        history: "all" looks at the prompt and the generated tokens, "generated" at the latter only.

    Examples:
        >>> ls.probs([0.0, 0.0, 0.0], NoRepeatNGram(2), generated=[0, 2, 0])
        array([0.5, 0.5, 0. ])
    """

    n: Annotated[int, Count(1, usual=3)]
    _: KW_ONLY
    window: Window = None
    history: HistoryScope = "all"

    _traits = BANS

    def apply(self, logits: Floats, context: Context) -> Floats:
        lengths = repeat_lengths(self._seen(context), self.n - 1, len(logits))
        return np.where(lengths >= self.n - 1, -np.inf, logits)

    def lower(self) -> list[Op]:
        length = min(self.n - 1, LONGER_THAN_ANY_HISTORY)
        return self._edit(Rule.NO_REPEAT, repeats=(length, length))


def repeat_lengths(seen: Ids, reach: int, vocabulary: int) -> Ids:
    """For each token, the longest ending of `seen`, up to `reach`, that it has followed before.

    It is -1 for a token that was never seen. This is the Z algorithm on the reversed history:
    `shared[back]` is how far the text that ends `back` tokens ago agrees with the text's end.
    """
    recent_first = seen[::-1].tolist()
    shared = [0] * (len(seen) + 1)
    start = end = 0  # The match that reaches furthest back so far.
    for back in range(1, len(seen)):
        length = min(shared[back - start], end - back) if back < end else 0
        while back + length < len(seen) and recent_first[length] == recent_first[back + length]:
            length += 1
        shared[back] = length
        if back + length > end:
            start, end = back, back + length
    lengths = np.full(vocabulary, -1)
    np.maximum.at(lengths, seen[::-1], np.minimum(np.array(shared[1:], np.int64), reach))
    return lengths


def _tokens_since_breaker(seen: list[int], breakers: tuple[tuple[int, ...], ...]) -> int:
    """Count the tokens after the breaker that starts latest, the longest if several start there."""
    known, sizes = set(breakers), sorted({len(ids) for ids in breakers}, reverse=True)
    for start in reversed(range(len(seen)) if sizes else ()):
        for size in sizes:
            if start + size <= len(seen) and tuple(seen[start : start + size]) in known:
                return len(seen) - start - size
    return len(seen)
