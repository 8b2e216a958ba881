"""Writes settings for another engine, reads them back, and compares the two chains."""

import dataclasses
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from logitsieve.chain import Chain, Stage, flattened
from logitsieve.plan import ChainLike
from logitsieve.plan.queries import UnresolvedTexts, between_in, needs_negative, one_side
from logitsieve.settings.auditing.unknown_settings import UNSTATED_DO_SAMPLE, could_overturn
from logitsieve.settings.converting.carrying import carried_over, own_values
from logitsieve.settings.converting.equivalence import same_order, simplified, without_tie_rules
from logitsieve.settings.converting.fitting import WHOLE_CONTEXT, fit
from logitsieve.settings.engines import native_name, profile_of
from logitsieve.settings.findings import Finding, Topic, unread_in
from logitsieve.settings.loading import read_source
from logitsieve.settings.profile import Profile, family_of
from logitsieve.settings.settings import Settings, build, changed, provenance
from logitsieve.settings.writers import needs_a_request, request_field, write
from logitsieve.stages.base import Feedback, is_builtin
from logitsieve.stages.edit import Ban, Guidance
from logitsieve.stages.history import HistoryDependent
from logitsieve.stages.rank import Greedy, TopK
from logitsieve.stages.scale import Temperature
from logitsieve.support.limits import MAX_VLLM_FEEDBACK
from logitsieve.support.pickling import public
from logitsieve.support.terminal import visible
from logitsieve.syntax import as_chain

NEGATIVE_PROMPTS = (
    "cfg_negative_prompt",
    "cfg_negative_prompt_file",
    "negative_prompt",
    "negative_prompt_ids",
)


class _Attempt(NamedTuple):
    written: str | None
    """None if it is withheld."""
    differences: list[str]
    notes: list[str]


@public
class Conversion(_Attempt):
    """The result of `convert`.

    Attributes:
        differences: Each way in which the engine would sample differently, and each part of the
            source that was not read. It is empty if the conversion is exact, ties apart.
        notes: Other things to know, such as that a seed gives other tokens in each engine.
    """

    __slots__ = ()
    differences: list[str]
    notes: list[str]

    @property
    def text(self) -> str:
        """A command line for llama.cpp, Modelfile lines for Ollama, and JSON for other engines.

        Raises:
            ValueError: If there are `differences`, and `convert` was not given `nearest=True`.
        """
        if self.written is None:
            raise ValueError(
                f"the conversion is not exact: {visible('; '.join(self.differences))}. "
                "Pass nearest=True to accept these differences"
            )
        return self.written

    def __iter__(self) -> Iterator[Any]:
        return iter((self.text, self.differences, self.notes))  # So unpacking refuses too.

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self[:]


def convert(source: Settings | ChainLike, engine: str, *, nearest: bool = False) -> Conversion:
    """Write the settings that make an engine run the same chain, with its hidden defaults off.

    Args:
        source: The result of `parse_settings` or `load_settings`, a stage, a chain or its text.
        engine: The engine to write for, named as in `parse_settings`.
        nearest: Whether to give the nearest settings if none are exact.

    Returns:
        A `Conversion`. If it has any `differences`, reading its `text` raises, unless `nearest`.

    Examples:
        >>> result = convert("TopK(20) | Temperature(0.6)", "ollama")
        >>> result.text.splitlines()[:3], result.differences
        (['PARAMETER temperature 0.6', 'PARAMETER top_k 20', 'PARAMETER top_p 1.0'], [])
        >>> convert("TopA(0.2)", "vllm").differences
        ['TopA(0.2) cannot be expressed in vllm']
    """
    if not isinstance(nearest, bool):
        raise TypeError(f"nearest must be True or False, not {nearest!r:.80}")
    text, differences, notes = _nearest(source, profile_of(engine))
    return Conversion(text if nearest or not differences else None, differences, notes)


def nearest_to_chain(
    chain: Chain, profile: Profile, negative_prompt: str = "", name: Callable[[Stage], str] = str
) -> _Attempt:
    """`name` gives a stage's text in a difference."""
    field = native_name("negative_prompt", profile)
    is_guided = bool(negative_prompt) and needs_negative(one_side(chain, "outside"))
    carried = {field: negative_prompt} if is_guided and field and profile.can_state(field) else {}
    result = _Target(profile, list(chain), (), carried, name).nearest()
    if negative_prompt and needs_negative(chain) and not carried:
        result.notes.append(f"these settings for {profile.name} do not hold the negative prompt")
    return result


