"""A GGUF file run by llama-cpp-python."""

import contextlib
import ctypes
import functools
import io
import os
import re
import weakref
from typing import Any, Self

import numpy as np

from logitsieve.adapters.llama_cpp import Tokenizer, llama_cpp
from logitsieve.generation.cache import Cache
from logitsieve.generation.model import Runner
from logitsieve.support.extras import require

_BATCH, _SMALLEST_CONTEXT = 512, 256
_PADDING = re.compile(r"\[PAD\d+\]")


class GgufModel(Runner):
    def __init__(self, path: str, device: str | None) -> None:
        known = ["cpu", *(["cuda"] if llama_cpp.llama_supports_gpu_offload() else [])]
        if device is not None and device not in known:
            raise ValueError(f"there is no device {device!r}: llama.cpp finds {', '.join(known)}")
        cpus = os.cpu_count() or 1
        try:
            with contextlib.redirect_stderr(io.StringIO()):
                self.llama = llama_cpp.Llama(
                    path,
                    n_ctx=_BATCH,  # Each text gets a context of its own, with these parameters.
                    n_gpu_layers=0 if device == "cpu" else -1,
                    n_threads=max(min(cpus, 4), cpus // 2),  # As llama.cpp guesses the cores.
                    swa_full=True,  # So that a sliding window can rewind.
                    verbose=False,
                )
        except (ValueError, RuntimeError) as error:
            raise ValueError(f"llama.cpp cannot load the model {path!r}") from error
        weakref.finalize(self.llama, _close, weakref.ref(self.llama))
        self.name, self.tokenizer, metadata = path, Tokenizer(self.llama), self.llama.metadata
        self._words = llama_cpp.llama_model_get_vocab(self.llama.model)
        self.vocabulary = len(self.tokenizer)
        self.start_token = self.llama.token_bos() if self.llama.token_bos() >= 0 else None
        is_end = functools.partial(llama_cpp.llama_vocab_is_eog, self._words)
        self.end_tokens = list(filter(is_end, range(self.vocabulary)))
        self.has_chat_template = bool(metadata.get("tokenizer.chat_template"))
        architecture = metadata.get("general.architecture")
        if (length := metadata.get(f"{architecture}.context_length")) is None:
            raise ValueError(f"{path!r} is not a language model: it has no context length")
        self.context_size = int(length)
        key = f"{architecture}.rope.scaling.original_context_length"
        self.short_context = int(metadata.get(key, length))
        """llama.cpp may encode positions in another way in a context that is larger than this."""

    @functools.cached_property
    def _template(self) -> Any:
        start, end = (
            self.tokenizer.decode([token] if token >= 0 else [])
            for token in (self.llama.token_bos(), self.llama.token_eos())
        )
        formatter = require("llama_cpp.llama_chat_format", "llama").Jinja2ChatFormatter
        template = self.llama.metadata["tokenizer.chat_template"]
        return formatter(template, bos_token=start, eos_token=end)

    def _apply_template(self, messages: list[dict[str, Any]]) -> str:
        return str(self._template(messages=messages).prompt)

    @functools.cached_property
    def token_names(self) -> list[str]:
        names = [
            llama_cpp.llama_vocab_get_text(self._words, token).decode(errors="replace")
            for token in range(self.vocabulary)
        ]
        while _PADDING.fullmatch(names[-1]):  # A converter names the logits that have no token.
            names.pop()
        return names

    @functools.cached_property
    def grammar_tokenizer(self) -> Any:
        make = require("llguidance.llamacpp", "llama").lltokenizer_from_vocab
        return make(self._words, eos_token=self.end_tokens)

    def new_cache(self) -> Cache:
        return _GgufCache(self)


def _close(llama: weakref.ref[Any]) -> None:
    """At exit, after the contexts. Left to `__del__`, it finds its module gone, and prints that."""
    if (alive := llama()) is not None:
        alive.close()


class _Context:
    """Room for some tokens. The library's own wrapper would live as long as the model."""

    def __init__(self, model: GgufModel, size: int) -> None:
        parameters = llama_cpp.llama_context_params.from_buffer_copy(model.llama.context_params)
        parameters.n_ctx = self.size = size
        self.pointer = llama_cpp.llama_init_from_model(model.llama.model, parameters)
        if not self.pointer:
            raise MemoryError(f"llama.cpp cannot make a context for {size:,} tokens")
        self.memory = llama_cpp.llama_get_memory(self.pointer)
        weakref.finalize(self, _free, self.pointer, model.llama)

    def state_bytes(self) -> int:
        return int(llama_cpp.llama_state_seq_get_size(self.pointer, 0))

    def take_state(self, other: "_Context") -> bool:
        state = (ctypes.c_uint8 * other.state_bytes())()
        size = llama_cpp.llama_state_seq_get_data(other.pointer, state, len(state), 0)
        return bool(size and llama_cpp.llama_state_seq_set_data(self.pointer, state, size, 0))


def _free(context: Any, _llama: Any) -> None:
    """It holds the model, which must outlive the context."""
    llama_cpp.llama_free(context)


class _GgufCache(Cache):
    """It grows with the text: a model's whole context can take many times its weights' memory."""

    def __init__(self, model: GgufModel) -> None:
        kinds = (llama_cpp.llama_model_is_recurrent, llama_cpp.llama_model_is_hybrid)
        super().__init__(can_rewind=not any(is_so(model.llama.model) for is_so in kinds))
        self._model = model
        self._context: _Context | None = None
        self._batch = llama_cpp._internals.LlamaBatch(n_tokens=_BATCH, embd=0, n_seq_max=1)

    def _rewind(self, kept: int, known: int) -> bool:
        assert self._context is not None
        return bool(llama_cpp.llama_memory_seq_rm(self._context.memory, 0, kept, -1))

    def _read(self, ids: list[int], kept: int, rows: int) -> Any:
        context, model = self._context, self._model
        if context is None or len(ids) > context.size:
            size = min(max(_SMALLEST_CONTEXT, 1 << len(ids).bit_length()), model.context_size)
            old, context = context, _Context(model, size)
            is_alike = old is not None and not old.size <= model.short_context < size
            kept = kept if old and kept and is_alike and context.take_state(old) else 0
            self._context = context
        if not kept:
            llama_cpp.llama_memory_clear(context.memory, True)
        logits, first_row = np.empty((rows, model.vocabulary), np.float32), len(ids) - rows
        for start in range(kept, len(ids), _BATCH):
            self._batch.set_batch(part := ids[start : start + _BATCH], start, logits_all=False)
            wanted = range(max(first_row - start, 0), len(part))
            for place in wanted:
                self._batch.batch.logits[place] = True
            if code := llama_cpp.llama_decode(context.pointer, self._batch.batch):
                raise RuntimeError(f"llama.cpp failed to run the model, with code {code}")
            for place in wanted:
                row = logits[start + place - first_row]
                found = llama_cpp.llama_get_logits_ith(context.pointer, place)
                ctypes.memmove(row.ctypes.data, found, row.nbytes)
        return logits

    def copy(self) -> Self:
        twin = type(self)(self._model)
        if self._context is not None and self.ids:
            twin._context = _Context(self._model, self._context.size)
            twin.ids = list(self.ids) if twin._context.take_state(self._context) else []
        return twin

    @property
    def nbytes(self) -> int:
        if self._context is None or not self.ids:
            return 0
        used = self._context.state_bytes()  # A recurrent state has one size for any text.
        return used * self._context.size // len(self.ids) if self.can_rewind else used
