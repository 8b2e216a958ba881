"""Puts the proof, the search and the findings together."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from logitsieve.chain import Chain, Stage
from logitsieve.plan import ChainLike, plan_for
from logitsieve.plan.queries import UnresolvedTexts, between_in, one_side
from logitsieve.settings.assembly import why_unused
from logitsieve.settings.auditing import search
from logitsieve.settings.auditing.advice import Advice, advise
from logitsieve.settings.auditing.bounds import carry, is_neutral
from logitsieve.settings.auditing.report import Audit, Link, Verdict
from logitsieve.settings.auditing.unknown_settings import could_overturn, is_a_search
from logitsieve.settings.engines import profile_of
from logitsieve.settings.findings import Finding, Topic, unread_in
from logitsieve.settings.readers.source import MODEL_FILES
from logitsieve.settings.settings import Settings, provenance
from logitsieve.stages.base import Builtin, traits_of
from logitsieve.stages.edit import Ban
from logitsieve.stages.parameters import brief
from logitsieve.stages.rank import Greedy, TopK
from logitsieve.stages.scale import Temperature
from logitsieve.syntax import as_chain, parse


def audit(settings: Settings | ChainLike) -> Audit:
    """Say whether settings or a chain always give the top token, and what in them has no effect.

    Args:
        settings: The result of `parse_settings` or `load_settings`, a stage, a chain or its text.

    Returns:
        An `Audit`, whose verdict is proved, shown by a counterexample that was run, or "unknown".

    Examples:
        >>> audit("TopK(40) | TopP(0.02)").verdict
        'argmax'
        >>> result = audit("RepetitionPenalty(1.1) | TopK(1)")
        >>> result.verdict, result.counterexample.logits, result.counterexample.generated
        ('deterministic', array([5. , 4.9]), [0])
    """
    if not isinstance(settings, Settings):
        chain = plan_for(_with_stand_in_markers(settings)).chain
        idle = _idle_stages(chain)
        findings = [Finding(Topic.NO_EFFECT, str(chain[i]), why) for i, why in idle.items()]
        shown = as_chain(settings)
        links = [Link(str(stage), "", {}) for stage in shown]
        return Audit(*_judge(chain), tuple(findings), None, chain, tuple(links), {}, "")

    verdict, counterexample, risks = _judge_settings(settings)
    known, is_whole = provenance(settings), not unread_in(settings.findings)
    links = [
        Link(
            str(step.stage),
            known.origins[step.settings[0]],
            {n: settings.values[n] for n in step.settings[:1]},
        )
        for step in known.steps
    ]
    advice = advise(settings) if is_whole else Advice({})
    notes = (*_unresolved(settings), *_review(settings), *_older_verdicts(settings, verdict))
    return Audit(
        verdict,
        counterexample,
        (*settings.findings, *notes),
        settings.engine,
        _without_text(settings),
        tuple(links),
        advice.changes,
        known.format,
        risks,
        advice.out_of_reach,
        known.spelling,
        known.has_base,
    )


def _with_stand_in_markers(given: ChainLike) -> ChainLike:
    """Which ids a `Between` has for its markers changes no verdict, so text needs no tokenizer."""
    chain = parse(given) if isinstance(given, str) else given
    if not isinstance(chain, Chain | Stage) or (between := between_in(Chain([chain]))) is None:
        return chain
    if not UnresolvedTexts([between.header]):
        return chain
    others = plan_for(one_side(Chain([chain]), "inside")), plan_for(between.outside)
    first = max(plan.largest_id for plan in others) + 1
    stand_in = dataclasses.replace(between, start=first, end=first + 1, closing=None)
    return Chain(stand_in if stage is between else stage for stage in Chain([chain]))


def _judge_settings(
    settings: Settings,
) -> tuple[Verdict, search.Counterexample | None, tuple[str, ...]]:
    """The verdict, its counterexample, and the unseen settings that could overturn it."""
    left_out = [f.setting for f in (*settings.findings, *_unresolved(settings)) if f.moves_top]
    if unread_in(settings.findings) or any(map(is_a_search, left_out)):
        return "unknown", None, ()
    risks = could_overturn(settings)
    if "do_sample" in risks:  # So many models set it that its default is no guide.
        return "unknown", None, risks
    verdict, counterexample = _judge(_without_text(settings))
    if verdict == "unknown" or (left_out and verdict == "argmax"):
        return "unknown", None, ()
    return verdict, counterexample, risks


def _without_text(settings: Settings) -> Chain:
    """The chain in a form that can run on a counterexample, whose tokens have no text."""

    def stripped(stage: Builtin) -> Builtin:
        if not UnresolvedTexts([stage]):
            return stage
        parameter = "ids" if isinstance(stage, Ban) else "breakers"
        ids: Any = [item for item in getattr(stage, parameter) if not isinstance(item, str)]
        return dataclasses.replace(stage, **{parameter: ids})

    return Chain(stripped(step.runnable) for step in provenance(settings).steps)


def _unresolved(settings: Settings) -> Iterator[Finding]:
    for step in provenance(settings).steps:
        named = UnresolvedTexts([step.runnable])
        if texts := sorted(named.words | named.breaker_texts):
            is_ban = isinstance(step.stage, Ban)
            name = step.settings[0] if is_ban else "dry_sequence_breakers"
            message = f"the text {brief(texts)} needs a tokenizer, so the audit goes without it"
            yield Finding(Topic.LEFT_OUT, name, message, moves_top=is_ban)


def _older_verdicts(settings: Settings, verdict: Verdict) -> Iterator[Finding]:
    for older in provenance(settings).older:
        if (then := _judge_settings(older)[0]) != verdict:
            version = " to ".join(dict.fromkeys(profile_of(older.engine).releases))
            message = (
                f"the newest {settings.engine} is meant, but in {version} the verdict is {then}; "
                f"name the engine as {older.engine} to see why"
            )
            yield Finding(Topic.NOTE, "", message)


def _judge(chain: Chain) -> tuple[Verdict, search.Counterexample | None]:
    between, sides = between_in(chain), search.sides_of(chain)
    can_force = between is not None and between.budget is not None
    sides = [side for side in sides if not carry(side.stages)[-1].is_argmax]
    if not (sides or can_force):
        return "argmax", None
    untied = [carry(side.stages, ties=False)[-1] for side in sides]
    if all(one.is_deterministic and not one.is_argmax for one in untied):
        found = search.find(chain, sides, search.can_differ) or search.forced(chain)
        return ("deterministic", found) if found else ("unknown", None)
    found = search.find(chain, sides, search.is_random)
    return ("random", found) if found else ("unknown", None)


def _idle_stages(chain: Chain) -> dict[int, str]:
    """The positions of stages that cannot change the draw, and why."""
    trail, idle = carry(chain), {}
    # The first stage to leave one token is needed, even if a later one would do the same.
    decisive = next((i for i, bounds in enumerate(trail[1:]) if bounds.most == 1), -1)
    for index, stage in enumerate(chain):
        if index == decisive:
            continue
        most = trail[index].most
        if is_neutral(stage):
            idle[index] = "this value turns it off"
        elif most == 1 and not traits_of(stage).can_empty:
            idle[index] = f"only one token is left after {chain[decisive]}"
        elif type(stage) is TopK and stage.k >= most:
            idle[index] = f"no more than {most} tokens reach it"
        elif traits_of(stage).keeps_top and (picker := _picked_by(chain[index + 1 :])):
            idle[index] = f"it never changes which token leads, and {picker} then takes that one"
    return idle


def _is_picker(stage: Stage) -> bool:
    return stage in (Greedy(), TopK(1), Temperature(0))


def _picked_by(later: Chain) -> Stage | None:
    for stage in later:
        if _is_picker(stage):
            return stage
        if not (traits_of(stage).keeps_top or is_neutral(stage)):
            break
    return None


def _review(settings: Settings) -> Iterator[Finding]:
    profile, known = profile_of(settings.engine), provenance(settings)
    steps = known.steps
    idle = _idle_stages(Chain(step.stage for step in steps))
    for index, step in enumerate(steps):
        name = step.settings[0]
        if known.origins[name] == "default":
            unset = "null, which counts as unset" if name in settings.stated else "not stated"
            message = f"{unset}, so {profile.name}'s default adds {step.stage}"
            if not profile.can_state(name):
                message = f"{profile.name} always adds {step.stage}"
            yield Finding(Topic.HIDDEN_DEFAULT, name, message)
        if index in idle:
            yield Finding(Topic.NO_EFFECT, name, idle[index])
    used = {name for step in steps for name in step.settings}
    for name, origin in known.origins.items():
        is_unused = origin != "default" and name not in used
        if is_unused and (why := why_unused(profile, settings.values, name)):
            yield Finding(Topic.NO_EFFECT, name, why)
    takes_defaults = profile.from_model and known.format not in MODEL_FILES
    if not known.has_base and (takes_defaults or known.unseen):
        message = (
            f"the model's own settings were not read; {profile.name} can take defaults from them"
        )
        yield Finding(Topic.ASSUMED, "", message)
