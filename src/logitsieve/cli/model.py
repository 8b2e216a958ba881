"""A transformers model, run one token at a time."""

import inspect
import sys
from typing import Any

from logitsieve.extras import require


class Model:
    def __init__(self, name: str) -> None:
        self._torch, transformers = require("torch", "hf"), require("transformers", "hf")
        transformers.logging.set_verbosity_error()
        if not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
        local = {"trust_remote_code": False}
        try:
            # Few processors have fast 16-bit matrix products.
            load = transformers.AutoModelForCausalLM.from_pretrained
            self._network = load(name, dtype=self._torch.float32, **local)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, **local)
        except (
            Exception
        ) as error:  # The hub, the configs and the weights each have their own kinds.
            reason = str(error).strip().partition("\n")[0]
            raise ValueError(f"cannot load the model {name!r}: {reason}") from error
        config = self._network.config.get_text_config()
        self.context_size: int = getattr(config, "max_position_embeddings", None) or sys.maxsize
        ends = self._network.generation_config.eos_token_id
        self.end_tokens = {
            *(ends if isinstance(ends, list) else [ends]),
            self.tokenizer.eos_token_id,
        }
        parameters = inspect.signature(self._network.forward).parameters
        self._options: dict[str, Any] = {"use_cache": True}
        if "logits_to_keep" in parameters:
            self._options["logits_to_keep"] = 1
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"  # Its old name.

    def encode(self, prompt: str, chat_template: bool, name: str = "prompt") -> list[int]:
        try:
            prompt.encode()
        except UnicodeEncodeError:
            raise ValueError(f"the {name} is not valid text in this terminal's encoding") from None
        ids: list[int]
        if chat_template and self.tokenizer.chat_template:
            ids = self.tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}], add_generation_prompt=True, return_dict=False
            )
        else:
            ids = self.tokenizer.encode(prompt)
        if not ids and self.tokenizer.bos_token_id is None:
            raise ValueError(f"the {name} is empty, and this model has no start token")
        if len(ids) >= self.context_size:
            raise ValueError(
                f"the {name} is too long: it has {len(ids):,} tokens, and this model's context "
                f"holds {self.context_size:,}, the answer included"
            )
        return ids or [self.tokenizer.bos_token_id]

    def next_logits(self, ids: list[int], cache: Any = None) -> tuple[Any, Any]:
        """The logits after `ids`, and the cache to pass along with the ids that follow them."""
        with self._torch.inference_mode():
            options = self._options | {self._cache_name: cache}
            output = self._network(self._torch.tensor([ids]), **options)
        return output.logits[0, -1].numpy(), output.get(self._cache_name)


class Reading:
    """A model's place in one text."""

    def __init__(self, model: Model, prompt: list[int]) -> None:
        self._model, self._unread, self._cache = model, list(prompt), None

    def add(self, token: int) -> None:
        self._unread.append(token)

    def logits(self) -> Any:
        logits, self._cache = self._model.next_logits(self._unread, self._cache)
        if self._cache is not None:  # Without one, the model must read it all again.
            self._unread = []
        return logits
