"""A GGUF file run by llama-cpp-python."""

import contextlib
import io
from typing import Any

from logitsieve.adapters.llama_cpp import Tokenizer, last_logits, llama_cpp
from logitsieve.generation.base import Model
from logitsieve.support.extras import require


class GgufModel(Model):
    def __init__(self, path: str, device: str | None, most_tokens: int) -> None:
        known = ["cpu", *(["cuda"] if llama_cpp.llama_supports_gpu_offload() else [])]
        if device is not None and device not in known:
            raise ValueError(f"there is no device {device!r}: llama.cpp finds {', '.join(known)}")
        self._path, self._most_tokens = path, most_tokens
        self._gpu_layers = 0 if device == "cpu" else -1
        with contextlib.redirect_stderr(io.StringIO()):  # It warns of a context that it lacks.
            self._words = self._load(vocab_only=True)
        self.tokenizer, metadata = Tokenizer(self._words), self._words.metadata
        self.start_token = self._words.token_bos() if self._words.token_bos() >= 0 else None
        self.has_chat_template = bool(metadata.get("tokenizer.chat_template"))
        length = metadata.get(f"{metadata.get('general.architecture')}.context_length")
        if length is None:
            raise ValueError(f"{path!r} is not a language model: it has no context length")
        self.context_size = int(length)

    def _load(self, **options: Any) -> Any:
        try:
            return llama_cpp.Llama(self._path, verbose=False, **options)
        except (ValueError, RuntimeError) as error:
            raise ValueError(f"llama.cpp cannot load the model {self._path!r}") from error

    def tokens_of(self, prompt: str, chat_template: bool) -> list[int]:
        if not (chat_template and self.has_chat_template):
            return list(self.tokenizer.encode(prompt))
        template = self._words.metadata["tokenizer.chat_template"]
        start, end = (
            self.tokenizer.decode([token] if token >= 0 else [])
            for token in (self._words.token_bos(), self._words.token_eos())
        )
        formats = require("llama_cpp.llama_chat_format", "llama")
        write = formats.Jinja2ChatFormatter(template, bos_token=start, eos_token=end)
        text = write(messages=[{"role": "user", "content": prompt}]).prompt
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def is_end(self, token: int) -> bool:
        vocabulary = llama_cpp.llama_model_get_vocab(self._words.model)
        return bool(llama_cpp.llama_vocab_is_eog(vocabulary, token))

    def next_logits(self, ids: list[int], cache: Any = None) -> tuple[Any, Any]:
        if cache is None:  # A model's whole context can take many times the memory of its weights.
            size = min(len(ids) + self._most_tokens + 1, self.context_size)
            cache = self._load(n_ctx=size, n_gpu_layers=self._gpu_layers)
        cache.eval(ids)
        return last_logits(cache).copy(), cache
