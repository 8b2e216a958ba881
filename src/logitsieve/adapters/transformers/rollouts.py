"""Rollouts for training: each token with its log-probability and the set that it was drawn from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from logitsieve.adapters.transformers.generate_call import GenerateCall, Processor
from logitsieve.adapters.transformers.loop_frames import current_loop, own_loop_error
from logitsieve.adapters.transformers.options import torch
from logitsieve.chain import Ids
from logitsieve.core.arrays import Array
from logitsieve.sampler import Sampler
from logitsieve.sampling import Chains, OnInvalid

_OUTPUTS = """return_dict_in_generate output_scores output_logits output_attentions
    output_hidden_states""".split()
_NO_IDS = np.empty(0, np.int32)


@dataclass(frozen=True)
class Rollout:
    """The result of `rollout`. Completion i of prompt b is row `b * n + i` of each field.

    Attributes:
        tokens: The generated ids with shape `(rows, T)`. A text includes the token that ended it,
            and is then padded with -1.
        logprobs: Each token's log-probability as `draw(kept=True)` gives it, and 0 at padding.
        kept: For each row, a list with each position's survivors: an int32 array on the host, or
            None if no token was removed. At padding the array is empty.
        prompt: The prompts' ids, padded with -1, for the `prompt` of `score`.
        sequences: What `generate` returns: the prompts and the tokens, with the model's padding.
        seed: The seed in use, even if none was given, or a list with one for each row.
    """

    tokens: Any
    logprobs: Any
    kept: list[list[Array | None]]
    prompt: Any
    sequences: Any
    seed: int | list[int]


def rollout(
    model: Any,
    chain: Chains,
    *,
    seed: Any = None,
    n: int = 1,
    before: Sequence[Processor] = (),
    **kwargs: Any,
) -> Rollout:
    """Generate as `generate` does, and return what `score` needs to train on the result.

    The tokens are those that `generate` gives for the same seed. No row of scores is stored. A kept
    set also lacks the tokens that were set to `-inf` ahead of the chain, as by `min_new_tokens` or
    a grammar, so `score` needs no mask for them.

    Args:
        model: A transformers model that can generate.
        chain: A stage, a chain or its text, or a list with one for each prompt.
        seed: An integer in `[0, 2**64)`, or one for each prompt. None takes a random seed.
        n: How many completions to write for each prompt.
        before: Logits processors to run ahead of the chain, such as a grammar's.
        **kwargs: The arguments of `model.generate`, including its inputs, but none that ask for
            other outputs, such as `output_scores`.
    """
    call = _RolloutCall(model, chain, seed, n, kwargs)
    sequences, sampler, prompt = call.run(before), call.sampler, call.prompt
    # The loop may have gone a step further than it returns, as it does for a rejected draft.
    written = sequences[:, prompt.shape[1] :].numpy(force=True)
    steps = [sampler.steps[step] for step in range(min(written.shape[1], len(sampler.steps)))]
    tokens = np.stack([step.tokens for step in steps], 1) if steps else written[:, :0]
    if not steps or tokens.shape != written.shape or (tokens != written)[tokens >= 0].any():
        raise own_loop_error(model)
    tables = tokens, np.stack([step.logprobs for step in steps], 1), prompt
    tokens, logprobs, prompt = (torch.from_numpy(one).to(sequences.device) for one in tables)
    kept = [list(row) for row in zip(*(step.kept for step in steps), strict=True)]
    return Rollout(tokens, logprobs, kept, prompt, sequences, sampler.seed)


class _Step(NamedTuple):
    tokens: Ids
    logprobs: Array
    kept: list[Array | None]


class _RecordingSampler(Sampler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.steps: dict[int, _Step] = {}
        """The model's draw at a step comes after any draft's, and so replaces it."""
        self._allowed = _NO_IDS

    def __call__(self, logits: Any, *, mask: Any = None, negative: Any = None) -> Any:
        step, loop = self.step, current_loop()
        drawn = self.draw(logits, mask=mask, negative=negative, kept=True, raw=False)
        tokens, logprobs = drawn.token.numpy(force=True), drawn.logprob.numpy(force=True)
        is_real = tokens >= 0
        if loop and loop.unfinished is not None:
            is_real &= loop.unfinished.numpy(force=True) != 0
        sets = [
            ids if real else drawn.token[:0] for ids, real in zip(drawn.kept, is_real, strict=True)
        ]
        listed = iter(_on_host([ids for ids in sets if ids is not None]))
        kept = [
            self._finite(logits[row]) if ids is None else next(listed)
            for row, ids in enumerate(sets)
        ]
        self.steps[step] = _Step(
            np.where(is_real, tokens, -1), np.where(is_real, logprobs, 0), kept
        )
        return drawn.token

    def _finite(self, row: Any) -> Array | None:
        """The ids that earlier processors left, which the trainer's logits will not show."""
        if row.min() > -np.inf:
            return None
        ids = (row > -np.inf).nonzero()[:, 0].int().numpy(force=True)
        if not np.array_equal(ids, self._allowed):  # It is as large as a row, and seldom changes.
            self._allowed = ids
        return self._allowed


def _on_host(sets: list[Any]) -> list[Array]:
    """With one transfer for all."""
    if not sets:
        return []
    ids = torch.cat([one.int() for one in sets]).numpy(force=True)
    return np.split(ids, np.cumsum([len(one) for one in sets[:-1]], dtype=np.int64))


class _RolloutCall(GenerateCall):
    _sampler_type = _RecordingSampler
    sampler: Any = None
    prompt: Any = None

    def run(self, before: Sequence[Processor]) -> Any:
        if asked := [name for name in _OUTPUTS if self.options.given.get(name)]:
            raise ValueError(
                f"rollout returns a Rollout, so it cannot take {asked[0]}: use generate"
            )
        self.options.given |= {name: False for name in _OUTPUTS if self.options[name]}
        return super().run(before)

    def _new_sampler(self, prompt: Ids, on_invalid: OnInvalid) -> Sampler:
        if self.sampler is not None:
            raise ValueError(
                f"{type(self._model).__name__} decodes this input in several passes, which "
                "rollout cannot give as one text"
            )
        self.sampler, self.prompt = (sampler := super()._new_sampler(prompt, on_invalid)), prompt
        return sampler
