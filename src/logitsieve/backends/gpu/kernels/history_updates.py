"""Two small kernels that keep histories on the device."""

import triton
import triton.language as tl
from triton.language import tensor

from logitsieve.backends.gpu.kernels.layout import CHUNK, Requests
from logitsieve.backends.gpu.kernels.numbers import truth
from logitsieve.backends.gpu.kernels.request import find_slot

_MOST_STATES = tl.constexpr(256)


@triton.jit(
    do_not_specialize=["stride", "width", "padded", "vocabulary", "room"],
    do_not_specialize_on_alignment=["ids"],
)
def append_ids(
    ids: tensor,
    stride: tensor,
    width: tensor,
    padded: tensor,
    vocabulary: tensor,
    history: tensor,
    room: tensor,
    prompt_lengths: tensor,
    lengths: tensor,
) -> None:
    """Put a row's ids after its prompt so far, and count them. A bad id makes the row invalid."""
    index = tl.program_id(0).to(tl.int64)
    start = tl.load(prompt_lengths + index)
    count, done, bad = 0, 0, (start < 0).to(tl.int32)
    while done < width:
        columns = done + tl.arange(0, CHUNK)
        tokens = tl.load(ids + index * stride + columns, columns < width, -1)
        real = (columns < width) & ((tokens != -1) | truth(padded == 0))
        bad |= tl.max((real & ((tokens < 0) | (tokens >= vocabulary))).to(tl.int32))
        offsets = start + count + tl.cumsum(real.to(tl.int32), 0) - 1
        tl.store(
            history + index * room + offsets, tokens, real & (offsets < room) & truth(bad == 0)
        )
        count += tl.sum(real.to(tl.int32))
        done += CHUNK
    tl.debug_barrier()
    tl.store(lengths + index, count, bad == 0)
    tl.store(prompt_lengths + index, -1, bad != 0)


@triton.jit(do_not_specialize=["slot_count", "history_capacity", "state_capacity"])
def record_tokens(
    tokens: tensor,
    next_state: tensor,
    requests: Requests,
    slot_count: tensor,
    history_capacity: tensor,
    state_capacity: tensor,
) -> None:
    """Move each request on by its token, unless that is flagged."""
    index = tl.program_id(0).to(tl.int64)
    slot, _ = find_slot(requests, index, slot_count)
    token, step = tl.load(tokens + index), tl.load(requests.steps + slot)
    prompt_length = tl.load(requests.prompt_lengths + slot)
    generated = tl.load(requests.generated_lengths + slot)
    tl.debug_barrier()
    if token >= 0:
        length = prompt_length + generated
        tl.store(
            requests.history + slot * history_capacity + length, token, length < history_capacity
        )
        tl.store(requests.generated_lengths + slot, generated + 1)
        tl.store(requests.steps + slot, step + 1)
        offsets = tl.arange(0, _MOST_STATES)
        live = offsets < state_capacity
        state = tl.load(next_state + index * state_capacity + offsets, live, 0.0)
        tl.store(requests.state + slot * state_capacity + offsets, state, live)
