"""Sizing the scratch memory and launching the kernels. Nothing here waits for the device."""

import functools
import math
import operator
from collections.abc import Hashable
from dataclasses import dataclass

import torch

from logitsieve.backends.gpu.cached_launcher import Launcher
from logitsieve.backends.gpu.device_logits import DeviceLogits, row_stride
from logitsieve.backends.gpu.encoding import Capacity
from logitsieve.backends.gpu.kernels import block_maxima, layout
from logitsieve.backends.gpu.kernels.branches import choose_branches
from logitsieve.backends.gpu.kernels.fast_path.kernel import run_fast_path
from logitsieve.backends.gpu.kernels.general import run_programs
from logitsieve.backends.gpu.kernels.history_updates import record_tokens
from logitsieve.backends.gpu.kernels.layout import Requests, Results, Scratch

SAMPLE, DRAW, ROWS, ACCEPT = map(int, (layout.SAMPLE, layout.DRAW, layout.ROWS, layout.ACCEPT))
BLOCK, TILE, BRACKET = int(layout.BLOCK), int(layout.TILE), int(layout.BRACKET)
SHORTLIST, TILE_WORDS = int(layout.SHORTLIST), int(block_maxima.TILE_WORDS)

_FEWEST_FAST_BLOCKS, _MOST_FAST_BLOCKS = 64, 4096

_summarise = Launcher(block_maxima.summarise, num_warps=4)
# With more warps, or a limit that lets two programs share a multiprocessor, its registers spill.
_run_fast_path = Launcher(run_fast_path, num_warps=8)
_run_programs = Launcher(run_programs, num_warps=16)
_choose_branches = Launcher(choose_branches)
_record_tokens = Launcher(record_tokens)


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
    rows: DeviceLogits,
    arguments: LaunchArguments,
    mode: int,
    top: int = 0,
    tokens: torch.Tensor | None = None,
) -> Results:
    size, vocabulary, device = rows.size, rows.vocabulary, rows.device
    capacity = arguments.capacity
    requests = _with_branches(arguments.requests) if capacity.has_branches else arguments.requests
    blocks = -(-vocabulary // BLOCK)
    tiles, width = -(-blocks // TILE), max(1 << (blocks - 1).bit_length(), _FEWEST_FAST_BLOCKS)
    is_precise = rows.logits.dtype == torch.float64
    can_take_fast_path = mode in (SAMPLE, DRAW) and not is_precise and width <= _MOST_FAST_BLOCKS
    has_fast_path = int(can_take_fast_path and capacity.has_fast_path)
    editable = min(min(capacity.span, arguments.longest) + capacity.named, vocabulary)
    listed = vocabulary if capacity.whole or is_precise else editable
    sortable = min(max(capacity.sortable, top, BRACKET), vocabulary)
    room = SHORTLIST // 2 if has_fast_path and (capacity.span or capacity.named) else 0
    integers = max(blocks * BLOCK // 32 + listed + max(listed, sortable, room), SHORTLIST)

    def empty(dtype: torch.dtype, length: int) -> torch.Tensor:
        return torch.empty(size, length, dtype=dtype, device=device)

    floats = torch.float64 if is_precise else torch.float32
    scratch = Scratch(
        maxima=empty(torch.float32, blocks),
        tiles=empty(floats, tiles * TILE_WORDS),
        integers=empty(torch.int32, integers),
        floats=empty(torch.float64, listed + sortable),
    )
    # An argument that goes unread still needs a tensor, and any other type would compile again.
    tokens = torch.empty(size, dtype=torch.int64, device=device) if tokens is None else tokens
    logprobs = scratch.tiles
    if mode == ROWS:
        logprobs = empty(floats, vocabulary).fill_(-math.inf)
    elif mode == DRAW:
        logprobs = empty(floats, 2 + top)
    state = _state_by_row(arguments) if capacity.states else requests.state
    error_codes = torch.empty(size, dtype=torch.int32, device=device)
    results = Results(
        tokens, error_codes, state, logprobs, empty(torch.int64, top) if top else tokens
    )

    logits = _bits_of_bfloat16(rows.logits)
    negative = logits if rows.negative is None else _bits_of_bfloat16(rows.negative)
    mask = scratch.integers if rows.mask is None else rows.mask
    stride, mask_stride = row_stride(logits), -1 if rows.mask is None else row_stride(mask)
    negative_stride = -1 if rows.negative is None else row_stride(negative)
    given = (logits, stride, vocabulary, mask, mask_stride)
    slot_count, history = arguments.slot_count, requests.history.shape[1]
    asked = (requests, slot_count, int(arguments.signed_seeds), history)
    sizes = (scratch, integers, listed, sortable)

    form: Hashable = None
    if (
        _are_aligned(*requests, tokens, state)
        and max(stride, mask_stride, negative_stride, history) < 2**31
    ):
        form = (device, logits.dtype, vocabulary, logits.data_ptr() % 16 == 0)
    _summarise(
        form, size * tiles, *given, requests, slot_count, history, scratch, integers, mode,
        has_fast_path, rows.is_aligned,
    )  # fmt: skip
    if has_fast_path:
        _run_fast_path(
            form, size, *given, *asked, *sizes, results, mode, top, rows.is_aligned, width
        )
    _run_programs(
        form, size, *given, negative, negative_stride, *asked, capacity.states, *sizes, results,
        mode, top, has_fast_path,
    )  # fmt: skip
    return results


def record(arguments: LaunchArguments, results: Results) -> None:
    """Move each row's request on by its token."""
    requests, tokens, state = arguments.requests, results.tokens, results.state
    history = requests.history.shape[1]
    form = tokens.device if _are_aligned(*requests, tokens, state) and history < 2**31 else None
    numbers = (arguments.slot_count, history, arguments.capacity.states)
    _record_tokens(form, tokens.shape[0], tokens, state, requests, *numbers)


def _with_branches(requests: Requests) -> Requests:
    starts, (count, history) = torch.empty_like(requests.starts), requests.history.shape
    form = starts.device if _are_aligned(*requests, starts) and history < 2**31 else None
    _choose_branches(form, count, requests, history, starts)
    return requests._replace(starts=starts)


def _are_aligned(*tensors: torch.Tensor) -> bool:
    return not functools.reduce(operator.or_, map(torch.Tensor.data_ptr, tensors)) % 16


def _state_by_row(arguments: LaunchArguments) -> torch.Tensor:
    state, slots, count = arguments.requests.state, arguments.requests.slots, arguments.slot_count
    return state[slots.clamp(0, count - 1)] if count else state.clone()


def _bits_of_bfloat16(logits: torch.Tensor) -> torch.Tensor:
    return logits.view(torch.int16) if logits.dtype == torch.bfloat16 else logits
