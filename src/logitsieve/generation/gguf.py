"""A GGUF file run by llama-cpp-python."""

import contextlib
import ctypes
import functools
import io
import logging
import os
import re
import sys
import weakref
from pathlib import Path
from typing import Any, Self

import numpy as np

from logitsieve.adapters.llama_cpp import Tokenizer, llama_cpp
from logitsieve.generation.chat_template import Variables
from logitsieve.generation.kv_cache import KVCache
from logitsieve.generation.messages import Message
from logitsieve.generation.model import LoadedModel, LoadOptions
from logitsieve.settings.loading import path_reader
from logitsieve.support.extras import require

_BATCH, _SMALLEST_CONTEXT = 512, 256
_EVERY_SEQUENCE = -1
"""The state of one sequence would leave out the tokens beyond a sliding window."""
_SPECIAL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
_PADDING = re.compile(r"\[PAD\d+\]")


class GgufModel(LoadedModel):
    adds_start_to_chats = True  # As llama-server does.

    settings_file = "GGUF metadata"

    def __init__(self, name: str, path: str, options: LoadOptions) -> None:
        layers = _gpu_layers(options)
        self.is_on_gpu, cpus = layers != 0, os.cpu_count() or 1
        try:
            with contextlib.redirect_stderr(io.StringIO()):
                self.llama = llama_cpp.Llama(
                    path,
                    n_ctx=_BATCH,  # Each text gets a context of its own, with these parameters.
                    n_gpu_layers=layers,
                    # As llama.cpp guesses the cores.
                    n_threads=options.threads or max(min(cpus, 4), cpus // 2),
                    n_threads_batch=options.threads,
                    swa_full=True,  # So that a sliding window can rewind.
                    verbose=False,
                )
        except (ValueError, RuntimeError) as error:
            raise ValueError(f"llama.cpp cannot load the model {path!r}") from error
        # It takes llama.cpp's remarks on each new context for errors. Real ones raise here.
        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
        logging.getLogger("transformers").addFilter(_is_not_about_torch)
        weakref.finalize(self.llama, _close, weakref.ref(self.llama))
        self.name, self.tokenizer, metadata = name, Tokenizer(self.llama), self.llama.metadata
        self.path, self.stored_settings = path, path_reader(Path(path))(None).entries
        self._words = llama_cpp.llama_model_get_vocab(self.llama.model)
        self.vocabulary = len(self.tokenizer)
        self.start_token = self.llama.token_bos() if self.llama.token_bos() >= 0 else None
        is_end = functools.partial(llama_cpp.llama_vocab_is_eog, self._words)
        self.end_tokens = list(filter(is_end, range(self.vocabulary)))
        self.template_source = metadata.get("tokenizer.chat_template", "")
        self._read_tokens()
        self._read_limits(metadata)

    def _read_tokens(self) -> None:
        self.special_tokens, self.added_tokens = {}, {}
        for token in range(self.vocabulary):
            attributes = llama_cpp.llama_vocab_get_attr(self._words, token)
            if attributes & _SPECIAL:
                self.special_tokens[token] = self.tokenizer.decode([token])
            elif attributes & llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED:
                self.added_tokens[token] = self.tokenizer.decode([token])
            if attributes & llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN:
                self.unknown_token = token

    def _read_limits(self, metadata: dict[str, str]) -> None:
        prefix = f"{metadata.get('general.architecture')}."
        facts = {key.removeprefix(prefix): value for key, value in metadata.items()}
        if "context_length" not in facts:
            raise ValueError(f"{self.name!r} is not a language model: it has no context length")
        kinds = (llama_cpp.llama_model_has_encoder, llama_cpp.llama_model_is_diffusion)
        if facts.get("attention.causal") == "false" or any(
            is_so(self.llama.model) for is_so in kinds
        ):
            raise ValueError(f"{self.name!r} is not a causal language model")
        self.context_size, self.rope_switch = int(facts["context_length"]), sys.maxsize
        original = int(facts.get("rope.scaling.original_context_length", self.context_size))
        if facts.get("rope.scaling.type") == "yarn":
            stretched = int(original * float(facts.get("rope.scaling.factor", 1)))
            self.context_size = max(self.context_size, stretched)
        elif original < self.context_size:
            # llama.cpp takes LongRoPE's long factors by the size of a context, which it rounds up.
            self.rope_switch = original - original % _SMALLEST_CONTEXT

    @functools.cached_property
    def _templates(self) -> list[Any]:
        """Without and with the generation prompt."""
        start, end = (
            self.tokenizer.decode([token] if token >= 0 else [])
            for token in (self.llama.token_bos(), self.llama.token_eos())
        )
        formatter = require("llama_cpp.llama_chat_format", "llama").Jinja2ChatFormatter
        return [formatter(self.template_source, end, start, adds) for adds in (False, True)]

    def _apply_template(self, messages: list[Message], variables: Variables) -> str:
        template = self._templates[(given := dict(variables)).pop("add_generation_prompt")]
        return str(template(messages=messages, **given).prompt)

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

    def new_cache(self) -> KVCache:
        return _GgufKVCache(self)


def _is_not_about_torch(record: logging.LogRecord) -> bool:
    """transformers only splits this model's replies, but warns as it is imported without torch."""
    return "PyTorch was not found" not in record.getMessage()


def _gpu_layers(options: LoadOptions) -> int:
    known = ["cpu", *(["cuda"] if llama_cpp.llama_supports_gpu_offload() else [])]
    if (device := options.device or known[-1]) not in known:
        raise ValueError(f"there is no device {device!r}: llama.cpp finds {', '.join(known)}")
    if device == "cpu" and options.gpu_layers:
        cause = "the device is cpu" if options.device else "llama.cpp finds no GPU"
        raise ValueError(f"gpu_layers is {options.gpu_layers}, but {cause}")
    return 0 if device == "cpu" else -1 if options.gpu_layers is None else options.gpu_layers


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
        return int(llama_cpp.llama_state_seq_get_size(self.pointer, _EVERY_SEQUENCE))

    def save(self, sequence: int, flags: int = 0) -> Any:
        size = llama_cpp.llama_state_seq_get_size_ext(self.pointer, sequence, flags)
        state = (ctypes.c_uint8 * size)()
        llama_cpp.llama_state_seq_get_data_ext(self.pointer, state, size, sequence, flags)
        return state

    def load(self, state: Any, sequence: int, flags: int = 0) -> bool:
        load = llama_cpp.llama_state_seq_set_data_ext
        return bool(load(self.pointer, state, len(state), sequence, flags))

    def take_state(self, other: "_Context") -> bool:
        return self.load(other.save(_EVERY_SEQUENCE), _EVERY_SEQUENCE)


def _free(context: Any, _llama: Any) -> None:
    """It holds the model, which must outlive the context."""
    llama_cpp.llama_free(context)


class _GgufKVCache(KVCache):
    """It grows with the text: a model's whole context can take many times its weights' memory."""

    def __init__(self, model: GgufModel) -> None:
        kinds = (llama_cpp.llama_model_is_recurrent, llama_cpp.llama_model_is_hybrid)
        can_rewind = not any(is_so(model.llama.model) for is_so in kinds)
        super().__init__(can_rewind, rope_switch=model.rope_switch)
        self._model = model
        self._context: _Context | None = None
        self._batch = llama_cpp._internals.LlamaBatch(n_tokens=_BATCH, embd=0, n_seq_max=1)

    def _can_crop(self, length: int) -> bool:
        if not self.can_rewind or self._context is None:
            return False
        window = llama_cpp.llama_model_n_swa(self._model.llama.model)
        first = llama_cpp.llama_memory_seq_pos_min(self._context.memory, 0)
        return bool(first <= max(0, length - window))

    def _checkpoint(self) -> Any:
        assert self._context is not None
        return self._context.save(0, llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY)

    def _rewind(self, length: int, checkpoint: Any) -> bool:
        assert self._context is not None
        flags = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
        if checkpoint is not None and not self._context.load(checkpoint, 0, flags):
            return False
        return bool(llama_cpp.llama_memory_seq_rm(self._context.memory, 0, length, -1))

    def _reserve(self, length: int, kept: int) -> int:
        old, switch = self._context, self._model.rope_switch
        if old and length <= old.size and self._has_same_rope(length, old.size):
            return kept
        size = min(max(_SMALLEST_CONTEXT, 1 << length.bit_length()), self._model.context_size)
        self._context = _Context(self._model, min(size, switch) if length <= switch else size)
        return kept if old and kept and self._context.take_state(old) else 0

    def _forward(self, ids: list[int], kept: int, rows: int) -> Any:
        context, model = self._context, self._model
        assert context is not None
        if not kept:
            llama_cpp.llama_memory_clear(context.memory, True)
        logits, first_row = np.empty((rows, model.vocabulary), np.float32), len(ids) - rows
        for start in range(kept, len(ids), _BATCH):
            self._batch.set_batch(part := ids[start : start + _BATCH], start, logits_all=False)
            wanted = range(max(first_row - start, 0), len(part))
            for index in wanted:
                self._batch.batch.logits[index] = True
            if code := llama_cpp.llama_decode(context.pointer, self._batch.batch):
                raise RuntimeError(f"llama.cpp failed to run the model, with code {code}")
            for index in wanted:
                row = logits[start + index - first_row]
                found = llama_cpp.llama_get_logits_ith(context.pointer, index)
                ctypes.memmove(row.ctypes.data, found, row.nbytes)
        return logits

    def copy(self) -> Self:
        twin = type(self)(self._model)
        if self._context is not None and self.ids:
            twin._context = _Context(self._model, self._context.size)
            twin.ids = list(self.ids) if twin._context.take_state(self._context) else []
            twin._checkpoints = dict(self._checkpoints)
        return twin

    @property
    def nbytes(self) -> int:
        if self._context is None or not self.ids:
            return 0
        used = self._context.state_bytes()  # A recurrent state has one size for any text.
        if self.can_rewind:
            return used * self._context.size // len(self.ids)
        return used + sum(map(len, self._checkpoints.values()))
