"""SillyTavern's presets. One preset serves many engines, and each is sent another part of it."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from logitsieve.settings.engines import PROFILES
from logitsieve.settings.findings import Finding, Topic
from logitsieve.settings.profile import Profile
from logitsieve.settings.readers import leftovers
from logitsieve.settings.readers.source import Format, ReadOptions, Source

_KOBOLD, _WEBUI = "koboldcpp", "text-generation-webui"
_LLAMA = ("llama.cpp", "llama.cpp-2024")
_ENGINES = (_KOBOLD, _WEBUI, *_LLAMA, "ollama", "vllm")


class Key(NamedTuple):
    off: Any
    """None for a key that only adjusts another."""
    sent_as: str
    to: tuple[str, ...] = _ENGINES


def _as_it_is(**offs: Any) -> dict[str, Key]:
    return {name: Key(off, name) for name, off in offs.items()}


_KEYS = {
    **_as_it_is(top_p=1, top_k=0, top_a=0, min_p=0, smoothing_factor=0, smoothing_curve=None),
    **_as_it_is(dry_multiplier=0, dry_base=None, dry_allowed_length=None, dry_penalty_last_n=None),
    **_as_it_is(dry_sequence_breakers=None, xtc_probability=0, xtc_threshold=None, min_keep=None),
    **_as_it_is(mirostat_tau=None, mirostat_eta=None, rep_pen_slope=None, dynatemp_exponent=None),
    **_as_it_is(adaptive_target=None, adaptive_decay=None, guidance_scale=1, negative_prompt=None),
    **_as_it_is(dynamic_temperature=False, dynatemp_range=0, dynatemp_low=None, dynatemp_high=None),
    "temp": Key(1, "temperature"),
    "typical_p": Key(1, "typical_p typical"),
    "typical": Key(1, "typical_p typical"),
    "tfs": Key(1, "tfs tfs_z"),
    "nsigma": Key(0, "nsigma top_n_sigma"),
    "rep_pen": Key(1, "rep_pen repetition_penalty repeat_penalty"),
    "rep_pen_range": Key(None, "rep_pen_range repetition_penalty_range repeat_last_n"),
    "rep_pen_decay": Key(0, "", ()),
    "freq_pen": Key(0, "frequency_penalty"),
    "presence_pen": Key(0, "presence_penalty"),
    "mirostat_mode": Key(0, "mirostat mirostat_mode"),
    "mirostat": Key(0, "mirostat mirostat_mode"),
    "seed": Key(-1, "seed sampler_seed"),
    "ban_eos_token": Key(False, "ban_eos_token ignore_eos"),
    "min_length": Key(0, "min_tokens"),
    "sampler_order": Key(None, "sampler_order", (_KOBOLD,)),
    "sampler_priority": Key(None, "sampler_priority", (_WEBUI,)),
    "samplers": Key(None, "samplers", _LLAMA),
    "do_sample": Key(True, "do_sample", (_WEBUI,)),
    "temperature_last": Key(None, "temperature_last", (_WEBUI,)),
    "epsilon_cutoff": Key(0, "epsilon_cutoff", (_WEBUI,)),
    "eta_cutoff": Key(0, "eta_cutoff", (_WEBUI,)),
    "no_repeat_ngram_size": Key(0, "no_repeat_ngram_size", (_WEBUI,)),
    "penalty_alpha": Key(0, "penalty_alpha", (_WEBUI,)),
    "encoder_rep_pen": Key(1, "encoder_repetition_penalty", (_WEBUI,)),
    "num_beams": Key(1, "", ()),
}
WITHOUT_A_STAGE = ("skew", "rep_pen_decay")
"""What it sends that no profile has."""
_IN_ITS_OWN_NOTATION = ("banned_tokens", "global_banned_tokens", "logit_bias")
_CONSTRAINTS = ("grammar", "grammar_string", "json_schema")
_NOT_SAMPLING = {"dynatemp", "min_temp", "max_temp", "rep_pen_size", "length_penalty", "name"}
_NOT_SAMPLING |= {"ignore_eos_token", "send_banned_tokens", "samplers_priorities", "preset"}
_SIGNS = {"freq_pen", "presence_pen", "encoder_rep_pen", "min_temp", "rep_pen_decay"}


def is_document(data: Any) -> bool:
    if not isinstance(data, Mapping) or "prompt" in data or "messages" in data:
        return False
    keys = _preset_in(data).keys()
    has_temp = "temp" in keys and bool(keys & {"rep_pen", "sampler_order", "dynatemp"})
    return has_temp or "chat_completion_source" in keys or bool(keys & _SIGNS)


def _preset_in(data: Mapping[str, Any]) -> Mapping[str, Any]:
    """A master export has the preset beside templates for the prompt."""
    is_export = isinstance(data.get("preset"), Mapping) and not data.keys() & _KEYS.keys()
    return data["preset"] if is_export else data


def read_document(data: Mapping[str, Any], wanted: ReadOptions) -> Source:
    data = _preset_in(data)
    if "chat_completion_source" in data:
        raise ValueError(
            "this is one of SillyTavern's chat completion presets, and what it sends depends on "
            "chat_completion_source: give the request that it logs"
        )
    if wanted.engine not in _ENGINES:
        raise ValueError(
            "this is a SillyTavern preset, whose settings (temp, rep_pen, sampler_order and so on) "
            f"mean something else in each engine: name the engine, one of {', '.join(_ENGINES)}"
        )
    profile = PROFILES[wanted.engine]
    source = Source(Format.SILLYTAVERN, profile.name, "it is a SillyTavern preset")
    for key, value in (dict(data) | _dynamic_temperature(data)).items():
        if key in _KEYS:
            _send(source, profile, key, value)
        elif not value or key in _NOT_SAMPLING:
            continue
        elif key in _IN_ITS_OWN_NOTATION:
            message = "SillyTavern turns it into token ids itself, so the chain runs without it"
            source.findings.append(Finding(Topic.LEFT_OUT, key, message, moves_top=True))
        elif key in _CONSTRAINTS:
            source.note(Topic.NOTE, key, "it masks tokens before the chain sees them")
        elif key in WITHOUT_A_STAGE or any(leftovers.suspects_in({key: value})):
            source.unread(str(key), "SillyTavern sends it, and logitsieve has no stage for it")
    return source


def spell_change(name: str, value: Any) -> list[str]:
    """The lines of a preset that give an engine's setting this value."""
    key = next((key for key, one in _KEYS.items() if name in one.sent_as.split()), name)
    # While dynatemp is on, SillyTavern works these out from min_temp and max_temp.
    is_derived = key in ("dynatemp_range", "dynamic_temperature")
    lines = [] if is_derived else [f'"{key}": {json.dumps(value)}']
    return lines + ['"dynatemp": false'] * (is_derived or key == "temp")


