"""Penalties and biases, on the tokens that the summary took out of the row."""

import triton
import triton.language as tl
from triton.language import tensor

from logitsieve.backends.gpu.kernels.bits import append_bits
from logitsieve.backends.gpu.kernels.edits import bias_acts, counted_penalty, total_bias
from logitsieve.backends.gpu.kernels.fast_path.row import STRIDE
from logitsieve.backends.gpu.kernels.id_lookup import TokenHistory, find
from logitsieve.backends.gpu.kernels.layout import BIAS, CHUNK, TEMPERATURE, read_instruction
from logitsieve.backends.gpu.kernels.numbers import INF, double
from logitsieve.backends.gpu.kernels.repeats import count_seen
from logitsieve.backends.gpu.kernels.request import MaskedLogits, read_logits

_SMALLEST, _LARGEST = tl.constexpr(1e-30), tl.constexpr(1e30)


@triton.jit
def list_edited(given: MaskedLogits, dense: tensor, list_ids: tensor) -> tensor:
    """Write in order the ids that the mask allows and that are not dense, and count them."""
    words, size, done = tl.cdiv(given.vocabulary, 32), 0, 0
    while done < words:
        offsets = done + tl.arange(0, CHUNK)
        allowed = tl.load(given.bits + offsets, given.has_bits & (offsets < words), -1)
        taken = allowed & ~tl.load(dense + offsets, offsets < words, -1)
        size = append_bits(taken, offsets * 32, list_ids, size, words * 32)
        done += CHUNK
    tl.debug_barrier()
    return size


@triton.jit
def edit_list(
    program: tensor,
    ops: tensor,
    history: TokenHistory,
    logits: tensor,
    list_ids: tensor,
    list_values: tensor,
    size: tensor,
    marks: tensor,
) -> tensor:
    """Run the first ops, and give the top value. It is +inf if float32 cannot rank them all.

    As in the general kernel, a value is a logit times the temperatures so far.
    """
    divisor, index, top, is_fresh = double(1.0), 0, -INF, tl.full((), 1, tl.int1)
    while index < ops:
        op = read_instruction(program, index)
        if op.rule == TEMPERATURE:
            divisor *= op.a
        else:
            if op.rule != BIAS:
                count_seen(list_ids, size, marks, op, history, STRIDE)
            top, done = -INF, 0
            while done < size:
                slots = done + tl.arange(0, STRIDE)
                live = slots < size
                ids = tl.load(list_ids + slots, live, 0)
                x = tl.load(list_values + slots, live & ~is_fresh, -INF)
                x = tl.where(is_fresh, read_logits(logits, ids, live).to(tl.float64), x)
                entries, is_named = find(op.table, op.entries, ids)
                if op.rule == BIAS:
                    acts = live & is_named & bias_acts(op, history)
                    x += total_bias(op, history, entries, acts, ids) * divisor
                else:
                    counts = tl.load(marks + slots, live & ~is_named, 0)
                    times, over, plus, repeats = counted_penalty(op, x, counts)
                    x = x * times / over + plus * divisor * repeats
                tl.debug_barrier()
                tl.store(list_values + slots, x, live)
                fits = (tl.abs(x) < _LARGEST) & ((tl.abs(x) > _SMALLEST) | (x == 0))
                top = tl.maximum(top, tl.max(tl.where(fits | (x == -INF), x, INF).to(tl.float32)))
                done += STRIDE
            tl.debug_barrier()
            is_fresh = tl.full((), 0, tl.int1)
        index += 1
    return top
