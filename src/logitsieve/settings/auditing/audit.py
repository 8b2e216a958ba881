"""Puts the proof, the search and the findings together."""

from collections.abc import Iterator
from typing import Any

from logitsieve.chain import Chain, Stage
from logitsieve.core.plan import ChainLike, plan_for
from logitsieve.settings.assembly import why_unused
from logitsieve.settings.auditing import search
from logitsieve.settings.auditing.bounds import carry, is_neutral
from logitsieve.settings.auditing.report import Audit, Link, Verdict
from logitsieve.settings.engines import profile_of
from logitsieve.settings.findings import Finding, Topic, unread_in
from logitsieve.settings.readers.source import MODEL_FILES
from logitsieve.settings.settings import Settings, chain_of, changed, provenance
from logitsieve.stages.base import traits_of
from logitsieve.stages.rank import Greedy, TopK
from logitsieve.stages.scale import Temperature

_SEARCHES = ("num_beams", "use_beam_search", "beam_width")  # These do not draw token by token.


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
        chain = plan_for(settings).chain
        idle = _idle_stages(chain)
        findings = [Finding(Topic.NO_EFFECT, str(chain[i]), why) for i, why in idle.items()]
        links = [Link(str(stage), "", {}) for stage in chain]
        return Audit(*_judge(chain), tuple(findings), None, chain, tuple(links), {}, "")

    verdict, counterexample = _judge_settings(settings)
    known, is_whole = provenance(settings), not unread_in(settings.findings)
    links = [
        Link(
            str(step.stage),
            known.origins[step.settings[0]],
            {n: settings.values[n] for n in step.settings[:1]},
        )
        for step in known.steps
    ]
    return Audit(
        verdict,
        counterexample,
        (*settings.findings, *_review(settings), *_older_verdicts(settings, verdict)),
        settings.engine,
        chain_of(settings),
        tuple(links),
        _changes_for_argmax(settings) if is_whole and verdict != "argmax" else {},
        known.format,
    )


def _judge_settings(settings: Settings) -> tuple[Verdict, search.Counterexample | None]:
    left_out = [finding.setting for finding in settings.findings if finding.moves_top]
    if unread_in(settings.findings) or set(left_out) & set(_SEARCHES):
        return "unknown", None
    verdict, counterexample = _judge(chain_of(settings))
    return ("unknown", None) if left_out and verdict == "argmax" else (verdict, counterexample)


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
    if carry(chain)[-1].is_argmax:
        return "argmax", None
    untied = carry(chain, ties=False)[-1]
    if untied.is_deterministic and not untied.is_argmax:
        found = search.find(chain, search.can_differ)
        return ("deterministic", found) if found else ("unknown", None)
    found = search.find(chain, search.is_random)
    return ("random", found) if found else ("unknown", None)


def _idle_stages(chain: Chain) -> dict[int, str]:
    """The places of stages that cannot change the draw, and why."""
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
    if profile.from_model and not known.has_base and known.format not in MODEL_FILES:
        message = (
            f"the model's own settings were not read; {profile.name} can take defaults from them"
        )
        yield Finding(Topic.ASSUMED, "", message)


def _changes_for_argmax(settings: Settings) -> dict[str, Any]:
    """Turn everything off, then take back each change that the proof does not need."""
    profile = profile_of(settings.engine)

    def proves(changes: dict[str, Any]) -> bool:
        try:
            trial = changed(settings, changes)
        except ValueError:  # The engine refuses this mix of values.
            return False
        return carry(chain_of(trial))[-1].is_argmax and not any(f.moves_top for f in trial.findings)

    def without(name: str) -> dict[str, Any]:
        return {key: value for key, value in changes.items() if key != name}

    stateable = filter(profile.can_state, profile.settings)
    changes = {name: profile.settings[name].neutral for name in stateable}
    left_out = [finding for finding in settings.findings if finding.moves_top]
    changes |= {
        f.setting: profile.unmodelled[f.setting]
        for f in left_out
        if f.setting in profile.unmodelled
    }
    changes |= profile.greedy
    if not proves(changes):
        return {}
    # Secondary settings come late in a profile, and go first. What makes it greedy goes last.
    order = [*(name for name in reversed(changes) if name not in profile.greedy), *profile.greedy]
    while needless := next((n for n in order if n in changes and proves(without(n))), None):
        changes = without(needless)
    # What a reader saw and could not put into the values must simply go.
    from_values = changed(settings, {}).findings
    return changes | {f.setting: None for f in left_out if f not in from_values}
