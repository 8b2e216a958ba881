"""Sizing the scratch memory and launching the kernels. Nothing here waits for the device."""

import math
from dataclasses import dataclass

import torch
import triton

from logitsieve.backends.gpu.encoding import Capacity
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
class LaunchArguments:
    """Requests on the device, and what the host knows of them."""

    requests: Requests
    capacity: Capacity
    longest: int = 0
    """No history that a program reads is longer than this."""
    signed_seeds: bool = False
    """Whether a seed with its top bit set is negative, and so invalid."""
    slot_count: int = 0
    """How many requests `requests.slots` chooses among; 0 if row i has request i."""


def launch(
    rows: DeviceRows,
    arguments: LaunchArguments,
    mode: int,
    top: int = 0,
    tokens: torch.Tensor | None = None,
) -> Results:
    size, vocabulary = rows.size, rows.vocabulary
    requests, capacity = arguments.requests, arguments.capacity
    blocks = triton.cdiv(vocabulary, BLOCK)
    tiles, width = triton.cdiv(blocks, TILE), max(triton.next_power_of_2(blocks), int(READERS))
    shortlist = min(2 * width, _LONGEST_SHORTLIST)
    is_precise = rows.logits.dtype == torch.float64
    is_quick = mode == PICK and capacity.is_quick and not is_precise and width <= _MOST_QUICK_BLOCKS
    editable = min(min(capacity.span, arguments.longest) + capacity.named, vocabulary)
    listed = vocabulary if capacity.whole or is_precise else editable
    sortable = min(max(capacity.sortable, top, BRACKET), vocabulary)
    integers = max(blocks * BLOCK // 32 + listed + max(listed, sortable), shortlist * 3 // 2)

    def empty(dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.empty((size, *shape), dtype=dtype, device=rows.device)

    scratch = Scratch(
        peaks=empty(torch.float32, blocks),
        tiles=empty(torch.float64 if is_precise else torch.float32, tiles, 3),
        integers=empty(torch.int32, integers),
        floats=empty(torch.float64, listed + sortable),
    )
    # An argument that goes unread still needs a tensor, and any other type would compile again.
    tokens = empty(torch.int64) if tokens is None else tokens
    logprobs, top_tokens = scratch.tiles, tokens
    if mode == ROWS:
        logprobs = empty(logprobs.dtype, vocabulary).fill_(-math.inf)
    elif mode == DRAW:
        logprobs = empty(logprobs.dtype, 2 + top).fill_(math.nan)
        top_tokens = empty(torch.int64, top).fill_(-1) if top else tokens
    state = _state_by_row(arguments) if capacity.states else requests.state
    results = Results(tokens, empty(torch.int32), state, logprobs, top_tokens)

    logits = _bits_of_bfloat16(rows.logits)
    mask = (scratch.integers, -1) if rows.mask is None else (rows.mask, row_stride(rows.mask))
    given = (logits, row_stride(logits), vocabulary, *mask)
    form = (rows.is_aligned, rows.mask is not None)
    asked = (requests, arguments.slot_count, int(arguments.signed_seeds))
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
        *given, negative, negative_stride, *asked, requests.history.shape[1], capacity.states,
        scratch, integers, listed, sortable, results, mode, top, int(is_quick),
        num_warps=16, **EXACT,
    )  # fmt: skip
    return results


def record(arguments: LaunchArguments, results: Results) -> None:
    """Move each row's request on by its token."""
    record_tokens[(len(results.tokens),)](
        results.tokens,
        results.state,
        arguments.requests,
        arguments.slot_count,
        arguments.requests.history.shape[1],
        arguments.capacity.states,
        **EXACT,
    )


def _state_by_row(arguments: LaunchArguments) -> torch.Tensor:
    state, slots, count = arguments.requests.state, arguments.requests.slots, arguments.slot_count
    return state[slots.clamp(0, count - 1)] if count else state.clone()


def _bits_of_bfloat16(logits: torch.Tensor) -> torch.Tensor:
    return logits.view(torch.int16) if logits.dtype == torch.bfloat16 else logits
