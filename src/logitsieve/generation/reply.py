"""The public way to generate text."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self

from logitsieve.chain import Chain
from logitsieve.core.results import Draw
from logitsieve.generation.chains import ThinkingOptions
from logitsieve.generation.loop import FinishReason, GenerationLoop
from logitsieve.generation.messages import ChatOptions
from logitsieve.generation.model import Model, Prompt, loaded_model
from logitsieve.generation.request import GenerationRequest, make_request
from logitsieve.generation.response_splitter import ToolCall
from logitsieve.plan import ChainLike
from logitsieve.support.pickling import public


@public
class Reply:
    """A text that is written as it is read. `generate` returns one.

    Iterating gives the answer in pieces, each once, and `parts` gives the reasoning too. A piece is
    final: it is never taken back, and never holds part of a character. Reading any attribute but
    `seed` and `chain` first writes the rest of the reply.
    """

    def __init__(self, request: GenerationRequest) -> None:
        self._seed, self._has_logprobs = request.seed, request.top is not None
        self._loop: GenerationLoop | None = GenerationLoop(request)
        self._chain, self._unread = request.chain, deque[tuple[str, str]]()
        self._reasoning, self._tool_calls = "", list[ToolCall]()
        self._failure: BaseException | None = None
        self._text, self._tokens, self._draws = "", list[int](), list[Draw]()
        self._finish_reason: FinishReason = "length"

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        return next(piece for part, piece in self.parts() if part == "text")

    def parts(self) -> Iterator[tuple[str, str]]:
        """Stream the reasoning as well as the answer.

        Yields:
            Pairs of "reasoning" or "text" and a piece of it, in the order that they are written.
        """
        while self._unread or self._advance():
            if self._unread:
                yield self._unread.popleft()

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
            self._tool_calls = loop.tool_calls
            self._loop = None  # Its caches can be large.
            return False
        try:
            piece = loop.step()
            new = ("reasoning", loop.reasoning[len(self._reasoning) :]), ("text", piece)
            self._unread += [part for part in new if part[1]]
            self._text, self._reasoning = loop.text, loop.reasoning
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
    def chain(self) -> Chain:
        """The chain that runs, with ids for any text and with any `Between` for the reasoning."""
        return self._chain

    @property
    def text(self) -> str:
        """The whole answer, without the reasoning, the tool calls or any stop string."""
        return self._finished()._text

    @property
    def reasoning(self) -> str:
        """What the model wrote while it was thinking. It is empty if the model did not think."""
        return self._finished()._reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The calls in OpenAI's form, but with each one's `arguments` as a dict."""
        return copy.deepcopy(self._finished()._tool_calls)

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the assistant's message, to append to the conversation."""
        more = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.text} | {k: v for k, v in more.items() if v}

    @property
    def tokens(self) -> list[int]:
        """The ids of the whole reply, reasoning included, up to an end token or a stop string."""
        return list(self._finished()._tokens)

    @property
    def logprobs(self) -> list[Draw] | None:
        """With `top`, a `Draw` for each token, in plain numbers and NumPy arrays. Else None."""
        return list(self._finished()._draws) if self._has_logprobs else None

    @property
    def finish_reason(self) -> FinishReason:
        """It is "length" if `max_tokens` or the context ran out, or else "tool_calls" or "stop"."""
        return self._finished()._finish_reason


def generate(
    model: Model,
    prompt: Prompt,
    chain: ChainLike | None = None,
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
    thinking: bool | str | None = None,
    thinking_chain: ChainLike | None = None,
    thinking_budget: int | None = None,
    tools: Sequence[Mapping[str, Any]] | None = None,
    tool_choice: str | Mapping[str, Any] | None = None,
    parallel_tool_calls: bool = True,
    template_options: Mapping[str, Any] | None = None,
) -> Reply:
    """Have a model write text with a chain. The model runs only as the reply is read.

    Args:
        model: What `load_model` returned.
        prompt: A string, which is continued as it is, or a list of `{"role": ..., "content": ...}`
            messages for the model's chat template. A last message of the assistant's is
            continued.
        chain: A stage, a chain or its text. It may name text, as in `Ban(["word"])`. None takes
            the settings that the model's authors stored with it, or else
            `MinP(0.1) | Temperature(0.8)`.
        seed: An integer in `[0, 2**64)`. None takes a random one, which the reply reports.
        max_tokens: The most tokens to write, reasoning included. With None, only the model's
            context limits them.
        stop: Strings that end the answer, and are left out of it.
        avoid: Phrases that the answer never holds, in any letter case. A phrase matches whole
            words, but a `*` at its start or end lets that side fall inside a word.
        schema: A JSON schema that the answer must follow. It masks tokens before the chain runs.
        draft: A loaded model with the same tokenizer, or "lookup" to guess from repeats in the
            text. It changes the speed, and the text only through the model's own rounding.
        negative_prompt: What `Guidance` steers away from, in either of the forms of `prompt`.
        lane: Which of the seed's independent random streams to use, for several replies.
        top: With a number, the reply's `logprobs` has that many alternatives for each token.
        thinking: True, False or an effort such as "low", for the chat template. None leaves the
            template's default.
        thinking_chain: A chain for the reasoning, so that `chain` runs only outside it.
        thinking_budget: The most tokens of reasoning, after which the model is made to answer.
        tools: The functions that the model may call, in OpenAI's form. They are never run.
        tool_choice: "auto", which is the default, "none", "required", or one function, as in
            `{"type": "function", "function": {"name": ...}}`. The last two hold a call to its
            schema.
        parallel_tool_calls: If false, the reply ends with its first tool call.
        template_options: More variables for the chat template.

    Returns:
        The reply. Iterate over it for the text as it comes, or read its `text`.
    """
    request = make_request(
        loaded_model(model, "model"), prompt, chain, seed=seed, max_tokens=max_tokens, stop=stop,
        avoid=avoid, schema=schema, draft=draft, negative_prompt=negative_prompt, lane=lane,
        top=top, thinking=ThinkingOptions(thinking_chain, thinking_budget),
        chat=ChatOptions(thinking, tools, tool_choice, parallel_tool_calls, template_options),
    )  # fmt: skip
    return Reply(request)
