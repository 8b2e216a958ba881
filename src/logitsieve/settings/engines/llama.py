"""llama.cpp, now and in 2024, and the engines built on it."""

from dataclasses import replace
from typing import Any

from logitsieve.settings.profile import (
    BELOW_ONE,
    NOT_NEGATIVE,
    POSITIVE,
    SHARE,
    Mode,
    Order,
    Profile,
    Range,
    Setting,
    Slot,
)
from logitsieve.stages.edit import Ban, Guidance, LogitBias
from logitsieve.stages.entropy import Typical
from logitsieve.stages.feedback import AdaptiveP, Mirostat
from logitsieve.stages.history import DRY, FrequencyPenalty, PresencePenalty, RepetitionPenalty
from logitsieve.stages.rank import XTC, Greedy, TailFree, TopK, TopP
from logitsieve.stages.scale import DynamicTemperature, Temperature
from logitsieve.stages.threshold import MinP, TopNSigma

_ON, _WINDOW, _NOT_POSITIVE = Range(1, 2), Range(-1), Range(high=0)

_NO_MORE_WHOLE = (
    -1,
    "today's llama.cpp refuses -1; it is read as the whole context, as in earlier builds",
)
_NO_BREAKERS: tuple[Any, str] = ([], "llama-server refuses a request in which this list is empty")

_CORE = {
    "temperature": Setting(0.8, off=1.0),
    "top_k": Setting(40, off=0),
    "top_p": Setting(0.95, off=1.0, clamp=SHARE),
    "min_p": Setting(0.05, off=0.0, clamp=SHARE),
    "typical_p": Setting(1.0, clamp=SHARE),
    "repeat_penalty": Setting(1.0, valid=POSITIVE),
    "frequency_penalty": Setting(0.0),
    "presence_penalty": Setting(0.0),
    "mirostat_tau": Setting(5.0, valid=NOT_NEGATIVE),
    "mirostat_eta": Setting(0.1, valid=NOT_NEGATIVE),
    "logit_bias": Setting([]),
    "seed": Setting(None),
}
_PROGRAMS = _CORE | {
    "repeat_last_n": Setting(64, valid=_WINDOW),
    "min_keep": Setting(0, valid=NOT_NEGATIVE),
    "dynatemp_range": Setting(0.0),
    "dynatemp_exponent": Setting(1.0, valid=NOT_NEGATIVE),
    "mirostat": Setting(0, valid=Range(0, 2)),
    "ignore_eos": Setting(False),
}


def _penalties(
    window: str = "repeat_last_n", history: str = "all", **more: Any
) -> tuple[Slot, ...]:
    fixed = {"history": history}
    return (
        Slot(RepetitionPenalty, {"r": "repeat_penalty", "window": window}, fixed=fixed, **more),
        Slot(FrequencyPenalty, {"f": "frequency_penalty", "window": window}, fixed=fixed, **more),
        Slot(PresencePenalty, {"p": "presence_penalty", "window": window}, fixed=fixed, **more),
    )


def _cuts(typical_name: str = "", **keep: str) -> tuple[Slot, ...]:
    """Typical, top-p and min-p, which have stood together in every version."""
    return (
        Slot(
            Typical, {"mass": "typical_p", **keep}, fixed={"strict": True}, listed_as=typical_name
        ),
        Slot(TopP, {"p": "top_p", **keep}, listed_as="top_p"),
        Slot(MinP, {"p": "min_p", **keep}, listed_as="min_p"),
    )


def _mirostat(version: str = "mirostat") -> Slot:
    return Slot(Mirostat, {"version": version, "tau": "mirostat_tau", "eta": "mirostat_eta"})


_BIAS = Slot(LogitBias, {"bias": "logit_bias"}, rule="biases")
_IGNORE_EOS = Slot(Ban, {"ids": "ignore_eos"}, rule="end tokens")
_TOP_K = Slot(TopK, {"k": "top_k"}, {"top_k": POSITIVE}, listed_as="top_k")
_TEMPERATURE = Slot(Temperature, {"t": "temperature"})
_GREEDY = Slot(Greedy, {})
_EITHER_TEMPERATURE = (
    replace(_TEMPERATURE, when={"dynatemp_range": _NOT_POSITIVE}, listed_as="temperature"),
    Slot(
        DynamicTemperature,
        {"high": "dynatemp_range", "low": "temperature", "exponent": "dynatemp_exponent"},
        {"dynatemp_range": POSITIVE},
        rule="range around temperature",
        listed_as="temperature",
    ),
)

