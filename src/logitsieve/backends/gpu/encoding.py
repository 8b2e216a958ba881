"""A plan as the words that the kernels read. See kernels/layout.py."""

import hashlib
import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from logitsieve.backends.gpu.fast_path_chain import fast_path_chain
from logitsieve.backends.gpu.kernels import curves, layout
from logitsieve.backends.gpu.kernels.layout import FastPathChain, Header
from logitsieve.chain import Floats
from logitsieve.plan import Instruction, Plan
from logitsieve.stages.feedback import ZIPF_SAMPLE
from logitsieve.stages.op import Kind, Op, Rule
from logitsieve.stages.scale import COLDEST

RULES = frozenset(rule for rule in Rule if hasattr(layout, rule.name) or hasattr(curves, rule.name))
"""Those that the kernels have. A chain with any other goes to the host."""
UNBOUNDED = 2**29
"""More than any count or history, and small enough to add up in 32 bits."""
_NO_SUMS = {
    Rule.TOP_K, Rule.TOP_H, Rule.MIROSTAT_1, Rule.MIN_P, Rule.TEMPERATURE, Rule.ALLOW,
    Rule.SMOOTHING,
}  # fmt: skip
_TAME_DIGITS = 100


class Capacity(NamedTuple):
    """What some programs need of a launch. It decides the scratch memory, and no result."""

    words: int = 0
    whole: int = False
    span: int = 0
    named: int = 0
    sortable: int = 0
    states: int = 0
    reads_history: int = False
    has_fast_path: int = False
    has_branches: int = False

    def __or__(self, other: Self) -> "Capacity":
        return Capacity(*map(max, self, other))


@dataclass(frozen=True, eq=False)
class Program:
    words: Floats
    capacity: Capacity
    digest: bytes
    """Stands for the words, since a long chain is encoded anew at every call."""


def encode(plan: Plan) -> Program:
    if (program := plan.encoded.get("gpu")) is None:
        program = plan.encoded["gpu"] = (
            _encode_branches(plan) if plan.between else _encode(plan, plan.reads_history)
        )
    return program


def _encode_branches(plan: Plan) -> Program:
    """The table that kernels/branches.py reads, and then a program for each distinct branch."""
    assert plan.between is not None
    start, end, closing = plan.between.markers
    programs = {one: _encode(one, reads_history=True) for one in dict.fromkeys(plan.branches)}
    budget = _count(-1 if plan.between.budget is None else plan.between.budget)
    table = [int(layout.BRANCH_TABLE), budget, len(start), len(end), len(closing), *start, *end]
    sizes = (len(one.words) for one in programs.values())
    offsets = itertools.accumulate(sizes, initial=len(table) + len(plan.branches))
    table += map(dict(zip(programs, offsets, strict=False)).__getitem__, plan.branches)
    words = np.concatenate([np.array(table, np.float64), *(one.words for one in programs.values())])
    capacity = Capacity(words=len(words), has_branches=True)
    for one in programs.values():
        capacity |= one.capacity
    return Program(words, capacity, hashlib.blake2b(words.data).digest())


def _encode(plan: Plan, reads_history: bool) -> Program:
    ops = [op for op, *_ in plan.program]
    drafts = [draft for instruction in plan.program for draft in _instructions(instruction)]
    tables_at = int(layout.INSTRUCTIONS_AT) + len(drafts) * int(layout.INSTRUCTION_WORDS)
    instructions: list[layout.Instruction] = []
    tables: list[float] = []
    for one, table in drafts:
        instructions.append(one._replace(table=tables_at + len(tables)))
        tables += table

    whole = _is_wild(ops) or any(op.rule == Rule.GUIDANCE or op.kind == Kind.CURVE for op in ops)
    named = {ids[-1] for op in ops if op.rule in (Rule.BIAS, Rule.ALLOW) for ids in op.sequences}
    penalties = [op for op in ops if op.kind == Kind.EDIT and op.rule != Rule.BIAS]
    span = max((_count(op.window) for op in penalties), default=0)
    learners = [
        index + 1
        for index, one in enumerate(instructions)
        if one.rule == Rule.ADAPTIVE_P
        or (one.rule == int(layout.LEARN) and index + 1 < len(instructions))
    ]
    chances = plan.chances if plan.is_mixture else ()
    header = Header(
        ops=len(instructions),
        whole=whole,
        span=span,
        sees_prompt=any(op.sees_prompt for op in penalties),
        reads_history=reads_history,
        named=tables_at + len(tables),
        named_count=len(named),
        watched=max(learners, default=0),
        learns_last=bool(instructions) and instructions[-1].rule == int(layout.LEARN),
        is_guided=plan.needs_negative,
        gates=len(chances),
    )
    fast_path = FastPathChain() if whole else fast_path_chain(ops)
    parts = [fast_path, header, (*chances, 0, 0, 0, 0)[:4], *instructions, tables, sorted(named)]
    words = np.fromiter(itertools.chain(*parts), np.float64)
    capacity = Capacity(
        words=len(words),
        whole=whole,
        span=span,
        named=len(named),
        sortable=max(map(_sortable, ops), default=0),
        states=len(plan.initial_state),
        reads_history=reads_history,
        has_fast_path=fast_path.applies,
    )
    return Program(words, capacity, hashlib.blake2b(words.data).digest())


