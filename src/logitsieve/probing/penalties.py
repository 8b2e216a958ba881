"""Whether penalties, DRY and a bias take effect: each must change a text that is repeatable."""

import functools
import itertools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from logitsieve.probing import prompts
from logitsieve.probing.apis import Fields
from logitsieve.probing.capabilities import changed_by, have_changed
from logitsieve.probing.completion import TIE, Completion, repeat_length
from logitsieve.probing.report import Result, Status
from logitsieve.probing.session import Session
from logitsieve.support.sequences import shared_length

# The second value is tried if the server refuses the first as out of range.
PENALTIES: dict[str, tuple[float, ...]] = {
    "frequency_penalty": (2.0, 1.0),
    "presence_penalty": (2.0, 1.0),
    "repeat_penalty": (2.0, 1.5),
    "repetition_penalty": (2.0, 1.5),
    "rep_pen": (2.0, 1.5),
}
NEUTRAL: Fields = {
    "typical_p": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "repeat_penalty": 1.0,
    "repetition_penalty": 1.0,
    "rep_pen": 1.0,
    "dry_multiplier": 0.0,
    "xtc_probability": 0.0,
}
_NO_BASELINE = Result("unknown", "no request gave a repeatable text to compare with")


class Repeatable(NamedTuple):
    """Fields that give the same text each time: greedy ones, or else any with a fixed seed."""

    fields: Fields
    seed: int | None


class _Trial(NamedTuple):
    """How to test a penalty. A *chance* is a position at which it should change a text."""

    prompts: tuple[str, ...]
    fields: Fields
    is_chance: Callable[[Completion, int], bool]
    needed: int
    """How many chances must pass unchanged to show that the field is ignored."""
    what: str


