"""Arithmetic on tables of log-probabilities, the same for arrays and for tensors."""

import sys
from typing import Any

import numpy as np

from logitsieve.core.arrays import Array, is_tensor


def namespace(table: Any) -> Any:
    return sys.modules["torch"] if is_tensor(table) else np


def to_device_of(table: Any, values: Array) -> Any:
    """Host values, of the table's kind and on its device."""
    return namespace(table).tensor(values, device=table.device) if is_tensor(table) else values


def at_tokens(table: Any, tokens: Array) -> Any:
    """From each row, the entry of that row's token."""
    return table[to_device_of(table, np.arange(len(tokens))), to_device_of(table, tokens)]


def finite(logprobs: Any) -> Any:
    """With 0 for a removed token, whose probability of 0 would otherwise multiply to NaN."""
    return namespace(logprobs).nan_to_num(logprobs, neginf=0.0)


def entropy(logprobs: Any) -> Any:
    with np.errstate(under="ignore"):
        terms = namespace(logprobs).exp(logprobs)
        terms *= finite(logprobs)
    return 0.0 - terms.sum(-1)
