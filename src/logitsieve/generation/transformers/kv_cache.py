"""Rewinding and copying transformers' caches."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from logitsieve.core.arrays import is_tensor
from logitsieve.generation.kv_cache import KVCache
from logitsieve.support.extras import require

torch, caches = require("torch", "hf"), require("transformers.cache_utils", "hf")

Forward = Callable[[list[list[int]], int, Any, int], tuple[Any, Any]]

_ATTENTION_LAYERS = (caches.DynamicLayer, caches.DynamicSlidingWindowLayer)


class CacheSupport(NamedTuple):
    """The uses of its cache with which a model gives the same logits as with no cache."""

    has_cache: bool = True
    needs_positions: bool = True
    can_extend: bool = True
    can_rewind: bool = True


def new_past(network: Any) -> Any:
    """None where the model makes a cache of its own kind."""
    if not network._supports_default_dynamic_cache():
        return None
    past = caches.DynamicCache(config=network.config.get_text_config(decoder=True))
    for layer in _croppable_layers(past):
        if layer.is_sliding:  # So that it keeps the tokens that have left its window.
            layer.activate_past_recording()
    return past


def is_croppable(past: Any) -> bool:
    layers = getattr(past, "layers", ())
    stateful = [layer for layer in layers if not isinstance(layer, caches.DummyLayer)]
    return bool(stateful) and stateful == _croppable_layers(past)


def _croppable_layers(past: Any) -> list[Any]:
    """Those that hold keys and values alone. A subclass may hold more."""
    layers = past.layers if type(past) is caches.DynamicCache else ()
    return [layer for layer in layers if type(layer) in _ATTENTION_LAYERS]


class TransformersKVCache(KVCache):
    def __init__(self, forward: Forward, support: CacheSupport, rope_switch: int) -> None:
        super().__init__(support.can_rewind, support.can_extend, rope_switch)
        self._run, self._past = forward, None

    def reusable(self, ids: list[int], rows: int = 1) -> int:
        return 0 if self._past is None else super().reusable(ids, rows)

    def _checkpoint(self) -> Any:
        return _copy_state(self._past)

    def _rewind(self, length: int, checkpoint: Any) -> bool:
        if checkpoint is not None:
            self._past = _copy_state(checkpoint)
        for layer in _croppable_layers(self._past):
            # A sliding layer's own `crop` drops all but its window, and so works only once.
            caches.DynamicLayer.crop(layer, min(length - layer.get_seq_length(), 0))
            if layer.is_sliding:
                layer.cumulative_length = min(length, layer.cumulative_length)
        return True

    def _forward(self, ids: list[int], kept: int, rows: int) -> Any:
        logits, self._past = self._run([ids], kept, self._past, rows)
        return logits[0] if logits.is_cuda else logits[0].float().numpy()

    def copy(self) -> Self:
        with torch.inference_mode():
            return copy.deepcopy(self, {id(self._run): self._run})

    @property
    def nbytes(self) -> int:
        return _bytes_in([self._past, *self._checkpoints.values()], set())


def _copy_state(past: Any) -> Any:
    """The copy shares the layers that can be cropped, which are most of a long text's cache."""
    with torch.inference_mode():
        return copy.deepcopy(past, {id(layer): layer for layer in _croppable_layers(past)})


def _bytes_in(value: Any, seen: set[int]) -> int:
    if id(value) in seen:
        return 0
    seen.add(id(value))
    if is_tensor(value):
        return int(value.untyped_storage().nbytes())
    if isinstance(value, list | tuple):
        return sum(_bytes_in(item, seen) for item in value)
    fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return sum(_bytes_in(item, seen) for item in fields.values())