class PenaltyTests:
    def __init__(self, session: Session, repeatable: Repeatable | None) -> None:
        self._session, self._repeatable = session, repeatable
        self.is_greedy = repeatable is not None and repeatable.seed is None
        self.baselines: dict[str, Completion] = {}
        """The text of each prompt that has been tried, under the server's own penalties."""
        self._unpenalised: dict[str, Completion] = {}

    def _ask_repeatably(self, prompt: str, length: int, fields: Fields) -> Completion:
        assert self._repeatable
        base, seed = self._repeatable
        return self._session.ask(prompt, length, base | fields, seed=seed)

    @functools.cached_property
    def _has_baselines(self) -> bool:
        if self.is_greedy or self._repeatable is None:
            return self.is_greedy
        # A little noise changes a sampled text far sooner than a greedy one.
        first = self._baseline(prompts.PROSE[0])
        return first.agrees_with(self._ask_repeatably(first.prompt, first.tokens, {}))

    def _baseline(self, prompt: str, off: Fields | None = None) -> Completion:
        known = self._unpenalised if off else self.baselines
        if prompt not in known:
            length = 24 if prompt in prompts.LOOPS else 40 if self._uses_steps() else 56
            known[prompt] = self._ask_repeatably(prompt, length, off or {})
        return known[prompt]

    @functools.cached_property
    def _penalties_off(self) -> Fields:
        """The fields that turn off a hidden penalty, which would leave no repeats to test with."""
        plain = [self._baseline(prompt) for prompt in (prompts.LOOPS[0], prompts.PROSE[0])]
        if self._uses_steps():
            plain = [reply for reply in plain if any(step.deficit > TIE for step in reply.steps)]
        if not plain:
            return {}
        names = (*PENALTIES, "dry_multiplier")
        off = self._session.accepted({name: NEUTRAL[name] for name in names})
        has_changed = any(not self._baseline(r.prompt, off).agrees_with(r) for r in plain)
        return off if has_changed else {}

    def _uses_steps(self) -> bool:
        return self._session.has_logprobs and self._session.alternatives > 2 and self.is_greedy

    def bias(self, name: str, value: Any) -> Result:
        if self._cannot_compare(name, value):
            return _NO_BASELINE
        plain = [self._ask_repeatably(prompt, 3, {}) for prompt in prompts.OPEN[:3]]
        biased = [self._ask_repeatably(reply.prompt, 3, {name: value}) for reply in plain]
        changed = sum(
            not a.agrees_with(b) or not b.text for a, b in zip(plain, biased, strict=True)
        )
        statuses: dict[int, Status] = {0: "ignored", len(plain): "works"}
        evidence = f"at {json.dumps(value)}, {changed} of {len(plain)} greedy texts changed"
        return Result(statuses.get(changed, "unknown"), evidence)

    def _cannot_compare(self, name: str, value: Any) -> bool:
        self._session.send({name: value})  # A refusal needs no baseline.
        return not self._has_baselines

    def dry(self, name: str, value: float) -> Result:
        if self._cannot_compare(name, value):
            return _NO_BASELINE
        # With a shorter repeat, a confident model could outweigh the penalty.
        least = 2 if self._uses_steps() and value >= 20 else 4

        def is_chance(reply: Completion, position: int) -> bool:
            return repeat_length(self._tokens(reply), position) >= least

        trial = _Trial(prompts.LOOPS, self._penalties_off, is_chance, 4, "repeats of a phrase")
        return self._compare(name, value, trial)

    def penalty(self, name: str, value: float) -> Result:
        if self._cannot_compare(name, value):
            return _NO_BASELINE
        is_factor = NEUTRAL[name] == 1
        # Spellings may override one another, so one is never sent beside the others.
        off = {} if is_factor else self._penalties_off
        if not self._uses_steps():
            needed = 12 if is_factor else 24
            trial = _Trial(prompts.PROSE, off, _is_loose_repeat, needed, "repeats")
            return self._compare(name, value, trial)
        skipped = sum(
            _skips_a_repeat(reply, i)
            for reply in self.baselines.values()
            if reply.prompt in prompts.PROSE
            for i in range(len(reply.steps))
        )
        if is_factor and skipped >= 3:
            # Few repeats are left to penalise, but a reward would bring back those that are gone.
            (reward,) = self._session.accepted({name: 0.5}).values() or [1.0]
            trial = _Trial(prompts.PROSE, off, _skips_a_repeat, 3, "penalised repeats out")
            return self._compare(name, reward, trial)
        # A factor acts on a logit that we cannot see, but that is seldom under 7.
        strength = 7 * (1 - 1 / value) if is_factor else 0.85 * value

        def is_chance(reply: Completion, position: int) -> bool:
            return lead_of_repeat(reply, position) < strength

        return self._compare(name, value, _Trial(prompts.PROSE, off, is_chance, 3, "close repeats"))

    def _compare(self, name: str, value: float, trial: _Trial) -> Result:
        """Compare texts with their baselines, as far as positions that the field should change."""
        passed = changed = 0
        for prompt in trial.prompts:
            baseline = self._baseline(prompt, trial.fields)
            tokens = self._tokens(baseline)
            if not (chances := [i for i in range(len(tokens)) if trial.is_chance(baseline, i)]):
                continue
            # After one change, another is expected at the first chance.
            last = chances[: max(1, trial.needed // 3 if changed else trial.needed - passed)][-1]
            length = min(baseline.tokens, (last + 1) * baseline.tokens // len(tokens) + 1)
            reply = self._ask_repeatably(prompt, length, trial.fields | {name: value})
            split = shared_length(tokens, self._tokens(reply))
            passed += sum(chance < split for chance in chances)
            changed += self._is_penalised(baseline, reply, split, name)
            # Noise splits texts too. With log-probabilities, most such splits are known as ties.
            if changed >= (2 if self._uses_steps() else 3) and passed < trial.needed * changed / 2:
                return Result("works", f"at {value}, {changed} texts changed at a repeat")
            if passed >= trial.needed * (1 + 2 * changed):
                return Result("ignored", f"at {value}, the texts kept {passed} {trial.what}")
        if changed and not passed and self._session.is_quiet:
            return Result("works", f"at {value}, a text changed at a repeat, with no noise")
        counts = f"changes: {changed}, chances that passed: {passed}"
        return Result("unknown", f"at {value}, too few repeats to tell ({counts})")

    def _tokens(self, reply: Completion) -> list[str]:
        return reply.step_tokens if self._uses_steps() else reply.words

    def _is_penalised(self, baseline: Completion, reply: Completion, split: int, name: str) -> bool:
        """Whether the texts part where the baseline repeats itself or its prompt."""
        tokens = self._tokens(baseline)
        if baseline.skipped != reply.skipped:
            return True
        if split >= len(tokens) or reply.agrees_with(baseline):
            return False
        if not self._uses_steps():
            is_repeat = tokens[split] in tokens[:split] or not baseline.is_new(tokens[split], 0)
            return is_repeat or not self.is_greedy
        if split == len(reply.steps):
            return not baseline.is_new(tokens[split], split)  # It chose to end.
        before, after = baseline.steps[split], reply.steps[split]
        if all(baseline.is_new(step.token, split) for step in (before, after)):
            return False
        gap = before.logprob - before.logprob_of(after.token)
        has_moved = before.logprob - after.logprob_of(before.token) > 0.3 + self._session.near_tie
        if (has_moved and after.deficit == 0) or have_changed(before, after, self._session):
            self._session.logprobs_fault = changed_by(name)
        return abs(gap) > self._session.near_tie


def _is_loose_repeat(reply: Completion, position: int) -> bool:
    """A repeated word outside a repeated phrase, where the model would be too sure to be moved."""
    words = reply.words[: position + 1]
    pairs = list(itertools.pairwise(words))
    return words[-1] in words[:-1] and pairs[-1] not in pairs[:-1]


def _skips_a_repeat(reply: Completion, position: int) -> bool:
    step = reply.steps[position]
    return step.deficit > TIE and reply.is_repeat(step.top_tokens[0], position)


def lead_of_repeat(reply: Completion, position: int) -> float:
    """How far a repeated token led the best token that no penalty touches, or else infinity."""
    step = reply.steps[position]
    if reply.is_repeat(step.token, position):
        for token, logprob in zip(step.top_tokens, step.top_logprobs, strict=True):
            if reply.is_new(token, position):
                return step.logprob - logprob
    return float("inf")
