"""The third kernel: any program, with one thread block for each row."""

import triton
import triton.language as tl
from triton.language import tensor

from logitsieve.backends.gpu.kernels.block_maxima import raw_logprob_of, raw_top_of
from logitsieve.backends.gpu.kernels.edits import EditInputs, has_nan
from logitsieve.backends.gpu.kernels.id_lookup import history_of
from logitsieve.backends.gpu.kernels.interpreter import Run, advance, execute, gumbel_max
from logitsieve.backends.gpu.kernels.layout import (
    ACCEPT,
    ALL_MASKED,
    BAD_ARGUMENT,
    BLOCK,
    CHANCES_AT,
    CHUNK,
    DRAW,
    FLAGGED,
    INFINITE,
    NAN,
    ROWS,
    Header,
    Requests,
    Results,
    Scratch,
    read_header,
    read_instruction,
)
from logitsieve.backends.gpu.kernels.noise import Stream, gate
from logitsieve.backends.gpu.kernels.numbers import INF, double, store_logprobs, truth
from logitsieve.backends.gpu.kernels.ranking import sort_best
from logitsieve.backends.gpu.kernels.reductions import RowStats, log_probability, measure
from logitsieve.backends.gpu.kernels.request import MaskedLogits, find_slot, program_of, stream_of
from logitsieve.backends.gpu.kernels.row import Row, next_tile, start_sweep, value_of
from logitsieve.backends.gpu.kernels.sparse_list import fill, list_editable

_DRAWING, _WATCH, _FIRST_BRANCH = map(tl.constexpr, range(3))

_NUMBERS = """stride vocabulary mask_stride negative_stride slot_count signed_seeds
    history_capacity state_capacity integers_stride list_capacity sorted_capacity mode top_count
    after_fast_path""".split()


