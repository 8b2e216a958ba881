"""A lowered program, laid out in memory for the kernel."""

import struct
from typing import Any

import numpy as np

from logitsieve.backends.cpu import layout
from logitsieve.core.arrays import Array
from logitsieve.plan import Instruction, Plan
from logitsieve.stages.op import Rule

RULES = frozenset(
    Rule[name]
    for name in """TOP_K TOP_P TYPICAL XTC TAIL_FREE TOP_H MIROSTAT_1 MIROSTAT_2 MIN_P TOP_A EPSILON
    ETA P_LESS TOP_N_SIGMA TEMPERATURE DYNAMIC REPETITION FREQUENCY PRESENCE DRY NO_REPEAT BIAS
    ALLOW GUIDANCE ADAPTIVE_P SMOOTHING SLOPED_REPETITION FADING_REPETITION""".split()
)
"""Those that the kernel has. A chain with any other goes to the reference."""


class EncodedProgram:
    """Holds the memory that `address` points into."""

    def __init__(self, plan: Plan) -> None:
        self._arrays: list[Array] = []
        header = (plan.final_temperature, plan.rejection_top_p, len(plan.program))
        parts = [struct.pack(layout.Program.format(), *header)]
        for index, instruction in enumerate(plan.program):
            fields = self._fields(instruction) | {"index": index}
            values = (fields.get(name, 0) for name in layout.Instruction.names())
            parts.append(struct.pack(layout.Instruction.format(), *values))
        self.address = self._hold(np.frombuffer(b"".join(parts), np.int64).copy())

    def _hold(self, array: Array) -> int:
        self._arrays.append(array)
        return array.ctypes.data

    def _fields(self, instruction: Instruction) -> dict[str, Any]:
        op, stage, gate, slot = instruction
        shortest, longest = op.repeats or (-1, -1)
        lengths = [len(ids) for ids in op.sequences]
        ids = np.array([token for sequence in op.sequences for token in sequence], np.int32)
        fields = op._asdict() | {
            "shortest": shortest,
            "longest": longest,
            "stage": stage,
            "gate": gate,
            "slot": slot,
            "sequences": len(lengths),
            "longest_sequence": max(lengths, default=0),
            "values": self._hold(np.array(op.values, np.float64)),
        }
        if slot >= 0:
            after = op.rule != Rule.ADAPTIVE_P
            fields["watch"] = layout.AFTER if after else layout.BEFORE
        if op.rule == Rule.ALLOW:
            words = int(ids[-1]) // 32 + 1
            allowed = np.zeros(32 * words, bool)
            allowed[ids] = True
            fields.update(words=words, bits=self._hold(np.packbits(allowed, bitorder="little")))
        elif lengths:
            starts = np.cumsum([0, *lengths], dtype=np.int32)
            fields.update(starts=self._hold(starts), ids=self._hold(ids))
        return fields


def address_of_program(plan: Plan) -> int:
    # If two threads get here at once, both must use the copy that the plan keeps alive.
    encoded = plan.encoded.get("cpu") or plan.encoded.setdefault("cpu", EncodedProgram(plan))
    return encoded.address  # type: ignore[no-any-return]
