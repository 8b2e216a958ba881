"""One row, a plain chain and a plain seed: the commonest call, with the least Python.

At batch 1, setting up a `Batch` costs as much as reading the logits. This does the same draw
without one. It gives up on anything unusual or wrong, which the general path then handles.
"""

from typing import Any

import numpy as np

from logitsieve.backends import cpu
from logitsieve.core.arguments import fresh_seed
from logitsieve.core.arrays import like_input, read_logits
from logitsieve.core.plan import Plan, plan_for

FAST = ("auto", "cpu")


def try_pick(
    logits: Any, chain: Any, seed: Any, step: Any, largest_id: int = -1
) -> tuple[int, Any, tuple[int, ...]] | None:
    """The token, the same as the caller's kind, and the logits' shape; or None."""
    plan = plan_for(chain) if type(chain) is str else getattr(chain, "_plan", None)
    if type(plan) is not Plan or not plan.is_plain:
        return None
    seed = fresh_seed() if seed is None else seed
    if not (type(seed) is type(step) is int and 0 <= seed < 2**64 and 0 <= step < 2**32):
        return None
    shape: Any = () if getattr(logits, "is_cuda", False) else getattr(logits, "shape", ())
    if not ((is_flat := len(shape) == 1) or (len(shape) == 2 and shape[0] == 1)):
        return None
    if (size := shape[-1]) <= plan.largest_id or size <= largest_id or size == 0:
        return None
    array, device = read_logits(logits)
    try:
        token = cpu.pick_one(array if is_flat else array[0], plan, seed, step)
    except cpu.KernelError:
        return None
    if token < 0:
        return None
    if device is None and is_flat:
        return token, token, shape
    return token, like_input(np.array(token if is_flat else [token]), device), array.shape
