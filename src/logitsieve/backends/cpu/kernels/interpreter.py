"""Runs a lowered program on each row of a call. One compiled copy serves every chain."""

import math

import numpy as np

from logitsieve.backends.cpu.build.functions import kernel
from logitsieve.backends.cpu.build.memory import address_of, advance, doubles_at
from logitsieve.backends.cpu.constants import BLOCK, ERROR_CODES, RANDOM_GATES, ErrorCode, Kind
from logitsieve.backends.cpu.kernels.block_maxima import summarise
from logitsieve.backends.cpu.kernels.cuts import cut, cut_top, scale
from logitsieve.backends.cpu.kernels.dense_edits import curve, rewrite
from logitsieve.backends.cpu.kernels.gumbel_max import draw_token
from logitsieve.backends.cpu.kernels.history_matching import has_valid_ids, instruction
from logitsieve.backends.cpu.kernels.input_row import read_block
from logitsieve.backends.cpu.kernels.noise import gate
from logitsieve.backends.cpu.kernels.reductions import input_mass
from logitsieve.backends.cpu.kernels.results import (
    logprob_of,
    normaliser,
    write_kept,
    write_logits,
    write_row,
    write_top,
)
from logitsieve.backends.cpu.kernels.row import INF, logit_of_token, top_raw
from logitsieve.backends.cpu.kernels.smoothing import SMOOTHING, smooth
from logitsieve.backends.cpu.kernels.sparse_edits import edit
from logitsieve.backends.cpu.layout import (
    DRAW,
    LEARNED,
    LOGITS,
    LOGPROB,
    LOGPROBS,
    PROBS,
    RAW_LOGPROB,
    SAMPLE,
    SCORE_AND_RAW,
    BatchHeader,
    Row,
    RowJob,
)

SCALE, CEILING, EDIT = map(int, (Kind.SCALE, Kind.CEILING, Kind.EDIT))
FLOOR, REWRITE, CURVE = map(int, (Kind.FLOOR, Kind.REWRITE, Kind.CURVE))
NAN, INFINITE, ALL_MASKED = map(int, (ErrorCode.NAN, ErrorCode.INFINITE, ErrorCode.ALL_MASKED))
MASK_LEFT_NONE, STAGE_LEFT_NONE = int(ErrorCode.MASK_LEFT_NONE), int(ErrorCode.STAGE_LEFT_NONE)
UNKNOWN_RULE, BAD_ARGUMENT = int(ErrorCode.UNKNOWN_RULE), int(ErrorCode.BAD_ARGUMENT)


@kernel
def execute(row: Row, call: BatchHeader, job: RowJob, stop: int) -> int:
    """Apply the first `stop` instructions. Returns 0, or an error's token."""
    row.uncut_mass = 0.0
    for index in range(stop):
        op = instruction(job, index)
        if op.gate >= 0:
            is_random = call.gates == RANDOM_GATES
            if not (gate(job, op.gate) < op.chance if is_random else call.gates >> op.gate & 1):
                continue
        state, error_code, known = job.state[op.slot] if op.slot >= 0 else 0.0, 0, True
        if op.kind == SCALE:
            known = scale(row, op)
        elif op.kind == EDIT:
            known = edit(row, op, job)
        elif op.kind == REWRITE:
            error_code = rewrite(row, op, job)
        elif op.rule == SMOOTHING:
            smooth(row, op)
        elif op.kind == CURVE:
            error_code = curve(row, op, job, state)
        elif op.kind == CEILING:
            known = cut_top(row, op)
        else:
            known = cut(row, op, state)
        if op.kind != FLOOR:
            row.uncut_mass = 0.0
        if not known:
            error_code = UNKNOWN_RULE
        elif not error_code and (row.overflowed or (row.size == 0 and top_raw(row) == -INF)):
            error_code = STAGE_LEFT_NONE  # If room ran out, the caller does not look at this.
        if error_code:
            return -(error_code + ERROR_CODES * op.stage)
    return 0


@kernel
def run_row(row: Row, call: BatchHeader, job: RowJob, source: int) -> int:
    """Returns the row's token or its error code. Other results go to `job.out`."""
    row.source, row.storage, row.mask = source, call.storage, job.mask
    row.reports_logits = call.mode == LOGITS
    length, masked = job.program.length, address_of(job.mask) != 0
    if call.checks_ids and not has_valid_ids(job, row.vocabulary):
        return -BAD_ARGUMENT
    raw_top = summarise(row)
    if not abs(raw_top) < INF:
        return -INFINITE if raw_top > 0 else -ALL_MASKED if raw_top < 0 else -NAN
    if masked and top_raw(row) == -INF:
        return -MASK_LEFT_NONE

    rejects = call.mode == SAMPLE and job.program.rejection_top_p >= 0
    stop = job.program.rejection_top_p if rejects else length
    token = execute(row, call, job, stop)
    if token < 0:
        return token
    if call.mode == LOGITS:
        write_logits(row, doubles_at(job.out))
        return 0
    whole_row = call.mode == LOGPROBS or call.mode == PROBS
    if not whole_row:
        drawn = job.token == DRAW
        token = draw_token(row, job, instruction(job, stop), rejects) if drawn else job.token
    if call.mode == SAMPLE:
        return token
    top, log_total = normaliser(row)
    if whole_row:
        write_row(row, job.out, top, log_total, call.mode == PROBS)
        return 0

    out = doubles_at(job.out)
    out[LOGPROB] = logprob_of(logit_of_token(row, token), top, log_total)
    if call.mode == SCORE_AND_RAW:
        raw_log_total = log_total  # With no op and no mask, the model's own sum is the chain's.
        if length or masked:
            raw_log_total = math.log(input_mass(row, source, call.storage, raw_top))
        raw = read_block(row, source, call.storage, token // BLOCK, row.spare)[token % BLOCK]
        out[RAW_LOGPROB] = logprob_of(np.float64(raw), raw_top, raw_log_total)
    if address_of(job.kept):
        write_kept(row, job.kept)
    if call.top:
        write_top(row, advance(out, LEARNED + call.slots), call.top, top, log_total)

    # A feedback op in mid-chain needs the token's probability there, so run the row again up to it.
    for index in range(length):
        op = instruction(job, index)
        if op.slot >= 0 and not row.overflowed:
            logprob = out[LOGPROB]
            if index + op.watch < length:
                summarise(row)
                execute(row, call, job, index + op.watch)
                top, log_total = normaliser(row)
                logprob = logprob_of(logit_of_token(row, token), top, log_total)
            out[LEARNED + op.slot] = logprob
    return token
