"""Finding out, as a model loads, which uses of its cache give the right logits."""

import functools
import inspect
import math
import sys
from collections.abc import Callable
from typing import Any

from logitsieve.adapters.transformers.prompts import cache_argument
from logitsieve.generation.transformers.kv_cache import (
    CacheSupport,
    TransformersKVCache,
    is_croppable,
    torch,
)

_LENGTH = 12
_NO_CACHE = CacheSupport(has_cache=False, needs_positions=False, can_extend=False, can_rewind=False)


def self_test(
    network: Any, forward: Callable[..., tuple[Any, Any]], ids: list[int]
) -> CacheSupport:
    """Compare short passes with one that has no cache. A use that differs is then avoided."""
    ids, eps = ids[:_LENGTH], torch.finfo(network.dtype).eps
    half, tolerance = len(ids) // 2, max(1e-4, 32 * eps)
    try:
        expected = forward(_NO_CACHE, [ids], 0, None, len(ids))[0][0].float().cpu()
    except Exception as error:
        raise ValueError(f"{type(network).__name__} does not run on text alone: {error}") from error

    def error_in(logits: Any, end: int) -> float:
        """Relative to the spread of the logits. A model may give some tokens minus infinity."""
        found, wanted = torch.as_tensor(logits).float().cpu(), expected[end - len(logits) : end]
        is_used = wanted > -1e4
        error = (found - wanted)[is_used].square().mean().sqrt()
        return float(error / wanted[is_used].std().clamp(min=eps))

    def error_of(cache: TransformersKVCache, end: int, rows: int = 1) -> float:
        try:
            return error_in(cache.logits(ids[:end], rows), end)
        except Exception:  # Whatever a model does not support can fail in any way.
            return math.inf

    takes_cache = cache_argument(network) in inspect.signature(network.forward).parameters
    for needs_positions in (True, False) * takes_cache:  # RoBERTa's positions do not start at 0.
        run = functools.partial(forward, CacheSupport(needs_positions=needs_positions))
        cache = TransformersKVCache(run, CacheSupport(), sys.maxsize)
        errors = [error_of(cache, half, half), *(error_of(cache, half + n) for n in (1, 2, 3))]
        if cache.reused and all(error <= tolerance for error in errors):
            # Mamba forgets its state in a pass of several tokens, which can be a small change.
            bound = max(1e-5, 4 * eps, 4 * max(errors))
            can_extend = error_of(cache, len(ids), len(ids) - half - 3) <= bound
            can_rewind = can_extend and is_croppable(cache._past)
            can_rewind = can_rewind and error_of(cache, half) <= tolerance
            return CacheSupport(True, needs_positions, can_extend, can_rewind)
    if error_in(forward(_NO_CACHE, [ids[:half]], 0, None, half)[0][0], half) > tolerance:
        raise ValueError(
            f"{type(network).__name__} is not a causal language model: its logits at a position "
            "depend on the tokens after it"
        )
    return _NO_CACHE
