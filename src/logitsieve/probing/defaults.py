"""What the server runs when a request has no sampling fields."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from logitsieve.probing import fit, prompts
from logitsieve.probing.completion import LONG_REPEAT, TIE, Completion
from logitsieve.probing.fields import FieldTests
from logitsieve.probing.fit import CUTS, DETECTED, Draws, Fit, Interval
from logitsieve.probing.penalties import lead_of_repeat
from logitsieve.probing.report import Penalty
from logitsieve.probing.session import Session

NAMES = ("temperature", *CUTS)
_LENGTH, _MOST_TOKENS, _FEWEST_STEPS, _ENOUGH_IF_GREEDY = 32, 4000, 40, 160
_FEWEST_ALTERNATIVES = 3
_FIRST_SEED = 5000  # With seeds of their own, the draws do not depend on the tests before them.
_XTC_THRESHOLD = 0.1  # Every engine has this default.


@dataclass
class Defaults:
    intervals: dict[str, Interval] = field(default_factory=dict)
    penalty: Penalty = "unknown"
    evidence: dict[str, str] = field(default_factory=dict)

    @classmethod
    def unknown(cls, why: str) -> "Defaults":
        return cls(evidence=dict.fromkeys((*NAMES, "penalty"), why))


@dataclass
class Samples:
    plain: list[Completion] = field(default_factory=list)
    greedy: Completion | None = None
    """A reply at a temperature of 0, which most engines apply after XTC and typical sampling."""


def collect(session: Session, tests: FieldTests, samples: Samples) -> None:
    """Spend the rest of the budget on requests with no sampling fields."""
    replies = samples.plain
    if "temperature" in tests.greedy and session.left > 4 * _LENGTH:
        cold = {"temperature": tests.greedy["temperature"]}
        samples.greedy = session.ask(prompts.OPEN[1], 20, cold)
    end = min(session.budget, session.tokens + _MOST_TOKENS)
    extra = (session.thinking_tokens or 0) if session.skips_reasoning else 0
    for prompt in prompts.varied():
        length = min(_LENGTH, session.left - extra - 1, end - session.tokens)
        steps = [step for reply in replies for step in reply.steps]
        is_greedy = len(steps) >= _ENOUGH_IF_GREEDY and all(s.deficit <= TIE for s in steps)
        if length < 8 or is_greedy or len(replies) > 10 + len(steps) // 4:
            return
        replies.append(session.ask(prompt, length, seed=_FIRST_SEED + len(replies)))


def estimate(samples: Samples, tests: FieldTests, session: Session, cut_short: str) -> Defaults:
    """`cut_short` is the reason to give if there are too few replies."""
    if session.logprobs_fault:
        return Defaults.unknown(session.logprobs_fault)
    replies = samples.plain
    width = max((len(step.top_logprobs) for reply in replies for step in reply.steps), default=0)
    found = Defaults.unknown(cut_short)
    if 0 < width < _FEWEST_ALTERNATIVES:
        found = Defaults.unknown(f"it needs at least {_FEWEST_ALTERNATIVES} alternatives a token")
    greedy = list(tests.penalties.baselines.values()) if tests.penalties.is_greedy else []
    found.penalty, found.evidence["penalty"] = _penalty_in_greedy(greedy)
    # DRY alone leaves every step as it is, unless the step could extend a phrase.
    is_only_dry = found.penalty == "acts" and _spares_single_repeats(greedy)
    positions = [
        (reply, i)
        for reply in replies
        for i, step in enumerate(reply.steps)
        if len(step.top_logprobs) == width >= _FEWEST_ALTERNATIVES
        and not (is_only_dry and _ends_in_a_repeat(reply, i))
    ]
    if len(positions) < _FEWEST_STEPS:
        return found

    # Some servers put the drawn token in the last place of the list, however deep it was.
    draws, is_new, is_repeat = _as_arrays(positions, width - 1)
    may_be_penalised = found.penalty != "none" and not (is_only_dry or _has_no_miss(greedy))
    if not may_be_penalised or found.penalty == "unknown":
        fits = [fit.fit(draws)]
        if change := _change_in_repeats(draws, fits[0], is_repeat, found.penalty == "none"):
            found.penalty, may_be_penalised = "acts", True
            found.evidence["penalty"] = f"in {len(positions)} draws, repeats came {change}"
    if may_be_penalised:
        # The odds among new tokens are free of any penalty, and so is min-p under a new top token.
        is_drawn_new = np.array([r.is_new(r.steps[i].token, i) for r, i in positions])
        draws = replace(draws, counted=is_new).select(is_new[:, 0] & is_drawn_new)
        if len(draws.rank) < _FEWEST_STEPS:
            return found
        fits = [fit.fit(draws.with_penalty(amount)) for amount in (0.0, 1.5, 8.0)]

    count = len(draws.rank)
    if (draws.logprobs[:, 0] - draws.logprob).max() <= TIE:
        _describe_greedy(found, draws, tests)
    elif not tests.works("temperature"):
        why = "without a working temperature, the scale of the log-probabilities cannot be checked"
        found.evidence |= dict.fromkeys(NAMES, why)
    elif samples.greedy and _misses_of_new_tokens(samples.greedy) >= 2:
        why = "something else, such as XTC, removes top tokens even at a temperature of 0"
        found.evidence |= dict.fromkeys(NAMES, why)
    elif _is_misfit(draws, fits[0]):
        why = f"no temperature and cuts explain the {count} draws, so another sampler runs"
        found.evidence |= dict.fromkeys(NAMES, why)
    else:
        _describe(found, draws, fits)
    return found


def _misses_of_new_tokens(reply: Completion) -> int:
    steps = enumerate(reply.steps)
    return sum(step.deficit > TIE and reply.is_new(step.top_tokens[0], i) for i, step in steps)


def _ends_in_a_repeat(reply: Completion, position: int) -> bool:
    """Whether the two tokens before this position have come together before."""
    tokens = reply.step_tokens[:position]
    ending = "".join(tokens[-2:]).strip()
    return position >= 2 and ending in f"{reply.prompt} {''.join(tokens[:-1])}"


def _spares_single_repeats(replies: Sequence[Completion]) -> bool:
    positions = [
        (r, i) for r in replies for i in range(len(r.steps)) if not _ends_in_a_repeat(r, i)
    ]
    close = sum(lead_of_repeat(reply, i) < 1 for reply, i in positions)
    return close >= 3 and all(reply.steps[i].deficit <= TIE for reply, i in positions)


def _has_no_miss(replies: Sequence[Completion]) -> bool:
    steps = [step for reply in replies for step in reply.steps]
    return len(steps) >= 100 and all(step.deficit <= TIE for step in steps)


def _as_arrays(
    positions: list[tuple[Completion, int]], width: int
) -> tuple[Draws, np.ndarray, np.ndarray]:
    steps = [reply.steps[i] for reply, i in positions]
    logprobs = np.array([step.top_logprobs[:width] for step in steps])
    # A token with no log-probability is at best as likely as the last alternative.
    drawn = np.array([s.logprob if s.logprob > -math.inf else s.top_logprobs[-1] for s in steps])
    drawn = np.minimum(drawn, logprobs[:, 0])
    rank = (logprobs > drawn[:, None] + 1e-6).sum(1)
    drawn = np.where(rank < width, logprobs[np.arange(len(rank)), rank % width], drawn)
    tail = np.maximum(1 - np.exp(logprobs).sum(1), 1e-9)
    tokens = [(reply, i, reply.steps[i].top_tokens[:width]) for reply, i in positions]
    is_new = np.array([[r.is_new(token, i) for token in row] for r, i, row in tokens])
    is_repeat = np.array([[r.is_repeat(token, i) for token in row] for r, i, row in tokens])
    return Draws(logprobs, rank, drawn, np.ones_like(is_new), tail), is_new, is_repeat


def _penalty_in_greedy(replies: Sequence[Completion]) -> tuple[Penalty, str]:
    """In a greedy text, a penalty shows as misses that pass over repeats and nothing else."""
    at_repeats = at_phrases = elsewhere = close = 0
    for reply in replies:
        for i, step in enumerate(reply.steps):
            if step.deficit <= TIE:
                close += lead_of_repeat(reply, i) < 1
            elif reply.is_new(step.top_tokens[0], i):
                elsewhere += 1
            else:
                at_repeats += 1
                at_phrases += _ends_in_a_repeat(reply, i)
    if at_repeats + at_phrases >= 2 + 5 * elsewhere:
        return "acts", f"greedy texts passed over {at_repeats} of their top tokens, at repeats"
    if not at_repeats + elsewhere and close >= 3:
        kept = f"greedy texts kept every top token, with {close} close repeats"
        if any(reply.longest_repeat >= LONG_REPEAT for reply in replies):
            return "none", f"{kept} and a long repeated phrase"
        return "unknown", f"{kept}, but had no phrase long enough to test DRY"
    return "unknown", "the texts had too few repeats with a close rival"


def _change_in_repeats(
    draws: Draws, found: Fit, is_repeat: np.ndarray, is_unlikely: bool
) -> str | None:
    """Whether repeated tokens are drawn "too seldom" or "too often" for their probabilities."""
    amounts = np.array([0, -0.6, 0.3, 0.6, 1.2, 2.5])
    each = (fit.temperature_likelihood(draws, found.kept, -a * is_repeat) for a in amounts)
    likelihood = np.array([rows.sum(1).max() for rows in each])
    if likelihood.max() - likelihood[0] <= DETECTED + 2 * is_unlikely:
        return None
    return "too seldom" if amounts[likelihood.argmax()] > 0 else "too often"


def _is_misfit(draws: Draws, found: Fit) -> bool:
    """Whether the top token is drawn too seldom, as under XTC, or the temperature varies."""
    rows = fit.temperature_likelihood(draws, found.kept)
    plain = rows.sum(1).max()
    probs = np.exp(draws.logprobs) * found.kept
    is_over = probs >= _XTC_THRESHOLD * probs.sum(1, keepdims=True)
    xtc_removes = np.pad(is_over[:, 1:], ((0, 0), (0, 1)))
    tilted = max(
        fit.temperature_likelihood(draws, found.kept, -amount * xtc_removes).sum(1).max()
        for amount in (0.3, 0.6, 1.2)
    )
    top = draws.logprobs[fit.scored_rows(draws), 0]
    is_flat = top < np.median(top) if len(top) else top > 0
    split = rows[:, is_flat].sum(1).max() + rows[:, ~is_flat].sum(1).max()
    return bool(max(tilted, split) - plain > DETECTED - 1)


def _describe_greedy(found: Defaults, draws: Draws, tests: FieldTests) -> None:
    evidence = f"all {len(draws.rank)} draws took the best token"
    found.evidence |= dict.fromkeys(NAMES, f"{evidence}, which hides any other setting")
    is_plausible = fit.temperature_likelihood(draws, draws.counted).sum(1) > -5
    if not tests.needed_wide_cuts and not is_plausible.all():
        found.intervals["temperature"] = (0.0, _up(fit.TEMPERATURES[is_plausible.argmin()], 2))
        found.evidence["temperature"] = evidence


def _describe(found: Defaults, draws: Draws, fits: list[Fit]) -> None:
    count, step = len(draws.rank), _rounding(draws)
    hull = {
        name: (min(f.intervals[name][0] for f in fits), max(f.intervals[name][1] for f in fits))
        for name in NAMES
    }
    hull["min_p"] = (hull["min_p"][0] * math.exp(-step), hull["min_p"][1] * math.exp(step))
    # The mass that top-p sees depends on a top-k and a tail that the fit only tries a few of.
    slack = step / 2 + 0.01
    hull["top_p"] = (max(0.0, hull["top_p"][0] - slack), min(1.0, hull["top_p"][1] + slack))
    detected = set(frozenset.intersection(*(f.detected for f in fits)))
    has_cut = any(f.has_cut for f in fits)
    if not has_cut and (deep := fit.deep_top_k(draws, fits[0])):
        # A penalty moves tokens up the ranks, by an amount that only the fits allow for.
        hull["top_k"] = (min(deep[0], hull["top_k"][0]) if len(fits) > 1 else deep[0], deep[1])
        detected.add("top_k")

    for name, digits in {"temperature": 2, "top_k": 0, "top_p": 3, "min_p": 4}.items():
        low, high = _down(hull[name][0], digits), _up(hull[name][1], digits)
        if name == "temperature" and high == math.inf:
            found.evidence[name] = f"{count} draws show only that it is over {low:g}"
        elif name == "temperature":
            found.intervals[name], found.evidence[name] = (low, high), f"fitted to {count} draws"
        elif name in detected:
            found.intervals[name] = (low, high)
            found.evidence[name] = f"{count} draws stop at this cut, and no other explains that"
        else:
            seen = "a cut runs, and may be this one" if has_cut and not detected else "not seen"
            bound = f"at most {high:g}" if name == "min_p" else f"at least {low:g}"
            found.evidence[name] = f"{seen}; if it is set, it is {bound}"
    if "top_p" in detected and any(f.top_p_is_last for f in fits):
        found.evidence["top_p"] += "; it may run after the temperature"


def _rounding(draws: Draws) -> float:
    """The step to which the server rounds log-probabilities."""
    for step in (1.0, 0.5, 0.25, 0.125, 0.1, 0.0625, 0.01):
        for values in (draws.logprobs, draws.logprobs - draws.logprobs[:, :1]):
            if np.allclose(values / step, np.round(values / step), atol=0.01, rtol=0):
                return step
    return 0.005


def _down(value: float, digits: int) -> float:
    return float(math.floor(value * 10**digits) / 10**digits) if digits else math.floor(value)


def _up(value: float, digits: int) -> float:
    return -_down(-value, digits) if value < math.inf else value
