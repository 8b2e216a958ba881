"""What the host and the kernels agree on: a program's form, and a launch's tensors.

A program is float64 words: a `Header`, its `Instruction`s, and then their tables.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import tensor

from logitsieve import stream
from logitsieve.backends.gpu.kernels.numbers import truth
from logitsieve.core.errors import ERROR_CODES, ErrorCode
from logitsieve.stages.op import Kind, Rule


def _constants(numbers: type[IntEnum], names: str) -> list[Any]:
    return [tl.constexpr(int(numbers[name])) for name in names.split()]


BLOCK = tl.constexpr(stream.BLOCK)
TILE = tl.constexpr(32)
"""How many blocks a program reads at once."""
CHUNK = tl.constexpr(1024)
"""How many entries of a list it reads at once."""
BRACKET = tl.constexpr(64)
"""A boundary among this few tokens is settled by comparing each with each."""
SHORTLIST = tl.constexpr(1024)
"""How many tokens the fast path can rank in registers. A row with edits has room for half."""
LAST_ID = tl.constexpr(2**24 - 1)

SAMPLE, DRAW, ROWS, ACCEPT = map(tl.constexpr, range(4))
"""A launch gives tokens; tokens and their scores; whole rows; or the state after given tokens."""
FLAGGED, UNDECIDED = tl.constexpr(-1), tl.constexpr(-2)

PER_STAGE = tl.constexpr(ERROR_CODES)
NAN, INFINITE, ALL_MASKED = _constants(ErrorCode, "NAN INFINITE ALL_MASKED")
MASK_LEFT_NONE, STAGE_LEFT_NONE = _constants(ErrorCode, "MASK_LEFT_NONE STAGE_LEFT_NONE")
NEGATIVE_NAN, NEGATIVE_INFINITE = _constants(ErrorCode, "NEGATIVE_NAN NEGATIVE_INFINITE")
BAD_ARGUMENT, UNKNOWN_RULE = _constants(ErrorCode, "BAD_ARGUMENT UNKNOWN_RULE")

# Triton takes no enums. The kernels have the rules that are named here or in `curves.py`.
SCALE, EDIT, REWRITE, CURVE = _constants(Kind, "SCALE EDIT REWRITE CURVE")
TOP_K, TOP_P, TYPICAL, XTC = _constants(Rule, "TOP_K TOP_P TYPICAL XTC")
TAIL_FREE, TOP_H, MIROSTAT_1, MIROSTAT_2 = _constants(Rule, "TAIL_FREE TOP_H MIROSTAT_1 MIROSTAT_2")
MIN_P, TOP_A, EPSILON, ETA, P_LESS = _constants(Rule, "MIN_P TOP_A EPSILON ETA P_LESS")
TOP_N_SIGMA, TEMPERATURE, DYNAMIC = _constants(Rule, "TOP_N_SIGMA TEMPERATURE DYNAMIC")
REPETITION, FREQUENCY, PRESENCE, DRY = _constants(Rule, "REPETITION FREQUENCY PRESENCE DRY")
NO_REPEAT, BIAS, ALLOW, GUIDANCE = _constants(Rule, "NO_REPEAT BIAS ALLOW GUIDANCE")
SLOPED_REPETITION, FADING_REPETITION = _constants(Rule, "SLOPED_REPETITION FADING_REPETITION")
BRANCH_TABLE = tl.constexpr(-1)
"""As a program's first word: it is a table that chooses among the programs after it."""
LEARN = tl.constexpr(-1)
"""Follows a Mirostat, which learns from the row that it left."""

BY_RANK, BY_DISTANCE, BY_SAME_DISTANCE = map(tl.constexpr, range(3))
"""The order of a cut. `Typical` with `top_k` is two cuts, and the second does not rank again."""


class FastPathChain(NamedTuple):
    """A chain as the fast path takes it. `p` is for its one cut by mass: top-p or typical."""

    applies: Any = False
    edits: Any = 0
    """How many instructions there are up to the last edit. All are edits or temperatures."""
    k: Any = 0
    k_keeps_ties: Any = False
    k_is_first: Any = False
    """Whether the top-k comes before the top-p, and so changes the total."""
    p: Any = 1.0
    p_keeps_ties: Any = False
    strict: Any = False
    typical: Any = False
    p_scale: Any = 0.0
    """One over the temperature at the cut by mass, or 0 if there is none."""
    p_reach: Any = float("inf")
    """How far under the top logit the min-p stages before the top-p let a logit be."""
    scale: Any = 1.0
    reach: Any = float("inf")
    weighs_all: Any = False
    """Whether there is a cut by mass, with no other cut before it."""
    keeps_all: Any = False


