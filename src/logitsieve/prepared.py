"""A batch of requests that stays on a GPU, for servers and CUDA graphs."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from logitsieve.backends.dispatch import require_gpu
from logitsieve.core import arguments
from logitsieve.core.arguments import State, fresh_seed
from logitsieve.core.results import Draw
from logitsieve.plan import ChainLike, Plan, plan_for
from logitsieve.stages.parameters import Count
from logitsieve.support.late_import import import_whole
from logitsieve.support.limits import MAX_VOCABULARY
from logitsieve.support.torch_tracing import eager

if TYPE_CHECKING:
    from logitsieve.backends.gpu.prepared_buffers import PreparedBuffers


class PreparedBatch:
    """A batch on a GPU, in which each row holds a request's chain, seed, step, history and state.

    `sample` and `draw` copy nothing from the host and never wait for the device, so they can be
    captured in a CUDA graph. A replay sees every change made to the rows since the capture. A row
    that is clear, or has no valid token, gives -1 and does not advance.

    Args:
        size: How many rows there are. All start clear.
        vocabulary: How many logits a row has.
        history: The most tokens, prompt included, that a row may hold if its chain reads them. Past
            that the row gives -1. At 0, such chains are refused.
        room_for: Chains to reserve memory for, at least as large as any that rows will be given. By
            default a chain can have 32 stages, 8 of them feedback stages, and name 256 token ids.
            It cannot have `TailFree`, `Smoothing`, `AdaptiveP` or `Guidance`, which need scratch
            memory the size of a row.
        device: The device that holds the batch. By default, the current CUDA device.
    """

    @eager
    def __init__(
        self,
        size: int,
        vocabulary: int,
        *,
        history: int = 0,
        room_for: Iterable[ChainLike] = (),
        device: Any = None,
    ) -> None:
        require_gpu(device)
        module = import_whole("logitsieve.backends.gpu.prepared_buffers")  # It imports Triton.
        self._size = Count(1).check("PreparedBatch: size", size)
        self._vocabulary = Count(1, MAX_VOCABULARY).check("PreparedBatch: vocabulary", vocabulary)
        history = Count(0, 2**28).check("PreparedBatch: history", history)
        if isinstance(room_for, ChainLike):
            room_for = [room_for]
        plans = [self._plan(chain) for chain in room_for]
        self._table: PreparedBuffers = module.PreparedBuffers(
            self._size, self._vocabulary, history, plans, device
        )

    @eager
    def set_row(
        self,
        row: int,
        chain: ChainLike,
        *,
        seed: int | None = None,
        step: int | None = None,
        lane: int = 0,
        prompt: Any = (),
        generated: Any = (),
        state: Any = None,
    ) -> None:
        """Put a new or resumed request in a row, replacing whatever the row held.

        Args:
            row: The row's index, from 0.
            chain: A stage, a chain or its text, with built-in stages only.
            seed: An integer in `[0, 2**64)`. None takes a fresh random seed.
            step: The position in the seed's random stream. By default, the length of `generated`.
            lane: Which of the seed's independent random streams to use.
            prompt: The prompt's token ids.
            generated: The token ids generated so far.
            state: The feedback stages' state, from the `state` method. None starts them afresh.
        """
        row, plan = self._row(row), self._plan(chain)
        prompt, generated = self._ids("prompt", prompt), self._ids("generated", generated)
        counters = [
            arguments.read_counters("seed", fresh_seed() if seed is None else seed, 64, ()),
            arguments.read_counters("step", len(generated) if step is None else step, 32, ()),
            arguments.read_counters("lane", lane, 32, ()),
        ]
        (start,) = arguments.read_states(state, [plan.initial_state], ())
        stream = [int(np.ravel(np.asarray(counter, np.uint64))[0]) for counter in counters]
        self._table.write(row, plan, stream, prompt, generated, start)

    @eager
    def set_chain(self, row: int, chain: ChainLike) -> None:
        """Change a row's chain, keeping its seed, step and history.

        The feedback state is kept if the new chain has the same kinds of feedback stage in the same
        order, whatever their parameters. Otherwise it is reset.

        Args:
            row: The index of a row that holds a request.
            chain: A stage, a chain or its text, with built-in stages only.
        """
        self._table.change_chain(self._row(row), self._plan(chain))

    @eager
    def clear_row(self, row: int) -> None:
        """End a row's request. The row gives -1 until `set_row` fills it again.

        Args:
            row: The row's index, from 0.
        """
        self._table.clear(self._row(row))

    @eager
    def state(self, row: int) -> State:
        """Return a row's feedback state, to give to `set_row` later. This waits for the device.

        Args:
            row: The index of a row that holds a request.
        """
        return self._table.state(self._row(row))

    @eager
    def sample(
        self, logits: Any, *, rows: Any = None, mask: Any = None, negative: Any = None
    ) -> Any:
        """Draw a token for each line of `logits`, and advance its row's step, history and state.

        Args:
            logits: Shape `(n, vocabulary)` with n from 1 to `size`, on the batch's device.
            rows: A tensor of n distinct row indices, saying which row each line of `logits` belongs
                to. -1 skips a line. By default, line i belongs to row i.
            mask: The tokens allowed before the first stage: booleans, or bits packed in int32.
            negative: The negative prompt's logits, for `Guidance`.

        Returns:
            A tensor of n token ids, on the batch's device.
        """
        return self._table.sample(logits, rows, mask, negative)

    @eager
    def draw(
        self, logits: Any, *, rows: Any = None, mask: Any = None, negative: Any = None
    ) -> Draw:
        """Draw and record tokens as `sample` does, and also return their log-probabilities.

        Args:
            logits: Shape `(n, vocabulary)` with n from 1 to `size`, on the batch's device.
            rows: A tensor of n distinct row indices, saying which row each line of `logits` belongs
                to. -1 skips a line. By default, line i belongs to row i.
            mask: The tokens allowed before the first stage: booleans, or bits packed in int32.
            negative: The negative prompt's logits, for `Guidance`.

        Returns:
            A `Draw` with `token`, `logprob` and `raw_logprob`. The state stays in the rows.
        """
        return self._table.draw(logits, rows, mask, negative)

    def _row(self, row: int) -> int:
        return int(Count(0, self._size - 1).check("row", row))

    def _plan(self, chain: ChainLike) -> Plan:
        plan = plan_for(chain)
        arguments.check_named_ids(plan, self._vocabulary)
        return plan

    def _ids(self, name: str, value: Any) -> Any:
        history = arguments.read_history(name, value, ())
        ids = history[0] if isinstance(history, list) else history
        return arguments.check_ids(name, ids, self._vocabulary)
