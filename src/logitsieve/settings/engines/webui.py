"""text-generation-webui, with its Transformers loader."""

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
from logitsieve.stages.entropy import Eta, Typical
from logitsieve.stages.feedback import AdaptiveP, Mirostat
from logitsieve.stages.history import (
    DRY,
    FrequencyPenalty,
    NoRepeatNGram,
    PresencePenalty,
    RepetitionPenalty,
)
from logitsieve.stages.rank import XTC, Greedy, TailFree, TopK, TopP
from logitsieve.stages.scale import DynamicTemperature, Smoothing, Temperature
from logitsieve.stages.threshold import Epsilon, MinP, TopA, TopNSigma

_PRIORITY = """repetition_penalty presence_penalty frequency_penalty dry top_n_sigma temperature
    dynamic_temperature quadratic_sampling top_k top_p typical_p epsilon_cutoff eta_cutoff tfs top_a
    min_p adaptive_p mirostat xtc encoder_repetition_penalty no_repeat_ngram""".split()
_RANGE, _ALL = {"window": "repetition_penalty_range"}, {"history": "all"}

_FIRST = (
    Slot(Guidance, {"scale": "guidance_scale"}),
    Slot(Ban, {"ids": "ban_eos_token"}, rule="end tokens"),
    Slot(Ban, {"ids": "custom_token_bans"}),
    Slot(LogitBias, {"bias": "logit_bias"}, rule="biases"),
)
# Stages that `sampler_priority` leaves out run first, in the order in which they stand here.
_N_GRAMS = Slot(
    NoRepeatNGram,
    {"n": "no_repeat_ngram_size"},
    {"no_repeat_ngram_size": POSITIVE},
    listed_as="no_repeat_ngram",
)
_OF_TRANSFORMERS = (
    Slot(Temperature, {"t": "temperature"}, listed_as="temperature"),
    Slot(TopK, {"k": "top_k"}, fixed={"ties": "keep"}, listed_as="top_k"),
    Slot(TopP, {"p": "top_p"}, listed_as="top_p"),
    Slot(MinP, {"p": "min_p"}, listed_as="min_p"),
    Slot(
        Typical,
        {"mass": "typical_p"},
        {"typical_p": BELOW_ONE},
        {"ties": "keep"},
        listed_as="typical_p",
    ),
    *(
        Slot(stage, {"e": name}, {name: Range(0, 1e4, "()")}, {}, "ten-thousandths", name)
        for stage, name in ((Epsilon, "epsilon_cutoff"), (Eta, "eta_cutoff"))
    ),
)
_ITS_OWN = (
    Slot(
        DRY,
        {
            "multiplier": "dry_multiplier",
            "base": "dry_base",
            "allowed_length": "dry_allowed_length",
            "breakers": "dry_sequence_breakers",
            **_RANGE,
        },
        {"dry_multiplier": POSITIVE},
        rule="breakers are last tokens",
        listed_as="dry",
    ),
    Slot(RepetitionPenalty, {"r": "repetition_penalty", **_RANGE}, listed_as="repetition_penalty"),
    Slot(PresencePenalty, {"p": "presence_penalty", **_RANGE}, {}, _ALL, "", "presence_penalty"),
    Slot(FrequencyPenalty, {"f": "frequency_penalty", **_RANGE}, {}, _ALL, "", "frequency_penalty"),
    Slot(
        TailFree,
        {"z": "tfs"},
        {"tfs": Range(0, 1, "[)")},
        listed_as="tfs",
        departs="text-generation-webui keeps one token more than the chain does",
    ),
    Slot(TopA, {"a": "top_a"}, {"top_a": Range(0, 1, "(]")}, listed_as="top_a"),
    Slot(
        TopNSigma,
        {"n": "top_n_sigma"},
        {"top_n_sigma": POSITIVE},
        listed_as="top_n_sigma",
        departs="text-generation-webui counts removed tokens as logits of 0 in the deviation, "
        "and the chain leaves them out",
    ),
    Slot(
        AdaptiveP,
        {"target": "adaptive_target", "decay": "adaptive_decay"},
        {"adaptive_target": POSITIVE},
        listed_as="adaptive_p",
        draws=True,
    ),
    Slot(
        XTC,
        {"probability": "xtc_probability", "threshold": "xtc_threshold"},
        listed_as="xtc",
        departs="text-generation-webui skips XTC when it would remove the newline or the end "
        "token, and the chain does not",
    ),
    Slot(
        DynamicTemperature,
        {
            "on": "dynamic_temperature",
            "low": "dynatemp_low",
            "high": "dynatemp_high",
            "exponent": "dynatemp_exponent",
        },
        rule="switched",
        listed_as="dynamic_temperature",
    ),
    Slot(
        Smoothing,
        {"factor": "smoothing_factor", "curve": "smoothing_curve"},
        {"smoothing_factor": POSITIVE},
        listed_as="quadratic_sampling",
    ),
    Slot(
        Mirostat,
        {"version": "mirostat_mode", "tau": "mirostat_tau", "eta": "mirostat_eta"},
        {"mirostat_mode": Range(2, 2)},
        listed_as="mirostat",
        draws=True,
    ),
)