class Header(NamedTuple):
    ops: Any
    whole: Any
    """Whether every token goes in the list."""
    span: Any
    """How many of the latest tokens go in the list."""
    sees_prompt: Any
    reads_history: Any
    named: Any
    """Where the ids are that go in the list whatever the history."""
    named_count: Any
    watched: Any
    """How many ops to run again once the token is known, so that feedback can learn from it."""
    learns_last: Any
    is_guided: Any
    gates: Any
    """How many chances follow the header; 0 unless the chain is a mixture."""


class Instruction(NamedTuple):
    """An `Op`, with its position in the chain and its table."""

    rule: Any
    a: Any
    b: Any
    c: Any
    k: Any
    min_keep: Any
    keep_ties: Any
    strict: Any
    gate: Any
    slot: Any
    stage: Any
    window: Any
    sees_prompt: Any
    shortest: Any
    longest: Any
    measures: Any
    """Whether it needs the survivors' probabilities."""
    order: Any
    table: Any
    """Where `entries` sorted ids are. A table of phrases has more after them: see id_lookup.py."""
    entries: Any
    kind: Any


HEADER_AT = tl.constexpr(len(FastPathChain._fields))
CHANCES_AT = tl.constexpr(HEADER_AT.value + len(Header._fields))
INSTRUCTIONS_AT = tl.constexpr(CHANCES_AT.value + 4)
INSTRUCTION_WORDS = tl.constexpr(len(Instruction._fields))


@triton.jit
def integer(word: tensor) -> tensor:
    return tl.load(word).to(tl.int32)


@triton.jit
def flag(word: tensor) -> tensor:
    return truth(tl.load(word) > 0)


@triton.jit
def read_fast_path_chain(at: tensor) -> FastPathChain:
    return FastPathChain(
        flag(at),
        integer(at + 1),
        integer(at + 2),
        flag(at + 3),
        flag(at + 4),
        tl.load(at + 5),
        flag(at + 6),
        flag(at + 7),
        flag(at + 8),
        tl.load(at + 9).to(tl.float32),
        tl.load(at + 10).to(tl.float32),
        tl.load(at + 11).to(tl.float32),
        tl.load(at + 12).to(tl.float32),
        flag(at + 13),
        flag(at + 14),
    )


@triton.jit
def read_header(program: tensor, logits: tensor) -> Header:
    """Block maxima are float32, so no float64 logit can be left dense."""
    at = program + HEADER_AT
    return Header(
        integer(at),
        (flag(at + 1)) | (logits.dtype.element_ty == tl.float64),
        integer(at + 2),
        flag(at + 3),
        flag(at + 4),
        program + integer(at + 5),
        integer(at + 6),
        integer(at + 7),
        flag(at + 8),
        flag(at + 9),
        integer(at + 10),
    )


@triton.jit
def read_instruction(program: tensor, index: tensor) -> Instruction:
    at = program + INSTRUCTIONS_AT + index * INSTRUCTION_WORDS
    return Instruction(
        integer(at),
        tl.load(at + 1),
        tl.load(at + 2),
        tl.load(at + 3),
        integer(at + 4),
        integer(at + 5),
        flag(at + 6),
        flag(at + 7),
        integer(at + 8),
        integer(at + 9),
        integer(at + 10),
        integer(at + 11),
        flag(at + 12),
        integer(at + 13),
        integer(at + 14),
        flag(at + 15),
        integer(at + 16),
        program + integer(at + 17),
        integer(at + 18),
        integer(at + 19),
    )


class Requests(NamedTuple):
    """What each row asks for. All but `programs` and `slots` have an entry for each request."""

    slots: Any
    """For each row of logits, its request; read only if the launch says so."""
    programs: Any
    starts: Any
    """Where the request's program is."""
    seeds: Any
    steps: Any
    lanes: Any
    prompt_lengths: Any
    """Negative for a request with a bad id, or one that is not in use."""
    generated_lengths: Any
    history: Any
    """The prompt and then the generated tokens."""
    state: Any


class Scratch(NamedTuple):
    maxima: Any
    """The largest logit of each block, after the mask."""
    tiles: Any
    """For each tile, a few numbers: see block_maxima.py."""
    integers: Any
    floats: Any


class Results(NamedTuple):
    """Each has an entry for each row of logits, if the launch's mode gives it."""

    tokens: Any
    error_codes: Any
    """Defined only where the token is -1."""
    state: Any
    logprobs: Any
    """In DRAW mode, the token's, its raw one, and the top tokens'. In ROWS mode, every token's."""
    top_tokens: Any
