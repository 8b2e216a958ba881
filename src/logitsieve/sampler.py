"""A sampler for a decoding loop."""

import copy
import functools
from typing import Any, Self

import numpy as np

from logitsieve.backends.dispatch import backend_for, check_name
from logitsieve.backends.single_row import FAST, try_pick
from logitsieve.chain import Chain
from logitsieve.core import arguments
from logitsieve.core.arguments import State, fresh_seed
from logitsieve.core.arrays import to_numpy
from logitsieve.core.history import History
from logitsieve.core.plan import plan_for
from logitsieve.core.request import Request
from logitsieve.core.results import Draw, wants_flags
from logitsieve.explaining import Explanation, explain_request
from logitsieve.sampling import BackendName, Chains, OnInvalid, checked_top
from logitsieve.stages.parameters import Count
from logitsieve.support.limits import MAX_VOCABULARY
from logitsieve.support.pickling import LEFT_OUT, Plain, Versioned, take_format_1_history


class Sampler(Versioned):
    """Draws token after token, keeping the step, the history and any feedback state.

    It serves one sequence or a batch, whose size is fixed by the first step that it records.
    The arguments are those of `sample`. One sampler is for one thread at a time. A step that fails
    or is interrupted is recorded whole or not at all.

    >>> sampler = Sampler("FrequencyPenalty(9) | Greedy()", seed=7)
    >>> [sampler([3.0, 2.0, 1.0]) for _ in range(3)]
    [0, 1, 2]
    >>> sampler.rewind(2)
    >>> sampler.generated
    [0]
    """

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
            self._chain = [plan_for(one).chain for one in chain]
        else:
            self._chain = plan_for(chain).chain
        self._seed = _own_counters("seed", fresh_seed() if seed is None else seed, 64)
        self._lane = None if lane is None else _own_counters("lane", lane, 32)
        prompt = copy.deepcopy(arguments.read_history("prompt", prompt, None))
        self._history = History(arguments.check_ids("prompt", prompt, MAX_VOCABULARY), self._chain)

    @property
    def chain(self) -> Chain | list[Chain]:
        return copy.copy(self._chain) if isinstance(self._chain, list) else self._chain

    @property
    def seed(self) -> int | list[int]:
        """The seed in use, also when it came from fresh entropy."""
        return self._seed if isinstance(self._seed, int) else self._seed.tolist()

    @property
    def step(self) -> int:
        """How many steps have been recorded."""
        history = self._history  # Catching up would wait for the device.
        return max(history.steps, 0 if history.device is None else history.device.steps)

    @property
    def generated(self) -> list[Any]:
        """The tokens recorded; for a batch, a list for each row."""
        history = self._history.caught_up()
        rows = [history.generated(row).tolist() for row in range(history.size)]
        return rows if history.shape or not rows else rows[0]

    @property
    def state(self) -> State | list[State] | None:
        """The feedback state, as `draw` gives it. None before the first step."""
        history = self._history.caught_up()
        states = list(history.states(history.steps))
        return None if not history.steps else states if history.shape else states[0]

    def __call__(self, logits: Any, *, mask: Any = None, negative: Any = None) -> Any:
        """Draw a token for each row, and record it."""
        history = self._history
        if (
            history.size == 1
            and mask is negative is self._lane is history.device is None
            and self._backend in FAST
        ):
            step = history.length(0, history.steps)
            if done := try_pick(logits, self._chain, self._seed, step, history.largest_id):
                token, result, shape = done
                history.vocabulary = shape[-1]
                history.append(shape[:-1], (token,), None)
                return result
        request = self._request(logits, mask, negative)
        return backend_for(request).sample(request)

    def draw(self, logits: Any, *, mask: Any = None, negative: Any = None, top: int = 0) -> Draw:
        """Like calling the sampler, with the result of `logitsieve.draw`."""
        request = self._request(logits, mask, negative)
        return backend_for(request).draw(request, checked_top(top))

    def probs(self, logits: Any, *, mask: Any = None, negative: Any = None) -> Any:
        """The distribution of the next draw. Nothing is recorded."""
        request = self._request(logits, mask, negative)
        return backend_for(request).logprobs(request, exponentiate=True)

    def explain(
        self, logits: Any, *, mask: Any = None, negative: Any = None, tokenizer: Any = None
    ) -> Explanation | list[Explanation]:
        """What each stage will do in the next draw. Nothing is recorded."""
        return explain_request(self._request(logits, mask, negative), tokenizer)

    def accept(
        self,
        token: Any,
        logits: Any = None,
        *,
        mask: Any = None,
        negative: Any = None,
        state: Any = None,
    ) -> None:
        """Record a token that was chosen elsewhere, or one for each row.

        Feedback state moves only if `logits` are given and the chain kept the token, or if `state`
        says where it is to move.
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

    def rewind(self, n: int = 1) -> None:
        """Take back the last `n` steps. Drawing again gives the same tokens."""
        if n := Count(0, self.step).check("rewind: n", n):
            history = self._history.caught_up()
            history.rewind_to(history.steps - n)

    def reset(self) -> None:
        """Go back to the prompt. The seed stays."""
        self._history = History(self._history.prompt, self._chain)

    def copy(self) -> Self:
        """An independent sampler at the same point."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _history=self._history.caught_up().copy())
        return twin

    __copy__ = copy

    def __repr__(self) -> str:
        return f"<Sampler {self._chain!r}, seed {self.seed}, step {self.step}>"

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
