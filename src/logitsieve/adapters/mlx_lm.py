"""mlx-lm's `generate` and `stream_generate`, drawing with a chain and a seed.

```python
text = generate(model, tokenizer, "Once upon a time", "MinP(0.1)", seed=7)
```
"""

import contextlib
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np

from logitsieve.adapters._tracker import TokenTracker
from logitsieve.chain import Chain
from logitsieve.core.errors import RowError
from logitsieve.core.tokenizer import TokenTexts
from logitsieve.plan import ChainLike, plan_for
from logitsieve.sampler import Sampler
from logitsieve.support.extras import require
from logitsieve.support.terminal import inert

mx, mlx_lm = require("mlx.core", "mlx"), require("mlx_lm", "mlx")

__all__ = ["generate", "stream_generate"]


def generate(
    model: Any,
    tokenizer: Any,
    prompt: Any,
    chain: ChainLike,
    *,
    verbose: bool = False,
    **kwargs: Any,
) -> str:
    """Return the whole text that `stream_generate` writes.

    Args:
        model: A model from `mlx_lm.load`.
        tokenizer: Its tokenizer.
        prompt: A text, or its token ids.
        chain: A stage, a chain or its text.
        verbose: Whether to print the text as it is written, and then the speed.
        **kwargs: The other arguments of `stream_generate`, such as `seed` and `max_tokens`.
    """
    pieces = []
    for response in stream_generate(model, tokenizer, prompt, chain, **kwargs):
        pieces.append(response.text)
        if verbose:
            print(inert(response.text), end="", flush=True)
    if verbose:
        print(f"\n{response.generation_tokens} tokens, {response.generation_tps:.1f} a second")
    return "".join(pieces)


def stream_generate(
    model: Any,
    tokenizer: Any,
    prompt: Any,
    chain: ChainLike,
    *,
    seed: int | None = None,
    lane: int | None = None,
    history: Sequence[int] | None = None,
    **kwargs: Any,
) -> Iterator[Any]:
    """Yield mlx-lm's `GenerationResponse` for each token that the chain draws.

    Any `logits_processors` run ahead of the chain, and each response's `logprobs` are those before
    the chain, as with mlx-lm's own sampler. A `draft_model` does not change the text.

    Args:
        model: A model from `mlx_lm.load`.
        tokenizer: Its tokenizer.
        prompt: A text, or its token ids.
        chain: A stage, a chain or its text. It may name text, but cannot have `Guidance`.
        seed: An integer in `[0, 2**64)`. None takes a random seed.
        lane: Which of the seed's independent random streams to use.
        history: The token ids that `prompt_cache` holds already. A chain that reads the history,
            such as one with a penalty, needs them.
        **kwargs: The other arguments of `mlx_lm.stream_generate`, apart from `sampler`.
    """
    if isinstance(prompt, str):  # As mlx-lm does, since a chat template writes its own start token.
        has_start = tokenizer.bos_token is not None and prompt.startswith(tokenizer.bos_token)
        prompt = tokenizer.encode(prompt, add_special_tokens=not has_start)
    ids = mx.array(prompt).tolist()
    # mlx-lm's wrapper has no length.
    chain = TokenTexts(getattr(tokenizer, "_tokenizer", tokenizer)).resolve(chain)
    _check(chain, ids, history, kwargs)
    before = [] if history is None else mx.array(history).tolist()
    step = _Step(Sampler(chain, seed=seed, lane=lane, prompt=before + ids))
    kwargs["logits_processors"] = [*(kwargs.get("logits_processors") or ()), step]
    kwargs["sampler"] = lambda _: mx.array([step.token], mx.uint32)
    return step.checked(mlx_lm.stream_generate(model, tokenizer, ids, **kwargs))


def _check(chain: Chain, ids: list[int], history: Any, kwargs: dict[str, Any]) -> None:
    plan = plan_for(chain)
    if kwargs.get("sampler") is not None:
        raise ValueError("logitsieve's chain alone decides, so it cannot take a sampler")
    if plan.needs_negative:
        raise ValueError("Guidance needs a second set of logits, which mlx-lm does not give")
    if not ids:
        raise ValueError("logitsieve needs the prompt's tokens, even beside input_embeddings")
    is_cached = not all(layer.empty() for layer in kwargs.get("prompt_cache") or ())
    if is_cached and plan.reads_history and history is None:
        raise ValueError("the chain reads the history, so give the prompt_cache's ids as history=")
    for name in ("num_draft_tokens", "max_tokens"):  # mlx-lm would lose its position in the text.
        if kwargs.get("draft_model") is not None and kwargs.get(name, 1) < 1:
            raise ValueError(f"with a draft_model, {name} must be at least 1")


class _Step:
    """A logits processor that draws, since mlx-lm's sampler sees only shifted, rounded logits."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self.token = sampler, 0
        self._tracker: TokenTracker | None = None
        self._errors: dict[int, RowError] = {}
        """By step. mlx-lm runs ahead of the text, so a step that fails may never be reached."""

    def __call__(self, tokens: Any, logits: Any) -> Any:
        tracker = self._tracker = self._tracker or TokenTracker(
            self._sampler, np.array(tokens)[None]
        )
        # The model draws again for every step that a draft has, so a length says all that we need.
        tracker.rewind_to(tokens.size)
        step = tracker.sampler.step
        self._errors.pop(step, None)
        try:
            self.token = int(tracker.draw(logits)[0])
        except RowError as error:
            self._errors[step], self.token = error, 0
            tracker.follow(tokens.size + 1, [0])
        return logits

    def checked(self, responses: Generator[Any, None, None]) -> Iterator[Any]:
        with contextlib.closing(responses):  # Until then, mlx-lm holds a stream and wired memory.
            for step, response in enumerate(responses):
                if step in self._errors:
                    raise self._errors[step]
                yield response