_FIRST = (Slot(Ban, {"ids": "suppress_tokens"}), _IGNORE_EOS, _BIAS)
_LISTED = (
    *_penalties(listed_as="penalties"),
    Slot(
        DRY,
        {
            "multiplier": "dry_multiplier",
            "base": "dry_base",
            "allowed_length": "dry_allowed_length",
            "window": "dry_penalty_last_n",
            "breakers": "dry_sequence_breakers",
        },
        listed_as="dry",
    ),
    Slot(TopNSigma, {"n": "top_n_sigma"}, {"top_n_sigma": POSITIVE}, listed_as="top_n_sigma"),
    _TOP_K,
    *_cuts("typ_p", min_keep="min_keep"),
    Slot(
        XTC,
        {"probability": "xtc_probability", "threshold": "xtc_threshold", "min_keep": "min_keep"},
        {"xtc_threshold": Range(high=0.5)},
        listed_as="xtc",
    ),
    *_EITHER_TEMPERATURE,
)
_ADAPTIVE_P = Slot(
    AdaptiveP,
    {"target": "adaptive_target", "decay": "adaptive_decay"},
    {"adaptive_target": NOT_NEGATIVE},
    listed_as="adaptive_p",
)
_GGUF_KEYS = frozenset(
    {"samplers", "temperature", "top_k", "top_p", "min_p", "xtc_probability", "xtc_threshold"}
    | {"repeat_penalty", "repeat_last_n", "mirostat", "mirostat_tau", "mirostat_eta"}
    | {"suppress_tokens"}
)

LLAMA_CPP = Profile(
    "llama.cpp",
    version="f5e6915c2, as in llama-cpp-python 0.3.38",
    checked="stages by running; order and defaults by reading",
    settings={"samplers": Setting(list(dict.fromkeys(slot.listed_as for slot in _LISTED)))}
    | _PROGRAMS
    | {
        "temperature": Setting(0.8, off=1.0, clamp=NOT_NEGATIVE),
        "repeat_last_n": Setting(64, valid=_WINDOW, remark=_NO_MORE_WHOLE),
        "top_n_sigma": Setting(-1.0),
        "xtc_probability": Setting(0.0, clamp=SHARE),
        "xtc_threshold": Setting(0.1, clamp=SHARE),
        "dry_multiplier": Setting(0.0, valid=NOT_NEGATIVE),
        "dry_base": Setting(1.75, honoured=Range(1)),
        "dry_allowed_length": Setting(2, valid=NOT_NEGATIVE),
        "dry_penalty_last_n": Setting(64, valid=_WINDOW, remark=_NO_MORE_WHOLE),
        "dry_sequence_breakers": Setting(["\n", ":", '"', "*"], remark=_NO_BREAKERS),
        "adaptive_target": Setting(-1.0, clamp=Range(high=1)),
        "adaptive_decay": Setting(0.9, clamp=Range(0, 0.99)),
        "suppress_tokens": Setting([]),
    },
    modes=(
        Mode((*_FIRST, _TEMPERATURE, _mirostat()), {"mirostat": _ON}),
        Mode(_FIRST, listed=_LISTED, last=(_ADAPTIVE_P,)),
    ),
    greedy={"top_k": 1},
    releases=("f5e6915c2", "f5e6915c2"),
    only_from_model=frozenset({"suppress_tokens"}),
    from_model=_GGUF_KEYS,
    sampler_names={
        "penalties": ("e",),
        "dry": ("d",),
        "top_n_sigma": ("s",),
        "top_k": ("k",),
        "typ_p": ("y", "typ"),
        "top_p": ("p", "nucleus"),
        "min_p": ("m",),
        "xtc": ("x",),
        "temperature": ("t", "temp"),
        "adaptive_p": ("a",),
        "infill": ("i",),
    },
    environment=frozenset(
        {"temperature", "top_k", "top_p", "min_p"}
        | {"repeat_penalty", "presence_penalty", "frequency_penalty"}
    ),
    biases_add_up=True,
    signature={"cache_prompt": True},
)

LLAMA_CPP_B9222 = replace(
    LLAMA_CPP,
    name="llama.cpp@b9222",
    version="b9222",
    releases=("b9222", "b9222"),
    checked="by running llama-server",
    settings={
        **LLAMA_CPP.settings,
        "repeat_last_n": Setting(64, valid=_WINDOW),
        "dry_penalty_last_n": Setting(-1, valid=_WINDOW),
    },
    order=Order(exact_in_requests=True),
    environment=frozenset({"top_k"}),
)

_FIRST_2024 = (
    _IGNORE_EOS,
    _BIAS,
    Slot(Guidance, {"scale": "cfg_scale"}, {"cfg_scale": Range(1)}),
    *_penalties(rule="spare the newline"),
)
_LISTED_2024 = (
    replace(_TOP_K, takes={"k": "top_k", "min_keep": "min_keep"}),
    Slot(TailFree, {"z": "tfs_z", "min_keep": "min_keep"}, {"tfs_z": BELOW_ONE}, listed_as="tfs_z"),
    *_cuts("typical_p", min_keep="min_keep"),
    *_EITHER_TEMPERATURE,
)

