"""A logits processor, for `pipeline` and other code that calls `model.generate` itself."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from logitsieve.adapters.transformers.options import NEUTRAL, known, transformers
from logitsieve.adapters.transformers.texts import Texts, history_of
from logitsieve.chain import Ids
from logitsieve.core.arrays import Array, to_numpy
from logitsieve.sampler import Sampler
from logitsieve.sampling import BackendName, Chains

_MASKED = -1e4  # Some processors mask with a large negative number.
_TOO_LATE = (
    "a logits processor that runs after logitsieve's has removed the token that it drew. Put it "
    "first in the list, or give it to logitsieve.adapters.transformers.generate as before="
)


def generate_kwargs(
    chain: Chains,
    *,
    seed: Any = None,
    lane: Any = None,
    attention_mask: Any = None,
    negative: Callable[[Any], Any] | None = None,
    backend: BackendName = "auto",
) -> dict[str, Any]:
    """Return the arguments that make a pipeline, or `model.generate`, draw with `chain`.

    Where you can, call this module's `generate`, which sees the whole call. A logits processor sees
    only ids and scores. It refuses beam search and an assistant with another tokenizer, but it
    cannot notice any of these:

    - `cache_implementation="paged"` and `generate_batch` drop it, and write other text.
    - `output_scores` gives each drawn token a log-probability of 0.
    - The model's own `num_return_sequences` becomes 1.
    - A returned value that you override, such as `temperature`, has no effect or acts before the
      chain.
    - If you use the arguments again, a prompt that continues the last text carries on with that
      text's step and state.
    - Rows that have finished are still sampled, and can raise an error.
    - Another processor that runs later may remove the drawn token. That raises a `ValueError` if
      you appended it to the returned list. In a list of your own it shows only at a later step, so
      it can be missed.

    `logitsieve.sample` describes the arguments that it shares in full.

    Args:
        chain: A stage, a chain or its text, or a list with one for each row.
        seed: An integer in `[0, 2**64)`, or one for each row. With None, each prompt gets its own.
        lane: Which of the seed's independent random streams to use, or one for each row.
        attention_mask: The mask of a padded batch, so that padding is left out of the history. Pass
            it to `model.generate` as well.
        negative: For `Guidance`, a function from the tokens generated so far, a tensor of shape
            `(batch, steps)`, to the negative prompt's next logits.
        backend: "auto", "cpu", "gpu" or "reference".

    Returns:
        Keyword arguments, all of which must be passed on. They hold a logits processor that draws
            the token, and values that turn off the sampling in the model's generation config.
    """
    processor = ChainProcessor(chain, seed, lane, attention_mask, negative, backend)
    return known(NEUTRAL) | {"logits_processor": _Processors([processor])}


class _Processors(transformers.LogitsProcessorList):  # type: ignore[name-defined,misc]
    """Whatever is appended to this list, a check of its result comes last."""

    def __iter__(self) -> Iterator[Any]:
        yield from super().__iter__()
        if self and not isinstance(self[-1], ChainProcessor):
            yield _check_a_token_is_left


def _check_a_token_is_left(_: Any, scores: Any) -> Any:
    if not (scores.amax(-1) > _MASKED).all():
        raise ValueError(_TOO_LATE)
    return scores


class ChainProcessor:
    """Draws each row's token, and returns scores in which only that token is finite."""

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
        self._new_sampler()  # So that a bad chain is reported now.
        self._negative = negative
        self._real: Array | None = None
        if attention_mask is not None:
            self._real = to_numpy(attention_mask, "attention_mask") != 0
        self._texts: Texts | None = None
        self._vocabulary = 0
        self._zeroed: Array | bool = False
        """The rows that have had token 0 in place of their draw, as padding or by mistake."""
        self._checks_drafts = False

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        # Drafts are checked one by one, in slices of the ids and the scores that hold them all.
        checks_drafts = input_ids.stride(0) > input_ids.shape[1]
        texts, self._texts = self._texts, None  # After an error, the next call starts afresh.
        if texts and scores.shape[1] != self._vocabulary:
            if checks_drafts or scores._is_view():
                raise ValueError(
                    "logitsieve cannot take an assistant_model with another tokenizer, in whose "
                    "vocabulary the chain has no history"
                )
            texts = None
        next_draw = texts.drawn if texts and texts.length == input_ids.shape[1] else None
        if not (texts and texts.follow(input_ids)):
            texts = self._start(input_ids.numpy(force=True), scores)
        elif next_draw is not None and not self._checks_drafts:
            self._check_written(input_ids[:, -1].numpy(force=True), next_draw)
        generated = input_ids[:, texts.prompt_length :]
        tokens = texts.draw(scores, None if self._negative is None else self._negative(generated))
        self._texts, self._vocabulary, self._checks_drafts = texts, scores.shape[1], checks_drafts
        return texts.leaving_only(tokens, scores)

    def _start(self, ids: Ids, scores: Any) -> Texts:
        _refuse_beam_search(ids, scores)
        real, self._zeroed = self._real, False
        if real is not None and real.shape != ids.shape:
            raise ValueError(
                f"attention_mask has shape {real.shape}, but the prompt has {ids.shape}: "
                "give each batch its own generate_kwargs, and leave the mask out with "
                "inputs_embeds or an encoder-decoder model. logitsieve takes no assistant_tokenizer"
            )
        prompt = history_of(ids, True if real is None else real, scores)
        return Texts(self._new_sampler(prompt=prompt), ids)

    def _check_written(self, written: Ids, drawn: Ids) -> None:
        """With no token left, transformers writes 0. Padding fills no column, and never ends."""
        zeroed = (written == 0) & (drawn != 0)
        if zeroed.all() or (self._zeroed & (written != 0)).any():
            raise ValueError(_TOO_LATE)
        self._zeroed = self._zeroed | zeroed


def _refuse_beam_search(ids: Ids, scores: Any) -> None:
    """Beam search starts with copies of a prompt, and alone hands over log-probabilities."""
    copies = len(ids) > 1 and np.array_equal(ids[0], ids[1])
    if copies and bool(scores.logsumexp(-1).abs().max() < 1e-4):
        raise ValueError("logitsieve draws one token for each row, so it cannot do beam search")
