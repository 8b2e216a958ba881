"""Choosing each request's branch of a `Between`, as `stages.control.SpanTracker` does.

The table has `BRANCH_TABLE`, the budget, the lengths of the start, the end and the closing, the ids
of the start and the end, and then each branch's offset from the table.
"""

import triton
import triton.language as tl
from triton.language import tensor

from logitsieve.backends.gpu.kernels.layout import BRANCH_TABLE, CHUNK, Requests, integer
from logitsieve.backends.gpu.kernels.numbers import truth

_NONE = tl.constexpr(2**30)


@triton.jit
def _stops_at(text: tensor, stops: tensor, length: tensor, marker: tensor, size: tensor) -> tensor:
    """Whether the marker's last token comes just before each of these indices."""
    found, done = (stops <= length) & (stops >= size), 0
    while done < size:
        found &= tl.load(text + stops - size + done, found, -1) == integer(marker + done)
        done += 1
    return found


@triton.jit(do_not_specialize=["history_capacity"])
def choose_branches(requests: Requests, history_capacity: tensor, starts: tensor) -> None:
    """Write where the program starts that each request is to run."""
    slot = tl.program_id(0).to(tl.int64)
    start = tl.load(requests.starts + slot)
    table = requests.programs + start
    if truth(integer(table) == BRANCH_TABLE):
        budget, start_size, end_size = integer(table + 1), integer(table + 2), integer(table + 3)
        prompt = tl.maximum(tl.load(requests.prompt_lengths + slot), 0)
        length = prompt + tl.load(requests.generated_lengths + slot)
        prompt, length = prompt.to(tl.int32), tl.minimum(length, history_capacity).to(tl.int32)
        text = requests.history + slot * history_capacity
        inside, opened, spent, done = 0, 0, 0, 0
        while done < length:
            stops = done + 1 + tl.arange(0, CHUNK)
            opens = _stops_at(text, stops, length, table + 5, start_size)
            closes = _stops_at(text, stops, length, table + 5 + start_size, end_size)
            opens &= ~closes | (start_size > end_size)
            stop = tl.min(tl.where(opens | closes, stops, _NONE))
            while stop < _NONE:
                is_start = tl.max((opens & (stops == stop)).to(tl.int32))
                size = tl.where(is_start > 0, start_size, end_size)
                spent += inside * tl.maximum(stop - size - opened, 0)
                inside, opened = is_start, tl.maximum(stop, prompt)
                stop = tl.min(tl.where((opens | closes) & (stops > stop), stops, _NONE))
            done += CHUNK
        over = spent + length - opened - tl.maximum(budget, spent)
        forced = 2 + tl.maximum(over, 0) % integer(table + 4)
        branch = tl.where((inside > 0) & (over >= 0), forced, inside)
        start += integer(table + 5 + start_size + end_size + branch)
    tl.store(starts + slot, start)