def _dynamic_temperature(data: Mapping[str, Any]) -> dict[str, Any]:
    if not data.get("dynatemp"):
        return {}
    low, high = data.get("min_temp", 0), data.get("max_temp", 2)
    if not all(isinstance(end, int | float) and abs(end) < 1e9 for end in (low, high)):
        raise ValueError(f"min_temp and max_temp must be numbers, not {low!r:.20} and {high!r:.20}")
    middle, reach = (float(f"{x / 2:.12g}") for x in (low + high, high - low))
    ends = {"dynamic_temperature": True, "dynatemp_low": low, "dynatemp_high": high}
    return ends | {"temp": middle, "dynatemp_range": reach}


def _send(source: Source, profile: Profile, key: str, value: Any) -> None:
    off, sent_as, to = _KEYS[key]
    names = [name for name in sent_as.split() if profile.name in to and profile.knows(name)]
    is_twin = key.startswith("dyna") and any(map(profile.knows, ("dynatemp_range", "dynatemp_low")))
    if not names and off is not None and value not in (off, None) and not is_twin:
        source.note(Topic.NO_EFFECT, key, f"{profile.name} is not sent it, or does not use it")
    elif names and not (key == "seed" and value == -1):
        if key == "dry_sequence_breakers" and profile.name in _LLAMA and isinstance(value, str):
            try:
                value = json.loads(value or "[]")
            except (ValueError, RecursionError):
                raise ValueError(f"{key} must hold a list in JSON, not {value!r:.40}") from None
        source.set(names[0], value)
