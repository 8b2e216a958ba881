"""The public way to generate text."""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

from logitsieve.core.results import Draw
from logitsieve.generation.loop import FinishReason, GenerationLoop
from logitsieve.generation.model import Model, Prompt, loaded_model
from logitsieve.generation.request import GenerationRequest, make_request
from logitsieve.plan import ChainLike
from logitsieve.support.pickling import public


@public
class Reply:
    """A text that is written as it is read. `generate` returns one.

    Iterating gives the text in pieces, each once. A piece is final: it is never taken back, and
    never holds part of a character. Reading `text`, `tokens`, `logprobs` or `finish_reason` first
    writes the rest of the reply.
    """

    def __init__(self, request: GenerationRequest) -> None:
        self._seed, self._has_logprobs = request.seed, request.top is not None
        self._loop: GenerationLoop | None = GenerationLoop(request)
        self._unread = deque[str]()
        self._failure: BaseException | None = None
        self._text, self._tokens, self._draws = "", list[int](), list[Draw]()
        self._finish_reason: FinishReason = "length"

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        while not self._unread:
            if not self._advance():
                raise StopIteration
        return self._unread.popleft()

    def __repr__(self) -> str:
        state = "failed" if self._failure else "unfinished" if self._loop else self._finish_reason
        return f"<Reply {self._text!r}, seed {self._seed}, {state}>"

    def _advance(self) -> bool:
        """Take a step, if there is one left."""
        if self._failure:
            raise ValueError(f"this reply was cut short by {self._failure!r}") from self._failure
        if (loop := self._loop) is None:
            return False
        if loop.finish_reason:
            self._tokens, self._finish_reason = loop.tokens, loop.finish_reason
            self._draws = [draw for draw in loop.sampler.draws[: loop.count] if draw]
            self._loop = None  # Its caches can be large.
            return False
        try:
            if piece := loop.step():
                self._unread.append(piece)
                self._text = loop.text
        except BaseException as error:
            self._failure, self._loop = error, None
            raise
        return True

    def _finished(self) -> Self:
        while self._advance():
            pass
        return self

    @property
    def seed(self) -> int:
        """The seed in use, even if none was given."""
        return self._seed

    @property
    def text(self) -> str:
        """The whole text, without any stop string."""
        return self._finished()._text

    @property
    def tokens(self) -> list[int]:
        """The ids of the text, with no end token. The last can run on into a stop string."""
        return list(self._finished()._tokens)

    @property
    def logprobs(self) -> list[Draw] | None:
        """With `top`, a `Draw` for each token, in plain numbers and NumPy arrays. Else None."""
        return list(self._finished()._draws) if self._has_logprobs else None

    @property
    def finish_reason(self) -> FinishReason:
        """It is "length" if `max_tokens` or the model's context ran out, and otherwise "stop"."""
        return self._finished()._finish_reason


def generate(
    model: Model,
    prompt: Prompt,
    chain: ChainLike,
    seed: int | None = None,
    max_tokens: int | None = 200,
    *,
    stop: str | Iterable[str] = (),
    avoid: str | Iterable[str] = (),
    schema: Mapping[str, Any] | None = None,
    draft: Model | Literal["lookup"] | None = None,
    negative_prompt: Prompt | None = None,
    lane: int = 0,
    top: int | None = None,
) -> Reply:
    """Have a model write text with a chain. The model runs only as the reply is read.

    Args:
        model: What `load_model` returned.
        prompt: A string, which is continued as it is, or a list of `{"role": ..., "content": ...}`
            messages for the model's chat template.
        chain: A stage, a chain or its text. It may name text, as in `Ban(["word"])`.
        seed: An integer in `[0, 2**64)`. None takes a random one, which the reply reports.
        max_tokens: The most tokens to write. With None, only the model's context limits them.
        stop: Strings that end the text, and are left out of it.
        avoid: Phrases that the text never holds, in any letter case. A phrase matches whole words,
            but a `*` at its start or end lets that side fall inside a word.
        schema: A JSON schema that the text must follow. It masks tokens before the chain runs.
        draft: A loaded model with the same tokenizer, or "lookup" to guess from repeats in the
            text. It changes the speed, and the text only through the model's own rounding.
        negative_prompt: What `Guidance` steers away from, in either of the forms of `prompt`.
        lane: Which of the seed's independent random streams to use, for several replies.
        top: With a number, the reply's `logprobs` has that many alternatives for each token.

    Returns:
        The reply. Iterate over it for the text as it comes, or read its `text`.
    """
    request = make_request(
        loaded_model(model, "model"), prompt, chain, seed=seed, max_tokens=max_tokens, stop=stop,
        avoid=avoid, schema=schema, draft=draft, negative_prompt=negative_prompt, lane=lane,
        top=top,
    )  # fmt: skip
    return Reply(request)
