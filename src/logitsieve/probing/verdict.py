"""Whether a request is greedy."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from logitsieve.probing import prompts
from logitsieve.probing.apis import Fields, merged
from logitsieve.probing.completion import LONG_REPEAT, TIE, Completion, count_distinct, same_context
from logitsieve.probing.report import Miss, Verdict
from logitsieve.probing.session import OutOfBudgetError, Session

# The first reply is short, because it is enough for most requests that are not greedy.
_PLAN = (
    (prompts.OPEN[0], 12),
    (prompts.LOOPS[0], 28),
    (prompts.PROSE[0], 48),
    (prompts.PROSE[1], 40),
    *((prompt, 24) for prompt in (*prompts.LOOPS[1:], *prompts.OPEN[1:], *prompts.PROSE[2:])),
)
_FEWEST_TOKENS, _FEWEST_CLOSE, _FEWEST_REPLAYS = 100, 20, 4
_CLOSE = 1.0
"""A lead in log-probability that sampling, a penalty or XTC would often overturn."""


class Judgement(NamedTuple):
    verdict: Verdict
    evidence: str
    miss: Miss | None = None


@dataclass
class _Tally:
    session: Session
    replies: list[Completion] = field(default_factory=list)
    agreed: int = 0
    replayed_misses: int = 0
    splits: int = 0
    """Replays that chose another token, where the two were not nearly tied."""
    splits_of_new_tokens: int = 0
    """Those of them that no penalty can have brought closer than they seem."""

    def positions(self) -> list[tuple[Completion, int]]:
        return [(r, i) for r in self.replies for i, s in enumerate(r.steps) if s.top_logprobs]

    def misses(self) -> list[tuple[Completion, int]]:
        return [(r, i) for r, i in self.positions() if r.steps[i].deficit > TIE]

    def compare(self, first: Completion, second: Completion) -> None:
        for position, (a, b) in enumerate(same_context(first, second)):
            self.session.distances.append(min(a.distance(b), 0.5))
            if a.token == b.token:
                self.agreed += 1
                self.replayed_misses += min(a.deficit, b.deficit) > self.session.near_tie
            elif abs(a.logprob - a.logprob_of(b.token)) > self.session.near_tie:
                self.splits += 1
                self.splits_of_new_tokens += all(first.is_new(s.token, position) for s in (a, b))

    @property
    def is_random(self) -> bool:
        if self.session.is_quiet:
            return self.splits > 0
        # Noise can flip tokens that a penalty has brought close, but it does so seldom.
        is_frequent = self.splits >= 3 and self.agreed <= 6 * self.splits
        return is_frequent or (self.splits_of_new_tokens >= 2 and self.agreed <= 20 * self.splits)

    @property
    def is_argmax(self) -> bool:
        steps = [reply.steps[i] for reply, i in self.positions()]
        close = sum(step.margin < _CLOSE for step in steps)
        has_tried_dry = {reply.prompt for reply in self.replies}.issuperset(prompts.LOOPS) or any(
            reply.longest_repeat >= LONG_REPEAT for reply in self.replies
        )
        is_enough = len(steps) >= _FEWEST_TOKENS and close >= _FEWEST_CLOSE and has_tried_dry
        return is_enough and not self.misses()

    @property
    def replays_needed(self) -> int:
        """Each split, which noise may explain, takes many more replayed misses to outweigh."""
        return _FEWEST_REPLAYS + 5 * self.splits

    @property
    def is_deterministic(self) -> bool:
        is_enough = self.replayed_misses >= self.replays_needed
        is_enough &= self.agreed >= 0.6 * _FEWEST_TOKENS
        return is_enough and not self.splits_of_new_tokens and not self.is_random


def judge(session: Session, body: Fields, stop_at_miss: bool = False) -> Judgement:
    """The verdict for a request. With `stop_at_miss`, one that is not argmax stays "unknown"."""
    found = _judge_start(session, body, 0, stop_at_miss)
    if not session.thinks or session.skips_reasoning or found.verdict in ("random", "unknown"):
        return found
    # A server may sample the answer in another way than the reasoning.
    if session.thinking_switch:
        answer = _judge_start(session, merged(body, session.thinking_switch), 0, stop_at_miss)
    elif session.thinking_tokens:
        answer = _judge_start(session, body, session.thinking_tokens, stop_at_miss)
    else:
        reason = "No reply got as far as its answer, which a larger budget may allow."
        return Judgement("unknown", f"In the reasoning: {found.evidence} {reason}", found.miss)
    evidence = f"In the reasoning: {found.evidence} In the answer: {answer.evidence}"
    verdict = found.verdict if answer.verdict == "argmax" else answer.verdict
    return Judgement(verdict, evidence, found.miss or answer.miss)


def _judge_start(session: Session, body: Fields, extra: int, stop_at_miss: bool) -> Judgement:
    if not session.has_logprobs:
        return _judge_texts(session, body, extra, str(session.logprobs_fault))
    tally, is_spent = _Tally(session), False
    try:
        for prompt, length in _PLAN:
            if tally.misses():  # What remains is to see whether short replies can be repeated.
                length = min(length, 10 if tally.splits else 28)
            reply = session.ask(prompt, length + extra, body=body, uncached=True)
            if not tally.replies and not _has_alternatives(reply):
                return _judge_texts(session, body, extra, "this request gets no log-probabilities")
            tally.replies.append(reply)
            if tally.misses():
                if stop_at_miss:
                    break
                _replay(tally, reply, body)
            if tally.is_random or tally.is_argmax or tally.is_deterministic:
                break
            if tally.agreed > 1.2 * _FEWEST_TOKENS:
                break
    except OutOfBudgetError:
        is_spent = True
    found = _conclude(tally)
    if found.verdict == "argmax" and all(r.longest_repeat < LONG_REPEAT for r in tally.replies):
        found = found._replace(evidence=f"{found.evidence} No prompt set off DRY.")
        if body.get("dry_multiplier"):
            return found._replace(verdict="unknown")
    if is_spent and found.verdict == "unknown":
        return found._replace(evidence=f"{found.evidence} The budget ran out.")
    return found


def _has_alternatives(reply: Completion) -> bool:
    """Some servers report a greedy request's token as certain."""
    return reply.is_scored and any(step.margin < math.inf for step in reply.steps)