def _count(count: int) -> int:
    return UNBOUNDED if count < 0 else min(count, UNBOUNDED)


def _sortable(op: Op) -> int:
    """The most tokens that an op may sort."""
    return {Rule.TAIL_FREE: UNBOUNDED, Rule.TOP_H: _count(op.k), Rule.MIROSTAT_1: ZIPF_SAMPLE}.get(
        op.rule, 0
    )


def _instructions(instruction: Instruction) -> list[tuple[layout.Instruction, list[float]]]:
    op = instruction.op
    shortest, longest = op.repeats or (0, 0)
    main = layout.Instruction(
        rule=op.rule,
        a=op.a,
        b=op.b,
        c=op.values[0] if op.rule == Rule.DYNAMIC else 0,
        k=min(op.k, UNBOUNDED),
        min_keep=_count(op.min_keep),
        keep_ties=op.keep_ties,
        strict=op.strict,
        gate=instruction.gate,
        slot=instruction.slot,
        stage=instruction.stage,
        window=_count(op.window),
        sees_prompt=op.sees_prompt,
        shortest=_count(shortest),
        longest=_count(longest),
        measures=op.kind != Kind.EDIT and op.rule not in _NO_SUMS,
        order=int(layout.BY_RANK),
        table=0,
        entries=len(op.sequences),
        kind=op.kind,
    )
    top_k = main._replace(kind=Kind.PREFIX, rule=Rule.TOP_K, min_keep=1)
    if op.rule in (Rule.MIROSTAT_1, Rule.MIROSTAT_2):
        learn = main._replace(rule=int(layout.LEARN), measures=True)
        return [(main._replace(k=ZIPF_SAMPLE), []), (learn, [])]
    if op.rule == Rule.DYNAMIC and op.b == 0:
        return [(top_k._replace(k=1), [])]
    if op.rule == Rule.TYPICAL:
        pool = [top_k._replace(order=int(layout.BY_DISTANCE))] if op.k else []
        order = layout.BY_SAME_DISTANCE if pool else layout.BY_DISTANCE
        return [(one, []) for one in pool + [main._replace(order=int(order))] * (op.a < 1)]
    if op.rule == Rule.BIAS:
        return [(main, _phrases([ids[::-1] for ids in op.sequences], op.values))]
    if op.rule == Rule.DRY:
        table = _phrases(list(op.sequences), (0.0,) * len(op.sequences))
        return [(main._replace(k=max(map(len, op.sequences), default=0)), table)]
    return [(main, sorted(ids[0] for ids in op.sequences))]


def _phrases(phrases: list[tuple[int, ...]], values: tuple[float, ...]) -> list[float]:
    """A table for kernels/tables.py. Among an id's phrases, one that is only the id comes first."""
    entries = sorted(zip(phrases, values, strict=True), key=lambda e: (e[0][0], len(e[0]) > 1))
    others = [ids[1:] for ids, _ in entries]
    offsets = itertools.accumulate(map(len, others), initial=3 * len(entries) + 1)
    firsts, amounts = [ids[0] for ids, _ in entries], [value for _, value in entries]
    return [*firsts, *amounts, *offsets, *itertools.chain(*others)]


def _digits(factor: float) -> float:
    return abs(math.log10(abs(factor))) if 0 < abs(factor) < math.inf else 0.0


def _is_wild(ops: list[Op]) -> bool:
    """Whether values could leave float64's range if temperatures were only applied at the end."""
    digits, largest = 0.0, 0.0
    for op in ops:
        if op.rule in (Rule.TEMPERATURE, Rule.REPETITION, Rule.FADING_REPETITION):
            digits += _digits(op.a)
        elif op.rule == Rule.SLOPED_REPETITION:
            digits += max(_digits(op.a), _digits(op.b))
        elif op.rule == Rule.DYNAMIC:
            digits += max(_digits(max(op.a, min(op.b, COLDEST))), _digits(op.b))
        elif op.kind == Kind.EDIT:
            amounts = (abs(amount) for amount in (op.a, *op.values) if amount > -math.inf)
            largest = max(largest, *amounts)
    return digits + _digits(max(largest, 1.0)) > _TAME_DIGITS
