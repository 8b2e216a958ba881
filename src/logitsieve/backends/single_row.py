"""One row, a plain chain and a plain seed: the commonest calls, with the least Python.

At batch 1, setting up a `Batch` costs as much as reading the logits. These give the same results
without one. They give up on anything unusual or wrong, which the general path then handles.
"""

import functools
import struct
import sys
from typing import Any

import numpy as np

from logitsieve.backends.cpu import KernelError, address_of, layout, run_one
from logitsieve.core.arguments import Shape, fresh_seed
from logitsieve.core.arrays import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    Array,
    like_input,
    read_logits,
)
from logitsieve.core.results import Draw
from logitsieve.plan import Plan, plan_for
from logitsieve.support.limits import MAX_VOCABULARY

FAST = ("auto", "cpu")

_HOST = "cpu"
_WORDS = (np.dtype(np.int32), np.dtype(np.uint32))
_TWO_SINGLES = struct.Struct("2f")

_Outcome = tuple[int, Any, Shape, np.dtype[Any], Any]


def try_pick(
    logits: Any, chain: Any, seed: Any, step: Any, largest_id: int = -1, mask: Any = None
) -> tuple[int, Any, Shape] | None:
    """The token, the same as the caller's kind, and the logits' shape; or None."""
    if not (done := _run(logits, chain, seed, step, largest_id, mask, layout.SAMPLE, 0)):
        return None
    token, _, shape, _, device = done
    if len(shape) == 2:
        return token, _given(np.array([token]), device), shape
    return token, token if device is None else _given(np.array(token), device), shape


def try_draw(
    logits: Any, chain: Any, seed: Any, step: Any, top: Any, largest_id: int = -1, mask: Any = None
) -> tuple[int, Draw, Shape] | None:
    """The same with a `Draw`."""
    if type(top) is not int or top < 0:
        return None
    if not (done := _run(logits, chain, seed, step, largest_id, mask, layout.SCORE_AND_RAW, top)):
        return None
    token, out, shape, dtype, device = done
    logprob, raw = out.item(layout.LOGPROB), out.item(layout.RAW_LOGPROB)
    if logprob + raw < -1e38:  # It may not fit in float32.
        return None
    is_flat, fields = len(shape) == 1, []
    if top:
        middle = (layout.LEARNED + len(out)) // 2
        fields = [out[layout.LEARNED : middle].view(np.int64), out[middle:].astype(dtype)]
    if is_flat and device is None:
        if dtype is FLOAT32:
            logprob, raw = _TWO_SINGLES.unpack(_TWO_SINGLES.pack(logprob, raw))
        return token, Draw(token, logprob, raw, (), *fields), shape
    fields = [np.array(token), np.array(logprob, dtype), np.array(raw, dtype), *fields]
    ids, logprobs, raws, *best = [_given(one if is_flat else one[None], device) for one in fields]
    return token, Draw(ids, logprobs, raws, () if is_flat else [()], *best), shape


def _run(
    logits: Any, chain: Any, seed: Any, step: Any, largest_id: int, mask: Any, mode: int, top: int
) -> _Outcome | None:
    """The token, the kernel's other output, the logits' shape, and the results' type and device."""
    plan = plan_for(chain) if type(chain) is str else getattr(chain, "_plan", None)
    if type(plan) is not Plan or not plan.is_plain or (plan.is_mixture and mode != layout.SAMPLE):
        return None
    seed = fresh_seed() if seed is None else seed
    if not (type(seed) is type(step) is int and 0 <= seed < 2**64 and 0 <= step < 2**32):
        return None
    shape: Any = getattr(logits, "shape", ())
    if not (len(shape) == 1 or (len(shape) == 2 and shape[0] == 1)):
        return None
    if not (largest_id < (size := shape[-1]) <= MAX_VOCABULARY and size > plan.largest_id and size):
        return None

    if type(logits) is not np.ndarray and (found := _plain_tensor(logits)):
        (row, dtype), device, shape = found, _HOST, tuple(shape)
        if dtype in _WORDS:
            return None
    elif getattr(logits, "is_cuda", False):
        return None
    else:
        array, device = read_logits(logits)
        row, dtype, shape = address_of(array), array.dtype, array.shape
    words = 0
    if mask is not None and not (words := _packed_mask(mask, -(-size // 32))):
        return None

    result_type = FLOAT64 if dtype.itemsize == 8 else FLOAT32
    out, address = None, 0
    if mode != layout.SAMPLE:
        out = np.empty(layout.LEARNED + 2 * (top := min(top, size)))
        address = address_of(out)
    try:
        token = run_one(row, size, dtype, plan, seed, step, words, mode, address, top)
    except KernelError:
        return None
    return (token, out, shape, result_type, device) if token >= 0 else None


def _plain_tensor(value: Any) -> tuple[int, np.dtype[Any]] | None:
    """The address and type of a tensor's numbers, if they lie in host memory just as they read.

    Asking torch for a NumPy view would take a third as long as reading the row.
    """
    torch = sys.modules.get("torch")
    if torch is None or type(value) is not torch.Tensor or not value.is_cpu or value.is_neg():
        return None
    try:
        address = value.data_ptr() if value.is_contiguous() else 0
    except RuntimeError:  # It has no memory of its own, as a sparse tensor has not.
        return None
    dtype = _numpy_types().get(value.dtype)
    return None if dtype is None or not address or address % dtype.itemsize else (address, dtype)


@functools.cache
def _numpy_types() -> dict[Any, np.dtype[Any]]:
    torch = sys.modules["torch"]
    return {
        torch.float64: FLOAT64,
        torch.float32: FLOAT32,
        torch.float16: FLOAT16,
        torch.bfloat16: BFLOAT16,
        torch.int32: _WORDS[0],
    }


def _packed_mask(mask: Any, words: int) -> int:
    """The address of a mask that is one contiguous row of exactly these words, or else 0."""
    if type(mask) is np.ndarray:
        fits = mask.dtype in _WORDS and mask.flags.c_contiguous and mask.flags.aligned
        address = address_of(mask) if fits else 0
    else:
        found = _plain_tensor(mask)
        address = found[0] if found and found[1] is _WORDS[0] else 0
    return address if address and mask.shape in ((words,), (1, words)) else 0


def _given(array: Array, device: Any) -> Any:
    return sys.modules["torch"].from_numpy(array) if device is _HOST else like_input(array, device)
