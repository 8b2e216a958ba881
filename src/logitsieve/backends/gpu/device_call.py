"""Rows and their launch arguments, and the results that the public calls give for them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from logitsieve.backends.gpu import transfer
from logitsieve.backends.gpu.device_logits import DeviceLogits
from logitsieve.backends.gpu.kernels.layout import Results
from logitsieve.backends.gpu.launch import ACCEPT, DRAW, ROWS, SAMPLE, LaunchArguments, launch
from logitsieve.backends.gpu.launch_arguments import state_lengths
from logitsieve.backends.gpu.survivors import outcome_logprobs, survivors
from logitsieve.core.arguments import of_row
from logitsieve.core.device_state import DeviceState
from logitsieve.core.errors import ErrorCode, error_for_token
from logitsieve.core.results import Draw, Outputs
from logitsieve.plan import Plan


class DeviceCall:
    """With `flag`, nothing here waits for the device. Without, each launch is checked."""

    def __init__(
        self,
        rows: DeviceLogits,
        plan: Plan | list[Plan],
        arguments: LaunchArguments,
        flag: bool,
        name_bad_argument: Callable[[], None] = lambda: None,
        record: Callable[[Results], None] = lambda _: None,
    ) -> None:
        self.rows, self.plan, self.arguments = rows, plan, arguments
        self.shape, self.vocabulary = rows.shape, rows.vocabulary
        self._flag, self._name_bad_argument = flag, name_bad_argument
        self._record = record

    def sample(self) -> Any:
        self._record(results := self._checked(launch(self.rows, self.arguments, SAMPLE)))
        return self.rows.shaped(results.tokens)

    def states_after(self, tokens: torch.Tensor) -> torch.Tensor:
        return self._checked(launch(self.rows, self.arguments, ACCEPT, tokens=tokens)).state

    def advance(self, tokens: torch.Tensor | None) -> tuple[torch.Tensor, Any]:
        mode = SAMPLE if tokens is None else ACCEPT
        results = self._checked(launch(self.rows, self.arguments, mode, tokens=tokens))
        return results.tokens, self._state(results)

    def _state(self, results: Results) -> Any:
        rows = self.rows
        if not any(lengths := state_lengths(self.plan, rows.size)):
            return [()] * rows.size if rows.shape else ()
        on_device = DeviceState(results.state, lengths, bool(rows.shape))
        return on_device if self._flag else on_device.to_host()

    def logprobs(self) -> torch.Tensor:
        results = self._checked(launch(self.rows, self.arguments, ROWS), always=True)
        return self.rows.narrowed(results.logprobs)

    def draw(self, outputs: Outputs) -> Draw:
        rows, top = self.rows, min(outputs.top, self.vocabulary)
        results = self._checked(launch(rows, self.arguments, DRAW, top))
        state, sets = self._state(results) if self.plan else None, None
        best = (results.top_tokens, results.logprobs[:, 2:]) if top else None
        if outputs.kept:
            outcome = outcome_logprobs(rows, self.plan, self.arguments)
            sets = survivors(rows, outcome, results.tokens)
            if (mixed := self._mixed_rows(results)) is not None:
                drawn = outcome.gather(1, results.tokens.clamp(min=0)[:, None])
                results.logprobs[:, :1] = drawn.where(mixed, results.logprobs[:, :1])
        elif top and (mixed := self._mixed_rows(results)) is not None:
            best = self._mixtures_best(results, top, mixed)
        logprobs = rows.narrowed(results.logprobs)
        self._record(results)
        return Draw(
            rows.shaped(results.tokens),
            rows.shaped(logprobs[:, 0]),
            rows.shaped(logprobs[:, 1]) if outputs.raw else None,
            state,
            None if best is None else rows.shaped(best[0]),
            None if best is None else rows.shaped(rows.narrowed(best[1])),
            sets if rows.shape or sets is None else sets[0],
        )

    def _mixed_rows(self, results: Results) -> torch.Tensor | None:
        """A column that marks the rows drawn from a mixture, or None if no chain is one.

        For those the kernel gives the mixture's `logprob`, but the drawn outcome's likeliest.
        """
        mixes = [of_row(self.plan, row).is_mixture for row in range(self.rows.size)]
        if not any(mixes):
            return None
        column = transfer.constant(np.array(mixes), self.rows.device)
        return (column & (results.tokens >= 0))[:, None]

    def _mixtures_best(
        self, results: Results, top: int, mixed: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        ranked = launch(self.rows, self.arguments, ROWS).logprobs.sort(descending=True, stable=True)
        likeliest = ranked.values[:, :top]
        ids = ranked.indices[:, :top].masked_fill(likeliest == -math.inf, -1)
        return ids.where(mixed, results.top_tokens), likeliest.where(mixed, results.logprobs[:, 2:])

    def _checked(self, results: Results, always: bool = False) -> Results:
        if self._flag and not always:
            return results
        if transfer.is_capturing(self.rows.device):
            raise RuntimeError('a CUDA graph can hold only sample or draw, with on_invalid="flag"')
        tokens = results.tokens.tolist()
        if min(tokens) >= 0:
            return results
        error_codes = [
            (row, int(results.error_codes[row])) for row, token in enumerate(tokens) if token < 0
        ]
        if any(error_code == ErrorCode.BAD_ARGUMENT for _, error_code in error_codes):
            self._name_bad_argument()
        raise error_for_token(self, error_codes[0][0], -error_codes[0][1])
