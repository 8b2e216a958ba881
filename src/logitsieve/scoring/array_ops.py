"""Arithmetic on tables of log-probabilities, the same for arrays and for tensors."""

import math
import sys
from typing import Any

import numpy as np

from logitsieve.core.arrays import Array, is_tensor


def namespace(table: Any) -> Any:
    return sys.modules["torch"] if is_tensor(table) else np


def to_device_of(table: Any, values: Array) -> Any:
    """Host values, of the table's kind and on its device."""
    return namespace(table).tensor(values, device=table.device) if is_tensor(table) else values


def gathered(table: Any, columns: Any) -> Any:
    """From each line, the entries that the same line of `columns` names."""
    return table.gather(1, columns) if is_tensor(table) else np.take_along_axis(table, columns, 1)


def finite(logprobs: Any) -> Any:
    """With 0 for a removed token, whose probability of 0 would otherwise multiply to NaN."""
    return namespace(logprobs).nan_to_num(logprobs, neginf=0.0)


def entropy(logprobs: Any) -> Any:
    with np.errstate(under="ignore"):
        terms = namespace(logprobs).exp(logprobs)
        terms *= finite(logprobs)
    return 0.0 - terms.sum(-1)


def log_softmax(logits: Any, temperature: float) -> Any:
    """For float64. A line of -inf stays so, and a finite logit stays finite."""
    xp = namespace(logits)
    with np.errstate(all="ignore"):
        gaps = (logits - finite(xp.amax(logits, -1))[:, None]) / temperature
        gaps = xp.where(logits > -math.inf, gaps.clip(min=-sys.float_info.max), logits)
        return gaps - finite(xp.log(xp.exp(gaps).sum(-1)))[:, None]
