"""A model run by transformers."""

import inspect
import sys
from typing import Any

from logitsieve.generation.base import Model
from logitsieve.support.extras import require

_PROMPTS = "logitsieve.adapters.transformers.prompts"


class TransformersModel(Model):
    def __init__(self, name: str, device: str | None = "cpu") -> None:
        self._torch, transformers = require("torch", "hf"), require("transformers", "hf")
        transformers.logging.set_verbosity_error()
        if not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
        self.device = self._device(device)
        local = {"trust_remote_code": False}
        try:
            # Few processors have fast 16-bit matrix products.
            dtype = self._torch.float32 if self.device.type == "cpu" else "auto"
            load = transformers.AutoModelForCausalLM.from_pretrained
            self._network = load(name, dtype=dtype, **local).to(self.device)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, **local)
        except Exception as error:  # The hub, the configs and the weights each have their kinds.
            reason = str(error).strip().partition("\n")[0]
            raise ValueError(f"cannot load the model {name!r}: {reason}") from error
        config = self._network.config.get_text_config()
        self.start_token = self.tokenizer.bos_token_id
        self.has_chat_template = bool(self.tokenizer.chat_template)
        self.context_size = getattr(config, "max_position_embeddings", None) or sys.maxsize
        ends = self._network.generation_config.eos_token_id
        self._end_tokens = {
            *(ends if isinstance(ends, list) else [ends]),
            self.tokenizer.eos_token_id,
        }
        parameters = inspect.signature(self._network.forward).parameters
        self._options: dict[str, Any] = {"use_cache": True}
        if "logits_to_keep" in parameters:
            self._options["logits_to_keep"] = 1
        self._cache_name = require(_PROMPTS, "hf").cache_argument(self._network)

    def _device(self, name: str | None) -> Any:
        count = self._torch.cuda.device_count()
        known = ["cpu", *(["cuda"] if count else []), *(f"cuda:{n}" for n in range(count))]
        name = name or ("cuda" if count else "cpu")
        if name not in known:
            raise ValueError(f"there is no device {name!r}: torch finds {', '.join(known)}")
        return self._torch.device(name)

    def tokens_of(self, prompt: str, chat_template: bool) -> list[int]:
        if chat_template and self.has_chat_template:
            ids = self.tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}], add_generation_prompt=True, return_dict=False
            )
        else:
            ids = self.tokenizer.encode(prompt)
        return list(ids)

    def is_end(self, token: int) -> bool:
        return token in self._end_tokens

    def next_logits(self, ids: list[int], cache: Any = None) -> tuple[Any, Any]:
        logits, cache = self.next_batch([ids], cache)
        return logits[0], cache

    def next_batch(self, rows: list[list[int]], cache: Any = None) -> tuple[Any, Any]:
        with self._torch.inference_mode():
            options = self._options | {self._cache_name: cache}
            output = self._network(self._torch.tensor(rows, device=self.device), **options)
        if self.device.type == "cuda":  # So that the model's time is not put down to sampling.
            self._torch.cuda.synchronize(self.device)
        return output.logits[:, -1], output.get(self._cache_name)
