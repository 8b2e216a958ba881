"""A call's prompts: which of their ids are real, copies of them, and the negative prompt."""

import inspect
from typing import Any

import numpy as np

from logitsieve.adapters.transformers.loop_frames import DecodingLoop
from logitsieve.adapters.transformers.options import token_ids, torch
from logitsieve.chain import Ids
from logitsieve.core.arrays import Array, to_numpy

_ROW_BY_ROW = {"inputs", "input_ids", "inputs_embeds", "attention_mask", "position_ids"}


def history_of(ids: Ids, real: Array | bool, scores: Any) -> Ids:
    """The prompts without their padding, or the ids outside the vocabulary that mark an image."""
    return np.where(real & (ids < scores.shape[1]), ids, -1)


def real_tokens(loop: DecodingLoop, ids: Ids, reads_history: bool) -> Array | bool:
    """Where the ids that the first step is shown are not padding, as the model is told."""
    has_encoder = loop.model.config.is_encoder_decoder
    mask = loop.kwargs.get("decoder_attention_mask" if has_encoder else "attention_mask")
    if mask is None:
        pads = set(token_ids(loop.config.pad_token_id)) - set(token_ids(loop.config.eos_token_id))
        return True if has_encoder else ~np.isin(ids, list(pads))
    real = to_numpy(mask, "attention_mask") != 0
    real, extra = real.repeat(len(ids) // len(real), 0), real.shape[1] - ids.shape[1]
    if extra > 0 and reads_history and _cache_in(loop.kwargs):
        raise ValueError(
            "logitsieve's chain reads the history, so it needs input_ids to hold the whole text, "
            "even the part that is in the cache"
        )
    # With inputs_embeds there are no ids, and a decoder's ids may have gained a start token.
    return real[:, extra:] if extra >= 0 else np.pad(real, ((0, 0), (-extra, 0)), constant_values=1)


def _cache_in(arguments: dict[str, Any]) -> bool:
    return any(arguments.get(name) is not None for name in ("cache", "past_key_values"))


def repeated(model: Any, arguments: dict[str, Any], n: int) -> dict[str, Any]:
    """Arguments for n completions of each prompt."""
    if _cache_in(arguments):
        raise ValueError(f"logitsieve cannot take a cache with n={n}: repeat the prompt yourself")
    tensors = {name for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    is_plain = tensors and tensors <= _ROW_BY_ROW and not model.config.is_encoder_decoder
    if is_plain and arguments.get("prefix_allowed_tokens_fn") is None:
        return arguments | {name: arguments[name].repeat_interleave(n, 0) for name in tensors}
    # Only the model knows how to repeat its other inputs, and it does so only when it samples.
    # That costs it a second draw, from the one token that is left.
    return arguments | {"do_sample": True, "num_return_sequences": n}


def cache_argument(model: Any) -> str:
    """The name under which a model takes and returns its cache, which changed in transformers 5."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


class NegativePrompt:
    """The model's logits after a negative prompt and the tokens written so far."""

    def __init__(self, model: Any, ids: Any, mask: Any) -> None:
        self._model, self._ids = model, ids.to(model.device)
        self._mask = torch.ones_like(self._ids) if mask is None else mask.to(model.device)
        self._takes = inspect.signature(model.forward).parameters
        self._cache_name, self._cache = cache_argument(model), None

    def __call__(self, generated: Any) -> Any:
        copies, left = divmod(len(generated), len(self._ids))
        if left:
            raise ValueError("negative_prompt_ids must have one row, or one for each prompt")
        generated = generated.to(self._ids.device)
        ids = torch.cat([self._ids.repeat_interleave(copies, 0), generated], 1)
        mask = torch.cat([self._mask.repeat_interleave(copies, 0), torch.ones_like(generated)], 1)
        unread = slice(None if self._cache is None else -1, None)
        extras = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, unread], "logits_to_keep": 1}
        output = self._model(
            ids[:, unread],
            attention_mask=mask,
            use_cache=True,
            **{self._cache_name: self._cache},
            **{name: value for name, value in extras.items() if name in self._takes},
        )
        self._cache = output.get(self._cache_name)
        return output.logits[:, -1].float()
