"""Stages that change logits as the caller says."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY
from typing import Annotated, Self

import numpy as np

from logitsieve.chain import Context, Floats, Ids
from logitsieve.stages.base import BANS, MOVES_TOP, Builtin, Traits, Vocabulary, builtin
from logitsieve.stages.op import Kind, Op, Rule
from logitsieve.stages.parameters import (
    Biases,
    Count,
    Flag,
    HistoryScope,
    Number,
    Phrase,
    Phrases,
    Tokens,
)
from logitsieve.stages.rowmath import LARGEST, affine, log_softmax, replaced

__all__ = ["Allow", "Ban", "Guidance", "LogitBias"]

NO_NEGATIVE = "Guidance needs a second set of logits: pass negative="


def _add_biases(
    logits: Floats, history: Ids, biases: Iterable[tuple[tuple[int, ...], float]]
) -> Floats:
    total = np.zeros_like(logits)
    for (*before, token), amount in biases:
        if not before or history[-len(before) :].tolist() == before:
            total[token] = min(float(total[token]) + amount, LARGEST)
    ids = np.flatnonzero(total)
    return replaced(logits, ids, affine(logits[ids], plus=total[ids]))


@builtin
class LogitBias(Builtin):
    """Add a value to some tokens' logits; `-inf` bans.

    A key that is a tuple of ids biases its last id when the prompt and the generated tokens end
    with the others, like transformers' `sequence_bias`. Biases that meet on one token add up.

    Args:
        bias: A mapping from a token id, or a tuple of ids, to a finite number or `-inf`.

    Examples:
        >>> ls.probs([1.0, 0.0, 0.0], LogitBias({1: 1.0, (0, 2): -np.inf}), prompt=[0])
        array([0.5, 0.5, 0. ])
    """

    bias: Annotated[Mapping[Phrase, float], Biases()]

    @property
    def _traits(self) -> Traits:  # type: ignore[override]
        return BANS if -np.inf in self.bias.values() else MOVES_TOP

    def apply(self, logits: Floats, context: Context) -> Floats:
        biases = zip(self._sequences(self.bias), self.bias.values(), strict=True)
        return _add_biases(logits, np.concatenate([context.prompt, context.generated]), biases)

    def lower(self) -> list[Op]:
        sequences, values = self._sequences(self.bias), tuple(self.bias.values())
        return [Op(Kind.EDIT, Rule.BIAS, k=-1, sequences=sequences, values=values)]


@builtin
class Ban(Builtin):
    """Remove the tokens `ids`; with `until`, only while fewer than that many are generated.

    A tuple of ids bans its last id when the history ends with the others, like transformers'
    `bad_words_ids`.

    Args:
        ids: Token ids, tuples of ids, or text, which `resolve_text` turns into ids and tuples.
        until: The number of tokens at which the ban ends, at least 0. With None it never ends.
        history: "all" lets a tuple's earlier ids be in the prompt. "generated" matches them among
            the generated tokens only, as in vLLM.
        count_prompt: If True, the prompt's tokens count towards `until` too.

    Examples:
        >>> ls.probs([0.0, 0.0, 5.0], Ban([2], until=3), generated=[0, 1])
        array([0.5, 0.5, 0. ])
    """

    ids: Phrases
    until: Annotated[int | None, Count(0, optional=True)] = None
    _: KW_ONLY
    history: HistoryScope = "all"
    count_prompt: Flag = False

    _traits = BANS

    def apply(self, logits: Floats, context: Context) -> Floats:
        whole = np.concatenate([context.prompt, context.generated])
        counted = whole if self.count_prompt else context.generated
        if self.until is not None and len(counted) >= self.until:
            return logits
        seen = whole if self.history == "all" else context.generated
        return _add_biases(logits, seen, ((ids, -np.inf) for ids in self._sequences(self.ids)))

    def resolved(self, vocabulary: Vocabulary) -> Self:
        return self._with_ids("ids", vocabulary.spellings)

    def lower(self) -> list[Op]:
        sequences = self._sequences(self.ids)
        until, values = -1 if self.until is None else self.until, (-np.inf,) * len(sequences)
        op = Op(
            Kind.EDIT, Rule.BIAS, self.count_prompt, k=until, sequences=sequences, values=values
        )
        return [op._replace(sees_prompt=self.history == "all")]


@builtin
class Allow(Builtin):
    """Remove every token but `ids`. For a set that changes at each step, pass `mask=` instead.

    Args:
        ids: The token ids to keep. There must be at least one.

    Examples:
        >>> ls.probs([0.0, 0.0, 5.0], Allow([0, 1]))
        array([0.5, 0.5, 0. ])
    """

    ids: Annotated[Iterable[int], Tokens(nonempty=True)]

    _traits = BANS

    def apply(self, logits: Floats, context: Context) -> Floats:
        allowed = np.zeros(len(logits), bool)
        allowed[list(self.ids)] = True
        return np.where(allowed, logits, -np.inf)

    def lower(self) -> list[Op]:
        return [Op(Kind.REWRITE, Rule.ALLOW, sequences=self._sequences(self.ids))]


@builtin
class Guidance(Builtin):
    """Push the logits away from those of a negative prompt, which are passed as `negative=`.

    With l and g the log-probabilities under `logits` and `negative`, a logit becomes
    `g + scale * (l - g)`. A token masked in `negative` alone gets l. From Sanchez et al., "Stay on
    topic with Classifier-Free Guidance", arXiv 2306.17806.

    Args:
        scale: Any finite number. At 1 the distribution is unchanged, and larger values push harder.

    Examples:
        >>> ls.probs([1.0, 1.0], Guidance(2.0), negative=[1.0, 0.0]).round(3)
        array([0.269, 0.731])
    """

    scale: Annotated[float, Number(usual=1.5)]

    _traits = MOVES_TOP

    def apply(self, logits: Floats, context: Context) -> Floats:
        if context.negative is None:
            raise ValueError(NO_NEGATIVE)
        result = log_softmax(logits)
        guided = (logits > -np.inf) & (context.negative > -np.inf)
        if guided.any():
            against = log_softmax(context.negative)[guided]
            result[guided] = affine(result[guided] - against, times=self.scale, plus=against)
        return result

    def lower(self) -> list[Op]:
        return [Op(Kind.REWRITE, Rule.GUIDANCE, self.scale)]
