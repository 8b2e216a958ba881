"""A model run by transformers."""

import contextlib
import copy
import functools
import inspect
import sys
from collections.abc import Iterator
from typing import Any, Self

from logitsieve.core.arrays import is_tensor
from logitsieve.generation.cache import Cache
from logitsieve.generation.model import Runner
from logitsieve.support.extras import require

_PROMPTS = "logitsieve.adapters.transformers.prompts"


class TransformersModel(Runner):
    def __init__(self, name: str, device: str | None = "cpu") -> None:
        self._torch, transformers = require("torch", "hf"), require("transformers", "hf")
        self.name, self.device = name, self._device(device)
        local = {"trust_remote_code": False}
        try:
            # Few processors have fast 16-bit matrix products.
            dtype = self._torch.float32 if self.device.type == "cpu" else "auto"
            load = transformers.AutoModelForCausalLM.from_pretrained
            with _quiet(transformers.logging):
                self._network = load(name, dtype=dtype, **local).to(self.device)
                self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, **local)
        except Exception as error:  # The hub, the configs and the weights each have their kinds.
            reason = str(error).strip().partition("\n")[0]
            raise ValueError(f"cannot load the model {name!r}: {reason}") from error
        config = self._network.config.get_text_config()
        self.vocabulary, self.start_token = config.vocab_size, self.tokenizer.bos_token_id
        self.has_chat_template = bool(self.tokenizer.chat_template)
        self.context_size = getattr(config, "max_position_embeddings", None) or sys.maxsize
        self.tokenizer.model_max_length = sys.maxsize  # We refuse a long prompt; it would warn.
        ends = self._network.generation_config.eos_token_id
        ends = [self.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])]
        self.end_tokens = [token for token in dict.fromkeys(ends) if token is not None]
        self._keeps_few = "logits_to_keep" in inspect.signature(self._network.forward).parameters
        self._cache_name = require(_PROMPTS, "hf").cache_argument(self._network)

    def _device(self, name: str | None) -> Any:
        count = self._torch.cuda.device_count()
        known = ["cpu", *(["cuda"] if count else []), *(f"cuda:{n}" for n in range(count))]
        name = name or ("cuda" if count else "cpu")
        if name not in known:
            raise ValueError(f"there is no device {name!r}: torch finds {', '.join(known)}")
        return self._torch.device(name)

    def _apply_template(self, messages: list[dict[str, Any]]) -> str:
        apply = self.tokenizer.apply_chat_template
        return str(apply(messages, add_generation_prompt=True, tokenize=False))

    @functools.cached_property
    def token_names(self) -> list[str]:
        return list(self.tokenizer.convert_ids_to_tokens(list(range(len(self.tokenizer)))))

    @functools.cached_property
    def grammar_tokenizer(self) -> Any:
        size = max(self.vocabulary, len(self.tokenizer))
        return require("llguidance.hf", "hf").from_tokenizer(self.tokenizer, size, self.end_tokens)

    def new_cache(self) -> Cache:
        return _TransformersCache(self)

    def blank_row(self) -> Any:
        # On the CPU, torch would start OpenMP threads for this thread. With those beside the ones
        # of the server's model thread, OpenMP sleeps at each barrier, and a pass takes longer.
        if self.device.type == "cpu":
            return super().blank_row()
        return self._torch.zeros(self.vocabulary, dtype=self._network.dtype, device=self.device)

    def next_batch(self, rows: list[list[int]], caches: Any = None) -> tuple[Any, Any]:
        logits, caches = self.run(rows, caches, 1)
        return logits[:, 0], caches

    def run(self, rows: list[list[int]], past: Any, count: int) -> tuple[Any, Any]:
        """The logits at the last `count` places of each row, and transformers' cache, if any."""
        options = {self._cache_name: past} | ({"logits_to_keep": count} if self._keeps_few else {})
        with self._torch.inference_mode():
            ids = self._torch.tensor(rows, device=self.device)
            output = self._network(ids, use_cache=True, **options)
        if self.device.type == "cuda":  # So that the model's time is not put down to sampling.
            self._torch.cuda.synchronize(self.device)
        return output.logits[:, -count:], output.get(self._cache_name)


@contextlib.contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    """The settings are the whole program's, so they are put back."""
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


class _TransformersCache(Cache):
    def __init__(self, model: TransformersModel) -> None:
        super().__init__(can_rewind=True)
        self._model, self._is_recurrent, self._past = model, False, None

    def _rewind(self, kept: int, known: int) -> bool:
        past: Any = self._past
        try:
            past.crop(kept - known)
        except (RuntimeError, ValueError):  # A sliding window has moved on from those tokens.
            return False
        return True

    def _read(self, ids: list[int], kept: int, rows: int) -> Any:
        # Mamba's layers give wrong logits if they go on from a state by several tokens at once.
        if not kept or self._past is None or (self._is_recurrent and len(ids) > kept + 1):
            self._past, kept = None, 0
        logits, self._past = self._model.run([ids[kept:]], self._past, rows)
        self._is_recurrent = any(getattr(self._past, "is_linear", ()))
        self.can_rewind &= getattr(self._past, "is_croppable", False) and not self._is_recurrent
        return logits[0] if logits.is_cuda else logits[0].numpy()

    def copy(self) -> Self:
        return copy.deepcopy(self, {id(self._model): self._model})

    @property
    def nbytes(self) -> int:
        layers = getattr(self._past, "layers", [self._past] * (self._past is not None))
        return _bytes_in([vars(layer) for layer in layers])


def _bytes_in(value: Any) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(map(_bytes_in, value.values() if isinstance(value, dict) else value))
    return int(value.untyped_storage().nbytes()) if is_tensor(value) else 0
