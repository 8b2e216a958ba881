"""KoboldCpp."""

from dataclasses import replace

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
from logitsieve.stages.edit import Ban, LogitBias
from logitsieve.stages.entropy import Typical
from logitsieve.stages.feedback import AdaptiveP, Mirostat
from logitsieve.stages.history import DRY, PresencePenalty, RepetitionPenalty
from logitsieve.stages.rank import XTC, TailFree, TopK, TopP
from logitsieve.stages.scale import DynamicTemperature, Smoothing, Temperature
from logitsieve.stages.threshold import MinP, TopA, TopNSigma

_NOT_POSITIVE = Range(high=0)

_FIRST = (
    Slot(Ban, {"ids": "ban_eos_token"}, rule="end tokens"),
    Slot(Ban, {"ids": "custom_token_bans"}),
    Slot(LogitBias, {"bias": "logit_bias"}, rule="biases"),
    Slot(
        DRY,
        {
            "multiplier": "dry_multiplier",
            "base": "dry_base",
            "allowed_length": "dry_allowed_length",
            "window": "dry_penalty_last_n",
            "breakers": "dry_sequence_breakers",
        },
        {"dry_multiplier": POSITIVE, "dry_base": POSITIVE},
        rule="breakers are penalised",
    ),
    Slot(TopK, {"k": "prefilter"}),
)
_PENALTIES = (
    Slot(
        RepetitionPenalty,
        {"r": "rep_pen", "window": "rep_pen_range", "slope": "rep_pen_slope"},
        listed_as="6",
    ),
    Slot(
        PresencePenalty,
        {"p": "presence_penalty", "window": "rep_pen_range"},
        fixed={"history": "all"},
        listed_as="6",
    ),
)
_TEMPERATURE = Slot(Temperature, {"t": "temperature"}, listed_as="5")
_SMOOTHING = Slot(
    Smoothing,
    {"factor": "smoothing_factor", "curve": "smoothing_curve"},
    {"smoothing_factor": POSITIVE},
    listed_as="5",
)
_MIROSTAT = Slot(Mirostat, {"version": "mirostat", "tau": "mirostat_tau", "eta": "mirostat_eta"})
_LISTED = (
    *_PENALTIES,
    Slot(TopK, {"k": "top_k"}, {"top_k": POSITIVE}, listed_as="0"),
    Slot(TopA, {"a": "top_a"}, {"top_a": POSITIVE}, listed_as="1"),
    Slot(TailFree, {"z": "tfs"}, {"tfs": BELOW_ONE}, listed_as="3"),
    Slot(Typical, {"mass": "typical"}, fixed={"strict": True}, listed_as="4"),
    Slot(TopP, {"p": "top_p"}, listed_as="2"),
    Slot(MinP, {"p": "min_p"}, listed_as="2"),
    # Adaptive-p needs a cut before it, so KoboldCpp supplies one.
    Slot(
        MinP,
        {},
        {"adaptive_target": POSITIVE, "min_p": _NOT_POSITIVE, "top_p": Range(1)},
        {"p": 0.002},
        listed_as="2",
    ),
    replace(_TEMPERATURE, when={"dynatemp_range": _NOT_POSITIVE}),
    Slot(
        DynamicTemperature,
        {"high": "dynatemp_range", "low": "temperature", "exponent": "dynatemp_exponent"},
        rule="range around temperature",
        listed_as="5",
    ),
    _SMOOTHING,
    Slot(TopNSigma, {"n": "nsigma"}, {"nsigma": POSITIVE}, listed_as="5"),
)
_LAST = (
    Slot(
        XTC,
        {"probability": "xtc_probability", "threshold": "xtc_threshold"},
        {"xtc_threshold": Range(high=0.5)},
    ),
    Slot(
        AdaptiveP,
        {"target": "adaptive_target", "decay": "adaptive_decay"},
        {"adaptive_target": POSITIVE},
    ),
)

KOBOLDCPP = Profile(
    "koboldcpp",
    version="source of 2026",
    checked="by reading",
    settings={
        "sampler_order": Setting([6, 0, 1, 3, 4, 2, 5]),
        "temperature": Setting(0.75, off=1.0, clamp=NOT_NEGATIVE),
        "top_k": Setting(100, off=0),
        "top_p": Setting(0.92, off=1.0, clamp=SHARE),
        "min_p": Setting(0.0, clamp=SHARE),
        "top_a": Setting(0.0),
        "typical": Setting(1.0, clamp=SHARE),
        "tfs": Setting(1.0, clamp=SHARE),
        "nsigma": Setting(0.0),
        # It takes the largest of three names, and each is 1 unless stated.
        "rep_pen": Setting(1.0, clamp=Range(1)),
        "presence_penalty": Setting(0.0),
        "rep_pen_range": Setting(320, clamp=Range(1)),
        "rep_pen_slope": Setting(1.0, honoured=Range(0, 1, "(]")),
        "dynatemp_range": Setting(0.0, valid=NOT_NEGATIVE),
        "dynatemp_exponent": Setting(1.0, clamp=NOT_NEGATIVE),
        "smoothing_factor": Setting(0.0),
        "smoothing_curve": Setting(1.0),
        "mirostat": Setting(0),
        "mirostat_tau": Setting(5.0, valid=NOT_NEGATIVE),
        "mirostat_eta": Setting(0.1, valid=NOT_NEGATIVE),
        "dry_multiplier": Setting(0.0),
        "dry_base": Setting(1.75),
        "dry_allowed_length": Setting(2, valid=NOT_NEGATIVE),
        "dry_penalty_last_n": Setting(320, clamp=NOT_NEGATIVE),
        "dry_sequence_breakers": Setting([], form="texts in text"),
        "xtc_probability": Setting(0.0, clamp=SHARE),
        "xtc_threshold": Setting(0.2, clamp=SHARE),
        "adaptive_target": Setting(-1.0, clamp=Range(high=1)),
        "adaptive_decay": Setting(0.9, clamp=Range(0.01, 0.99)),
        "logit_bias": Setting([], clamp=Range(-100, 100)),
        "custom_token_bans": Setting([]),
        "ban_eos_token": Setting(False),
        "negative_prompt": Setting(""),
        "sampler_seed": Setting(None),
        "prefilter": Setting(3000, off=0),
    },
    modes=(
        Mode(
            (*_FIRST, *_PENALTIES, _TEMPERATURE, _SMOOTHING, _MIROSTAT), {"mirostat": Range(1, 2)}
        ),
        Mode(_FIRST, listed=_LISTED, last=_LAST),
    ),
    greedy={"top_k": 1},
    order=Order("sampler_order"),
    aliases={
        "repeat_penalty": "rep_pen",
        "repetition_penalty": "rep_pen",
        "use_default_badwordsids": "ban_eos_token",
    },
    unmodelled={"banned_tokens": None, "banned_strings": None, "guidance_scale": 1},
    only_from_model=frozenset({"prefilter"}),
    openai_aliases={
        "frequency_penalty": "presence_penalty",
        "mirostat_mode": "mirostat",
        "seed": "sampler_seed",
    },
    whole_history=0,
)