def _nearest(source: Settings | ChainLike, profile: Profile) -> _Attempt:
    if not isinstance(source, Settings):
        return nearest_to_chain(as_chain(source), profile)
    is_own = family_of(source.engine) == profile.family
    # Its own engine can take back the text that a tokenizer has turned into ids.
    given = changed(source, {}) if is_own else source
    known, carried = provenance(given), carried_over(given, profile)
    stages: list[Stage] = [
        step.stage for step in known.steps if step.settings[0] not in carried.sources
    ]
    target = _Target(profile, stages, known.end_tokens, carried.values)
    findings = dict.fromkeys(source.findings + given.findings)
    result = target.nearest(own_values(given, profile) if is_own else None, findings)
    result.differences.extend(f"{f.setting} was not read" for f in unread_in(source.findings))
    if not is_own and "do_sample" in could_overturn(source):
        result.differences.append(UNSTATED_DO_SAMPLE)
    result.notes.extend(_notes(source, profile, is_own))
    return result


def _notes(source: Settings, profile: Profile, is_own: bool) -> Iterator[str]:
    seed = native_name("seed", profile_of(source.engine))
    if not is_own and source.values.get(seed or "") is not None:
        fate = "copied, but" if native_name("seed", profile) else "not copied:"
        yield f"the seed is {fate} each engine has its own generator"
    is_guided = any(isinstance(step.stage, Guidance) for step in provenance(source).steps)
    for name in filter(source.values.get, NEGATIVE_PROMPTS):
        if is_guided and not native_name(name, profile):
            yield f"{name} is not carried over: give {profile.name} the negative prompt yourself"
    for finding in source.findings:
        if "masks tokens" in finding.message:
            yield f"{finding.setting} is no part of the sampler, and is not carried over"


class _Target:
    def __init__(
        self,
        profile: Profile,
        stages: list[Stage],
        ends: tuple[int, ...],
        carried: dict[str, Any],
        name: Callable[[Stage], str] = str,
    ) -> None:
        self._profile, self._ends, self._carried = profile, ends, carried
        self._stages, self._name = stages, name
        self._wanted = list(map(_whole_windows, simplified(one_side(stages, "outside"))))

    def nearest(
        self, own: dict[str, Any] | None = None, findings: Iterable[Finding] = ()
    ) -> _Attempt:
        """`own` are the source's values, if they are this engine's. `findings` are the source's."""
        left_out = [finding for finding in findings if finding.topic == Topic.LEFT_OUT]
        attempts: list[_Attempt] = []
        for values in [own] * (own is not None) + list(self._fitted()):
            try:
                attempts.append(self._tried((values or {}) | self._carried, left_out))
            except ValueError as error:  # The engine refuses this way.
                refusal = error
        if not attempts:
            raise refusal
        best = min(attempts, key=lambda attempt: len(attempt.differences))
        best.differences[:0] = self._without_between()
        is_whole = not (self._beside_the_chain(left_out, []) or unread_in(list(findings)))
        if best.differences and is_whole:
            best.notes.extend(self._offer())
        return best

    def _without_between(self) -> Iterator[str]:
        """The settings are written for the outside chain."""
        if (between := between_in(self._stages)) is None:
            return
        lost = f"{between.header} cannot be expressed in {self._profile.name}"
        if simplified(one_side(self._stages, "inside")) != simplified(self._wanted):
            yield f"{lost}: its settings hold one chain, so the outside one would run inside too"
        if between.budget is not None:
            yield f"{lost}: its sampling settings hold no budget, so nothing would close a span"

    def _offer(self) -> Iterator[str]:
        """The request that has vLLM run the very chain, through logitsieve's adapter."""
        stages = flattened(self._stages)
        if (
            self._profile.family == "vllm"
            and all(is_builtin(stage) and not isinstance(stage, Guidance) for stage in stages)
            and sum(isinstance(stage, Feedback) for stage in stages) <= MAX_VLLM_FEEDBACK
        ):
            # A model's generation config can set this penalty, which the adapter refuses.
            fields = self._carried | {"repetition_penalty": 1.0}
            fields["vllm_xargs"] = {"logitsieve_chain": str(Chain(self._stages))}
            yield (
                "vLLM runs this very chain if it is served with --logits-processors "
                f"logitsieve.adapters.vllm:ChainProcessor and sent {json.dumps(fields)}"
            )

    def _fitted(self) -> Iterator[dict[str, Any]]:
        # An engine's own way to be greedy may skip stages, or need a place that one of them holds.
        pickers = (Greedy(), TopK(1), Temperature(0)) if Greedy() in self._wanted else (Greedy(),)
        for picker in pickers:
            stages = [picker if stage == Greedy() else stage for stage in self._wanted]
            yield fit(self._profile, stages, self._ends)

    def _tried(self, values: dict[str, Any], left_out: list[Finding]) -> _Attempt:
        name = self._profile.name
        text = write(self._profile, values)
        written = read_source(text, name)
        written.end_tokens = written.end_tokens or list(self._ends)
        written.openai_style |= self._profile.family == "mlx-lm"  # Its JSON is for its server.
        read_back = build(written, name, None, None)
        steps = [s for s in provenance(read_back).steps if s.settings[0] not in self._carried]
        got = simplified(_whole_windows(step.stage) for step in steps)
        ours, kept = ([without_tie_rules(stage) for stage in side] for side in (self._wanted, got))
        differences = _differences(self._profile, ours, kept, self._name)
        notes = [str(f) for f in read_back.findings if f.topic == Topic.OUT_OF_RANGE]
        if not differences and Counter(self._wanted) != Counter(got):
            notes.append(f"{name} has its own rule for equal logits and exact boundaries")
        if WHOLE_CONTEXT in values.values():
            notes.append(f"a window of {WHOLE_CONTEXT} stands for the whole context")
        if needs_a_request(self._profile, values):
            notes.append("llama.cpp has no flags for all this, so it is a request for llama-server")
        elif self._profile.family == "llama.cpp" and values.get("logit_bias"):
            field = request_field(self._profile, "logit_bias", values["logit_bias"])
            notes.append(
                "llama-server b9222 ignores --logit-bias, though llama-cli obeys it. Send a server "
                f"this with each request: {field}"
            )
        theirs = [finding for finding in read_back.findings if finding.topic == Topic.LEFT_OUT]
        return _Attempt(text, differences + self._beside_the_chain(left_out, theirs), notes)

    def _beside_the_chain(self, ours: list[Finding], theirs: list[Finding]) -> list[str]:
        """What only one of the engines does beyond its chain."""

        def counts(finding: Finding, others: list[Finding]) -> bool:
            # Breakers are text that the stages themselves carry across.
            names = (finding.setting, native_name(finding.setting, self._profile))
            is_carried = any(n in (*self._carried, "dry_sequence_breakers") for n in names)
            return not is_carried and finding not in others

        lost = [f"{f.setting} is not carried over: {f.message}" for f in ours if counts(f, theirs)]
        departing = (f for f in theirs if not f.moves_top and f.setting != "penalize_nl")
        return lost + [str(finding) for finding in departing if counts(finding, ours)]


