"""What the decoding loop needs of a model, whichever engine runs it."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from logitsieve.core.tokenizer import TokenTexts
from logitsieve.generation.cache import Cache
from logitsieve.stages.parameters import brief

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Messages


class TooLongError(ValueError):
    """A prompt that leaves no room in the model's context."""


class Model:
    """A language model, as `load_model` returns it.

    Attributes:
        tokenizer: The model's tokenizer, in a form that `resolve_text` and `explain` take.
        context_size: How many tokens a prompt and its reply can have together.
    """

    tokenizer: Any
    context_size: int


class Runner(Model, ABC):
    """The part of a model that is not public."""

    name: str
    vocabulary: int
    """The length of a row of logits, which can differ from the tokenizer's."""
    start_token: int | None
    end_tokens: list[int]
    has_chat_template: bool

    @abstractmethod
    def new_cache(self) -> Cache: ...

    @abstractmethod
    def _apply_template(self, messages: list[dict[str, Any]]) -> str: ...

    @functools.cached_property
    @abstractmethod
    def token_names(self) -> list[str]:
        """Each token as the tokenizer's own files spell it, which is the same in every engine."""

    @functools.cached_property
    @abstractmethod
    def grammar_tokenizer(self) -> Any:
        """The tokenizer in llguidance's form, which takes about a second to make."""

    @functools.cached_property
    def texts(self) -> TokenTexts:
        return TokenTexts(self.tokenizer)

    def __repr__(self) -> str:
        return f"<Model {self.name!r}>"

    def blank_row(self) -> Any:
        """A row of the type and on the device that the logits will be."""
        return np.zeros(self.vocabulary, np.float32)

    def next_batch(self, rows: list[list[int]], caches: Any = None) -> tuple[Any, Any]:
        """The logits after each row, and the cache to pass along with the ids that follow."""
        caches = caches or [self.new_cache() for _ in rows]
        logits = [one.logits(one.ids + row)[0] for one, row in zip(caches, rows, strict=True)]
        return np.stack(logits), caches

    def as_prompt(self, text: str, chat_template: bool, system: str | None = None) -> Prompt:
        """What the commands make of a user's text."""
        if not (chat_template and self.has_chat_template):
            if system is not None:
                lack = "this model has none" if chat_template else "it is turned off"
                raise ValueError(f"a system prompt needs a chat template, and {lack}")
            return text
        first = [] if system is None else [{"role": "system", "content": system}]
        return [*first, {"role": "user", "content": text}]

    def encode(self, prompt: Prompt, name: str = "prompt") -> list[int]:
        text = prompt if isinstance(prompt, str) else self._as_text(_read_messages(prompt, name))
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ValueError(f"the {name} is not valid text: it holds a lone surrogate") from None
        # A template writes its own start token.
        return self.fitted(self.tokenizer.encode(text, add_special_tokens=text is prompt), name)

    def fitted(self, ids: Sequence[int], name: str = "prompt") -> list[int]:
        if len(ids) >= self.context_size:
            raise TooLongError(
                f"the {name} is too long: it has {len(ids):,} tokens, and this model's context "
                f"holds {self.context_size:,}, the answer included"
            )
        if beyond := [token for token in ids if not 0 <= token < self.vocabulary]:
            raise ValueError(f"the {name} holds the token {beyond[0]}, which this model lacks")
        if ids:
            return list(ids)
        if self.start_token is None:
            raise ValueError(f"the {name} is empty, and this model has no start token")
        return [self.start_token]

    def _as_text(self, messages: list[dict[str, Any]]) -> str:
        if not self.has_chat_template:
            raise ValueError("this model has no chat template, so it can only continue plain text")
        text = self._rendered(messages)
        # Many templates pass over a role that they do not know.
        lost = (one["role"] for one in messages if one["content"].strip() not in text)
        for role in dict.fromkeys(role for role in lost if role not in ("user", "assistant")):
            rest = [one for one in messages if one["role"] != role]
            if not rest or self._rendered(rest) == text:
                raise ValueError(f"this model's chat template leaves out {brief(role)} messages")
        return text

    def _rendered(self, messages: list[dict[str, Any]]) -> str:
        try:
            return self._apply_template(messages)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise ValueError(f"this model's chat template refuses the messages: {error}") from error


def runner_of(model: Any, name: str) -> Runner:
    if not isinstance(model, Runner):
        raise TypeError(f"{name} must be what load_model returns, not {type(model).__name__}")
    return model


def _read_messages(messages: Any, name: str) -> list[dict[str, Any]]:
    if not isinstance(messages, list | tuple):
        raise TypeError(f"the {name} must be a string or a list of messages, not {brief(messages)}")
    if not messages:
        raise ValueError(f"the {name} has no messages")
    for index, message in enumerate(messages):
        fields = message if isinstance(message, Mapping) else {}
        if not all(isinstance(fields.get(key), str) for key in ("role", "content")):
            raise TypeError(
                f'message {index} of the {name} must be a dict whose "role" and "content" are '
                f"strings, not {brief(message)}"
            )
    return list(map(dict, messages))
