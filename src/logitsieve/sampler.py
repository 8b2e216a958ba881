"""A sampler for a decoding loop."""

import copy
import functools
from typing import Any, Self

import numpy as np

from logitsieve.backends.dispatch import backend_for, check_name
from logitsieve.backends.single_row import FAST, try_row
from logitsieve.chain import Chain
from logitsieve.core import arguments
from logitsieve.core.arguments import State, fresh_seed
from logitsieve.core.arrays import to_numpy
from logitsieve.core.history import SCAN_UP_TO, History
from logitsieve.core.request import Request
from logitsieve.core.results import Draw, Outputs, wants_flags
from logitsieve.explaining import Explanation, explain_request
from logitsieve.plan import check_chain_list, plan_for
from logitsieve.sampling import BackendName, Chains, OnInvalid, checked_outputs
from logitsieve.scoring.sequence_batch import SequenceBatch
from logitsieve.stages.parameters import Count
from logitsieve.support.limits import MAX_VOCABULARY
from logitsieve.support.pickling import LEFT_OUT, Plain, Versioned, take_format_1_history
from logitsieve.support.torch_tracing import eager


class Sampler(Versioned):
    """Draws token after token, keeping the step, the history and any feedback state.

    It serves one sequence or a batch, whose size is fixed by the first step that it records. Use it
    from one thread at a time. A step that fails or is interrupted is recorded whole or not at all.
    `sample` describes in full the arguments of the sampler and its methods.

    Args:
        chain: A stage, a chain or its text, or a list with one for each row.
        seed: An integer in `[0, 2**64)`, or one for each row. None takes a random seed, once.
        prompt: The prompt's token ids, for all rows or for each.
        lane: Which of the seed's independent random streams to use, or one for each row.
        backend: "auto", "cpu", "gpu" or "reference".
        on_invalid: For a row that cannot be sampled, "raise" raises and "flag" gives token -1.

    Examples:
        >>> sampler = Sampler("FrequencyPenalty(9) | Greedy()", seed=7)
        >>> [sampler([3.0, 2.0, 1.0]) for _ in range(3)]
        [0, 1, 2]
        >>> sampler.rewind(2)
        >>> sampler.generated
        [0]
    """

    @eager
    def __init__(
        self,
        chain: Chains,
        *,
        seed: Any = None,
        prompt: Any = (),
        lane: Any = None,
        backend: BackendName = "auto",
        on_invalid: OnInvalid = "raise",
    ) -> None:
        check_name(backend)
        self._backend, self._flag = backend, wants_flags(on_invalid)
        self._chain: Chain | list[Chain]
        if isinstance(chain, list | tuple):
            check_chain_list(chain)
            self._chain = [plan_for(one).chain for one in chain]
        else:
            self._chain = plan_for(chain).chain
        self._seed = _own_counters("seed", fresh_seed() if seed is None else seed, 64)
        self._lane = None if lane is None else _own_counters("lane", lane, 32)
        prompt = copy.deepcopy(arguments.read_history("prompt", prompt, None))
        self._history = History(arguments.check_ids("prompt", prompt, MAX_VOCABULARY), self._chain)

    @property
    def chain(self) -> Chain | list[Chain]:
        """The chain in use, or a list with one for each row."""
        return copy.copy(self._chain) if isinstance(self._chain, list) else self._chain

    @property
    def seed(self) -> int | list[int]:
        """The seed in use, even if none was given, or a list with one for each row."""
        return self._seed if isinstance(self._seed, int) else self._seed.tolist()

    @property
    def step(self) -> int:
        """How many steps have been recorded."""
        history = self._history  # Catching up would wait for the device.
        return max(history.steps, 0 if history.device is None else history.device.steps)

    @property
    @eager
    def generated(self) -> list[Any]:
        """The token ids recorded so far; for a batch, a list for each row."""
        history = self._history.caught_up()
        rows = [history.generated(row).tolist() for row in range(history.size)]
        return rows if history.shape or not rows else rows[0]

    @property
    @eager
    def state(self) -> State | list[State] | None:
        """The feedback stages' state, as `draw` returns it. It is None before the first step."""
        history = self._history.caught_up()
        states = list(history.states(history.steps))
        return None if not history.steps else states if history.shape else states[0]

    @eager
    def __call__(self, logits: Any, *, mask: Any = None, negative: Any = None) -> Any:
        """Draw a token for each row, and record it.

        Args:
            logits: The model's logits, with shape `(..., V)`.
            mask: The tokens allowed before the first stage: booleans, or bits packed in int32.
            negative: The negative prompt's logits, for `Guidance`.

        Returns:
            Token ids, as `sample` returns them.
        """
        if (token := self._single_row(logits, mask, negative, None)) is not None:
            return token
        request = self._request(logits, mask, negative)
        return backend_for(request).sample(request)

    @eager
    def draw(
        self,
        logits: Any,
        *,
        mask: Any = None,
        negative: Any = None,
        top: int = 0,
        kept: bool = False,
        raw: bool = True,
    ) -> Draw:
        """Draw and record a token for each row, and return a `Draw` with its log-probabilities.

        Args:
            logits: The model's logits, with shape `(..., V)`.
            mask: The tokens allowed before the first stage: booleans, or bits packed in int32.
            negative: The negative prompt's logits, for `Guidance`.
            top: How many of the likeliest tokens after the chain to report as well.
            kept: Whether to report the ids of all the survivors, for `score`. The
                log-probabilities are then those that `score` gives with these ids.
            raw: Whether to report `raw_logprob`, which takes a sum over the whole row.
        """
        outputs = checked_outputs(top, raw, kept)
        result: Draw | None = self._single_row(logits, mask, negative, outputs)
        if result:
            return result
        request = self._request(logits, mask, negative)
        return backend_for(request).draw(request, outputs)

    @eager
    def verify(
        self, logits: Any, drafts: Any, *, mask: Any = None, negative: Any = None
    ) -> list[int]:
        """Draw and record the tokens of one sequence, up to the first that differs from its draft.

        If it fails, nothing is recorded.

        Args:
            logits: The model's logits with shape `(k + 1, V)`: before each draft, and after the
                last one.
            drafts: The k guessed token ids.
            mask: The tokens allowed, in one row for all positions or in a row for each.
            negative: The negative prompt's logits, in one row for all positions or a row for each.

        Returns:
            From 1 to k + 1 tokens, the same that calling the sampler on each row would give. With
                `on_invalid="flag"`, the last is -1 if its row could not be sampled.
        """
        batch = SequenceBatch(Request(logits, self._chain, self._backend, negative=negative))
        if batch.size != 1 or not batch.length:
            raise ValueError(
                "Sampler.verify takes one sequence, with logits of shape (k + 1, V), not "
                f"{tuple(batch.logits.shape)}; logitsieve.verify takes a batch"
            )
        batch.read_mask(mask, on_host=not getattr(mask, "is_cuda", False))
        guesses = batch.read_tokens("drafts", drafts, batch.length - 1)[0].tolist()
        first, tokens = self.step, list[int]()
        try:
            for position, draft in enumerate([*guesses, -1]):
                rows = batch.of_position(position)
                if isinstance(logits, list | tuple):  # A short list is the reference's to draw.
                    rows["logits"] = rows["logits"].tolist()
                with batch.naming(0, position):
                    token = self(**rows)
                tokens.append(token if isinstance(token, int) else token.item())
                if tokens[-1] != draft or draft < 0:
                    break
        except BaseException:
            self.rewind(self.step - first)
            raise
        return tokens

    @eager
    def probs(self, logits: Any, *, mask: Any = None, negative: Any = None) -> Any:
        """Return the distribution of the next draw. Nothing is recorded.

        Args:
            logits: The model's logits, with shape `(..., V)`.
            mask: The tokens allowed before the first stage: booleans, or bits packed in int32.
            negative: The negative prompt's logits, for `Guidance`.
        """
        request = self._request(logits, mask, negative)
        return backend_for(request).logprobs(request, exponentiate=True)

    @eager
    def logprobs(self, logits: Any, *, mask: Any = None, negative: Any = None) -> Any:
        """Return the logarithm of `probs`, which is finite for every survivor. Nothing is recorded.

        Args:
            logits: The model's logits, with shape `(..., V)`.
            mask: The tokens allowed before the first stage: booleans, or bits packed in int32.
            negative: The negative prompt's logits, for `Guidance`.
        """
        request = self._request(logits, mask, negative)
        return backend_for(request).logprobs(request, exponentiate=False)

    @eager
    def explain(
        self, logits: Any, *, mask: Any = None, negative: Any = None, tokenizer: Any = None
    ) -> Explanation | list[Explanation]:
        """Say what each stage will do in the next draw. Nothing is recorded.

        Args:
            logits: The model's logits, with shape `(..., V)`.
            mask: The tokens allowed before the first stage: booleans, or bits packed in int32.
            negative: The negative prompt's logits, for `Guidance`.
            tokenizer: Gives tokens their text: a tokenizer, or a list or mapping from id to text.

        Returns:
            An `Explanation`, or for a batch a list with one for each row.
        """
        return explain_request(self._request(logits, mask, negative), tokenizer)

    @eager
    def accept(
        self,
        token: Any,
        logits: Any = None,
        *,
        mask: Any = None,
        negative: Any = None,
        state: Any = None,
    ) -> None:
        """Record a token that was chosen elsewhere, as one step.

        The feedback stages' state stays as it is unless `logits` or `state` is given.

        Args:
            token: A token id, or one for each row. With `on_invalid="flag"`, -1 skips a row.
            logits: The logits that the token was chosen from. The feedback stages then learn from
                the token as if it had been drawn, unless the mask or the chain removed it.
            mask: The tokens that were allowed. It is used only with `logits`.
            negative: The negative prompt's logits, for `Guidance`. It is used only with `logits`.
            state: The state to have after this step. It cannot be given together with `logits`.
        """
        given = to_numpy(token, "token")
        if logits is not None:
            if state is not None:
                raise ValueError("accept takes logits or a state, not both")
            request = self._request(logits, mask, negative)
            backend_for(request).accept(request, given)
            return
        history = self._history.caught_up()
        shape = history.shape if history.steps else given.shape
        tokens = history.checked_tokens(given, shape, self._flag)
        history.fit(shape, history.vocabulary)
        states = (
            None
            if state is None
            else arguments.read_states(state, history.states(history.steps), shape)
        )
        history.record(shape, tokens.tolist(), states)

    @eager
    def rewind(self, n: int = 1) -> None:
        """Take back the latest steps. Drawing again from the same logits gives the same tokens.

        Args:
            n: How many steps to take back, from 0 to `step`.
        """
        if n := Count(0, self.step).check("rewind: n", n):
            history = self._history.caught_up()
            history.rewind_to(history.steps - n)

    @eager
    def reset(self) -> None:
        """Take back every step, leaving only the prompt. The seed stays the same."""
        self._history = History(self._history.prompt, self._chain)

    @eager
    def select(self, rows: Any) -> None:
        """Keep, drop, reorder or repeat the rows of the batch, in place.

        A row keeps its chain, history, state and random stream, so it goes on as it would have.
        Two copies of a row therefore draw the same token from the same logits.

        Args:
            rows: For each row of the new batch, its index in the present one.
        """
        history = self._history.caught_up()
        sizes = [len(one) for one in (self._chain, history.prompt) if isinstance(one, list)]
        sizes += [len(one) for one in (self._seed, self._lane) if isinstance(one, np.ndarray)]
        sizes += [history.size] * bool(history.steps)
        chosen = arguments.read_rows(rows, min(sizes, default=2**32))

        def selected(value: Any) -> Any:
            if isinstance(value, list):
                return [value[row] for row in chosen]
            return value[chosen] if isinstance(value, np.ndarray) else value

        has_own_lanes = self._lane is None and isinstance(self._seed, int)
        chain = selected(self._chain)
        vars(self).update(
            _chain=chain,
            _seed=selected(self._seed),
            _lane=chosen.astype(np.uint64) if has_own_lanes else selected(self._lane),
            _history=history.selected(chosen.tolist(), chain),
        )

    @eager
    def copy(self, *, lane: Any = None) -> Self:
        """Return an independent sampler with the same seed, history and state.

        Args:
            lane: Another of the seed's random streams for the copy, or one for each row. With None
                the copy draws the same tokens as this sampler.
        """
        lane = self._lane if lane is None else _own_counters("lane", lane, 32)
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _lane=lane, _history=self._history.caught_up().copy())
        return twin

    __copy__ = copy

    def __repr__(self) -> str:
        return f"<Sampler {self._chain!r}, seed {self.seed}, step {self.step}>"

    def _single_row(self, logits: Any, mask: Any, negative: Any, outputs: Outputs | None) -> Any:
        """Take a step by the short way, or return None. With `outputs`, the result is a `Draw`."""
        history, plan = self._history, getattr(self._chain, "_plan", None)
        if not (
            plan
            and history.size == 1
            and negative is self._lane is history.device is None
            and self._backend in FAST
        ):
            return None
        if plan.between and not plan.needs_negative:
            plan = history.branch(0, plan)
        prompt, generated = history.prompts[0], history.generated(0)
        if plan.counted and len(prompt) + len(generated) > SCAN_UP_TO:
            return None
        state = plan.initial_state and history.states(history.steps)[0]
        done = try_row(
            logits, plan, self._seed, None, mask, prompt, generated, outputs, state,
            history.largest_id,
        )  # fmt: skip
        if not done:
            return None
        result, token, shape, state = done
        history.vocabulary = shape[-1]
        history.append(shape[:-1], (token,), [state] if state else None)
        return result

    def _request(self, logits: Any, mask: Any, negative: Any) -> Request:
        return Request(
            logits, self._chain, self._backend, self._flag, mask, negative, self._seed, self._lane,
            history=self._history,
        )  # fmt: skip

    def _to_plain(self) -> Plain:
        return {"_history": LEFT_OUT, "_plain_history": self._history.caught_up().to_plain()}

    def _from_plain(self, version: int) -> None:
        plain = (
            take_format_1_history(vars(self)) if version == 1 else vars(self).pop("_plain_history")
        )
        # A pickle's arrays can be views of memory that is read-only, unaligned or used again.
        self._seed, self._lane = copy.deepcopy((self._seed, self._lane))
        history = History(copy.deepcopy(plain["prompt"]), self._chain)
        history.restore(plain)
        self._history = history

    @functools.cached_property
    def _history(self) -> History:
        """This runs only if a subclass's `__setstate__` has copied a pickle's state as it is."""
        self._unpack()
        return self._history


def _own_counters(name: str, value: Any, bits: int) -> Any:
    """Check a seed or lane before the batch's shape is known."""
    shape = np.array(value, object).shape if isinstance(value, list | tuple) else np.shape(value)
    return arguments.read_counters(name, value, bits, tuple(shape))
