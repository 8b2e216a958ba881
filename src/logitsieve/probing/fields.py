"""Which sampling fields take effect."""

import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from logitsieve.probing import prompts
from logitsieve.probing.apis import Fields
from logitsieve.probing.capabilities import BIAS
from logitsieve.probing.client import StatusError
from logitsieve.probing.completion import TIE, Completion, count_distinct
from logitsieve.probing.penalties import PENALTIES, PenaltyTests, Repeatable
from logitsieve.probing.report import Result
from logitsieve.probing.session import Session
from logitsieve.support.sequences import shared_length

# A later value is tried if the server refuses the one before it as out of range.
_NARROW: dict[str, tuple[float, ...]] = {
    "temperature": (0, 0.01),
    "top_k": (1,),
    "top_p": (0.001, 0.01),
    "min_p": (0.999, 0.99),
    "typical_p": (0.001, 0.01),
}
NAMES = (*_NARROW, "seed", *PENALTIES, "dry_multiplier", "xtc_probability", "logit_bias")
_WIDE = {"top_k": 100, "top_p": 1.0, "min_p": 0.0}
_CONTROLS, _MOST_TEXTS, _FEWEST_WORDS = 4, 6, 16
_NO_CONTROL = Result("unknown", "no request gave varied texts to compare with")


@dataclass
class _Control:
    """Requests that differ only in their seeds, and that all gave different texts."""

    length: int
    seeds: list[int]
    replies: list[Completion]


