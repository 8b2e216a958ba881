"""vLLM and SGLang."""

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
from logitsieve.stages.edit import Allow, Ban, LogitBias
from logitsieve.stages.history import FrequencyPenalty, PresencePenalty, RepetitionPenalty
from logitsieve.stages.rank import Greedy, TopK, TopP
from logitsieve.stages.scale import Temperature
from logitsieve.stages.threshold import MinP

_SHARED = {
    "top_p": Setting(1.0, valid=Range(0, 1, "(]")),
    "min_p": Setting(0.0, valid=SHARE),
    "frequency_penalty": Setting(0.0, valid=Range(-2, 2)),
    "presence_penalty": Setting(0.0, valid=Range(-2, 2)),
    "stop_token_ids": Setting([]),
}
_FROM_GENERATION_CONFIG = frozenset(
    {"temperature", "top_k", "top_p", "min_p", "repetition_penalty"}
)
_IGNORED = {
    "do_sample": "this engine samples whatever it says",
    "ignore_eos": "here it bans nothing, and only goes on after an end token",
}

_BIAS = Slot(LogitBias, {"bias": "logit_bias"}, rule="biases")
_FREQUENCY = Slot(FrequencyPenalty, {"f": "frequency_penalty"})
_PRESENCE = Slot(PresencePenalty, {"p": "presence_penalty"})
_TEMPERATURE, _GREEDY = Slot(Temperature, {"t": "temperature"}), Slot(Greedy, {})
_TOP_K, _MIN_P = Slot(TopK, {"k": "top_k"}, {"top_k": POSITIVE}), Slot(MinP, {"p": "min_p"})

_VLLM_EDITS = (
    Slot(Allow, {"ids": "allowed_token_ids"}),
    _BIAS,
    Slot(Ban, {"until": "min_tokens"}, rule="end tokens"),
    Slot(RepetitionPenalty, {"r": "repetition_penalty"}),
    _FREQUENCY,
    _PRESENCE,
    Slot(Ban, {"ids": "bad_words"}, fixed={"history": "generated"}),
)

VLLM = Profile(
    "vllm",
    version="0.35.0",
    releases=("0.35.0", "0.35.0"),
    checked="by reading",
    settings={"temperature": Setting(1.0, valid=Range(0, 2)), "top_k": Setting(0, valid=Range(-1))}
    | _SHARED
    | {
        "repetition_penalty": Setting(1.0, valid=POSITIVE),
        "logit_bias": Setting([], clamp=Range(-100, 100)),
        "allowed_token_ids": Setting([]),
        "bad_words": Setting([]),
        "min_tokens": Setting(0, valid=NOT_NEGATIVE),
        "seed": Setting(None),
    },
    modes=(
        Mode((*_VLLM_EDITS, _GREEDY), {"temperature": Range(high=0)}),
        Mode(
            (
                *_VLLM_EDITS,
                Slot(Temperature, {"t": "temperature"}, rule="at least 0.01"),
                _MIN_P,
                _TOP_K,
                Slot(TopP, {"p": "top_p"}),
            )
        ),
    ),
    greedy={"temperature": 0.0},
    ignores=_IGNORED,
    unmodelled={
        "use_beam_search": False,
        "logits_processors": None,
        "thinking_token_budget": None,
    },
    from_model=_FROM_GENERATION_CONFIG | {"frequency_penalty", "presence_penalty"},
    signature={"allowed_token_ids": None},
)

_SGLANG_EDITS = (
    _FREQUENCY,
    _PRESENCE,
    Slot(Ban, {"until": "min_new_tokens"}, rule="end tokens"),
    Slot(RepetitionPenalty, {"r": "repetition_penalty"}, fixed={"history": "generated"}),
    _BIAS,
)
# SGLang judges top-k and top-p on the same distribution, which is the same as top-p first.
_SGLANG_CUTS = (
    Slot(TopP, {"p": "top_p"}, fixed={"strict": True}),
    Slot(TopK, {"k": "top_k"}, rule="refuse zero"),
    _MIN_P,
)

SGLANG = Profile(
    "sglang",
    version="1.0.1",
    releases=("1.0.1", "1.0.1"),
    checked="by reading",
    settings={
        "temperature": Setting(1.0, valid=NOT_NEGATIVE),
        "top_k": Setting(-1, valid=Range(-1)),
    }
    | _SHARED
    | {
        "repetition_penalty": Setting(1.0, valid=Range(0, 2, "(]")),
        "logit_bias": Setting([]),
        "min_new_tokens": Setting(0, valid=NOT_NEGATIVE),
        "sampling_seed": Setting(None),
    },
    modes=(
        Mode((*_SGLANG_EDITS, _GREEDY), {"temperature": Range(high=1e-6, ends="[)")}),
        Mode((*_SGLANG_EDITS, _TEMPERATURE, *_SGLANG_CUTS)),
    ),
    greedy={"temperature": 0.0},
    aliases={"min_tokens": "min_new_tokens", "seed": "sampling_seed"},
    ignores=_IGNORED,
    unmodelled={"custom_logit_processor": None, "beam_width": 1},
    from_model=_FROM_GENERATION_CONFIG,
    openai_resets=_FROM_GENERATION_CONFIG | {"frequency_penalty", "presence_penalty"},
)
