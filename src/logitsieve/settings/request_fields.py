"""The chain for the sampling fields of a request to our own server, under any engine's names.

The stages run in llama.cpp's order, and those that it lacks run where their kin do.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from logitsieve.chain import Chain
from logitsieve.core.tokenizer import TokenTexts
from logitsieve.settings.assembly import (
    TURNED_OFF,
    EngineStage,
    assemble,
    slots_in_order,
    why_unused,
)
from logitsieve.settings.engines import PROFILES, native_name
from logitsieve.settings.engines.kobold import KOBOLDCPP
from logitsieve.settings.engines.llama import LLAMA_CPP, LLAMA_CPP_2024
from logitsieve.settings.engines.transformers import TRANSFORMERS
from logitsieve.settings.engines.vllm_sglang import VLLM
from logitsieve.settings.engines.webui import WEBUI
from logitsieve.settings.findings import Finding, Topic
from logitsieve.settings.names import is_off
from logitsieve.settings.profile import ANY, Mode, Profile, Slot
from logitsieve.settings.readers import fields as request_names
from logitsieve.settings.readers import sillytavern
from logitsieve.settings.rules import Assembly
from logitsieve.settings.values import SettingError, clean
from logitsieve.stages.parameters import brief

Values = dict[str, Any]

# The stages that llama.cpp lacks: those that edit logits first, and those that follow one of its.
_EDITS = {
    WEBUI.name: "guidance_scale custom_token_bans",
    VLLM.name: "allowed_token_ids min_tokens bad_words",
    TRANSFORMERS.name: "sequence_bias bad_words_ids begin_suppress_tokens",
}
_FOLLOWERS = {
    "dry": [(TRANSFORMERS, "no_repeat_ngram_size")],
    "top_k": [(KOBOLDCPP, "top_a"), (LLAMA_CPP_2024, "tfs_z"), (TRANSFORMERS, "top_h")],
    "min_p": [(TRANSFORMERS, "epsilon_cutoff"), (TRANSFORMERS, "eta_cutoff")],
    "temperature": [(WEBUI, "smoothing_factor")],
}
_PENALTY_TUNING = {
    "rep_pen_slope": KOBOLDCPP,
    "penalize_nl": LLAMA_CPP_2024,
    "newline_id": LLAMA_CPP_2024,
}
_ORDERS = {profile.order.setting: profile for profile in (WEBUI, KOBOLDCPP)}
_DYNAMIC = ("dynamic_temperature", "dynatemp_low", "dynatemp_high")
_SWITCHES = {"do_sample", "temperature_last", *_ORDERS, *_DYNAMIC}
"""Other engines' settings that stand for some of ours, or order them."""
_WINDOWS = ("repeat_last_n", "dry_penalty_last_n")
_API_TYPES = {"ooba": WEBUI, "koboldcpp": KOBOLDCPP, "llamacpp": LLAMA_CPP, "vllm": VLLM}
"""What SillyTavern calls the engine that a request is meant for."""
# llama-server refuses these values, but front ends send them and their meaning is plain.
_TOLERATED = {setting.remark[1] for setting in LLAMA_CPP.settings.values() if setting.remark}


def _own_profile() -> Profile:
    settings = dict(LLAMA_CPP.settings)

    def borrowed(profile: Profile, name: str, listed_as: str = "") -> Slot:
        slot = next(slot for slot in profile.modes[-1].slots if slot.setting == name)
        settings.update(
            {one: profile.settings[one] for one in slot.takes.values() if one not in settings}
        )
        return replace(slot, listed_as=listed_as)

    usual = LLAMA_CPP.modes[-1]
    edits = [
        borrowed(PROFILES[one], name) for one, names in _EDITS.items() for name in names.split()
    ]
    first, listed = (edits[0], *usual.order, *edits[1:]), list[Slot]()
    for slot, following in zip(usual.listed, (*usual.listed[1:], None), strict=True):
        if slot.listed_as == "penalties":
            slope = {"slope": "rep_pen_slope"} if slot.setting == "repeat_penalty" else {}
            slot = replace(slot, takes={**slot.takes, **slope}, rule="spare the newline")
        listed.append(slot)
        if following is None or following.listed_as != slot.listed_as:
            listed += [borrowed(*one, one[1]) for one in _FOLLOWERS.get(slot.listed_as, ())]
    settings |= {name: profile.settings[name] for name, profile in _PENALTY_TUNING.items()}
    names = list(dict.fromkeys(slot.listed_as for slot in listed))
    settings["samplers"] = replace(settings["samplers"], default=names)
    settings["dry_sequence_breakers"] = replace(
        settings["dry_sequence_breakers"], form="texts in text"
    )
    mirostat = LLAMA_CPP.modes[0]
    return replace(
        LLAMA_CPP,
        settings=settings,
        modes=(
            replace(mirostat, order=(*first, *mirostat.order[len(usual.order) :])),
            Mode(first, listed=tuple(listed), last=usual.last),
        ),
        sampler_names=dict.fromkeys(names, ("",)) | dict(LLAMA_CPP.sampler_names),
        only_from_model=frozenset(),
    )


