"""One row and a plain seed: the commonest calls, with the least Python.

At batch 1, setting up a `Batch` costs as much as reading the logits. This gives the same results
without one. It gives up on anything unusual or wrong, which the general path then handles.
"""

import functools
import struct
import sys
from typing import Any

import numpy as np

from logitsieve.backends.cpu.backend import OneRow, address_of, run_one
from logitsieve.core.arguments import Shape, fresh_seed, read_history
from logitsieve.core.arrays import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    Array,
    like_input,
    read_logits,
)
from logitsieve.core.request import NOTHING
from logitsieve.core.results import Draw, Outputs
from logitsieve.plan import Plan, State, plan_for
from logitsieve.stages.control import OUTSIDE
from logitsieve.support.limits import MAX_VOCABULARY

FAST = ("auto", "cpu")

_HOST = "cpu"
_WORDS = (np.dtype(np.int32), np.dtype(np.uint32))
_TWO_SINGLES = struct.Struct("2f")
_STATE_ONLY = Outputs()


def try_row(
    logits: Any, chain: Any, seed: Any, step: Any, mask: Any, prompt: Any, generated: Any,
    outputs: Outputs | None, state: State | None = None, largest_id: int | None = None,
) -> tuple[Any, int, Shape, State | None] | None:  # fmt: skip
    """What `sample` returns, or with `outputs` `draw`; the token, the logits' shape and the state.

    A `Sampler` gives its `state`, and the `largest_id` of its history, which then needs no check.
    """
    plan = plan_for(chain) if type(chain) is str else getattr(chain, "_plan", chain)
    # The general path encodes a plan once it knows that the kernel loads and can run it.
    if type(plan) is not Plan or not ("cpu" in plan.encoded or plan.between) or plan.needs_negative:
        return None
    if (outputs and plan.is_mixture and not outputs.kept) or not (row := _row_of(logits, mask)):
        return None
    address, size, dtype, words, shape, device, _ = row
    if plan.largest_id >= size or (largest_id or 0) >= size:
        return None
    if is_unchecked := largest_id is None and not prompt is generated is NOTHING:
        try:
            prompt = read_history("prompt", prompt, None)
            generated = read_history("generated", generated, None)
        except (TypeError, ValueError):
            return None
        if type(prompt) is list or type(generated) is list:
            return None
    if plan.between:
        plan = plan.branch_after(prompt, generated) if is_unchecked else plan.branches[OUTSIDE]
        if "cpu" not in plan.encoded:
            return None
    seed, step = fresh_seed() if seed is None else seed, len(generated) if step is None else step
    if not (type(seed) is type(step) is int and 0 <= seed < 2**64 and 0 <= step < 2**32):
        return None

    token, scores = run_one(
        address, size, dtype, words, plan, seed, step, prompt, generated, is_unchecked,
        state or plan.initial_state, outputs or (_STATE_ONLY if state else None),
    )  # fmt: skip
    if token < 0 or (scores and scores.logprob + scores.raw_logprob < -1e38):  # Beyond float32.
        return None
    if scores and outputs:
        return _draw(token, scores, outputs, shape, dtype, device), token, shape, scores.state
    result = token
    if len(shape) == 2 or device is not None:
        result = _given(np.array([token] if len(shape) == 2 else token), device)
    return result, token, shape, scores and scores.state


def _row_of(logits: Any, mask: Any) -> tuple[Any, ...] | None:
    """The row's address, length and type; the mask's address; the shape, device and memory."""
    shape: Any = getattr(logits, "shape", ())
    if not (len(shape) == 1 or (len(shape) == 2 and shape[0] == 1)):
        return None
    if not 0 < (size := shape[-1]) <= MAX_VOCABULARY:
        return None
    device = None
    if type(logits) is np.ndarray and logits.dtype is FLOAT32 and logits.flags.carray:
        address, dtype = address_of(logits), FLOAT32
    elif found := _plain_tensor(logits):
        (address, dtype), device, shape = found, _HOST, tuple(shape)
        if dtype in _WORDS:
            return None
    elif getattr(logits, "is_cuda", False):
        return None
    else:
        logits, device = read_logits(logits)
        address, dtype, shape = address_of(logits), logits.dtype, logits.shape
    words = 0
    if mask is not None and not (words := _packed_mask(mask, -(-size // 32))):
        return None
    return address, size, dtype, words, shape, device, logits


def _draw(
    token: int, scores: OneRow, outputs: Outputs, shape: Shape, dtype: np.dtype[Any], device: Any
) -> Draw:
    logprob, raw_logprob, state, kept, best = scores
    dtype, is_flat = FLOAT64 if dtype.itemsize == 8 else FLOAT32, len(shape) == 1
    top = [] if best is None else [best[0].view(np.int64), best[1].astype(dtype)]
    if is_flat and device is None:
        if dtype is FLOAT32:
            logprob, raw_logprob = _TWO_SINGLES.unpack(_TWO_SINGLES.pack(logprob, raw_logprob))
        return Draw(token, logprob, raw_logprob if outputs.raw else None, state, *top, kept=kept)  # type: ignore[misc]
    arrays = [np.array(token), np.array(logprob, dtype), np.array(raw_logprob, dtype), *top]
    ids, logprobs, raws, *top = [_given(one if is_flat else one[None], device) for one in arrays]
    sets = None if kept is None else _given(kept, device)
    states, sets = (state, sets) if is_flat else ([state], [sets] if outputs.kept else None)
    return Draw(ids, logprobs, raws if outputs.raw else None, states, *top, kept=sets)  # type: ignore[misc]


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
