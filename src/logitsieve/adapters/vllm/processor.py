"""The processor in vLLM's worker.

Steps and histories are worked out from vLLM's own tensors, so the host need not wait for them.
"""

import logging
import math
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from logitsieve.adapters._engine_draw import Row, states_after, write_logprobs
from logitsieve.adapters.vllm.admission import Engine, Request, asking_engine, read_request
from logitsieve.adapters.vllm.no_token import stop_token
from logitsieve.adapters.vllm.preemption import DepartedRequests, SavedStates
from logitsieve.core.device_state import DeviceState
from logitsieve.plan import plan_for
from logitsieve.sampling import draw, sample
from logitsieve.support.extras import require
from logitsieve.support.limits import MAX_VLLM_FEEDBACK

interface = require("vllm.v1.worker.gpu.sample.logits_processor", "vllm")
torch = require("torch", "vllm")

_REMEMBERED_STEPS = 32
"""A request can be resumed at, or speculate from, any of this many latest steps."""

_logger = logging.getLogger("vllm.logitsieve")


class ChainProcessor(interface.LogitsProcessor):  # type: ignore[name-defined,misc]
    """Draws each request's token with its own chain, and leaves only that token's logit finite.

    A request gives its chain's text as `logitsieve_chain`, and may give `logitsieve_seed` and
    `logitsieve_lane`, in `vllm_xargs` or `SamplingParams.extra_args`. vLLM's own temperature and
    cuts then have no effect on it. With `logitsieve_draw="engine"`, the processor writes the
    chain's log-probabilities and vLLM draws from them, so that its processed log-probabilities and
    sampling masks are the chain's. Other requests are left alone. vLLM makes the processor and
    calls its methods.

    Args:
        vllm_config: The engine's configuration.
        req_states: vLLM's table of running requests, which holds their tokens and lengths.
    """

    _in_this_process: ClassVar[Callable[[], Engine | None]] = staticmethod(lambda: None)

    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        self._engine, slots, device = req_states, req_states.max_num_reqs, req_states.device
        self._requests: list[Request | None] = [None] * slots
        self._lengths = np.zeros(slots, np.int64)
        self._resumed: list[int] = []
        self._undrawn: list[dict[int, Row]] = [{} for _ in range(slots)]
        """For each slot, by length, rows whose feedback state waits for the token vLLM draws."""
        self._served = Engine(vllm_config, req_states.vocab_size)
        ChainProcessor._in_this_process = weakref.ref(self._served)
        self._departed = DepartedRequests()
        with torch.inference_mode(False):
            shape = (slots, _REMEMBERED_STEPS, 1 + MAX_VLLM_FEEDBACK)
            self._states = torch.zeros(shape, dtype=torch.float64, device=device)
            """For a slot's latest lengths: that length, and the feedback state at it."""
        # Compile now, and not while the first request holds up a batch.
        sample(torch.zeros(2, req_states.vocab_size, device=device), "")

    @classmethod
    def validate_params(cls, sampling_params: Any) -> None:
        """Raise a `ValueError` for a request whose chain or seed cannot be served.

        A chain must parse, name only tokens of this model, and have no `Guidance` and at most 8
        feedback stages. vLLM's own three penalties must be off, since they would act before the
        chain. Processed log-probabilities and sampling masks need `logitsieve_draw="engine"`, which
        needs vLLM's temperature and cuts to be off too. If the chain could remove every token, the
        request must have a token that ends it.

        Args:
            sampling_params: The request's `SamplingParams`.
        """
        read_request(sampling_params, asking_engine() or ChainProcessor._in_this_process())

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        """Take note of a new or resumed request, and return whether it asks for a chain.

        Args:
            req_idx: The request's slot in vLLM's table.
            sampling_params: The request's `SamplingParams`.
        """
        # vLLM has not yet written the newcomer's tokens, so the last request's are still there.
        if saved := self._saved_states(req_idx):
            self._departed.add(saved)
        self._requests[req_idx], self._lengths[req_idx] = None, 0
        self._undrawn[req_idx].clear()
        try:
            request = read_request(sampling_params, self._served)
        except ValueError as error:  # Only for a caller that has skipped `validate_params`.
            _logger.error("logitsieve is ending a request: %s", error)
            end = stop_token(sampling_params, self._served.vocabulary) or 0
            request = Request(plan_for(""), 0, 0, end, is_possible=False)
        if request is None:
            return False
        if request.seed is None:  # vLLM seeds this generator alike on all tensor-parallel ranks.
            request = request._replace(seed=int(np.random.randint(2**63)))
        prompt_length = int(self._engine.prompt_len.np[req_idx])
        self._requests[req_idx] = request._replace(prompt_length=prompt_length)
        if start := request.plan.initial_state:
            self._states[req_idx, :, : 1 + len(start)] = self._sent([-1, *start], torch.float64)
            if self._engine.prefill_len.np[req_idx] > prompt_length:
                self._resumed.append(req_idx)
        return True

    def apply_staged_writes(self) -> None:
        """Restore the feedback state of resumed requests, once vLLM has written their tokens."""
        while self._resumed:
            self._restore(self._resumed.pop())

    def apply(self, logits: Any, ctx: Any) -> Any:
        """Draw for each row that has a chain, and set the row to `-inf` except at the token drawn.

        If vLLM is to draw, set the row to the chain's log-probabilities instead.

        Args:
            logits: A row for each request and each draft token. It is changed in place and
                returned.
            ctx: vLLM's description of the batch, which gives each row's request and position.
        """
        slots = ctx.idx_mapping_np
        self._lengths[slots] = ctx.seq_lens_upper_bound_np[: len(slots)]
        drafts = np.zeros(len(slots), np.int64)
        if len(logits) > len(slots):  # Only the device knows how many drafts each request has.
            slots = ctx.expanded_idx_mapping.numpy(force=True)
            drafts = ctx.expanded_local_pos.numpy(force=True)
        requests = [self._requests[slot] for slot in slots]
        is_ours = np.array([one is not None for one in requests], bool)
        # vLLM samples in the midst of a long prompt too, and throws that token away.
        is_ours &= self._lengths[slots] >= self._engine.prefill_len.np[slots]
        vllm_draws = np.array([bool(one and one.engine_draws) for one in requests], bool)
        for depth in np.unique(drafts[is_ours]):  # Each draft's row needs the state of the last.
            for chosen, process in (~vllm_draws, self._draw), (vllm_draws, self._write_logprobs):
                if len(rows := np.flatnonzero(is_ours & chosen & (drafts == depth))):
                    process(logits, ctx, rows, slots[rows], int(depth))
        return logits

    def _sent(self, values: Any, dtype: Any = torch.int64) -> Any:
        return torch.tensor(values, dtype=dtype).to(self._engine.device, non_blocking=True)

    def _draw(self, logits: Any, ctx: Any, indices: Any, slot_list: Any, depth: int) -> None:
        requests: list[Any] = [self._requests[slot] for slot in slot_list]
        facts = [
            (index, slot, one.prompt_length, one.is_possible, one.fallback_token)
            for index, slot, one in zip(indices, slot_list, requests, strict=True)
        ]
        rows, slots, prompt_lengths, is_possible, fallback_tokens = self._sent(facts).T
        ours, lengths = logits[rows], ctx.pos[rows] + 1
        chains = [one.plan.chain for one in requests]
        given: dict[str, Any] = {"seed": [one.seed for one in requests], "on_invalid": "flag"}
        given["lane"] = [one.lane for one in requests]
        given["step"] = (lengths - prompt_lengths).clamp(min=0)
        if any(one.plan.reads_history for one in requests):
            ids = self._token_ids(ctx, rows, slot_list, lengths, depth)
            columns = torch.arange(ids.shape[1], device=ids.device)
            # The positions of an image can hold ids outside the vocabulary.
            ids = ids.where((columns < lengths[:, None]) & (ids < logits.shape[1]) & (ids >= 0), -1)
            in_prompt = columns < prompt_lengths[:, None]
            given |= {"prompt": ids.where(in_prompt, -1), "generated": ids.where(~in_prompt, -1)}

        if any(sizes := [len(one.plan.initial_state) for one in requests]):
            before = self._states[slots, lengths % _REMEMBERED_STEPS, 1:]
            result = draw(ours, chains, state=DeviceState(before, sizes, True), raw=False, **given)
            tokens = result.token
            self._remember(slots, lengths + 1, result.state)
        else:
            tokens = sample(ours, chains, **given)

        tokens = tokens.where((tokens >= 0) & is_possible.bool(), fallback_tokens)
        logits[rows] = ours.fill_(-math.inf).scatter_(1, tokens[:, None], 0.0)

    def _token_ids(self, ctx: Any, rows: Any, slot_list: Any, lengths: Any, depth: int) -> Any:
        """Each row's prompt, generated tokens and drafts. Past its length it holds anything."""
        committed = self._engine.all_token_ids.gpu[:, : self._lengths[slot_list].max()]
        ids = committed[self._sent(slot_list)]
        for back in range(depth):
            ids.scatter_(1, (lengths - 1 - back)[:, None], ctx.input_ids[rows - back, None].int())
        return ids

    def _write_logprobs(
        self, logits: Any, ctx: Any, indices: Any, slot_list: Any, depth: int
    ) -> None:
        """This waits for the device, and copies the history to the host if a chain reads it."""
        requests: list[Any] = [self._requests[slot] for slot in slot_list]
        rows, slots = self._sent(indices), self._sent(slot_list)
        on_device = ctx.pos[rows] + 1
        lengths = on_device.tolist()
        texts = np.zeros((len(requests), 0), np.int64)
        if any(one.plan.reads_history for one in requests):
            texts = self._token_ids(ctx, rows, slot_list, on_device, depth).numpy(force=True)
        states: list[list[float]] = [[]] * len(requests)
        if any(one.plan.initial_state for one in requests):
            self._advance(slot_list, lengths, ctx.input_ids[rows].tolist())
            states = self._states[slots, on_device % _REMEMBERED_STEPS, 1:].tolist()

        def known(ids: Any) -> Any:  # The positions of an image can hold ids outside it.
            return ids[(ids >= 0) & (ids < logits.shape[1])].astype(np.int64)

        given = [
            Row(
                one.plan,
                one.seed,
                max(length - one.prompt_length, 0),
                known(text[: one.prompt_length]),
                known(text[one.prompt_length : length]),
                tuple(state[: len(one.plan.initial_state)]),
                self._served.returns_masks,
            )
            for one, length, text, state in zip(requests, lengths, texts, states, strict=True)
        ]
        ours = logits[rows]
        for index, is_valid in enumerate(write_logprobs(ours, given)):
            request, undrawn = requests[index], self._undrawn[slot_list[index]]
            if not (is_valid and request.is_possible):
                ours[index].fill_(-math.inf)[request.fallback_token] = 0.0
            if depth == 0:
                undrawn.clear()
            if request.plan.initial_state:
                undrawn[lengths[index]] = given[index]
        logits[rows] = ours

    def _advance(self, slots: Any, lengths: list[int], last_tokens: list[int]) -> None:
        """Work out the state at each length, if it has waited for the last token."""
        waiting = [
            (slot, length, token, row)
            for slot, length, token in zip(slots, lengths, last_tokens, strict=True)
            if (row := self._undrawn[slot].get(length - 1))
        ]
        if waiting:
            their_slots, their_lengths, tokens, rows = zip(*waiting, strict=True)
            states = states_after(rows, tokens)
            self._remember(self._sent(their_slots), self._sent(their_lengths), states)

    def _remember(self, slots: Any, lengths: Any, state: Any) -> None:
        if isinstance(state, DeviceState):
            table = state.tensor
        else:
            table = self._sent(
                [(*row, *[0] * MAX_VLLM_FEEDBACK)[:MAX_VLLM_FEEDBACK] for row in state],
                torch.float64,
            )
        entries = torch.cat([lengths[:, None], table], 1)
        self._states[slots, lengths % _REMEMBERED_STEPS, : entries.shape[1]] = entries

    def _saved_states(self, slot: int) -> SavedStates | None:
        """This waits for the device, but only for a request that has feedback state."""
        request = self._requests[slot]
        if request is None or not request.plan.initial_state:
            return None
        tokens = self._tokens(slot, int(self._engine.total_len.gpu[slot]))
        if tokens.size:
            self._advance([slot], [len(tokens)], [int(tokens[-1])])
        table = self._states[slot].numpy(force=True)
        # Longer lengths are those of drafts that were rejected.
        return SavedStates.of(request, tokens, table[table[:, 0] <= len(tokens)])

    def _tokens(self, slot: int, length: int) -> Any:
        return self._engine.all_token_ids.gpu[slot, :length].numpy(force=True)

    def _restore(self, slot: int) -> None:
        request, length = self._requests[slot], int(self._engine.prefill_len.np[slot])
        if request is None:
            return
        alike = (
            other
            for other, one in enumerate(self._requests)
            if one and one.settings == request.settings
        )
        others = filter(None, map(self._saved_states, alike))
        if (state := self._departed.find(request, self._tokens(slot, length), others)) is None:
            _logger.error("logitsieve is ending a resumed request, whose feedback state is gone")
            self._requests[slot] = request._replace(is_possible=False, settings="")
            return
        entry = self._sent([length, *state], torch.float64)
        self._states[slot, length % _REMEMBERED_STEPS, : len(entry)] = entry