_PROFILE = _own_profile()
_ALL_OFF = {name: setting.neutral for name, setting in _PROFILE.settings.items()}
# text-generation-webui runs Mirostat after the other stages, and llama.cpp in place of them.
_MIROSTAT_LAST = replace(
    _PROFILE,
    modes=(
        replace(_PROFILE.modes[1], last=(*_PROFILE.modes[1].last, _PROFILE.modes[0].order[-1])),
    ),
)


class FieldsChain(NamedTuple):
    shown: Chain
    """With text where it names any."""
    chain: Chain
    unused: dict[str, str]
    """Why each field that is set has no part in the chain."""
    seed: int | None


def _own_name(name: str) -> str | None:
    aliases = (profile.aliases.get(name, name) for profile in PROFILES.values())
    return next(filter(None, (native_name(one, _PROFILE) for one in aliases)), None)


def is_sampling_field(name: str) -> bool:
    is_known = any(profile.knows(name) for profile in PROFILES.values())
    return is_known or name in _PROFILE.settings or name in sillytavern.WITHOUT_A_STAGE


def _is_lacking(name: str, value: Any) -> bool:
    """Whether it asks for something that we cannot do."""
    is_idle = not value or is_off(name, value)
    return is_sampling_field(name) and not (is_idle or name in _SWITCHES or _own_name(name))


def stored_fields(settings: Mapping[str, Any]) -> tuple[Values, list[str]]:
    """The sampling fields among a model's own settings, and the names of those that cannot run."""
    stated = {k: v for k, v in settings.items() if v is not None and is_sampling_field(k)}
    lacking = [
        k for k, v in stated.items() if _is_lacking(k, v) or (k == "guidance_scale" and v != 1)
    ]
    fields = {k: v for k, v in stated.items() if _own_name(k) and k not in lacking}
    return fields | ({"temperature": 0} if stated.get("do_sample") is False else {}), lacking


def chain_of_fields(
    given: Mapping[str, Any],
    stored: Mapping[str, Any],
    end_tokens: Sequence[int],
    texts: TokenTexts,
) -> FieldsChain:
    """`given` may have other fields too. Its values override those `stored` with the model."""
    for name in (name for name, value in given.items() if _is_lacking(name, value)):
        raise SettingError(name, f"is {brief(given[name])}, and logitsieve has no stage for it")
    dialect, findings = _dialect(given), list[Finding]()
    try:
        values = _ALL_OFF | _read(stored, None, [])[0]
    except SettingError as error:
        raise ValueError(f"the model's own settings cannot be used: {error}") from None
    stated, names, unused = _read(given, dialect, findings)
    values |= stated | _switched(given)
    is_last = dialect is WEBUI or (names.get("mirostat") == "mirostat_mode" and not dialect)
    profile = _MIROSTAT_LAST if is_last else _PROFILE
    try:
        steps = assemble(Assembly(profile, values, tuple(end_tokens), texts, findings))
    except SettingError as error:
        raise SettingError(names.get(error.setting, error.setting), error.args[1]) from None
    for finding in findings:
        name = names.get(finding.setting, finding.setting)
        if finding.topic == Topic.OUT_OF_RANGE and finding.message not in _TOLERATED:
            setting = profile.settings[finding.setting]
            bounds = setting.honoured if setting.clamp == ANY else setting.clamp
            raise SettingError(name, f"must be {bounds}, not {brief(given[name])}")
        if finding.topic == Topic.LEFT_OUT:
            raise SettingError(name, f"cannot be used: {finding.message}")
        if finding.topic == Topic.UNKNOWN:
            unused[name] = finding.message
    for own in stated.keys() - {name for step in steps for name in step.settings}:
        why = why_unused(profile, values, own)
        if why not in (None, TURNED_OFF) and stated[own] not in ({}, []):
            unused[names[own]] = str(why)
    steps = _in_order(steps, given, dialect, unused)
    shown, chain = Chain(step.stage for step in steps), Chain(step.runnable for step in steps)
    return FieldsChain(shown, chain, dict(sorted(unused.items())), stated.get("seed"))


def _dialect(given: Mapping[str, Any]) -> Profile | None:
    """The engine that a request shows itself to be written for."""
    if isinstance(api_type := given.get("api_type"), str):
        return _API_TYPES.get(api_type) or PROFILES.get(api_type)
    marked = [engine for engine, marks in request_names.MARKS.items() if marks & given.keys()]
    ordered = [profile.name for name, profile in _ORDERS.items() if name in given]
    return PROFILES[engines[0]] if len(engines := marked or ordered) == 1 else None


