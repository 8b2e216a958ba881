"""The survivors of a draw. Their number is not known in advance, so this waits for the device."""

import math
from typing import Any

import torch

from logitsieve import stream
from logitsieve.backends.gpu import transfer
from logitsieve.backends.gpu.device_logits import DeviceLogits
from logitsieve.backends.gpu.launch import ROWS, LaunchArguments, launch
from logitsieve.backends.gpu.launch_arguments import with_programs
from logitsieve.core.arguments import of_row
from logitsieve.plan import Plan


def outcome_logprobs(
    rows: DeviceLogits, plan: Plan | list[Plan], arguments: LaunchArguments
) -> torch.Tensor:
    """Whole rows of log-probabilities, with each XTC acting or not as it did in this draw."""
    if transfer.is_capturing(rows.device):
        raise RuntimeError("a CUDA graph cannot hold kept=True, whose results vary in size")
    plans = [of_row(plan, row) for row in range(rows.size)]
    if any(one.is_mixture for one in plans):
        requests = arguments.requests
        columns = (part.tolist() for part in (requests.seeds, requests.steps, requests.lanes))
        counters = ([n % 2**64 for n in row] for row in zip(*columns, strict=False))
        arguments = with_programs(arguments, list(map(_as_drawn, plans, counters)))
    return launch(rows, arguments, ROWS).logprobs


def survivors(rows: DeviceLogits, logprobs: torch.Tensor, tokens: torch.Tensor) -> list[Any]:
    """For each row its ids, or None if they are all the tokens that its logits had."""
    alive = (logprobs > -math.inf) & (tokens >= 0)[:, None]
    counts = alive.sum(1)
    are_all = ((counts == (rows.logits > -math.inf).sum(1)) & (tokens >= 0))[:, None]
    sizes = counts.masked_fill(are_all[:, 0], 0).tolist()
    ids = (alive & ~are_all).nonzero()[:, 1].int()
    parts = zip(ids.split(sizes), are_all[:, 0].tolist(), strict=True)
    return [None if is_all else rows.at_home(part) for part, is_all in parts]


def _as_drawn(plan: Plan, counters: list[int]) -> Plan:
    """The plan that always does what this one did in this draw."""
    return plan.with_gates([stream.gate(n, *counters) < p for n, p in enumerate(plan.chances)])
