"""transformers' `generate`, for a decoder-only model and one beam."""

from logitsieve.settings.profile import (
    BELOW_ONE,
    NOT_NEGATIVE,
    POSITIVE,
    SHARE,
    Mode,
    Profile,
    Range,
    Setting,
    Slot,
)
from logitsieve.stages.edit import Ban, Guidance, LogitBias
from logitsieve.stages.entropy import Eta, TopH, Typical
from logitsieve.stages.history import NoRepeatNGram, RepetitionPenalty
from logitsieve.stages.rank import Greedy, TopK, TopP
from logitsieve.stages.scale import Temperature
from logitsieve.stages.threshold import Epsilon, MinP

_INSIDE_ONE = Range(0, 1, "()")

_ALWAYS = (
    Slot(Guidance, {"scale": "guidance_scale"}),
    Slot(LogitBias, {"bias": "sequence_bias"}, rule="biases"),
    Slot(RepetitionPenalty, {"r": "repetition_penalty"}),
    Slot(NoRepeatNGram, {"n": "no_repeat_ngram_size"}, {"no_repeat_ngram_size": POSITIVE}),
    Slot(Ban, {"ids": "bad_words_ids"}, rule="all but end tokens"),
    Slot(
        Ban,
        {"until": "min_length"},
        {"min_new_tokens": Range(high=0)},
        {"count_prompt": True},
        rule="end tokens",
    ),
    Slot(Ban, {"until": "min_new_tokens"}, rule="end tokens"),
    Slot(Ban, {"ids": "suppress_tokens"}),
    Slot(Ban, {"ids": "begin_suppress_tokens"}, fixed={"until": 1}),
)
_WHEN_SAMPLING = (
    Slot(Temperature, {"t": "temperature"}, rule="refuse zero"),
    Slot(TopH, {"h": "top_h"}),
    Slot(TopK, {"k": "top_k"}, fixed={"ties": "keep"}),
    Slot(TopP, {"p": "top_p"}),
    Slot(MinP, {"p": "min_p"}),
    Slot(Typical, {"mass": "typical_p"}, {"typical_p": BELOW_ONE}, {"ties": "keep"}),
    Slot(Epsilon, {"e": "epsilon_cutoff"}, {"epsilon_cutoff": _INSIDE_ONE}),
    Slot(Eta, {"e": "eta_cutoff"}, {"eta_cutoff": _INSIDE_ONE}),
)
_SETTINGS = {
    "do_sample": Setting(False, off=True),
    "temperature": Setting(1.0),
    "top_h": Setting(None, valid=Range(0, 1, "(]")),
    "top_k": Setting(50, off=0),
    "top_p": Setting(1.0, valid=NOT_NEGATIVE, clamp=SHARE),
    "min_p": Setting(None, off=0.0, valid=SHARE),
    "typical_p": Setting(1.0, valid=POSITIVE),
    "epsilon_cutoff": Setting(0.0),
    "eta_cutoff": Setting(0.0),
    "guidance_scale": Setting(None, off=1.0),
    "negative_prompt_ids": Setting([], form="any"),
    "sequence_bias": Setting([]),
    "repetition_penalty": Setting(1.0, valid=POSITIVE),
    "no_repeat_ngram_size": Setting(0),
    "bad_words_ids": Setting([]),
    "min_length": Setting(0, valid=NOT_NEGATIVE),
    "min_new_tokens": Setting(0, valid=NOT_NEGATIVE),
    "suppress_tokens": Setting([]),
    "begin_suppress_tokens": Setting([]),
}
_UNMODELLED = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "force_words_ids": None,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "watermarking_config": None,
}

TRANSFORMERS = Profile(
    "transformers",
    version="5.27.1",
    releases=("5.27.1", "5.27.1"),
    checked="by running",
    settings=_SETTINGS,
    modes=(
        Mode((*_ALWAYS, Slot(Greedy, {})), {"do_sample": Range(high=0)}),
        Mode((*_ALWAYS, *_WHEN_SAMPLING)),
    ),
    greedy={"do_sample": False},
    unmodelled=_UNMODELLED
    | dict.fromkeys(("logits_processor", "prefix_allowed_tokens_fn", "custom_generate")),
    from_model=frozenset(_SETTINGS),
    from_native_model=frozenset(_UNMODELLED),
)
