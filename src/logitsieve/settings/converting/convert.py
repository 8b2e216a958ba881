"""Writes settings for another engine, reads them back, and compares the two chains."""

import dataclasses
from collections import Counter
from typing import Any, NamedTuple

from logitsieve.chain import Chain, Stage
from logitsieve.settings.converting.equivalence import same_order, simplified, without_tie_rules
from logitsieve.settings.converting.fitting import WHOLE_CONTEXT, fit
from logitsieve.settings.engines import native_name, profile_of
from logitsieve.settings.findings import Topic
from logitsieve.settings.loading import read_source
from logitsieve.settings.profile import Profile
from logitsieve.settings.settings import Settings, build, provenance
from logitsieve.settings.writers import write
from logitsieve.stages.history import Historical
from logitsieve.stages.rank import Greedy, TopK
from logitsieve.stages.scale import Temperature


class Conversion(NamedTuple):
    text: str
    differences: list[str]
    """Empty if the engine draws from the same distribution, ties apart."""
    notes: list[str]


def convert(source: Settings | Chain, engine: str) -> Conversion:
    profile = profile_of(engine)
    if isinstance(source, Chain):
        return _convert_stages(profile, list(source), (), {})
    known, carried = provenance(source), _carried_over(source, profile)
    result = _convert_stages(profile, [s.stage for s in known.steps], known.end_tokens, carried)
    # Breakers are the one kind of text that the stages themselves carry across.
    lost = _left_out(source) - {*carried, "dry_sequence_breakers"}
    result.differences.extend(f"{name} is not carried over" for name in sorted(lost))
    if any("seed" in name for name in carried):
        result.notes.append("the seed is copied, but each engine has its own generator")
    return result


def _convert_stages(
    profile: Profile, stages: list[Stage], end_tokens: tuple[int, ...], carried: dict[str, Any]
) -> Conversion:
    wanted = list(map(_whole_windows, simplified(stages)))
    attempts: list[Conversion] = []
    # An engine's own way to be greedy may skip stages, or need a place that one of them holds.
    for picker in (Greedy(), TopK(1), Temperature(0)) if Greedy() in wanted else (Greedy(),):
        values = fit(profile, [picker if s == Greedy() else s for s in wanted], end_tokens)
        text = write(profile.name, values | carried)
        written = read_source(text, profile.name)
        written.end_tokens = written.end_tokens or list(end_tokens)
        try:
            steps = provenance(build(written, profile.name, None, None)).steps
        except ValueError:
            if not attempts:
                raise
            continue  # The engine refuses this way.
        got = simplified(_whole_windows(step.stage) for step in steps)
        plain = ([without_tie_rules(stage) for stage in side] for side in (wanted, got))
        differences = _differences(profile.name, *plain)
        only_ties = not differences and Counter(wanted) != Counter(got)
        note = f"{profile.name} has its own rule for equal logits and exact boundaries"
        attempts.append(Conversion(text, differences, [note] if only_ties else []))
    return min(attempts, key=lambda attempt: len(attempt.differences))


def _left_out(source: Settings) -> set[str]:
    return {finding.setting for finding in source.findings if finding.topic == Topic.LEFT_OUT}


def _carried_over(source: Settings, profile: Profile) -> dict[str, Any]:
    """Settings that made no stage here, yet mean the same to the other engine."""
    names, pair = {"seed", "sampling_seed"}, {source.engine, profile.name}
    if pair <= {"llama.cpp", "llama.cpp-2024"}:
        names |= _left_out(source) & {"ignore_eos", "penalize_nl"}
    if len(pair) == 1:
        names |= _left_out(source) & {"min_tokens", "min_new_tokens", "min_length", "bad_words"}
    carried = {native_name(name, profile): source.values.get(name) for name in sorted(names)}
    return {k: v for k, v in carried.items() if k and profile.can_state(k) and v is not None}


def _whole_windows(stage: Stage) -> Stage:
    if isinstance(stage, Historical) and (stage.window or 0) >= WHOLE_CONTEXT:
        return dataclasses.replace(stage, **{"window": None})
    return stage


def _differences(engine: str, wanted: list[Stage], got: list[Stage]) -> list[str]:
    missing, extra = (
        list((Counter(wanted) - Counter(got)).elements()),
        list((Counter(got) - Counter(wanted)).elements()),
    )
    differences, standing_in = [], {}
    for stage in missing:
        if twin := next((other for other in extra if type(other) is type(stage)), None):
            extra.remove(twin)
            standing_in[stage] = twin
            differences.append(f"{stage} becomes {twin}")
        else:
            differences.append(f"{stage} cannot be expressed in {engine}")
    differences += [f"{engine} adds {stage}" for stage in extra]
    kept = [standing_in.get(s, s) for s in wanted if s not in missing or s in standing_in]
    if not same_order(kept, [stage for stage in got if stage not in extra]):
        differences.append(f"the order differs: {Chain(wanted)} becomes {Chain(got)}")
    return differences
