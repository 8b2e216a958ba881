"""Make transformers' `generate` and `pipeline` draw with a chain and a seed.

```python
output = model.generate(**inputs, **generate_kwargs("TopP(0.9)", seed=7))
```
"""

import functools
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from logitsieve.chain import Ids
from logitsieve.core.arrays import Array, to_numpy
from logitsieve.sampler import Sampler
from logitsieve.sampling import BackendName, Chains
from logitsieve.support.extras import require

torch, transformers = require("torch", "hf"), require("transformers", "hf")

__all__ = ["generate_kwargs"]

_CHECKED = 256

# Whatever a model's generation config can make `generate` do to the scores, turned off. Greedy
# search then takes the one token that we leave, with no second draw.
_NEUTRAL = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "temperature": 1.0,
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
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
    "remove_invalid_values": False,
    "watermarking_config": None,
}


def generate_kwargs(
    chain: Chains,
    *,
    seed: Any = None,
    lane: Any = None,
    attention_mask: Any = None,
    negative: Callable[[Any], Any] | None = None,
    backend: BackendName = "auto",
) -> dict[str, Any]:
    """Return the arguments that make `generate` or a pipeline draw with `chain` and nothing else.

    Beam search is refused. `logitsieve.sample` describes the arguments that it shares in full.

    Args:
        chain: A stage, a chain or its text, or a list with one for each row.
        seed: An integer in `[0, 2**64)`, or one for each row. With None, each prompt gets its own.
        lane: Which of the seed's independent random streams to use, or one for each row.
        attention_mask: The mask of a padded batch, so that padding is left out of the history. Pass
            it to `generate` as well.
        negative: For `Guidance`, a function from the tokens generated so far, a tensor of shape
            `(batch, steps)`, to the negative prompt's next logits.
        backend: "auto", "cpu", "gpu" or "reference".

    Returns:
        Keyword arguments, all of which must be passed on. They hold a logits processor that draws
            the token, and values that turn off the sampling in the model's generation config.
    """
    processor = ChainProcessor(chain, seed, lane, attention_mask, negative, backend)
    known = vars(transformers.GenerationConfig())  # `generate` refuses names that it lacks.
    neutral = {name: value for name, value in _NEUTRAL.items() if name in known}
    return neutral | {"logits_processor": transformers.LogitsProcessorList([processor])}


class ChainProcessor:
    """Draws each row's token, and returns scores in which only that token is finite.

    transformers does not say when a new prompt starts, and assisted decoding goes back to earlier
    lengths. So each call compares `input_ids` with what has been seen, and follows it.
    """

    def __init__(
        self,
        chain: Chains,
        seed: Any,
        lane: Any,
        attention_mask: Any,
        negative: Callable[[Any], Any] | None,
        backend: BackendName,
    ) -> None:
        self._new_sampler = functools.partial(Sampler, chain, seed=seed, lane=lane, backend=backend)
        self._sampler = self._new_sampler()  # So that a bad chain is reported now.
        self._negative = negative
        self._real = None
        if attention_mask is not None:
            self._real = to_numpy(attention_mask, "attention_mask") != 0
        self._prompt_length = self._length = 0
        self._seen: Ids = np.empty((0, 0), np.int64)
        """Up to `_length`: the last call's `input_ids`, and the tokens drawn for it."""
        self._draws: list[tuple[Ids, Any]] = []
        """For each step, the tokens drawn and the feedback states after them."""
        self._spare: deque[Array] = deque(maxlen=2)

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        length = input_ids.shape[1]
        if not self._follow(input_ids):
            ids = input_ids.numpy(force=True)
            _refuse_beam_search(ids, scores)
            self._start(ids)
        self._length = 0  # If the draw fails, the next call starts afresh.
        generated = input_ids[:, self._prompt_length :]
        negative = None if self._negative is None else self._negative(generated)
        tokens = self._sampler(scores, negative=negative)
        drawn = tokens.numpy(force=True)
        self._draws.append((drawn, self._sampler.state))
        if length == self._seen.shape[1]:
            self._seen = np.pad(self._seen, ((0, 0), (0, length + _CHECKED)))
        self._seen[:, length], self._length = drawn, length + 1
        # A new tensor: `output_logits` holds the one that we were given.
        return self._empty_like(scores).fill_(-np.inf).scatter_(1, tokens[:, None], 0.0)

    def _empty_like(self, scores: Any) -> Any:
        """Fresh pages can cost more than the draw, so memory that no tensor uses comes back."""
        if scores.device.type != "cpu" or scores.dtype != torch.float32:
            return torch.empty_like(scores)
        memory = self._spare.pop() if self._spare else None
        if memory is None or memory.shape != scores.shape:
            memory = np.empty(scores.shape, np.float32)
        view = memory.view()
        weakref.finalize(view, self._spare.append, memory)
        return torch.from_numpy(view)

    def _follow(self, input_ids: Any) -> bool:
        """Bring the sampler to `input_ids`. False if they do not continue the current prompt."""
        seen, start, (rows, length) = self._seen, self._prompt_length, input_ids.shape
        if rows != len(seen) or not start < length <= self._length:
            return False
        # So that a step costs the same at any length, a long text is checked only in places.
        recent, stride = max(length - _CHECKED, 0), length // _CHECKED + 1
        for columns in (slice(0, recent, stride), slice(recent, length - 1)):
            if not np.array_equal(input_ids[:, columns].numpy(force=True), seen[:, columns]):
                return False
        newest, is_next = input_ids[:, -1].numpy(force=True), length == self._length
        drawn, states = self._draws[length - start - 1]
        # The next step may bring padding or a draft's guess. Going back ends on a token we know.
        known = np.array_equal(newest, seen[:, length - 1])
        if not (is_next or known or np.array_equal(newest, drawn)):
            return False
        self._sampler.rewind(self._length - length + (not known))
        if not known:
            self._sampler.accept(newest, state=states)
            seen[:, length - 1] = newest
        del self._draws[length - start :]
        return True

    def _start(self, ids: Ids) -> None:
        prompt = ids
        if self._real is not None:
            if self._real.shape != ids.shape:
                raise ValueError(
                    f"attention_mask has shape {self._real.shape}, but the prompt has {ids.shape}: "
                    "give each batch its own generate_kwargs, and leave the mask out with "
                    "inputs_embeds or an encoder-decoder model"
                )
            prompt = np.where(self._real, ids, -1)
        self._sampler = self._new_sampler(prompt=prompt)
        self._prompt_length, self._seen, self._draws = ids.shape[1], ids.astype(np.int64), []


def _refuse_beam_search(ids: Ids, scores: Any) -> None:
    """Beam search starts with copies of a prompt, and alone hands over log-probabilities."""
    copies = len(ids) > 1 and np.array_equal(ids[0], ids[1])
    if copies and bool(scores.logsumexp(-1).abs().max() < 1e-4):
        raise ValueError("logitsieve draws one token for each row, so it cannot do beam search")
