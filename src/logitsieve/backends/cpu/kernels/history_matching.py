"""Reading a job: its instructions, its history, and the runs of ids that an op lists."""

from logitsieve.backends.cpu.build.functions import kernel
from logitsieve.backends.cpu.build.memory import address_of, advance, caster
from logitsieve.backends.cpu.constants import BLOCK
from logitsieve.backends.cpu.kernels import blocks
from logitsieve.backends.cpu.layout import INSTRUCTION_BYTES, PROGRAM_BYTES, Instruction, RowJob
from logitsieve.backends.cpu.structs import Int64s

instruction_at = caster(Instruction)


@kernel
def instruction(job: RowJob, index: int) -> Instruction:
    return instruction_at(address_of(job.program) + PROGRAM_BYTES + index * INSTRUCTION_BYTES)


@kernel
def has_valid_ids(job: RowJob, vocabulary: int) -> bool:
    prompt, generated, signs = job.prompt, job.generated, 0
    for index in range(job.prompt_length):
        signs |= prompt[index] | (vocabulary - 1 - prompt[index])
    for index in range(job.generated_length):
        signs |= generated[index] | (vocabulary - 1 - generated[index])
    return signs >= 0


@kernel
def token_back(job: RowJob, back: int) -> int:
    """The history's token that has `back` tokens after it."""
    if back < job.generated_length:
        return job.generated[job.generated_length - 1 - back]
    return job.prompt[job.prompt_length + job.generated_length - 1 - back]


@kernel
def ids_ending_at(job: RowJob, back: int, seen: int) -> tuple[Int64s, bool]:
    """The `BLOCK` ids that end at `back`, and whether they and one more lie in one seen array."""
    ids, length = job.generated, job.generated_length - back
    if length <= 0:
        ids, length = job.prompt, length + job.prompt_length
    return advance(ids, length - BLOCK), min(length, seen - back) > BLOCK


@kernel
def skip_to_repeat(job: RowJob, back: int, seen: int, length: int) -> int:
    """Pass over positions from `back` where the history's last `length` ids, 1 or 2, do not end."""
    last, earlier = token_back(job, 0), token_back(job, length - 1)
    while True:
        ids, is_whole = ids_ending_at(job, back, seen)
        skipped = blocks.since_pair(ids, advance(ids, 1 - length), last, earlier) if is_whole else 0
        back += skipped
        if skipped < BLOCK:
            return back


@kernel
def whole_repeat(job: RowJob, back: int, seen: int, length: int) -> int:
    """How many of the history's last tokens also end at `back`, where `length` are known to."""
    while back + length < seen:
        ids, is_whole = ids_ending_at(job, length, seen)
        others, other_is_whole = ids_ending_at(job, back + length, seen)
        if is_whole and other_is_whole:
            shared = blocks.since_difference(ids, others)
        else:
            shared = int(token_back(job, length) == token_back(job, back + length))
        if not shared:
            break
        length += shared
    return length


@kernel
def seen_length(op: Instruction, job: RowJob) -> int:
    """How many of the latest tokens the op sees."""
    length = job.generated_length + (job.prompt_length if op.sees_prompt else 0)
    return length if op.window < 0 else min(length, op.window)


@kernel
def history_matches(op: Instruction, job: RowJob, sequence: int, length: int, back: int) -> bool:
    """Whether the sequence's first `length` ids are in the history, the first at `back`."""
    start = op.starts[sequence]
    for offset in range(length):
        if token_back(job, back - offset) != op.ids[start + offset]:
            return False
    return True


@kernel
def first_starting_with(op: Instruction, token: int) -> int:
    """The first sequence whose first id is not below `token`. They are sorted."""
    low, high = 0, op.sequences
    while low < high:
        middle = (low + high) // 2
        if op.ids[op.starts[middle]] < token:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def is_listed_alone(op: Instruction, token: int) -> bool:
    """Whether the token is a whole sequence."""
    sequence = first_starting_with(op, token)
    if sequence == op.sequences:
        return False
    start = op.starts[sequence]
    return op.ids[start] == token and op.starts[sequence + 1] == start + 1


@kernel
def tokens_since_breaker(op: Instruction, job: RowJob, seen: int) -> int:
    """How many tokens follow the listed sequence that starts latest, at most `op.longest`."""
    for back in range(min(seen, op.longest + op.longest_sequence) if op.sequences else 0):
        token, longest = token_back(job, back), 0
        for sequence in range(first_starting_with(op, token), op.sequences):
            length = op.starts[sequence + 1] - op.starts[sequence]
            if op.ids[op.starts[sequence]] != token:
                break
            if length <= back + 1 and history_matches(op, job, sequence, length, back):
                longest = max(longest, length)
        if longest:
            return min(back + 1 - longest, op.longest)
    return min(seen, op.longest)
