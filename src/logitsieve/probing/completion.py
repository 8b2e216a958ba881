"""One reply of the server, and how two replies compare."""

import functools
import itertools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from logitsieve.support.sequences import shared_length

TIE = 0.005
"""Log-probabilities this close may be ordered differently by the sampler's own arithmetic."""

LONG_REPEAT = 6
"""A repeated phrase of this many tokens is long enough for a usual DRY setting to break."""

_LONGEST_SEARCH = 256
_WORD = re.compile(r"\s?\w+|\s?[^\w\s]|\s")
# A chat template puts these in the history, where we cannot see them and a penalty can.
_TEMPLATE_WORDS = frozenset(
    "You are a an helpful AI assistant user system model named trained created by , . :".split()
)


@dataclass(frozen=True)
class Step:
    """A generated token, and the likeliest tokens at its position, best first."""

    token: str
    logprob: float
    top_tokens: tuple[str, ...]
    top_logprobs: tuple[float, ...]

    @property
    def deficit(self) -> float:
        """How far the token is under the top one."""
        return self.top_logprobs[0] - self.logprob if self.top_logprobs else 0.0

    @property
    def margin(self) -> float:
        """How far the top token leads. With one alternative, this is the least that it can be."""
        if len(self.top_logprobs) > 1:
            return self.top_logprobs[0] - self.top_logprobs[1]
        rest = -math.expm1(self.top_logprobs[0]) if self.top_logprobs else 0.0
        return max(0.0, self.top_logprobs[0] - math.log(rest)) if rest > 0 else math.inf

    def logprob_of(self, token: str) -> float:
        if token == self.token:
            return self.logprob
        return dict(self._listed()).get(token, -math.inf)

    def distance(self, other: "Step") -> float:
        """The root mean square difference of the five best log-probabilities."""
        pairs = list(zip(self.top_logprobs[:5], other.top_logprobs, strict=False))
        return math.sqrt(sum((a - b) ** 2 for a, b in pairs) / len(pairs)) if pairs else 0.0

    def _listed(self) -> Iterable[tuple[str, float]]:
        # Two tokens may have the same text, and the likelier one is meant.
        return zip(self.top_tokens[::-1], self.top_logprobs[::-1], strict=True)


@dataclass(frozen=True)
class Completion:
    prompt: str
    reasoning: str
    answer: str
    steps: tuple[Step, ...]
    tokens: int
    is_cut_off: bool
    skipped: str = ""
    """Reasoning that came first, and is not being measured."""

    @functools.cached_property
    def text(self) -> str:
        # The limit on tokens can split a character, or end on a space that the server trims.
        return (self.reasoning + self.answer).rstrip("\ufffd \n")

    @functools.cached_property
    def step_tokens(self) -> list[str]:
        return [step.token for step in self.steps]

    @functools.cached_property
    def words(self) -> list[str]:
        """What stands in for tokens when there are no log-probabilities."""
        return _WORD.findall(self.text)[: -1 if self.is_cut_off else None]

    @property
    def is_scored(self) -> bool:
        """Whether the steps cover the reasoning too. A few tokens, such as markers, have none."""
        listed = sum(bool(step.top_logprobs) for step in self.steps)
        return listed > 0 and listed >= 0.7 * self.tokens - 2

    @functools.cached_property
    def longest_repeat(self) -> int:
        tokens = self.step_tokens[-_LONGEST_SEARCH:]
        return max((repeat_length(tokens, i) for i in range(len(tokens))), default=0)

    def without_reasoning(self) -> "Completion":
        lengths = itertools.accumulate(map(len, reversed(self.step_tokens)))
        count = sum(length <= len(self.answer) + 1 for length in lengths) if self.answer else 0
        steps = self.steps[len(self.steps) - count :]
        share = len(self.answer) / max(1, len(self.reasoning + self.answer))
        tokens = len(steps) or round(self.tokens * share)
        return replace(self, reasoning="", skipped=self.reasoning, steps=steps, tokens=tokens)

    def agrees_with(self, other: "Completion") -> bool:
        """Whether the texts are the same, as far as their limits on tokens let them go."""
        short, long = sorted((self, other), key=lambda reply: len(reply.text))
        return long.text == short.text or (short.is_cut_off and long.text.startswith(short.text))

    def is_repeat(self, token: str, position: int) -> bool:
        """Whether this token was generated before this position."""
        return token in self.step_tokens[:position]

    def is_new(self, token: str, position: int) -> bool:
        """Whether no penalty can have touched this token, as far as text can show."""
        bare = token.strip()
        is_special = not bare or bare.startswith("<") or "\ufffd" in bare
        if is_special or bare in _TEMPLATE_WORDS or self.is_repeat(token, position):
            return False
        # We cannot tokenise the prompt, so any long enough part of a word may be one of its tokens.
        if len(token) == 1 and token.islower():
            return True
        return (f" {bare}" if token[0] == " " and bare.isalnum() else bare) not in f" {self.prompt}"


def same_context(first: Completion, second: Completion) -> list[tuple[Step, Step]]:
    """The pairs of steps that follow the same tokens, which include the first pair that differs."""
    if first.skipped != second.skipped:
        return []
    count = shared_length(first.step_tokens, second.step_tokens) + 1
    return list(zip(first.steps[:count], second.steps, strict=False))


def count_distinct(replies: Iterable[Completion]) -> int:
    distinct: list[Completion] = []
    for reply in replies:
        if not any(map(reply.agrees_with, distinct)):
            distinct.append(reply)
    return len(distinct)


def repeat_length(tokens: Sequence[str], position: int) -> int:
    """How long a repeat the token at this position extends, as DRY counts it.

    >>> repeat_length("a b c a b c".split(), 5)
    2
    """
    longest = 0
    for earlier in (i for i in range(position) if tokens[i] == tokens[position]):
        length = shared_length(tokens[:earlier][::-1], tokens[:position][::-1])
        # DRY's usual breakers end a repeat.
        run = tokens[position - length : position + 1][::-1]
        unbroken = next((i for i, token in enumerate(run) if set(token) & set('\n:"*')), len(run))
        longest = max(longest, unbroken - 1)
    return longest
