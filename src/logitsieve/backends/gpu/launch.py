"""Sizing the scratch memory and launching the kernels. Nothing here waits for the device."""

import math
from dataclasses import dataclass

import torch
import triton

from logitsieve.backends.gpu.encoding import Room
from logitsieve.backends.gpu.kernels import layout
from logitsieve.backends.gpu.kernels.general import run_programs
from logitsieve.backends.gpu.kernels.histories import record_tokens
from logitsieve.backends.gpu.kernels.layout import Requests, Results, Scratch
from logitsieve.backends.gpu.kernels.numbers import EXACT
from logitsieve.backends.gpu.kernels.quick import READERS, pick_quickly
from logitsieve.backends.gpu.kernels.summary import summarise
from logitsieve.backends.gpu.rows import DeviceRows, row_stride

PICK, DRAW, ROWS, ACCEPT = map(int, (layout.PICK, layout.DRAW, layout.ROWS, layout.ACCEPT))
BLOCK, TILE, BRACKET = int(layout.BLOCK), int(layout.TILE), int(layout.BRACKET)

_MOST_QUICK_BLOCKS = 4096
_LONGEST_SHORTLIST = 1024


@dataclass
class Order:
    """Requests on the device, and what the host knows of them."""

    requests: Requests
    room: Room
    longest: int = 0
    """No history that a program reads is longer than this."""
    signed_seeds: bool = False
    """Whether a seed with its top bit set is negative, and so invalid."""
    slot_count: int = 0
    """How many requests `requests.slots` chooses among; 0 if row i has request i."""


def launch(
    rows: DeviceRows, order: Order, mode: int, top: int = 0, tokens: torch.Tensor | None = None
) -> Results:
    size, vocabulary, requests, room = rows.size, rows.vocabulary, order.requests, order.room
    blocks = triton.cdiv(vocabulary, BLOCK)
    tiles, width = triton.cdiv(blocks, TILE), max(triton.next_power_of_2(blocks), int(READERS))
    shortlist = min(2 * width, _LONGEST_SHORTLIST)
    is_precise = rows.logits.dtype == torch.float64
    is_quick = mode == PICK and room.is_quick and not is_precise and width <= _MOST_QUICK_BLOCKS
    head = vocabulary if room.whole or is_precise else min(room.span, order.longest) + room.named
    head, listed = min(head, vocabulary), min(max(room.listed, top, BRACKET), vocabulary)
    integers = max(blocks * BLOCK // 32 + head + max(head, listed), shortlist * 3 // 2)

    def empty(dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.empty((size, *shape), dtype=dtype, device=rows.device)

    scratch = Scratch(
        peaks=empty(torch.float32, blocks),
        tiles=empty(torch.float64 if is_precise else torch.float32, tiles, 3),
        integers=empty(torch.int32, integers),
        floats=empty(torch.float64, head + listed),
    )
    # An argument that goes unread still needs a tensor, and any other type would compile again.
    tokens = empty(torch.int64) if tokens is None else tokens
    logprobs, top_tokens = scratch.tiles, tokens
    if mode == ROWS:
        logprobs = empty(logprobs.dtype, vocabulary).fill_(-math.inf)
    elif mode == DRAW:
        logprobs = empty(logprobs.dtype, 2 + top).fill_(math.nan)
        top_tokens = empty(torch.int64, top).fill_(-1) if top else tokens
    state = _state_by_row(order) if room.states else requests.state
    results = Results(tokens, empty(torch.int32), state, logprobs, top_tokens)

    logits = _bits_of_bfloat16(rows.logits)
    mask = (scratch.integers, -1) if rows.mask is None else (rows.mask, row_stride(rows.mask))
    given = (logits, row_stride(logits), vocabulary, *mask)
    form = (rows.is_aligned, rows.mask is not None)
    asked = (requests, order.slot_count, int(order.signed_seeds))
    summarise[(size * tiles,)](*given, *asked[:2], scratch, mode, *form, num_warps=4, **EXACT)
    if is_quick:
        # With this many registers two programs share a multiprocessor, and 256 rows are one wave.
        pick_quickly[(size,)](
            *given, *asked, scratch, integers, tokens, *form, width, shortlist,
            num_warps=8, maxnreg=128, **EXACT,
        )  # fmt: skip
    negative = logits if rows.negative is None else _bits_of_bfloat16(rows.negative)
    negative_stride = -1 if rows.negative is None else row_stride(negative)
    run_programs[(size,)](
        *given, negative, negative_stride, *asked, requests.history.shape[1], room.states,
        scratch, integers, head, listed, results, mode, top, int(is_quick),
        num_warps=16, **EXACT,
    )  # fmt: skip
    return results


def record(order: Order, results: Results) -> None:
    """Move each row's request on by its token."""
    record_tokens[(len(results.tokens),)](
        results.tokens,
        results.state,
        order.requests,
        order.slot_count,
        order.requests.history.shape[1],
        order.room.states,
        **EXACT,
    )


def _state_by_row(order: Order) -> torch.Tensor:
    state, slots = order.requests.state, order.requests.slots
    return state[slots.clamp(0, order.slot_count - 1)] if order.slot_count else state.clone()


def _bits_of_bfloat16(logits: torch.Tensor) -> torch.Tensor:
    return logits.view(torch.int16) if logits.dtype == torch.bfloat16 else logits
