"""`model.generate` with a chain, for a caller who hands over the whole call."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from logitsieve.adapters.transformers import prompts
from logitsieve.adapters.transformers.loop_frames import DecodingLoop, own_loop_error
from logitsieve.adapters.transformers.options import Options, torch, transformers
from logitsieve.adapters.transformers.processor import ChainProcessor
from logitsieve.chain import Ids
from logitsieve.core.tokenizer import TokenTexts
from logitsieve.plan import check_chain_list
from logitsieve.sampler import Sampler
from logitsieve.sampling import Chains, OnInvalid
from logitsieve.stages.parameters import Count

Processor = Callable[[Any, Any], Any]


def generate(
    model: Any,
    chain: Chains,
    *,
    seed: Any = None,
    n: int = 1,
    before: Sequence[Processor] = (),
    **kwargs: Any,
) -> Any:
    """Call `model.generate` so that it draws with `chain`, and return what that returns.

    The sampling settings in the model's generation config are turned off. An argument that would
    change the chain's distribution, or choose tokens in another way, is refused by name. With
    `output_scores`, the scores are the chain's log-probabilities. Every call starts at step 0.

    Args:
        model: A transformers model that can generate.
        chain: A stage, a chain or its text, or a list with one for each prompt. A chain that names
            text needs `tokenizer=`, and one with `Guidance` needs `negative_prompt_ids=`.
        seed: An integer in `[0, 2**64)`, or one for each prompt. None takes a random seed.
        n: How many completions to write for each prompt. Completion i of prompt b uses lane
            `b * n + i`, or lane i if each prompt has its own seed.
        before: Logits processors to run ahead of the chain, such as a grammar's.
        **kwargs: The arguments of `model.generate`, including its inputs.
    """
    return GenerateCall(model, chain, seed, n, kwargs).run(before)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


class GenerateCall(ChainProcessor):
    """The logits processor of one call, whose options are checked before the model runs."""

    _sampler_type: Callable[..., Sampler] = Sampler

    def __init__(
        self, model: Any, chain: Chains, seed: Any, n: int, kwargs: dict[str, Any]
    ) -> None:
        check_chain_list(_listed(chain))
        if (tokenizer := kwargs.get("tokenizer")) is not None:
            chains = list(map(TokenTexts(tokenizer).resolve, _listed(chain)))
            chain = chains if isinstance(chain, list | tuple) else chains[0]
        checked = Sampler(chain, seed=seed)
        super().__init__(checked.chain, checked.seed, None, None, None, "auto")
        self._model, plans = model, self._plans
        is_greedy = all(plan.ends_greedily for plan in plans)
        self.options = Options(model, kwargs, is_greedy)
        self.n = self._count(n)
        self._negative = self._negative_prompt(any(plan.needs_negative for plan in plans))
        self.rows, self.has_stepped = 0, False

    def run(self, before: Sequence[Processor]) -> Any:
        model, arguments = self._model, self.options.to_pass()
        ahead = [*(arguments.get("logits_processor") or ()), *_listed(before)]
        if any(isinstance(one, ChainProcessor) for one in ahead):
            raise ValueError(
                "logitsieve's generate takes the place of generate_kwargs: give only one"
            )
        arguments["logits_processor"] = transformers.LogitsProcessorList([*ahead, self])
        arguments["stopping_criteria"] = transformers.StoppingCriteriaList(
            [self.note_step, *(arguments.get("stopping_criteria") or ())]
        )
        output = model.generate(
            **(prompts.repeated(model, arguments, self.n) if self.n > 1 else arguments)
        )
        if not (self.rows and self.has_stepped):
            raise own_loop_error(model)
        return output

    def _count(self, n: int) -> int:
        n, asked = Count(1).check("n", n), self.options.given.pop("num_return_sequences", None)
        if asked is not None and n not in (1, asked):
            raise ValueError(f"n={n} and num_return_sequences={asked} disagree: give only n")
        n = n if asked is None else int(Count(1).check("num_return_sequences", asked))
        if n > 1 and self.options.drafts:
            raise ValueError(
                f"transformers takes {self.options.drafts} for one text only, not n={n}"
            )
        return n

    def _negative_prompt(self, is_needed: bool) -> prompts.NegativePrompt | None:
        ids = self.options.given.pop("negative_prompt_ids", None)
        mask = self.options.given.pop("negative_prompt_attention_mask", None)
        if is_needed != (ids is not None):
            raise ValueError("the stage Guidance and negative_prompt_ids each need the other")
        if ids is None:
            return None
        if self.options.drafts or self._model.config.is_encoder_decoder:
            obstacle = self.options.drafts or "an encoder-decoder model"
            raise ValueError(f"logitsieve cannot take negative_prompt_ids with {obstacle}")
        return prompts.NegativePrompt(self._model, ids, mask)

    def _check(self, loop: DecodingLoop, rows: int) -> None:
        """Whisper runs a loop for each window of a long recording."""
        if self.rows > 1:
            raise ValueError(
                f"{type(self._model).__name__} decodes this batch in several passes, in which "
                "logitsieve cannot tell the rows apart: give it one input at a time, with n=1"
            )
        self.rows = rows

    def _new_sampler(self, prompt: Ids, on_invalid: OnInvalid) -> Sampler:
        chain, seed = self._for_rows("chain", self._chain), self._for_rows("seed", self._seed)
        lanes = np.arange(self.rows) % (self.n if isinstance(seed, list) else self.rows)
        lane = lanes if self.rows > 1 else None
        return self._sampler_type(chain, seed=seed, lane=lane, prompt=prompt, on_invalid=on_invalid)

    def _draw_for_other_loop(self, input_ids: Any, scores: Any) -> Any:
        raise own_loop_error(self._model)

    def _for_rows(self, name: str, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        if len(value) * self.n != self.rows:
            raise ValueError(
                f"{name} must be one for all prompts or one for each, but there are "
                f"{self.rows // self.n} prompts and {len(value)} {name}s"
            )
        return [one for one in value for _ in range(self.n)]

    def note_step(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        """A stopping criterion, which shows that the model has not dropped the caller's."""
        self.has_stepped = True
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)
