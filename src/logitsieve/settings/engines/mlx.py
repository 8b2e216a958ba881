"""mlx-lm."""

from logitsieve.settings.profile import (
    NOT_NEGATIVE,
    POSITIVE,
    SHARE,
    Mode,
    Profile,
    Range,
    Setting,
    Slot,
)
from logitsieve.stages.edit import LogitBias
from logitsieve.stages.history import FrequencyPenalty, PresencePenalty, RepetitionPenalty
from logitsieve.stages.rank import XTC, Greedy, TopK, TopP
from logitsieve.stages.scale import Temperature
from logitsieve.stages.threshold import MinP

_ALL = {"history": "all"}
_CONTEXT = Setting(20, valid=NOT_NEGATIVE)

_EDITS = (
    Slot(LogitBias, {"bias": "logit_bias"}, rule="biases"),
    Slot(RepetitionPenalty, {"r": "repetition_penalty", "window": "repetition_context_size"}),
    Slot(PresencePenalty, {"p": "presence_penalty", "window": "presence_context_size"}, {}, _ALL),
    Slot(
        FrequencyPenalty, {"f": "frequency_penalty", "window": "frequency_context_size"}, {}, _ALL
    ),
)
_WHEN_SAMPLING = (
    Slot(TopP, {"p": "top_p"}, {"top_p": Range(0, 1, "()")}, {"ties": "keep"}),
    Slot(MinP, {"p": "min_p", "min_keep": "min_tokens_to_keep"}),
    Slot(
        XTC,
        {
            "probability": "xtc_probability",
            "threshold": "xtc_threshold",
            "exempt": "xtc_special_tokens",
        },
        fixed={"ties": "keep", "strict": True},
        rule="spare line and text ends",
    ),
    Slot(TopK, {"k": "top_k"}, {"top_k": POSITIVE}),
    Slot(Temperature, {"t": "temp"}),
)

MLX_LM = Profile(
    "mlx-lm",
    version="0.32.2",
    releases=("0.32.2", "0.32.2"),
    checked="sampler and processors by running; loop and server by reading",
    settings={
        "temp": Setting(0.0, off=1.0, valid=NOT_NEGATIVE),
        "top_k": Setting(0),
        "top_p": Setting(0.0, off=1.0),
        "min_p": Setting(0.0, valid=SHARE),
        "min_tokens_to_keep": Setting(1, valid=POSITIVE),
        "xtc_probability": Setting(0.0, valid=SHARE),
        "xtc_threshold": Setting(0.1, valid=Range(0, 0.5)),
        "xtc_special_tokens": Setting([]),
        "xtc_spares_ends": Setting(False),
        "repetition_penalty": Setting(0.0, valid=NOT_NEGATIVE),
        "presence_penalty": Setting(0.0),
        "frequency_penalty": Setting(0.0),
        "repetition_context_size": _CONTEXT,
        "presence_context_size": _CONTEXT,
        "frequency_context_size": _CONTEXT,
        "logit_bias": Setting([]),
        "seed": Setting(None),
    },
    modes=(
        Mode((*_EDITS, Slot(Greedy, {})), {"temp": Range(high=0)}),
        Mode((*_EDITS, *_WHEN_SAMPLING)),
    ),
    greedy={"temp": 0.0},
    aliases={"temperature": "temp"},
    signature={"repetition_context_size": 20},
    # Its commands and its server fill in xtc_special_tokens, which make_sampler does not.
    only_from_model=frozenset({"xtc_spares_ends"}),
    openai_defaults={"xtc_spares_ends": True},
    whole_history=0,
)