def _replay(tally: _Tally, reply: Completion, body: Fields) -> None:
    session = tally.session
    tally.compare(reply, session.ask(reply.prompt, reply.tokens, body=body, uncached=True))
    # Misses may be rare, as with DRY, so the earliest one is tried again.
    missed, position = min(tally.misses(), key=lambda miss: miss[1])
    for _ in range(tally.replays_needed - tally.replayed_misses):
        is_doubtful = tally.splits > 1 or tally.splits_of_new_tokens or tally.is_random
        if is_doubtful or tally.agreed < 0.5 * _FEWEST_TOKENS or tally.is_deterministic:
            return
        length = missed.tokens - len(missed.steps) + position + 1
        tally.compare(missed, session.ask(missed.prompt, length, body=body, uncached=True))


def _conclude(tally: _Tally) -> Judgement:
    positions, misses = tally.positions(), tally.misses()
    if not misses:
        close = [(r, i) for r, i in positions if r.steps[i].margin < _CLOSE]
        repeats = sum(r.is_repeat(r.steps[i].token, i) for r, i in close)
        longest = max((reply.longest_repeat for reply in tally.replies), default=0)
        evidence = (
            f"All {len(positions)} tokens were the model's top token. {len(close)} had a close "
            f"rival, {repeats} of those were repeats, and the longest repeated phrase had "
            f"{longest + 1} tokens."
        )
        if tally.is_argmax:
            return Judgement("argmax", evidence)
        return Judgement("unknown", f"{evidence} That is too few." if positions else "")
    reply, position = max(misses, key=lambda miss: _clarity(*miss))
    miss = _describe(reply, position, tally.session)
    evidence = f"{len(misses)} of {len(positions)} tokens were not the model's top token"
    if tally.is_random:
        return Judgement("random", f"{evidence}, and a repeated request chose other tokens.", miss)
    if tally.is_deterministic:
        again = f"repeated requests with other seeds gave the same {tally.agreed} tokens"
        but = ", apart from rare differences that noise explains" * bool(tally.splits)
        return Judgement("deterministic", f"{evidence}, and {again}{but}.", miss)
    doubt = ", and repeated requests differed no more than noise can explain" * bool(tally.splits)
    return Judgement("unknown", f"{evidence}{doubt}.", miss)


def _clarity(reply: Completion, position: int) -> float:
    deficit = reply.steps[position].deficit
    return deficit if deficit < math.inf else 0.0


def _describe(reply: Completion, position: int, session: Session) -> Miss:
    step, redact = reply.steps[position], session.client.redact
    return Miss(
        reply.prompt,
        redact("".join(reply.step_tokens[:position])),
        redact(step.token),
        math.exp(step.logprob) or None,
        redact(step.top_tokens[0]),
        math.exp(step.top_logprobs[0]),
    )


def _judge_texts(session: Session, body: Fields, extra: int, why: str) -> Judgement:
    """Noise at a near tie splits greedy texts too, but into few variants."""
    untested = f"Argmax was not tested, since {why}."
    compared = 0
    counts: list[int] = []
    try:
        for prompt in (*prompts.OPEN, *prompts.PROSE[:4]):
            if not counts:
                pair = [session.ask(prompt, extra + 28, body=body, uncached=True) for _ in range(2)]
                if count_distinct(pair) == 1:
                    compared += min(reply.tokens if reply.text else 0 for reply in pair)
                    if compared >= _FEWEST_TOKENS + extra:
                        same = (
                            f"Repeated requests with other seeds gave the same {compared} tokens."
                        )
                        return Judgement("deterministic", f"{same} {untested}")
                    continue
            replies = [session.ask(prompt, extra + 6, body=body, uncached=True) for _ in range(5)]
            counts.append(count_distinct(replies))
            if counts.count(5) >= 2 or sum(count >= 4 for count in counts) >= 3:
                found = ", ".join(map(str, counts))
                evidence = f"Sets of 5 short replies to one prompt had {found} different texts."
                return Judgement("random", evidence)
            if sum(count < 4 for count in counts) == 3:
                break
    except OutOfBudgetError:
        return Judgement("unknown", f"The budget ran out. {untested}")
    if counts:
        evidence = "Repeated requests differed, but no more than a server's noise can explain."
    else:
        evidence = f"The replies had only {compared} tokens to compare."
    return Judgement("unknown", f"{evidence} {untested}")
