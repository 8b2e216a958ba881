"""A logits processor, for `pipeline` and other code that calls `model.generate` itself."""

from typing import Any

from logitsieve.adapters._tracker import TokenTracker
from logitsieve.adapters.transformers import prompts
from logitsieve.adapters.transformers.decoding import LoopSampler, Negative, OneHotScores
from logitsieve.adapters.transformers.loop_frames import DecodingLoop, current_loop
from logitsieve.adapters.transformers.options import NEUTRAL, check_config, known, transformers
from logitsieve.chain import Ids
from logitsieve.core.arrays import to_numpy
from logitsieve.plan import plan_for
from logitsieve.sampler import Sampler
from logitsieve.sampling import BackendName, Chains, OnInvalid


def generate_kwargs(
    chain: Chains,
    *,
    seed: Any = None,
    lane: Any = None,
    attention_mask: Any = None,
    negative: Negative | None = None,
    backend: BackendName = "auto",
) -> dict[str, Any]:
    """Return the arguments that make a pipeline, or `model.generate`, draw with `chain`.

    They serve any number of calls, on any threads. Each call starts at step 0 and leaves its own
    padding out of the history. With `output_scores`, the scores are the chain's log-probabilities.
    An option that would change the chain's distribution, or choose tokens in another way, is
    refused by name. Continuous batching (`generate_batch` and `cache_implementation="paged"`) calls
    no logits processor of the caller's, so it cannot be used with these arguments.

    `logitsieve.sample` describes the arguments that it shares in full.

    Args:
        chain: A stage, a chain or its text, or a list with one for each row.
        seed: An integer in `[0, 2**64)`, or one for each row. With None, each call gets its own.
        lane: Which of the seed's independent random streams to use, or one for each row.
        attention_mask: The mask of a padded batch, if you call the logits processor from a loop of
            your own. Under `model.generate`, the call's own mask is used.
        negative: For `Guidance`, a function from the tokens generated so far, a tensor of shape
            `(batch, steps)`, to the negative prompt's next logits.
        backend: "auto", "cpu", "gpu" or "reference".

    Returns:
        Keyword arguments, all of which must be passed on. They hold a logits processor that draws
            the token, and values that turn off the sampling in the model's generation config.
    """
    processor = ChainProcessor(chain, seed, lane, attention_mask, negative, backend)
    return known(NEUTRAL) | {"logits_processor": transformers.LogitsProcessorList([processor])}


class ChainProcessor:
    """Draws each row's token, and returns scores in which only that token is finite."""

    def __init__(
        self,
        chain: Chains,
        seed: Any,
        lane: Any,
        attention_mask: Any,
        negative: Negative | None,
        backend: BackendName,
    ) -> None:
        checked = Sampler(chain, seed=seed, lane=lane, backend=backend)
        self._chain, self._seed, self._lane, self._backend = checked.chain, seed, lane, backend
        chains = self._chain if isinstance(self._chain, list) else [self._chain]
        self._plans = [plan_for(one) for one in chains]
        self._mask, self._negative = attention_mask, negative
        self._force = OneHotScores()
        self._tracker: TokenTracker | None = None
        """The text of a loop that is not transformers'."""

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if (loop := current_loop()) is None:
            return self._draw_for_other_loop(input_ids, scores)
        for criterion in loop.stopping_criteria:
            if isinstance(criterion, LoopSampler):
                if criterion.processor is not self:
                    raise ValueError("two of logitsieve's logits processors draw: give only one")
                return criterion.draw(input_ids, scores)
        return self._start(loop, input_ids.numpy(force=True), scores).draw(input_ids, scores)

    def _start(self, loop: DecodingLoop, ids: Ids, scores: Any) -> LoopSampler:
        self._check(loop, len(ids))
        real = prompts.real_tokens(loop, ids, any(plan.reads_history for plan in self._plans))
        sampler = self._new_sampler(prompts.history_of(ids, real, scores), "flag")
        decoding = LoopSampler(self, loop, TokenTracker(sampler, ids), self._negative)
        loop.stopping_criteria.insert(0, decoding)
        if loop.logits_processor[-1] is not self:
            loop.logits_processor.append(decoding.check_later_processors)
        return decoding

    def _check(self, loop: DecodingLoop, rows: int) -> None:
        check_config(loop.config, loop.model.generation_config)

    def _new_sampler(self, prompt: Ids, on_invalid: OnInvalid) -> Sampler:
        return Sampler(
            self._chain, seed=self._seed, lane=self._lane, prompt=prompt, backend=self._backend,
            on_invalid=on_invalid,
        )  # fmt: skip

    def _draw_for_other_loop(self, input_ids: Any, scores: Any) -> Any:
        """The last ids and one more token are the next step. Any others start a new text."""
        ids = input_ids.numpy(force=True)
        tracker, self._tracker = self._tracker, None  # After an error, the next call starts afresh.
        if tracker and ids.shape[1] == tracker.length and tracker.is_continued_by(ids):
            tracker.follow(ids.shape[1], ids[:, -1])
        else:
            real = ids >= 0 if self._mask is None else to_numpy(self._mask, "attention_mask") != 0
            if real.shape != ids.shape:
                raise ValueError(
                    f"attention_mask has shape {real.shape}, but the prompt has {ids.shape}: "
                    "give each batch its own generate_kwargs"
                )
            prompt = prompts.history_of(ids, real, scores)
            tracker = TokenTracker(self._new_sampler(prompt, "raise"), ids)
        negative = self._negative and self._negative(input_ids[:, tracker.prompt_length :])
        tokens, self._tracker = tracker.draw(scores, negative=negative), tracker
        return self._force(tokens, scores)
