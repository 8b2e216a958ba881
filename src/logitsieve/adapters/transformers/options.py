"""What becomes of each option of `model.generate`: it is turned off, passed on or refused."""

from typing import Any

from logitsieve.support.extras import require

torch, transformers = require("torch", "hf"), require("transformers", "hf")

# Whatever a model's generation config can make `generate` do to the scores, turned off. Greedy
# search then takes the one token that we leave, with no second draw. `forced_bos_token_id` and the
# suppressed tokens stay: they are part of the task, such as mBART's target language.
# A program may pass any other key beside `generate_kwargs`, so this must gain none.
NEUTRAL = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "temperature": None,  # Whisper takes any temperature as a wish to sample.
    "top_k": None,
    "top_p": 1.0,
    "min_p": None,
    "top_h": None,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "penalty_alpha": None,
    "guidance_scale": None,
    "sequence_bias": None,
    "repetition_penalty": 1.0,
    "encoder_repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "bad_words_ids": None,
    "min_length": 0,
    "min_new_tokens": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "remove_invalid_values": False,
    "watermarking_config": None,
}

# An option that would change the chain's distribution: the value that is off, and what to use.
_SAMPLING = {
    "temperature": (1, "the stage Temperature"),
    "top_k": (0, "the stage TopK"),
    "top_p": (1, "the stage TopP"),
    "min_p": (0, "the stage MinP"),
    "top_h": (None, "the stage TopH"),
    "typical_p": (1, "the stage Typical"),
    "epsilon_cutoff": (0, "the stage Epsilon"),
    "eta_cutoff": (0, "the stage Eta"),
    "repetition_penalty": (1, "the stage RepetitionPenalty"),
    "sequence_bias": (None, "the stage LogitBias"),
    "guidance_scale": (1, "the stage Guidance"),
    "encoder_repetition_penalty": (1, "its logits processor in before="),
    "exponential_decay_length_penalty": (None, "its logits processor in before="),
    "watermarking_config": (None, "its logits processor in before="),
}

# An option that chooses tokens in some other way: the value that is off, and what it is.
_OTHER_WAYS = {
    "num_beams": (1, "beam search"),
    "num_beam_groups": (1, "group beam search"),
    "constraints": (None, "constrained beam search"),
    "force_words_ids": (None, "constrained beam search"),
    "penalty_alpha": (0, "contrastive search"),
    "dola_layers": (None, "DoLa decoding"),
    "custom_generate": (None, "another decoding loop"),
    "token_healing": (False, "token healing, which draws with the model's own settings"),
    "assistant_ensemble_weight": (None, "accepting drafts that the model would not have written"),
    "assistant_tokenizer": (None, "drafts from another tokenizer, where the chain has no history"),
    "use_mtp": (False, "drafts from the model's own prediction heads"),
    "speculation_type": (None, "drafts from a diffusion model"),
    "logprob_threshold": (None, "Whisper's fallback, which judges by the model's own scores"),
}
# transformers applies these after the draw, to the one token that is left.
_AFTER = "temperature top_k top_p min_p top_h typical_p epsilon_cutoff eta_cutoff".split()
_DEFAULT_TOP_K = 50
_DRAFTS = ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit")


def known(options: dict[str, Any]) -> dict[str, Any]:
    """Those that this version of transformers has, since `generate` refuses any other."""
    names = vars(transformers.GenerationConfig())
    return {name: value for name, value in options.items() if name in names}


def token_ids(option: Any) -> list[int]:
    return [] if option is None else list(torch.as_tensor(option).flatten().tolist())


def other_way_error(name: str) -> ValueError:
    return ValueError(f"logitsieve cannot take {name}, which asks for {_OTHER_WAYS[name][1]}")


def _sampling_error(name: str) -> ValueError:
    return ValueError(
        f"logitsieve's chain alone decides, so it cannot take {name}: use {_SAMPLING[name][1]}"
    )


def check_config(config: Any, own: Any) -> None:
    """Refuse an option that is on in a running call's config. `own` is the model's config."""
    for name, (off, _) in _SAMPLING.items():
        harmless = [None, off]
        if name in _AFTER:  # It has no effect, which is wrong only if the caller asked for it.
            harmless += [getattr(own, name, None), _DEFAULT_TOP_K if name == "top_k" else None]
        if getattr(config, name, None) not in harmless:
            raise _sampling_error(name)
    for name, (off, _) in _OTHER_WAYS.items():
        if getattr(config, name, None) not in (None, off):
            raise other_way_error(name)


class Options:
    """A call's keyword arguments, checked, over the model's own generation config."""

    def __init__(self, model: Any, kwargs: dict[str, Any], is_greedy: bool) -> None:
        self._own = model.generation_config
        config = kwargs.pop("generation_config", None)
        # transformers wants a config or keywords, not both, and only a keyword can unset a value.
        stated = {} if config is None or config is self._own else vars(config)
        self.given = {
            name: value
            for name, value in stated.items()
            if value is not None and not name.startswith(("_", "transformers_version"))
        } | kwargs
        self._refuse(is_greedy)

    def _refuse(self, is_greedy: bool) -> None:
        if self.given.pop("do_sample", None) is False and not is_greedy:
            raise ValueError(
                "logitsieve's chain alone decides, so it cannot take do_sample=False: "
                "leave it out, or end the chain with Greedy()"
            )
        for name, (off, _) in _SAMPLING.items():
            if self.given.pop(name, None) not in (None, off):
                raise _sampling_error(name)
        for name, (off, _) in _OTHER_WAYS.items():
            if self.given.pop(name, None) not in (None, off):
                raise other_way_error(name)
        if self.given.get("cache_implementation") == "paged":
            raise ValueError(
                'logitsieve cannot take cache_implementation="paged": '
                "continuous batching drops logits processors"
            )

    def __getitem__(self, name: str) -> Any:
        """The value that `generate` will use for an option that is passed on."""
        return self.given.get(name, getattr(self._own, name, None))

    @property
    def drafts(self) -> str | None:
        """The option that asks for assisted decoding, if any."""
        return next((name for name in _DRAFTS if self[name] is not None), None)

    def to_pass(self) -> dict[str, Any]:
        off = {name: off for name, (off, _) in _OTHER_WAYS.items() if getattr(self._own, name, 0)}
        neutral = known(NEUTRAL) | off
        if self.given.get("min_new_tokens"):  # transformers warns if it is given both.
            neutral["min_length"] = None
        return neutral | self.given