LLAMA_CPP_2024 = Profile(
    "llama.cpp-2024",
    version="6ecf3189e of May 2024, as in llama-cpp-python 0.2.69",
    checked="stages by running; order and defaults by reading",
    settings={"samplers": Setting(list(dict.fromkeys(slot.listed_as for slot in _LISTED_2024)))}
    | _PROGRAMS
    | {
        "tfs_z": Setting(1.0, clamp=SHARE),
        "penalize_nl": Setting(False, off=True),
        "newline_id": Setting(None, valid=NOT_NEGATIVE),
        "cfg_scale": Setting(1.0),
        "cfg_negative_prompt": Setting(""),
        "cfg_negative_prompt_file": Setting(""),
    },
    modes=(
        Mode((*_FIRST_2024, _GREEDY), {"temperature": _NOT_POSITIVE}),
        Mode((*_FIRST_2024, _TEMPERATURE, _mirostat()), {"mirostat": _ON}),
        Mode(_FIRST_2024, listed=_LISTED_2024),
    ),
    greedy={"temperature": 0.0},
    releases=("6ecf3189e", "6ecf3189e"),
    signature={"tfs_z": 1.0, "cache_prompt": False},
    sampler_names={
        "top_k": ("k",),
        "tfs_z": ("f", "tfs"),
        "typical_p": ("y", "typical"),
        "top_p": ("p", "nucleus"),
        "min_p": ("m",),
        "temperature": ("t", "temp"),
    },
)

_FIRST_PYTHON = (_BIAS, *_penalties("last_n_tokens_size", "generated"))

LLAMA_CPP_PYTHON = Profile(
    "llama-cpp-python",
    version="0.3.38",
    releases=("0.3.38", "0.3.38"),
    checked="by running",
    settings=_CORE
    | {
        "last_n_tokens_size": Setting(64, valid=_WINDOW, clamp=Range(0)),
        "mirostat_mode": Setting(0, valid=Range(0, 2)),
    },
    modes=(
        Mode(_FIRST_PYTHON, {"temperature": Range(high=0, ends="[)")}),
        Mode((*_FIRST_PYTHON, _GREEDY), {"temperature": _NOT_POSITIVE}),
        Mode((*_FIRST_PYTHON, _mirostat("mirostat_mode")), {"mirostat_mode": _ON}),
        Mode((*_FIRST_PYTHON, _TOP_K, *_cuts(), _TEMPERATURE)),
    ),
    greedy={"temperature": 0.0},
    ignores={"tfs_z": "llama-cpp-python takes it and does nothing with it"},
    openai_defaults={"temperature": 0.2},
)

_OLLAMA_SENDS = {"temperature", "top_k", "top_p", "min_p", "typical_p", "repeat_last_n", "seed"}
_OLLAMA_SENDS |= {"repeat_penalty", "frequency_penalty", "presence_penalty"}

# Ollama hands a GGUF model to llama-server. What it always sends overrides the model's own keys.
OLLAMA = replace(
    LLAMA_CPP,
    name="ollama",
    version="source of August 2026 (0.33), with a GGUF model",
    releases=("0.32.10", "0.33.0"),
    checked="by reading",
    settings={
        **LLAMA_CPP.settings,
        "top_p": Setting(0.9, off=1.0, clamp=SHARE),
        "min_p": Setting(0.0, clamp=SHARE),
    },
    ignores=dict.fromkeys(
        ("mirostat", "mirostat_tau", "mirostat_eta", "penalize_newline", "tfs_z"),
        "Ollama no longer uses it",
    ),
    only_from_model=frozenset(LLAMA_CPP.settings) - _OLLAMA_SENDS,
    from_model=_GGUF_KEYS - _OLLAMA_SENDS,
    from_native_model=frozenset(_OLLAMA_SENDS),
    environment=frozenset(),
    openai_defaults={"temperature": 1.0, "top_p": 1.0},
    openai_only=frozenset(
        {"temperature", "top_p", "frequency_penalty", "presence_penalty", "seed"}
    ),
)

OLLAMA_0_30 = replace(
    OLLAMA,
    name="ollama@0.30.0",
    version="0.30.0 to 0.32.9, with a GGUF model",
    releases=("0.30.0", "0.32.9"),
    settings={**OLLAMA.settings, "repeat_penalty": Setting(1.1, off=1.0, valid=POSITIVE)},
)

OLLAMA_0_24 = replace(
    OLLAMA_0_30,
    name="ollama@0.24.0",
    version="0.24.0",
    releases=("0.24.0", "0.24.0"),
    checked="by running",
    assumes="the model is taken to run on llama.cpp; on Ollama's own engine, which runs Gemma 3, "
    "Qwen 3, gpt-oss and some others, the penalties do nothing",
    settings={**OLLAMA_0_30.settings, "repeat_last_n": Setting(64, clamp=NOT_NEGATIVE)},
    from_model=frozenset({"suppress_tokens"}),
)
