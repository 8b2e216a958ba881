"""Forward passes, with their inputs prepared as transformers' own `generate` prepares them."""

import functools
import inspect
from typing import Any

import numpy as np

from logitsieve.adapters.transformers.prompts import cache_argument
from logitsieve.generation.chat_template import Variables
from logitsieve.generation.kv_cache import KVCache
from logitsieve.generation.messages import Message
from logitsieve.generation.model import LoadedModel, LoadOptions
from logitsieve.generation.transformers import loading
from logitsieve.generation.transformers.kv_cache import CacheSupport, TransformersKVCache, new_past
from logitsieve.generation.transformers.self_test import self_test
from logitsieve.support.extras import require

torch = require("torch", "hf")

_SHORT_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"}


class TransformersModel(LoadedModel):
    settings_file = "generation_config.json"

    def __init__(self, name: str, options: LoadOptions) -> None:
        self.name, self.device = name, _device(options.device)
        self.is_on_gpu = self.device.type != "cpu"
        # Few processors have fast 16-bit matrix products.
        dtype = _dtype(options.dtype or ("auto" if self.is_on_gpu else "float32"))
        if options.threads:
            torch.set_num_threads(options.threads)
        try:
            with loading.quiet():
                self._network = loading.load_network(name, dtype).to(self.device)
                self.tokenizer = loading.load_tokenizer(name, self._network.config)
                self._read_config()
                self.support = self_test(self._network, self._forward, self._test_ids())
        except Exception as error:  # The hub, the configs and the weights each have their kinds.
            reason = str(error).strip().partition("\n")[0]
            raise ValueError(f"cannot load the model {name!r}: {reason}") from error

    def _read_config(self) -> None:
        network, tokenizer = self._network, self.tokenizer
        config = network.config.get_text_config()
        self.vocabulary, self.start_token = config.vocab_size, tokenizer.bos_token_id
        self.context_size = loading.context_size(network)
        self.rope_switch = loading.rope_switch(config)
        self.template_source = str(tokenizer.chat_template or "")
        self.response_template = getattr(tokenizer, "response_template", None)
        self.stored_settings = network.generation_config.to_diff_dict()
        ends = network.generation_config.eos_token_id
        ends = [tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])]
        self.end_tokens = [token for token in dict.fromkeys(ends) if token is not None]
        added, named = tokenizer.added_tokens_decoder, set(tokenizer.all_special_ids)
        self.special_tokens = {
            token: one.content for token, one in added.items() if one.special or token in named
        }
        self.added_tokens = {token: one.content for token, one in added.items() if not one.special}
        self.unknown_token = tokenizer.unk_token_id
        self._takes = inspect.signature(network.forward).parameters
        self._cache_name = cache_argument(network)

    def _test_ids(self) -> list[int]:
        ids = self.tokenizer.encode("Of all the rivers that we know, the Nile is the longest one.")
        return [token % self.vocabulary for token in ids][: self.rope_switch][: self.context_size]

    def _apply_template(self, messages: list[Message], variables: Variables) -> str:
        return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **variables))

    @functools.cached_property
    def token_names(self) -> list[str]:
        return list(self.tokenizer.convert_ids_to_tokens(list(range(len(self.tokenizer)))))

    @functools.cached_property
    def grammar_tokenizer(self) -> Any:
        size = max(self.vocabulary, len(self.tokenizer))
        return require("llguidance.hf", "hf").from_tokenizer(self.tokenizer, size, self.end_tokens)

    def new_cache(self) -> KVCache:
        return TransformersKVCache(self.run, self.support, self.rope_switch)

    def blank_row(self) -> Any:
        # On the CPU, torch would start OpenMP threads for this thread. With those beside the ones
        # of the server's model thread, OpenMP sleeps at each barrier, and a pass takes longer.
        if self.device.type != "cuda":
            return super().blank_row()
        return torch.zeros(self.vocabulary, dtype=self._network.dtype, device=self.device)

    def next_batch(self, rows: list[list[int]], caches: Any = None) -> tuple[Any, Any]:
        earlier, past = caches or ([list[int]()] * len(rows), None)
        texts = [start + row for start, row in zip(earlier, rows, strict=True)]
        kept = len(earlier[0])
        if past is None or kept <= self.rope_switch < len(texts[0]):
            past, kept = None, 0
        logits, past = self.run(texts, kept, past, 1)
        return logits[:, 0], (texts, past)

    def run(self, texts: list[list[int]], kept: int, past: Any, count: int) -> tuple[Any, Any]:
        """The logits at the last `count` positions of each text, and transformers' cache, if any.

        `past` holds the first `kept` tokens of each.
        """
        logits, past = self._forward(self.support, texts, kept, past, count)
        if self.device.type == "cuda":  # So that the model's time is not put down to sampling.
            torch.cuda.synchronize(self.device)
        return logits, past

    def _forward(
        self, support: CacheSupport, texts: list[list[int]], kept: int, past: Any, count: int
    ) -> tuple[Any, Any]:
        network = self._network
        with torch.inference_mode():
            ids = torch.from_numpy(np.array(texts, np.int64)).to(self.device)
            inputs = {"input_ids": ids, "use_cache": False}
            if support.has_cache:
                given = {self._cache_name: past if kept else new_past(network), "use_cache": True}
                if support.needs_positions and "position_ids" in self._takes:
                    given["position_ids"] = network._prepare_position_ids_for_generation(ids, {})
                inputs = network.prepare_inputs_for_generation(
                    ids,
                    next_sequence_length=ids.shape[1] - kept,
                    is_first_iteration=not kept,
                    **given,
                )
            if "logits_to_keep" in self._takes:
                inputs["logits_to_keep"] = count
            output = network(**inputs)
        logits = output.logits[:, -count:]
        # The sampler has kernels for the CPU and for CUDA.
        return logits if logits.is_cuda else logits.cpu(), output.get(self._cache_name)


def _device(name: Any) -> Any:
    # With a driver that is too old, torch counts cards that it cannot use.
    device = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=device).cpu()
    except Exception:  # Each kind of device is missed in its own way.
        found = torch.accelerator.current_accelerator(check_available=True)
        count = torch.accelerator.device_count() if found else 0
        known = ", ".join(["cpu", *(f"{found.type}:{n}" for n in range(count))])
        raise ValueError(f"there is no device {name!r}: torch finds {known}") from None
    return torch.device(device)


def _dtype(given: Any) -> Any:
    name = str(given).lower().removeprefix("torch.")
    if (name := _SHORT_DTYPES.get(name, name)) not in ("auto", *_SHORT_DTYPES.values()):
        raise ValueError(f"dtype must be float32, bfloat16, float16 or auto, not {given!r:.80}")
    return name if name == "auto" else getattr(torch, name)
