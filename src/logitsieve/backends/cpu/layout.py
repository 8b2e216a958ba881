"""The structs that Python fills in and the kernel reads. A field that names data is an address."""

from logitsieve.backends.cpu.structs import Doubles, Int32s, Int64s, RawLogits, Singles, Struct

# How a row's logits are stored.
NATIVE, FP16, BF16 = 0, 1, 2  # As the working precision; as float16; as bfloat16.

# What a call wants for each row.
SAMPLE, SCORE, SCORE_AND_RAW, LOGPROBS, PROBS, LOGITS = range(6)

# Where a feedback op wants the token's probability taken.
BEFORE, AFTER = 0, 1

DRAW = -1
"""As a job's token: draw one."""

UNOPENED = 0
"""As a block's address: it has yet to be widened or masked, and only its maximum is known."""

ALL_KEPT = -1
"""As a number of survivors: they are all the tokens that the logits had."""

DONE = -1
"""As the row to start from: take the next free one. As the kernel's result: no rows are left."""

# Indices in a job's `out` for SCORE. Then come the feedback slots, the ids of the `top` tokens as
# int64, and their log-probabilities.
LOGPROB, RAW_LOGPROB, LEARNED = 0, 1, 2


class Instruction(Struct):
    """`stages.op.Op`, with its position in the chain."""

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
    gate: int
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
    bits: Int32s


class Program(Struct):
    """The instructions follow this header."""

    final_temperature: float
    rejection_top_p: int
    length: int


class RowJob(Struct):
    """One row of a call."""

    token: int
    """Going in, the token to score or `DRAW`; coming out, the token or an error code."""
    program: Program
    seed: int
    step: int
    lane: int
    prompt: Int64s
    prompt_length: int
    generated: Int64s
    generated_length: int
    counts: Int64s
    """If not null: the address and length of the generated tokens' counts, and then of the whole
    history's. An entry is `id << 32 | count`, and a length of -1 means that they are not known."""
    state: Doubles
    mask: Int32s
    negative: int
    negative_storage: int
    out: int
    kept: Int32s
    """If not null: room for the number of survivors, and then for their ids in no order."""


class BatchHeader(Struct):
    """What the rows of a call share. Their jobs follow this header."""

    next_row: int
    """Threads take rows by incrementing this."""
    rows: int
    logits: int
    """The address of the first row."""
    stride: int
    """The bytes from one row's logits to the next."""
    vocabulary: int
    storage: int
    mode: int
    gates: int
    top: int
    slots: int
    checks_ids: int
    """Whether the histories may hold an id outside the vocabulary."""


class Row(Struct):
    """A thread's view of the row that it is working on. `kernels/row.py` explains it."""

    vocabulary: int
    single: int
    """Whether raw logits are float32."""
    lowest: float
    """The lowest finite raw logit."""
    overflowed: int
    """Set when a list outgrows `capacity`. The row is then run again with more."""
    reports_logits: int
    """Whether the logits are the result, so that no op may shift or round them."""

    blocks: int
    block_addresses: Int64s
    """The address of each block: in the caller's row, or in `scratch`. Or else `UNOPENED`."""
    source: int
    """The address of the caller's row. With the next two, it is what a block is opened from."""
    storage: int
    mask: Int32s
    scratch: RawLogits
    maxima: RawLogits
    """Padded with -inf to whole blocks, so that it can be read like a row."""
    noise_bounds: Singles
    """For Gumbel-max: how much noise can add to a score in each block."""
    spare: RawLogits
    """Two blocks for passing use."""
    empty: RawLogits
    """A block of -inf, the address of every block that has been emptied."""
    low: float
    high: float
    divisor: float
    """The product of `divisors`, or in a smoothed row of those after the Smoothing."""
    divisions: int
    divisors: Doubles
    smoothing_index: int
    """Which of the divisions is a Smoothing instead, or -1."""
    smoothing_scale: float
    """One over the product of the divisors before it."""
    smoothing_top: float
    smoothing_factor: float
    smoothing_curve: float
    uncut_mass: float
    """The total weight, if the last op was a threshold that summed the row with no cut. Else 0."""

    size: int
    capacity: int
    short: int
    """This many survivors are best moved to the list altogether."""
    ids: Int32s
    values: Doubles
    weights: Doubles
    """Beside the list during a cut, and otherwise free for passing use."""

    # An edit's hash table, from token id to amount. A sort borrows `amounts`.
    slots: int
    entries: int
    keys: Int32s
    amounts: Doubles


INSTRUCTION_BYTES, PROGRAM_BYTES = Instruction.size_in_bytes(), Program.size_in_bytes()
JOB_BYTES, CALL_BYTES = RowJob.size_in_bytes(), BatchHeader.size_in_bytes()