class FieldTests:
    def __init__(self, session: Session, report: Callable[[str, Result], None]) -> None:
        self._session, self._report = session, report
        self.results: dict[str, Result] = {}
        self.greedy: Fields = {}
        """The narrow values that made texts agree."""
        self.needed_wide_cuts = False
        self.penalties = PenaltyTests(session, None)
        self._control: _Control | None = None
        self._hot: Fields = {}
        self._texts: list[Completion] = []
        """The fields and the replies of the last attempt at a control."""
        self._seed_is_exact = False

    def run(self) -> None:
        self._find_control()
        self._test("seed", (1,), self._seed)
        for name, values in _NARROW.items():
            self._test(name, values, self._narrow)
        self.penalties = PenaltyTests(self._session, self._repeatable())
        self._test("logit_bias", (BIAS,), self._bias)
        self._test("xtc_probability", (1.0,), self._xtc)
        self._test("dry_multiplier", (20.0, 5.0), self.penalties.dry)
        for name, values in PENALTIES.items():
            self._test(name, values, self.penalties.penalty)

    def works(self, name: str) -> bool:
        return name in self.results and self.results[name].status == "works"

    def may_work(self, name: str) -> bool:
        return name not in self.results or self.results[name].status in ("works", "unknown")

    def _test(self, name: str, values: tuple[Any, ...], test: Callable[[str, Any], Result]) -> None:
        for value in values:
            try:
                result = test(name, value)
            except StatusError as error:
                if not (error.is_refusal or error.status == 500):
                    raise
                result = Result("refused" if error.is_refusal else "unknown", str(error))
                continue
            # Some servers take a temperature of 0 to mean that none was sent.
            if not (value == 0 and result.status == "unknown" and self._control):
                break
        self.results[name] = result
        self._report(name, result)

    def _find_control(self) -> None:
        session = self._session
        hot = session.accepted({"temperature": 1.5}) or session.accepted({"temperature": 1.0})
        # Either of these, as a default, would keep texts varied at a temperature of 0.
        hot |= session.accepted({"xtc_probability": 0.0, "dynatemp_range": 0.0})
        # One text may come from a cache, from a hidden top-k of 1, or from a fixed opening.
        if self._try_control(hot, 6) == 1:
            self._check_for_a_cache()
        if self._control is None and self._try_control(hot, 14) == 1:
            hot |= session.accepted(_WIDE)
            self.needed_wide_cuts = self._try_control(hot, 14) > 1
        if self._control is None:
            self._try_control(hot, 36)

    def _check_for_a_cache(self) -> None:
        session, repeated = self._session, self._texts[0]
        session.cache_ignores = "the seed"
        self._try_control(self._hot, 6)
        if all(map(repeated.agrees_with, self._texts)):
            session.cache_ignores = "nothing"
            return
        other = self._hot | session.accepted({"top_p": 0.99})
        if session.ask(repeated.prompt, 6, other).text == repeated.text:
            session.cache_ignores = "every field"

    def _try_control(self, fields: Fields, length: int) -> int:
        seeds = [self._session.new_seed() for _ in range(_CONTROLS)]
        replies: list[Completion] = []
        for seed in seeds:
            replies.append(self._session.ask(prompts.OPEN[0], length, fields, seed=seed))
            if len(replies) == 3 and count_distinct(replies) < 3:
                break
        self._hot, self._texts = dict(fields), replies
        if (distinct := count_distinct(replies)) == _CONTROLS:
            self._control = _Control(length, seeds, replies)
        return distinct

    def _rerun(self, fields: Fields) -> Iterator[tuple[list[Completion], int, int]]:
        """Repeat the control with more fields.

        After each reply, yields all the replies, how many equal the control's text for their seed,
        and how many at least start more like that text than like the others.
        """
        control, replies, same, nearest = self._control, [], 0, 0
        assert control
        for turn in range(_MOST_TEXTS):
            index = turn % _CONTROLS
            reply = self._session.ask(
                prompts.OPEN[0], control.length, self._hot | fields, seed=control.seeds[index]
            )
            replies.append(reply)
            shared = [shared_length(reply.text, one.text) for one in control.replies]
            same += bool(reply.text) and reply.agrees_with(control.replies[index])
            nearest += shared.pop(index) > max(shared) + 1
            yield replies, same, nearest

    @property
    def _has_one_text(self) -> bool:
        return count_distinct(self._texts) == 1 and len(self._texts[0].words) >= _FEWEST_WORDS

    @functools.cached_property
    def _cold(self) -> Completion | None:
        """The text at a temperature of 0, if every seed gave one text and this is another.

        The server then samples, but always with a seed of its own.
        """
        hot, session = self._texts[0], self._session
        is_greedy = session.has_logprobs and all(step.deficit <= TIE for step in hot.steps)
        if not self._has_one_text or is_greedy:
            return None
        cold = self._hot | session.accepted({"temperature": 0})
        first, second = (session.ask(hot.prompt, 12, cold, uncached=True) for _ in range(2))
        return first if first.agrees_with(second) and not first.agrees_with(hot) else None

    def _without_control(self, name: str, value: Any) -> Result:
        session, hot = self._session, self._texts[0]
        session.send({name: value})  # A refusal needs no control.
        if self._cold and name == "seed":
            return Result("ignored", "every seed gave the same sampled text")
        if self._cold and name in _NARROW:
            reply = session.ask(hot.prompt, 12, self._hot | {name: value}, uncached=True)
            if reply.agrees_with(hot):
                return Result("ignored", f"at {value}, a sampled text stayed the same")
            if reply.agrees_with(self._cold):
                self.greedy[name] = value
                return Result("works", f"at {value}, a sampled text became the greedy one")
        elif name == "temperature" and name in self._hot and self._has_one_text:
            reply = session.ask(hot.prompt, hot.tokens, self._hot | {name: value}, uncached=True)
            had_choices = not session.has_logprobs or sum(s.margin < 1 for s in hot.steps) >= 4
            if had_choices and reply.agrees_with(hot):
                both = f"at {value} and at {self._hot[name]}"
                return Result("ignored", f"{both}, every seed gave the same {hot.tokens} tokens")
        return _NO_CONTROL

    def _seed(self, name: str, value: int) -> Result:
        if self._control is None or not self._session.sends_seeds:
            return self._without_control(name, value)
        for replies, same, nearest in self._rerun({}):
            count = len(replies)
            if same >= 4 or same == count == 3:
                self._seed_is_exact = same == count
                return Result("works", f"{same} of {count} seeds gave their own text again")
            if count >= 5 and not same and nearest <= 1:
                return Result("ignored", f"none of {count} seeds gave its own text again")
        if nearest >= 5:
            return Result("works", f"{nearest} of {count} seeds began their own text again")
        return Result("unknown", f"only {same} of {count} seeds gave their own text again")

    def _narrow(self, name: str, value: Any) -> Result:
        if self._control is None:
            return self._without_control(name, value)
        at, seed_status = f"at {json.dumps(value)}", self.results["seed"].status
        for replies, same, nearest in self._rerun({name: value}):
            count, distinct = len(replies), count_distinct(replies)
            is_one = distinct == 1 and count >= (3 if self._seed_is_exact else 4)
            # Noise or an exact tie can split a greedy text in two.
            if is_one or (count == _MOST_TEXTS and distinct == 2):
                found = f"{count} seeds gave {'one text' if is_one else 'only two texts'}"
            else:
                found = f"{count} seeds gave only top tokens" * self._has_only_top_tokens(replies)
            if found:
                if name in _NARROW and name != "typical_p":
                    self.greedy[name] = value
                return Result("works", f"{at}, {found}; without it, all differed")
            if distinct >= 3 and (same >= 3 or nearest >= 5):
                return Result("ignored", f"{at}, {count} seeds gave the same texts as without it")
            # Typical sampling picks among the tail's near ties, which noise reorders all the time.
            could_be_noise = name == "typical_p" and not self._session.is_quiet
            if (
                distinct == 5 == count
                and seed_status in ("ignored", "refused")
                and not could_be_noise
            ):
                return Result("ignored", f"{at}, {count} requests still gave {count} texts")
        return Result("unknown", f"{at}, {count} requests gave {distinct} texts")

    def _has_only_top_tokens(self, replies: list[Completion]) -> bool:
        assert self._control
        steps = [step for reply in replies for step in reply.steps]
        control = [step.deficit > TIE for reply in self._control.replies for step in reply.steps]
        is_telling = self._session.has_logprobs and len(steps) * sum(control) > 8 * len(control)
        return is_telling and len(replies) >= 3 and all(step.deficit <= TIE for step in steps)

    def _xtc(self, name: str, value: float) -> Result:
        """Greedy texts would not do, since many servers skip XTC for them."""
        fields = {name: value, "xtc_threshold": 0.02}
        if self._control is None:
            return self._without_control(name, value)
        if self._session.has_logprobs:
            return self._xtc_by_logprobs(self._hot | fields)
        if not self._seed_is_exact:
            self._session.send(fields)
            return Result("unknown", "it needs log-probabilities, or a seed that repeats a text")
        for replies, same, nearest in self._rerun(fields):
            if same == 4:
                return Result("ignored", f"at {value}, 4 seeds gave the same texts as without it")
            if len(replies) == _MOST_TEXTS and not same and nearest <= 3:
                return Result("works", f"at {value}, each seed gave another text than without it")
        return Result("unknown", f"at {value}, {same} of {len(replies)} texts were unchanged")

    def _xtc_by_logprobs(self, fields: Fields) -> Result:
        # A hidden cut could leave the top token alone, with nothing for XTC to remove.
        fields = fields | self._session.accepted(_WIDE | {"temperature": 0.8})
        chances = kept = surely_kept = 0
        for prompt in (*prompts.OPEN, *prompts.PROSE[:4]):
            reply = self._session.ask(prompt, 12, fields)
            for position, step in enumerate(reply.steps):
                # The runner-up is far over the threshold, so XTC must remove the top token.
                is_likely = len(step.top_logprobs) > 1 and step.top_logprobs[1] > -2.8
                if is_likely and step.margin < 1.5 and reply.is_new(step.top_tokens[0], position):
                    chances += 1
                    is_kept = step.token == step.top_tokens[0]
                    kept += is_kept
                    surely_kept += is_kept and step.margin < 1 and step.top_logprobs[0] < -0.7
            evidence = f"the top token was drawn at {kept} of {chances} steps that should remove it"
            if surely_kept >= 3 and 5 * kept >= chances:
                return Result("ignored", evidence)
            if chances >= 14 + 10 * kept:
                return Result("works", evidence)
        return Result("unknown", evidence)

    def _bias(self, name: str, value: Any) -> Result:
        if self._control:
            return self._narrow(name, value)  # The biased token is then the only one.
        return self.penalties.bias(name, value)

    def _repeatable(self) -> Repeatable | None:
        if self.greedy:
            return Repeatable(self._hot | dict(list(self.greedy.items())[:1]), None)
        if self._control is None:
            return Repeatable(self._hot, None) if self._has_one_text else None
        return Repeatable(self._hot, 1) if self._seed_is_exact else None
