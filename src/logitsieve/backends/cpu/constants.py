"""All that the kernels take from the rest of the package.

A library's name holds a digest of these values, so it need not hold the files that they come from.
"""

from logitsieve.backends.protocol import RANDOM_GATES
from logitsieve.core.errors import ERROR_CODES, ErrorCode
from logitsieve.stages.feedback import PEAK, SHARPNESS, STEEPEST_DROP, WIDTH, ZIPF_SAMPLE
from logitsieve.stages.op import Kind, Rule
from logitsieve.stages.rank import FLAT_CURVE
from logitsieve.stages.rowmath import EDGE, LARGEST, MOST_EXCESS, SHRINK, SQUEEZE
from logitsieve.stages.scale import COLDEST, LARGEST_TOP, LEAD, LEAST_LEAD
from logitsieve.stream import (
    BLOCK,
    BLOCK_NOISE,
    GATE,
    KEY_STEPS,
    MULTIPLIERS,
    ROUNDS,
    TOKEN_NOISE,
    WORD,
)

__all__ = [
    "BLOCK",
    "BLOCK_NOISE",
    "COLDEST",
    "EDGE",
    "ERROR_CODES",
    "FLAT_CURVE",
    "GATE",
    "KEY_STEPS",
    "LARGEST",
    "LARGEST_TOP",
    "LEAD",
    "LEAST_LEAD",
    "MOST_EXCESS",
    "MULTIPLIERS",
    "PEAK",
    "RANDOM_GATES",
    "ROUNDS",
    "SHARPNESS",
    "SHRINK",
    "SQUEEZE",
    "STEEPEST_DROP",
    "TOKEN_NOISE",
    "WIDTH",
    "WORD",
    "ZIPF_SAMPLE",
    "ErrorCode",
    "Kind",
    "Rule",
]  # fmt: skip