# Nothing is specialised, so that this, the slowest to compile, compiles once for each dtype.
@triton.jit(
    do_not_specialize=_NUMBERS, do_not_specialize_on_alignment=["logits", "mask", "negative"]
)
def run_programs(
    logits: tensor,
    stride: tensor,
    vocabulary: tensor,
    mask: tensor,
    mask_stride: tensor,
    negative: tensor,
    negative_stride: tensor,
    requests: Requests,
    slot_count: tensor,
    signed_seeds: tensor,
    history_capacity: tensor,
    state_capacity: tensor,
    scratch: Scratch,
    integers_stride: tensor,
    list_capacity: tensor,
    sorted_capacity: tensor,
    results: Results,
    mode: tensor,
    top_count: tensor,
    after_fast_path: tensor,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    earlier = tl.load(results.tokens + index, (after_fast_path > 0) | (mode == ACCEPT), 0)
    if (after_fast_path > 0) & (earlier >= 0):
        return
    slot, found = find_slot(requests, index, slot_count)
    stream, valid = stream_of(requests, slot, signed_seeds)
    program = program_of(requests, slot)
    header = read_header(program, logits)
    history, fits = history_of(requests, slot, history_capacity, header)
    valid &= found & fits & (earlier < vocabulary) & ((earlier >= 0) | (mode != ACCEPT))
    valid &= ~header.is_guided | (negative_stride >= 0)
    given = MaskedLogits(
        logits + index * stride, vocabulary, mask + index * mask_stride, truth(mask_stride >= 0)
    )

    logprobs_at = results.logprobs + index * tl.where(mode == ROWS, vocabulary, 2 + top_count)
    top_tokens_at = results.top_tokens + index * top_count
    raw_top = raw_top_of(scratch, index, vocabulary)
    error_code, token = tl.where(valid, tl.where(raw_top > -INF, 0, ALL_MASKED), BAD_ARGUMENT), 0
    if valid & (raw_top == INF):
        error_code = tl.where(has_nan(given.logits, vocabulary), NAN, INFINITE)
    if error_code == 0:
        blocks = tl.cdiv(vocabulary, BLOCK)
        bits = scratch.integers + index * integers_stride
        list_ids = bits + blocks * (BLOCK // 32)
        list_values = scratch.floats + index * (list_capacity + sorted_capacity)
        row = Row(
            MaskedLogits(given.logits, vocabulary, bits, tl.full((), 1, tl.int1)),
            scratch.maxima + index * blocks,
            blocks,
            list_ids,
            list_values,
            list_editable(header, history, vocabulary, bits, list_ids),
            list_ids + list_capacity,  # The marks and the sorted ids are never in use together.
            list_ids + list_capacity,
            list_values + list_capacity,
            sorted_capacity,
        )
        run = Run(
            program,
            header.ops,
            header.whole,
            _draw_gates(program, header, stream),
            requests.state + slot * state_capacity,
            results.state + index * state_capacity,
            tl.where(mode == ACCEPT, earlier, 0).to(tl.int32),
        )
        inputs = EditInputs(history, negative + index * negative_stride)
        error_code, token = _serve(
            row, given, header, run, inputs, stream, mode, logprobs_at, top_tokens_at, top_count
        )
        if (error_code == 0) & (mode == DRAW):
            raw = raw_logprob_of(scratch, index, given.logits, vocabulary, raw_top, token)
            store_logprobs(logprobs_at + 1, raw, True)
    tl.debug_barrier()
    if (error_code != 0) & (mode == DRAW):
        _write_blanks(logprobs_at, top_tokens_at, top_count)
    tl.store(results.tokens + index, tl.where(error_code == 0, token, FLAGGED))
    tl.store(results.error_codes + index, error_code)


@triton.jit
def _write_blanks(logprobs_at: tensor, top_tokens_at: tensor, top_count: tensor) -> None:
    done = 0
    while done < 2 + top_count:
        slots = done + tl.arange(0, CHUNK)
        tl.store(logprobs_at + slots, float("nan"), slots < 2 + top_count)
        tl.store(top_tokens_at + slots, FLAGGED, slots < top_count)
        done += CHUNK


@triton.jit
def _draw_gates(program: tensor, header: Header, stream: Stream) -> tensor:
    fired = 0
    if header.gates > 0:
        nth = tl.arange(0, 4)
        fired = tl.sum(
            (gate(stream, nth) < tl.load(program + CHANCES_AT + nth)).to(tl.int32) << nth
        )
    return fired


@triton.jit
def _log_chance(program: tensor, header: Header, gates: tensor) -> tensor:
    nth = tl.arange(0, 4)
    chances = tl.load(program + CHANCES_AT + nth)
    return tl.sum(tl.log(tl.where((gates >> nth) & 1 != 0, chances, 1 - chances)))


@triton.jit
def _serve(
    row: Row,
    given: MaskedLogits,
    header: Header,
    drawn: Run,
    inputs: EditInputs,
    stream: Stream,
    mode: tensor,
    logprobs_at: tensor,
    top_tokens_at: tensor,
    top_count: tensor,
) -> tuple[tensor, tensor]:
    """Give the error code and the token. That can take several passes through the program.

    The first follows the gates and draws. Feedback then watches the token go through. Last, a
    mixture's probabilities need a pass for each way that its gates can fall.
    """
    branches = tl.where(
        (mode == ROWS) | ((mode == DRAW) & (header.gates > 0)), 1 << header.gates, 0
    )
    turn, is_used = tl.where(mode == ROWS, _FIRST_BRANCH, _DRAWING), tl.full((), 0, tl.int1)
    error_code, token, logprob, mixed = 0, drawn.watched, double(-INF), double(-INF)
    while (turn < branches + _FIRST_BRANCH) & (error_code == 0):
        gates, log_chance = drawn.gates, double(0.0)
        if turn >= _FIRST_BRANCH:
            gates = turn - _FIRST_BRANCH
            log_chance = _log_chance(drawn.program, header, gates)
        watches = turn == _WATCH
        if tl.where(watches, (header.watched > 0) & (logprob > -INF), log_chance > -INF):
            fill(row, given, header.whole, is_used)
            is_used = tl.full((), 1, tl.int1)
            ops, watched = (
                tl.where(watches, header.watched, header.ops),
                tl.where(watches, token, -1),
            )
            run = Run(
                drawn.program, ops, header.whole, gates, drawn.state, drawn.next_state, watched
            )
            failure, top, scale, count = execute(row, run, inputs)
            error_code = tl.where((turn == _DRAWING) | (mode == ROWS), failure, 0)
            if (failure == 0) & ~watches:
                if (turn == _DRAWING) & (mode != ACCEPT):
                    token = gumbel_max(row, stream, top, scale)
                # Mirostat at the end of a chain learns from the final probability.
                learns = (turn == _DRAWING) & header.learns_last
                now = measure(row, top, scale, count, learns | (mode == DRAW) | (mode == ROWS))
                if mode == ROWS:
                    _add_row(row, now, log_chance, logprobs_at)
                else:
                    found = log_probability(now, value_of(row, token))
                    if turn == _DRAWING:
                        logprob = found
                    else:
                        mixed = _add_logs(mixed, found + log_chance)
                    if learns & (found > -INF):
                        last = read_instruction(run.program, ops - 1)
                        state = tl.load(run.state + last.slot)
                        tl.store(run.next_state + last.slot, advance(last, state, found))
                    if (turn == _DRAWING) & (top_count > 0):
                        _write_top(row, now, logprobs_at + 2, top_tokens_at, top_count)
        turn += 1
    if (error_code == 0) & (mode == DRAW):
        store_logprobs(logprobs_at, tl.where(header.gates > 0, mixed, logprob), True)
    return error_code, token


@triton.jit
def _add_logs(a: tensor, b: tensor) -> tensor:
    larger, smaller = tl.maximum(a, b), tl.minimum(a, b)
    both = tl.minimum(larger + tl.log(1 + tl.exp(smaller - larger)), 0.0)
    return tl.where(smaller > -INF, both, larger)


@triton.jit(noinline=True)
def _add_row(row: Row, now: RowStats, log_chance: tensor, logprobs_at: tensor) -> None:
    tl.debug_barrier()
    sweep = start_sweep()
    while sweep.more:
        x, ids, sweep = next_tile(row, sweep, double(-INF))
        logprobs = log_probability(now, x) + log_chance
        if log_chance < 0:
            logprobs = _add_logs(tl.load(logprobs_at + ids, x > -INF, 0).to(tl.float64), logprobs)
        tl.debug_barrier()
        store_logprobs(logprobs_at + ids, logprobs, x > -INF)


@triton.jit
def _write_top(
    row: Row, now: RowStats, logprobs_at: tensor, tokens_at: tensor, count: tensor
) -> None:
    listed, done = sort_best(row, now, count), 0
    while done < count:
        slots = done + tl.arange(0, CHUNK)
        x = tl.load(row.sorted_values + slots, slots < listed, -INF)
        store_logprobs(logprobs_at + slots, log_probability(now, x), slots < count)
        tl.store(
            tokens_at + slots, tl.load(row.sorted_ids + slots, slots < listed, -1), slots < count
        )
        done += CHUNK
