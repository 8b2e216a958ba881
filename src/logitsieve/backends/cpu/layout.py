"""The structs that Python fills in and the kernel reads. A field that names data is an address."""

from logitsieve.backends.cpu.compiling import kernel
from logitsieve.backends.cpu.memory import (
    Doubles,
    Int32s,
    Int64s,
    Struct,
    UInt16s,
    address_of,
    caster,
)

# How a row's logits are stored.
NATIVE, HALF, BRAIN = 0, 1, 2  # As the working precision; as float16; as bfloat16.

# What a call wants for each row.
PICK, SCORE, SCORE_AND_RAW, WHOLE_ROW = 0, 1, 2, 3

# Where a feedback op wants the token's probability taken.
BEFORE, AFTER = 0, 1

DRAW = -1
"""As a job's token: draw one."""

# Places in a job's `out` for SCORE. Then come the feedback slots, and for each of the `top`
# tokens its id, logit and log-probability.
LOGPROB, RAW_LOGPROB, LEARNED = 0, 1, 2


class Instruction(Struct):
    """`stages.op.Op`, with its place in the chain."""

    a: float
    b: float
    chance: float
    kind: int
    rule: int
    k: int
    min_keep: int
    keep_ties: int
    strict: int
    window: int
    sees_prompt: int
    shortest: int
    longest: int
    index: int
    stage: int
    coin: int
    slot: int
    watch: int
    sequences: int
    """How many there are. Sequence i is `ids[starts[i] : starts[i + 1]]`."""
    longest_sequence: int
    words: int
    """For Allow, the ids come as this many 32-bit words of `bits` instead."""
    starts: Int32s
    ids: Int32s
    values: Doubles
    bits: UInt16s


class Program(Struct):
    """The instructions follow this header."""

    final_temperature: float
    tested: int
    length: int


class Job(Struct):
    """One row of a call."""

    token: int
    """Going in, the token to score or `DRAW`; coming out, the token or a fault."""
    program: Program
    seed: int
    step: int
    lane: int
    prompt: Int64s
    prompt_length: int
    generated: Int64s
    generated_length: int
    tallies: Int64s
    """If not null, an address and a length for each instruction; a length of -1 means none."""
    state: Doubles
    mask: UInt16s
    negative: int
    negative_storage: int
    out: int


class Call(Struct):
    """What the rows of a call share. Their jobs follow this header."""

    next_row: int
    """Threads take rows by incrementing this."""
    rows: int
    stride: int
    """The bytes from one row's logits to the next."""
    vocabulary: int
    storage: int
    wanted: int
    coins: int
    top: int
    slots: int


instruction_at, job_at, call_at = caster(Instruction), caster(Job), caster(Call)
INSTRUCTION_BYTES, PROGRAM_BYTES = Instruction.size_in_bytes(), Program.size_in_bytes()
JOB_BYTES, CALL_BYTES = Job.size_in_bytes(), Call.size_in_bytes()


@kernel
def instruction(job: Job, index: int) -> Instruction:
    return instruction_at(address_of(job.program) + PROGRAM_BYTES + index * INSTRUCTION_BYTES)