def _whole_windows(stage: Stage) -> Stage:
    depends_on_age = getattr(stage, "slope", 1) != 1 or getattr(stage, "decay", 0)
    if (
        isinstance(stage, HistoryDependent)
        and (stage.window or 0) >= WHOLE_CONTEXT
        and not depends_on_age
    ):
        return dataclasses.replace(stage, **{"window": None})
    return stage


def _why_not(stage: Stage, profile: Profile) -> str:
    """What keeps a ban out of an engine that has a way to ban."""
    if not isinstance(stage, Ban) or stage.until is not None or profile.knows("bad_words"):
        return ""
    takes_runs = profile.knows("bad_words_ids")
    if not (takes_runs or profile.can_state("logit_bias")):
        return ""
    if UnresolvedTexts([stage]):
        return ": it bans token ids, and resolve_text gives those of a word"
    has_runs = any(isinstance(phrase, tuple) for phrase in stage.ids)
    return ": it can ban only single tokens" if has_runs and not takes_runs else ""


def _differences(
    profile: Profile, wanted: list[Stage], got: list[Stage], name: Callable[[Stage], str]
) -> list[str]:
    engine = profile.name
    missing, extra = (
        list((Counter(wanted) - Counter(got)).elements()),
        list((Counter(got) - Counter(wanted)).elements()),
    )
    differences, standing_in = [], {}
    for stage in missing:
        if twin := next((other for other in extra if type(other) is type(stage)), None):
            extra.remove(twin)
            standing_in[stage] = twin
            differences.append(f"{name(stage)} becomes {name(twin)}{_why_not(stage, profile)}")
        else:
            differences.append(
                f"{name(stage)} cannot be expressed in {engine}{_why_not(stage, profile)}"
            )
    differences += [f"{engine} adds {name(stage)}" for stage in extra]
    kept = [standing_in.get(s, s) for s in wanted if s not in missing or s in standing_in]
    if not same_order(kept, [stage for stage in got if stage not in extra]):
        ours, theirs = (" | ".join(map(name, stages)) for stages in (wanted, got))
        differences.append(f"the order differs: {ours} becomes {theirs}")
    return differences