WEBUI = Profile(
    "text-generation-webui",
    version="4.7.3",
    releases=("4.7.3", "4.7.3"),
    checked="by reading",
    assumes="the model is taken to use the Transformers loader; the llama.cpp and ExLlama "
    "loaders have samplers of their own",
    settings={
        "sampler_priority": Setting(_PRIORITY),
        "do_sample": Setting(True),
        "temperature": Setting(1.0, valid=NOT_NEGATIVE),
        "top_k": Setting(0, valid=NOT_NEGATIVE),
        "top_p": Setting(1.0, valid=NOT_NEGATIVE, clamp=SHARE),
        "min_p": Setting(0.0, valid=SHARE),
        "typical_p": Setting(1.0, valid=POSITIVE),
        "epsilon_cutoff": Setting(0.0),
        "eta_cutoff": Setting(0.0),
        "tfs": Setting(1.0),
        "top_a": Setting(0.0),
        "top_n_sigma": Setting(0.0),
        "repetition_penalty": Setting(1.0, valid=POSITIVE),
        "presence_penalty": Setting(0.0),
        "frequency_penalty": Setting(0.0),
        "no_repeat_ngram_size": Setting(0),
        "dry_multiplier": Setting(0.0),
        "repetition_penalty_range": Setting(1024, valid=NOT_NEGATIVE),
        "dry_base": Setting(1.75),
        "dry_allowed_length": Setting(2, clamp=Range(1)),
        "dry_sequence_breakers": Setting(["\n", ":", '"', "*"], form="texts in text"),
        "dynamic_temperature": Setting(False),
        "dynatemp_low": Setting(1.0),
        "dynatemp_high": Setting(1.0),
        "dynatemp_exponent": Setting(1.0),
        "smoothing_factor": Setting(0.0),
        "smoothing_curve": Setting(1.0),
        "xtc_probability": Setting(0.0, clamp=SHARE),
        "xtc_threshold": Setting(0.1, clamp=SHARE),
        "adaptive_target": Setting(0.0),
        "adaptive_decay": Setting(0.9, clamp=Range(high=0.99)),
        "mirostat_mode": Setting(0),
        "mirostat_tau": Setting(5.0, valid=NOT_NEGATIVE),
        "mirostat_eta": Setting(0.1, valid=NOT_NEGATIVE),
        "temperature_last": Setting(False),
        "guidance_scale": Setting(1.0),
        "negative_prompt": Setting(""),
        "logit_bias": Setting([]),
        "custom_token_bans": Setting([]),
        "ban_eos_token": Setting(False),
        "seed": Setting(None),
    },
    modes=(
        # Being greedy drops only transformers' own stages. The API takes temperature 0 for it.
        *(
            Mode(_FIRST, {name: Range(high=0)}, (_N_GRAMS, *_ITS_OWN), (Slot(Greedy, {}),))
            for name in ("do_sample", "temperature")
        ),
        Mode(_FIRST, listed=(_N_GRAMS, *_OF_TRANSFORMERS, *_ITS_OWN)),
    ),
    greedy={"do_sample": False},
    order=Order(
        "sampler_priority",
        sorts=True,
        moves_last={
            "temperature_last": ("temperature", "dynamic_temperature", "quadratic_sampling")
        },
    ),
    ignores=dict.fromkeys(("num_beams", "min_length"), "text-generation-webui no longer uses it"),
    unmodelled={"encoder_repetition_penalty": 1, "penalty_alpha": 0},
    sampler_names=dict.fromkeys(_PRIORITY, ("",)),
    openai_defaults={"top_p": 0.95},
    whole_history=0,
)
