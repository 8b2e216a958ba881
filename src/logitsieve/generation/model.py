"""What the decoding loop needs of a model, whichever engine runs it."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from logitsieve.core.tokenizer import TokenTexts
from logitsieve.generation.chat_options import template_variables, usable_tools
from logitsieve.generation.chat_template import ChatTemplate, Variables
from logitsieve.generation.kv_cache import KVCache
from logitsieve.generation.messages import ChatOptions, Message, ToolUse, read_messages
from logitsieve.support.pickling import public
from logitsieve.support.sequences import shared_length

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Messages

_COUNTED_AT_ONCE = 2**15
_TOKENS_PER_CUT = 16
"""More than cutting a text in two can add to its tokens."""


class TooLongError(ValueError):
    """A prompt that leaves no room in the model's context."""


class LoadOptions(NamedTuple):
    """The arguments of `load_model`, which describes them."""

    device: str | None = None
    dtype: Any = None
    context_size: int | None = None
    gpu_layers: int | None = None
    threads: int | None = None


class ReplyStart(NamedTuple):
    """What must be known of a chat to split its reply."""

    prefix: str
    """The prompt's text after the last whole message, which may open the reasoning."""
    is_continued: bool = False
    tool_use: ToolUse = ToolUse()


@public
class Model:
    """A language model, as `load_model` returns it.

    Attributes:
        tokenizer: The model's tokenizer, in a form that `resolve_text` and `explain` take.
        context_size: How many tokens a prompt and its reply can have together.
    """

    tokenizer: Any
    context_size: int


class LoadedModel(Model, ABC):
    """The part of a model that is not public."""

    name: str
    path: str | None = None
    """That of its GGUF file, which the name need not be."""
    vocabulary: int
    """The length of a row of logits, which can differ from the tokenizer's."""
    start_token: int | None
    end_tokens: list[int]
    special_tokens: dict[int, str]
    """The spelling of each token that a reply's text leaves out."""
    added_tokens: dict[int, str]
    """The other spellings that the tokenizer always keeps whole, such as Qwen's `<think>`."""
    unknown_token: int | None = None
    template_source: str
    """It is empty if the model has no chat template."""
    response_template: Any = None
    stored_settings: Mapping[str, Any] = {}
    """The sampling settings that its authors state, under their engine's names."""
    settings_file = ""
    """Where those are, in words."""
    is_on_gpu: bool
    adds_start_to_chats = False
    """A chat gets the tokenizer's start token even if the template writes none."""

    @abstractmethod
    def new_cache(self) -> KVCache: ...

    @abstractmethod
    def _apply_template(self, messages: list[Message], variables: Variables) -> str: ...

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

    @property
    def prefill_chunk_size(self) -> int:
        """It is fixed, since a size that followed the clock would vary the logits' rounding."""
        return 512 if self.is_on_gpu else 128

    @property
    def has_chat_template(self) -> bool:
        return bool(self.template_source)

    @functools.cached_property
    def chat_template(self) -> ChatTemplate:
        if not self.has_chat_template:
            raise ValueError("this model has no chat template, so it can only continue plain text")
        tokens = self.special_tokens, self.added_tokens, self.unknown_token, self.response_template
        return ChatTemplate(self._apply_template, self.template_source, self.texts, *tokens)

    def end_tokens_for(self, is_chat: bool) -> list[int]:
        """A chat also ends where its template ends a turn, which a model's files may not list."""
        more = self.chat_template.end_tokens if is_chat and self.has_chat_template else ()
        return [*dict.fromkeys([*self.end_tokens, *more])]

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
        if not isinstance(prompt, str):
            return self.encode_chat(prompt, ChatOptions(), name)[0]
        self._check_text(prompt, name)
        ids = list(self.tokenizer.encode(prompt))
        if self._start and ids[: 2 * len(self._start)] == 2 * self._start:
            del ids[: len(self._start)]  # The prompt has its own.
        return self.fitted(ids, name)

    def encode_chat(
        self, given: Messages, options: ChatOptions, name: str = "prompt"
    ) -> tuple[list[int], ReplyStart]:
        if len(messages := read_messages(given, name)) >= self.context_size:
            raise self._too_long(name, f"{len(messages):,} messages")
        template = self.chat_template
        use = usable_tools(template, options)
        chat = template.chat(messages, template_variables(template, options, use))
        self._check_text(text := template.text(chat), name)
        start = ReplyStart(template.reply_prefix(chat), chat.continued is not None, use)
        ids = template.encode(chat, text)
        if self.adds_start_to_chats and ids[: len(self._start)] != self._start:
            ids = self._start + ids
        return self.fitted(ids, name), start

    @functools.cached_property
    def _start(self) -> list[int]:
        """The tokens that the tokenizer puts before a text."""
        added = list(self.tokenizer.encode(""))
        return added[: shared_length(added, self.tokenizer.encode("a"))]

    def _check_text(self, text: str, name: str) -> None:
        """Tokenising takes over 100 bytes for a character, so a long text is counted in parts."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ValueError(f"the {name} is not valid text: it holds a lone surrogate") from None
        if len(text) <= max(_COUNTED_AT_ONCE, self.context_size):
            return
        count = 0
        for start in range(0, len(text), _COUNTED_AT_ONCE):
            count += len(self.texts.encode(text[start : start + _COUNTED_AT_ONCE]))
            if (count := count - _TOKENS_PER_CUT) >= self.context_size:
                raise self._too_long(name, f"over {count:,} tokens")

    def _too_long(self, name: str, size: str) -> TooLongError:
        return TooLongError(
            f"the {name} is too long: it has {size}, and this model's context "
            f"holds {self.context_size:,}, the answer included"
        )

    def fitted(self, ids: Sequence[int], name: str = "prompt") -> list[int]:
        if len(ids) >= self.context_size:
            raise self._too_long(name, f"{len(ids):,} tokens")
        if beyond := [token for token in ids if not 0 <= token < self.vocabulary]:
            raise ValueError(f"the {name} holds the token {beyond[0]}, which this model lacks")
        if ids:
            return list(ids)
        if self.start_token is None:
            raise ValueError(f"the {name} is empty, and this model has no start token")
        return [self.start_token]


def loaded_model(model: Any, name: str) -> LoadedModel:
    if not isinstance(model, LoadedModel):
        raise TypeError(f"{name} must be what load_model returns, not {type(model).__name__}")
    return model
