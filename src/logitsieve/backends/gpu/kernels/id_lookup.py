"""Looking up token ids in sorted lists, and phrases in the history.

A table of n phrases is n sorted ids, n values, n + 1 offsets, and then the phrases' other ids.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import tensor

from logitsieve.backends.gpu.kernels.layout import Header, Instruction, Requests


class TokenHistory(NamedTuple):
    tokens: tensor
    prompt_length: tensor
    length: tensor


@triton.jit
def history_of(
    requests: Requests, slot: tensor, capacity: tensor, header: Header
) -> tuple[TokenHistory, tensor]:
    """A history that is safe to read, and whether it is the request's."""
    prompt_length = tl.load(requests.prompt_lengths + slot).to(tl.int32)
    length = prompt_length + tl.load(requests.generated_lengths + slot).to(tl.int32)
    fits = (prompt_length >= 0) & (~header.reads_history | (length <= capacity))
    tokens = requests.history + slot * capacity
    return TokenHistory(tokens, tl.where(fits, prompt_length, 0), tl.where(fits, length, 0)), fits


@triton.jit
def first_editable(header: Header, history: TokenHistory) -> tensor:
    """Where the part of the history begins whose tokens some op may edit."""
    start = tl.where(header.sees_prompt, 0, history.prompt_length)
    return tl.maximum(start, history.length - header.span)


@triton.jit
def find(sorted_ids: tensor, count: tensor, ids: tensor) -> tuple[tensor, tensor]:
    """The first position that holds each id, and whether there is one."""
    offset, left = ids * 0, count
    while left > 1:
        half = left >> 1
        offset += tl.where(tl.load(sorted_ids + offset + (half - 1)).to(tl.int32) < ids, half, 0)
        left -= half
    return offset, tl.load(sorted_ids + offset, offset < count, -1).to(tl.int32) == ids


@triton.jit
def first_seen(history: TokenHistory, op: Instruction) -> tensor:
    """Where the part of the history that an op sees begins."""
    start = tl.where(op.sees_prompt, 0, history.prompt_length)
    return tl.maximum(start, history.length - op.window)


@triton.jit
def phrase_length(op: Instruction, entries: tensor, live: tensor) -> tuple[tensor, tensor]:
    """How many other ids each phrase has, and their offset in the table."""
    offsets = op.table + 2 * op.entries + entries
    start = tl.load(offsets, live, 0).to(tl.int32)
    return tl.load(offsets + 1, live, 0).to(tl.int32) - start, start


@triton.jit
def phrase_matches(
    op: Instruction,
    entries: tensor,
    live: tensor,
    history: TokenHistory,
    positions: tensor,
    direction: tl.constexpr,
) -> tuple[tensor, tensor]:
    """Whether each phrase's other ids follow a position in the history, and how many they are."""
    length, start = phrase_length(op, entries, live)
    end = positions + direction * length
    fits = (end >= first_seen(history, op)) & (end < history.length)
    matches, done = live & (fits | (length == 0)), 0
    while tl.max(tl.where(matches, length, 0)) > done:
        going = matches & (done < length)
        wanted = tl.load(op.table + start + done, going, 0).to(tl.int32)
        done += 1
        matches &= wanted == tl.load(history.tokens + positions + direction * done, going, 0)
    return matches, length


@triton.jit
def next_phrases(
    op: Instruction, entries: tensor, live: tensor, ids: tensor
) -> tuple[tensor, tensor]:
    """Move on to each id's next phrase."""
    entries += 1
    following = tl.load(op.table + entries, live & (entries < op.entries), -1)
    return entries, following.to(tl.int32) == ids
