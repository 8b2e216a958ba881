"""`model.generate` with a chain, for a caller who hands over the whole call."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from logitsieve.adapters.transformers import prompts
from logitsieve.adapters.transformers.options import Options, torch, transformers
from logitsieve.adapters.transformers.processor import ChainProcessor
from logitsieve.adapters.transformers.texts import Texts, history_of
from logitsieve.chain import Chain, Ids
from logitsieve.core.faults import RowError, row_error
from logitsieve.core.plan import plan_for
from logitsieve.core.tokenizer import TokenTexts
from logitsieve.sampler import Sampler
from logitsieve.sampling import Chains, sample
from logitsieve.stages.parameters import Count
from logitsieve.stages.rank import Greedy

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
    if (tokenizer := kwargs.get("tokenizer")) is not None:
        resolve = TokenTexts(tokenizer).resolve
        chains = list(map(resolve, _listed(chain)))
        chain = chains if isinstance(chain, list | tuple) else chains[0]
    checked = Sampler(chain, seed=seed)
    call = _Call(model, checked.chain, checked.seed, n, kwargs)
    arguments = call.options.to_pass()
    ahead = [*(arguments.get("logits_processor") or ()), *_listed(before)]
    if any(isinstance(one, ChainProcessor) for one in ahead):
        raise ValueError("logitsieve's generate takes the place of generate_kwargs: give only one")
    arguments["logits_processor"] = transformers.LogitsProcessorList([*ahead, call])
    arguments["stopping_criteria"] = transformers.StoppingCriteriaList(
        [call.confirm, *(arguments.get("stopping_criteria") or ())]
    )
    output = model.generate(
        **(prompts.repeated(model, arguments, call.n) if call.n > 1 else arguments)
    )
    if not call.has_written:
        raise _has_own_loop(model)
    return output


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _has_own_loop(model: Any) -> ValueError:
    return ValueError(
        f"logitsieve cannot run {type(model).__name__}.generate: it chooses tokens in its own way"
    )


def _are_stand_ins(scores: Any) -> bool:
    """A lookup asks what is allowed with scores of 1. A draw from those would leave it no draft."""
    return bool(scores.max() == 1 and ((scores == 1) | scores.isneginf()).all())


class _Step(NamedTuple):
    tokens: Ids
    logprobs: Any
    errors: dict[int, ValueError]
    """By row. One counts only if the row has not finished, and the step is not a rejected draft."""


class _Call:
    """The last logits processor of a call, which draws, and a stopping criterion that confirms."""

    def __init__(
        self,
        model: Any,
        chain: Chain | list[Chain],
        seed: int | list[int],
        n: int,
        kwargs: dict[str, Any],
    ) -> None:
        self._model, self._chain, self._seed = model, chain, seed
        plans = [plan_for(one) for one in _listed(chain)]
        self._reads_history = any(plan.reads_history for plan in plans)
        is_greedy = all(plan.chain and isinstance(plan.chain[-1], Greedy) for plan in plans)
        self.options = options = Options(model, kwargs, is_greedy)
        self.n = self._count(n)
        self._negative = self._negative_prompt(any(plan.needs_negative for plan in plans))
        self._ends = options.tokens("eos_token_id")
        self._pad = next(iter(options.tokens("pad_token_id") + self._ends), None)
        self._keeps_scores = options["output_scores"] and options["return_dict_in_generate"]
        self._looks_up = options.drafts == "prompt_lookup_num_tokens"
        self._texts: Texts | None = None
        self._steps: dict[int, _Step] = {}
        """Those that are not yet confirmed, by the place of their token."""
        self._finished = np.zeros(0, bool)
        self.has_written = False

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

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if self._looks_up and _are_stand_ins(scores):
            return scores
        texts = self._texts
        if not (texts and texts.follow(input_ids)):
            texts = self._texts = self._start(input_ids.numpy(force=True), scores)
        negative = self._negative and self._negative(input_ids[:, texts.prompt_length :])
        logprobs = self._logprobs(texts.sampler, scores, negative) if self._keeps_scores else None
        tokens, errors = texts.draw(scores, negative), dict[int, ValueError]()
        if (failed := texts.drawn < 0).any():
            rows = np.flatnonzero(failed & ~self._finished).tolist()
            errors = {row: self._error(texts.sampler, row, scores, negative) for row in rows}
            # Any token will do that can be told from padding.
            tokens = tokens.where(tokens >= 0, int(self._pad == 0))
        self._steps[input_ids.shape[1]] = _Step(tokens.numpy(force=True), logprobs, errors)
        return texts.leaving_only(tokens, scores)

    def _logprobs(self, sampler: Sampler, scores: Any, negative: Any) -> Any:
        try:
            return sampler.logprobs(scores, negative=negative)
        except RowError:  # It may not count, so score the other rows.
            twin, found = sampler.copy(), torch.full_like(scores, -np.inf)
            rows = (sampler.copy()(scores, negative=negative) >= 0).nonzero()[:, 0]
            if len(rows):
                twin.select(rows)
                against = None if negative is None else negative[rows]
                found[rows] = twin.logprobs(scores[rows], negative=against)
            return found

    def _start(self, ids: Ids, scores: Any) -> Texts:
        """Whisper starts again for each window of a long recording."""
        if self.has_written and len(self._finished) > 1:
            raise ValueError(
                f"{type(self._model).__name__} decodes this batch in several passes, in which "
                "logitsieve cannot tell the rows apart: give it one input at a time, with n=1"
            )
        chain, seed = (
            self._for_rows("chain", self._chain, ids),
            self._for_rows("seed", self._seed, ids),
        )
        lanes = np.arange(len(ids)) % (self.n if isinstance(seed, list) else len(ids))
        real = prompts.real_tokens(self._model, self.options, ids, self._reads_history)
        self._prompt, self._lanes = history_of(ids, real, scores), lanes
        self._finished = np.zeros(len(ids), bool)
        lane = lanes if len(ids) > 1 else None
        return Texts(
            Sampler(chain, seed=seed, lane=lane, prompt=self._prompt, on_invalid="flag"), ids
        )

    def _for_rows(self, name: str, value: Any, ids: Ids) -> Any:
        if not isinstance(value, list):
            return value
        if len(value) * self.n != len(ids):
            raise ValueError(
                f"{name} must be one for all prompts or one for each, but there are "
                f"{len(ids) // self.n} prompts and {len(value)} {name}s"
            )
        return [one for one in value for _ in range(self.n)]

    def _error(self, sampler: Sampler, row: int, scores: Any, negative: Any) -> ValueError:
        """Why a row has no token."""
        values: list[Any] = [sampler.chain, sampler.seed, sampler.generated, sampler.state]
        chain, seed, generated, state = (v[row] if isinstance(v, list) else v for v in values)
        try:
            sample(
                scores[row], chain, seed=seed, step=len(generated), lane=self._lanes[row],
                prompt=self._prompt[row], generated=generated, state=state,
                negative=None if negative is None else negative[row],
            )  # fmt: skip
        except RowError as error:
            return row_error(row, error.cause)
        return row_error(row, "no token is left")

    def confirm(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        """Once transformers has written the tokens, raise their errors and give their scores."""
        steps, self._steps, length = self._steps, {}, input_ids.shape[1]
        if not steps:
            raise _has_own_loop(self._model)
        for place in range(min(steps), length):
            step, written = steps[place], input_ids[:, place].numpy(force=True)
            self._finished |= written != step.tokens
            if self._pad is not None and (written[self._finished] != self._pad).any():
                raise _has_own_loop(self._model)
            for row, error in step.errors.items():
                if not self._finished[row]:
                    raise error
            if scores:
                kept = scores[place - length]
                kept.copy_(step.logprobs)
                if (padded := np.flatnonzero(self._finished)).size:
                    kept[padded], kept[padded, written[padded]] = -np.inf, 0.0  # Padding is sure.
            self._finished |= np.isin(written, self._ends)
        self.has_written = True
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)
