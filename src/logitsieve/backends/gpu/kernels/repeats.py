"""What the history says of each token in the list. The answers go in `row.marks`."""

import triton
import triton.language as tl
from triton.language import tensor

from logitsieve.backends.gpu.kernels.id_lookup import (
    TokenHistory,
    find,
    first_seen,
    next_phrases,
    phrase_matches,
)
from logitsieve.backends.gpu.kernels.layout import CHUNK, Instruction
from logitsieve.backends.gpu.kernels.row import Row

_POSITIONS, _STRETCH = tl.constexpr(256), tl.constexpr(16)


@triton.jit
def _clear(marks: tensor, size: tensor, value: tl.constexpr, stride: tl.constexpr) -> None:
    done = 0
    while done < size:
        slots = done + tl.arange(0, stride)
        tl.store(marks + slots, value, slots < size)
        done += stride
    tl.debug_barrier()


@triton.jit
def count_seen(
    list_ids: tensor,
    size: tensor,
    marks: tensor,
    op: Instruction,
    history: TokenHistory,
    stride: tl.constexpr,
) -> None:
    """How often each token was seen."""
    _clear(marks, size, 0, stride)
    done = first_seen(history, op)
    while done < history.length:
        positions = done + tl.arange(0, stride)
        ids = tl.load(history.tokens + positions, positions < history.length, -2)
        slots, found = find(list_ids, size, ids)
        tl.atomic_add(marks + slots, 1, found, sem="relaxed")
        done += stride
    tl.debug_barrier()


@triton.jit(noinline=True)
def mark_counts(row: Row, op: Instruction, history: TokenHistory) -> None:
    tl.debug_barrier()
    count_seen(row.list_ids, row.list_size, row.marks, op, history, CHUNK)


@triton.jit(noinline=True)
def mark_newest(row: Row, op: Instruction, history: TokenHistory) -> None:
    """One more than each token's newest position; 0 if unseen."""
    tl.debug_barrier()
    _clear(row.marks, row.list_size, 0, CHUNK)
    done = first_seen(history, op)
    while done < history.length:
        positions = done + tl.arange(0, CHUNK)
        ids = tl.load(history.tokens + positions, positions < history.length, -2)
        slots, found = find(row.list_ids, row.list_size, ids)
        tl.atomic_max(row.marks + slots, positions + 1, found, sem="relaxed")
        done += CHUNK
    tl.debug_barrier()


@triton.jit(noinline=True)
def mark_repeats(row: Row, op: Instruction, history: TokenHistory) -> None:
    """The longest ending of the history that each token has followed before; -1 if unseen."""
    tl.debug_barrier()
    _clear(row.marks, row.list_size, -1, CHUNK)
    start, end, reach = first_seen(history, op), history.length, _reach(op, history)
    while end > start:
        positions = end - 1 - tl.arange(0, _POSITIONS)
        ids = tl.load(history.tokens + positions, positions >= start, -2)
        slots, going = find(row.list_ids, row.list_size, ids)
        most = tl.minimum(reach, positions - start)
        # A position is followed up only if it could beat its token's mark. Without this, text
        # that is stuck in a loop would take time quadratic in its length.
        to_beat = tl.load(row.marks + slots, going, 0)
        going &= (most > to_beat) & _agree(history, positions, to_beat, going & (most > to_beat))
        counted, lengths, done = going, tl.zeros((_POSITIONS,), tl.int32), 0
        while tl.max(going.to(tl.int32)) > 0:
            backs = done + tl.arange(0, _STRETCH)[None, :]
            inside = going[:, None] & (backs < most[:, None])
            same = inside & _agree(history, positions[:, None], backs, inside)
            done += _STRETCH
            lengths = tl.where(going, tl.min(tl.where(same, done, backs), 1), lengths)
            going &= lengths == done
        tl.debug_barrier()
        tl.atomic_max(row.marks + slots, lengths, counted, sem="relaxed")
        tl.debug_barrier()
        end -= _POSITIONS


@triton.jit
def _agree(history: TokenHistory, positions: tensor, backs: tensor, live: tensor) -> tensor:
    """Whether the token `backs` + 1 before a position is the one as far before the end."""
    live &= backs >= 0
    earlier = tl.load(history.tokens + (positions - 1 - backs), live, 0)
    return earlier == tl.load(
        history.tokens + (positions * 0 + history.length - 1 - backs), live, 0
    )


@triton.jit
def _reach(op: Instruction, history: TokenHistory) -> tensor:
    """How long a repeat can be: up to the breaker that starts latest, the longest if several do."""
    start = tl.maximum(first_seen(history, op), history.length - op.longest - op.k)
    reach, end = op.longest, tl.where(op.entries > 0, history.length, start)
    while end > start:
        positions = end - 1 - tl.arange(0, _POSITIONS)
        ids = tl.load(history.tokens + positions, positions >= start, -2)
        entries, live = find(op.table, op.entries, ids)
        lasts = tl.full((_POSITIONS,), -1, tl.int32)
        while tl.max(live.to(tl.int32)) > 0:
            matches, length = phrase_matches(op, entries, live, history, positions, 1)
            lasts = tl.where(matches, tl.maximum(lasts, positions + length), lasts)
            entries, live = next_phrases(op, entries, live, ids)
        latest = tl.max(tl.where(lasts >= 0, positions, -1))
        end -= _POSITIONS
        if latest >= 0:
            last = tl.max(tl.where(positions == latest, lasts, -1))
            reach, end = tl.minimum(reach, history.length - 1 - last), start
    return reach