def _read(
    given: Mapping[str, Any], dialect: Profile | None, findings: list[Finding]
) -> tuple[Values, dict[str, str], dict[str, str]]:
    """The values under our names, the name that each came by, and the names that lost."""
    spellings: dict[str, Values] = {}
    for name, value in given.items():
        if own := _own_name(name):
            spellings.setdefault(own, {})[name] = _translated(name, own, value, dialect)
    values, names, unused = Values(), dict[str, str](), dict[str, str]()
    for own, found in spellings.items():
        natives = [name for name in found if dialect and name in dialect.settings]
        name = next(iter(natives), own if own in found else next(iter(found)))
        for other in (other for other in found if found[other] != found[name]):
            if not natives:
                raise SettingError(
                    other,
                    f"is {brief(given[other])} and {name} is {brief(given[name])}, which differ "
                    "though they name one setting: send only one",
                )
            unused[other] = f"the request is in the dialect that calls it {name}"
        try:
            value = clean(_PROFILE, own, found[name], findings, in_request=True)
        except SettingError as error:
            raise SettingError(name, error.args[1]) from None
        names[own] = name
        values |= {} if value is None else {own: value}
    return values, names, unused


def _translated(name: str, own: str, value: Any, dialect: Profile | None) -> Any:
    """A value as llama.cpp would write it, where engines give one number several meanings."""
    if type(value) not in (int, float):
        return value
    if own in _WINDOWS:
        owners = (profile for profile in PROFILES.values() if name in profile.settings)
        is_dialects = dialect and (name in dialect.settings or name == "dry_penalty_last_n")
        owner = dialect if dialect and is_dialects else next(owners, LLAMA_CPP)
        if owner is dialect and name in owner.settings:
            value = max(value, owner.settings[name].clamp.low)
        return -1 if value == owner.whole_history else value
    if own in ("epsilon_cutoff", "eta_cutoff") and (dialect is WEBUI or value >= 1):
        return float(f"{value * 1e-4:.12g}")
    if own == "adaptive_target" and dialect in (WEBUI, KOBOLDCPP) and value == 0:
        return -1
    return value


def _switched(given: Mapping[str, Any]) -> Values:
    """What the settings in `_SWITCHES` do to ours."""
    webuis = _values_of(WEBUI, {k: v for k, v in given.items() if k in ("do_sample", *_DYNAMIC)})
    if not webuis["do_sample"]:
        return {"temperature": 0.0, "dynatemp_range": 0.0}
    if not webuis["dynamic_temperature"]:
        return {}
    low, high = webuis["dynatemp_low"], webuis["dynatemp_high"]
    if not 0 <= low <= high:
        raise SettingError("dynatemp_low", f"must be from 0 to dynatemp_high, not {low:g}")
    return {"temperature": (low + high) / 2, "dynatemp_range": (high - low) / 2}


def _values_of(profile: Profile, given: Mapping[str, Any]) -> Values:
    stated = {name: clean(profile, name, value, []) for name, value in given.items()}
    return {name: setting.default for name, setting in profile.settings.items()} | stated


def _in_order(
    steps: list[EngineStage], given: Mapping[str, Any], dialect: Profile | None, unused: Values
) -> list[EngineStage]:
    """Follow another engine's setting for the order, if the request has one."""
    present = {*given, *[WEBUI.order.setting] * (given.get("temperature_last") is False)}
    orders = [name for name in ("samplers", *_ORDERS) if name in present]
    if len(orders) > 1 and not (dialect and dialect.order.setting in orders):
        raise SettingError(orders[0], f"and {orders[1]} both give an order: send only one")
    name = dialect.order.setting if dialect and len(orders) > 1 else next(iter(orders), "samplers")
    unused |= dict.fromkeys((given.keys() & orders) - {name}, f"{name} gives the order")
    if name not in _ORDERS:
        return steps
    profile = _ORDERS[name]
    stated = {key: given[key] for key in (name, *profile.order.moves_last) if key in given}
    mode = profile.modes[-1]
    slots = slots_in_order(profile, mode, _values_of(profile, stated))
    kinds = [slot.stage for slot in slots if profile.can_state(slot.setting)]
    left_out = {slot.stage for slot in mode.listed} - {*kinds}
    unused |= {s.settings[0]: f"{name} leaves it out" for s in steps if type(s.stage) in left_out}
    ranks = {kind: kinds.index(kind) for kind in kinds}
    kept = (step for step in steps if type(step.stage) not in left_out)
    return sorted(kept, key=lambda step: ranks.get(type(step.stage), 0))
