"""A sampler for a decoding loop."""

import contextlib
import copy
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from logitsieve import pickles
from logitsieve.backends import arguments
from logitsieve.backends.arguments import Shape, State
from logitsieve.backends.arrays import to_numpy
from logitsieve.backends.batch import Batch, fresh_seed, of_row, read_plans
from logitsieve.backends.choice import check_name, choose, wants_gpu
from logitsieve.backends.outcome import TOSS
from logitsieve.backends.program import plan_for
from logitsieve.backends.shortcut import FAST, try_pick
from logitsieve.background import import_whole
from logitsieve.chain import Chain, Ids
from logitsieve.explaining import Explanation, explain_batch
from logitsieve.history import History
from logitsieve.limits import MAX_VOCABULARY
from logitsieve.results import FLAGGED, Draw, checked, next_states, shaped, wants_flags
from logitsieve.sampling import BackendName, Chains, OnInvalid, checked_top, draw_batch, probs_batch
from logitsieve.stages.parameters import Count

if TYPE_CHECKING:
    from logitsieve.mirror import Mirror

_OWN_ATTRIBUTES = frozenset(
    "_chain _seed _lane _prompt _backend _flag _vocabulary _history _mirror".split()
)


class Sampler:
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

    _history: History
    _vocabulary: int
    _mirror: "Mirror | None" = None
    """The history on a GPU. It may be some steps ahead of `_history`: see `_caught_up`."""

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
        self._prompt = copy.deepcopy(arguments.read_history("prompt", prompt, None))
        for ids in self._prompt if isinstance(self._prompt, list) else [self._prompt]:
            if (token := arguments.first_bad_id(ids, MAX_VOCABULARY)) is not None:
                raise arguments.bad_id_error("prompt", token, MAX_VOCABULARY)
        self.reset()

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
        steps = self._history.steps
        return steps if self._mirror is None else max(steps, self._mirror.steps)

    @property
    def generated(self) -> list[Any]:
        """The tokens recorded; for a batch, a list for each row."""
        history = self._caught_up()
        rows = [history.generated(row).tolist() for row in range(history.size)]
        return rows if history.shape or not rows else rows[0]

    @property
    def state(self) -> State | list[State] | None:
        """The feedback state, as `draw` gives it. None before the first step."""
        history = self._caught_up()
        states = list(history.states(history.steps))
        return None if not history.steps else states if history.shape else states[0]

    def __call__(self, logits: Any, *, mask: Any = None, negative: Any = None) -> Any:
        """Draw a token for each row, and record it."""
        if self._wants_gpu(logits):
            with self._on_gpu(logits, mask, negative) as (mirror, rows):
                return mirror.sample(rows)
        history = self._history
        if (
            history.size == 1
            and mask is negative is self._lane is self._mirror is None
            and self._backend in FAST
        ):
            step = history.length(0, history.steps)
            if done := try_pick(logits, self._chain, self._seed, step, history.largest_id):
                token, result, shape = done
                self._vocabulary = shape[-1]
                history.record(shape[:-1], (token,), None)
                return result
        batch = self._prepare(logits, mask, negative)
        backend = choose(self._backend, batch)
        if batch.state is None:
            tokens, states = checked(batch, backend.pick(batch), self._flag), None
        else:
            scores = backend.score(batch, 0, None, TOSS)
            tokens = checked(batch, scores.token, self._flag)
            states = next_states(batch, tokens, scores)
        self._record(batch.shape, tokens, states)
        return shaped(batch, tokens)

    def draw(self, logits: Any, *, mask: Any = None, negative: Any = None, top: int = 0) -> Draw:
        """Like calling the sampler, with the result of `logitsieve.draw`."""
        if self._wants_gpu(logits):
            with self._on_gpu(logits, mask, negative) as (mirror, rows):
                return mirror.draw(rows, checked_top(top))
        batch = self._prepare(logits, mask, negative)
        result, tokens, states = draw_batch(batch, self._backend, top, self._flag)
        self._record(batch.shape, tokens, states)
        return result

    def probs(self, logits: Any, *, mask: Any = None, negative: Any = None) -> Any:
        """The distribution of the next draw. Nothing is recorded."""
        if self._wants_gpu(logits):
            with self._on_gpu(logits, mask, negative) as (mirror, rows):
                return mirror.probs(rows)
        return probs_batch(self._prepare(logits, mask, negative), self._backend)

    def explain(
        self, logits: Any, *, mask: Any = None, negative: Any = None, tokenizer: Any = None
    ) -> Explanation | list[Explanation]:
        """What each stage will do in the next draw. Nothing is recorded."""
        return explain_batch(self._prepare(logits, mask, negative), self._backend, tokenizer)

    def accept(
        self, token: Any, logits: Any = None, *, mask: Any = None, negative: Any = None
    ) -> None:
        """Record a token that was chosen elsewhere, or one for each row.

        Feedback state moves only if `logits` are given and the chain kept the token.
        """
        given = to_numpy(token, "token")
        tokens = arguments.read_history("token", given.ravel(), None)
        assert not isinstance(tokens, list)
        states = None
        if logits is None:
            shape = self._caught_up().shape if self.step else given.shape
            tokens = self._accepted(tokens, given.ndim, shape)
            self._begin(shape)
        elif self._wants_gpu(logits):
            with self._on_gpu(logits, mask, negative) as (mirror, rows):
                shape, tokens = rows.shape, self._accepted(tokens, given.ndim, rows.shape)
                states = mirror.states_after(rows, np.maximum(tokens, 0))
        else:
            batch = self._prepare(logits, mask, negative)
            shape, tokens = batch.shape, self._accepted(tokens, given.ndim, batch.shape)
            if batch.state is not None:
                scores = choose(self._backend, batch).score(batch, 0, np.maximum(tokens, 0), TOSS)
                states = next_states(batch, checked(batch, scores.token, self._flag), scores)
        self._record(shape, tokens, states)

    def _accepted(self, tokens: Ids, axes: int, shape: Shape) -> Ids:
        if axes == 0:
            tokens = tokens.repeat(math.prod(shape))
        arguments.one_for_each("token", tokens.tolist(), shape)
        vocabulary = self._vocabulary or MAX_VOCABULARY
        real = tokens[tokens != FLAGGED] if self._flag else tokens
        if (bad := arguments.first_bad_id(real, vocabulary)) is not None:
            raise arguments.bad_id_error("token", bad, vocabulary)
        return tokens

    def rewind(self, n: int = 1) -> None:
        """Take back the last `n` steps. Drawing again gives the same tokens."""
        if n := Count(0, self.step).check("rewind: n", n):
            step = self.step - n
            self._changing(step).rewind_to(step)

    def reset(self) -> None:
        """Go back to the prompt. The seed stays."""
        self._history, self._mirror, self._vocabulary = History([], []), None, 0

    def copy(self) -> Self:
        """An independent sampler at the same point."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _history=self._caught_up().copy(), _mirror=None)
        return twin

    __copy__ = copy

    def __getstate__(self) -> dict[str, Any]:
        """Plain data that names no class of ours but the chain's, and so outlives any of them."""
        return {
            "format": pickles.SAMPLER_FORMAT,
            "chain": self._chain,
            "seed": self._seed,
            "lane": self._lane,
            "prompt": self._prompt,
            "backend": self._backend,
            "flag": self._flag,
            "vocabulary": self._vocabulary,
            "history": self._caught_up().to_plain(),
            "attributes": {k: v for k, v in vars(self).items() if k not in _OWN_ATTRIBUTES},
        }

    def __setstate__(self, stored: dict[str, Any]) -> None:
        state = pickles.current_sampler(stored)
        self._chain, self._backend, self._flag = state["chain"], state["backend"], state["flag"]
        # A pickle's arrays can be views of memory that is read-only, unaligned or used again.
        self._seed, self._lane, self._prompt = (
            copy.deepcopy(state[name]) for name in ("seed", "lane", "prompt")
        )
        self._history = self._new_history(len(state["history"]["generated"]))
        self._history.restore(state["history"])
        vars(self).update(state["attributes"], _vocabulary=state["vocabulary"])

    def __repr__(self) -> str:
        return f"<Sampler {self._chain!r}, seed {self.seed}, step {self.step}>"

    def _new_history(self, size: int) -> History:
        return History(
            [of_row(self._prompt, row) for row in range(size)],
            [plan_for(of_row(self._chain, row)).start_state for row in range(size)],
        )

    def _begin(self, shape: Shape) -> None:
        """Make the rows, unless a batch of this size is under way."""
        size = math.prod(shape)
        if size == self._history.size:
            return
        if self.step:
            raise ValueError(
                f"logits has {size} rows, but this sampler has recorded steps for "
                f"{self._history.size}: call reset() first, or make another sampler"
            )
        for name, value in (("chain", self._chain), ("prompt", self._prompt)):
            if isinstance(value, list):
                arguments.one_for_each(name, value, shape)
        self._mirror = None
        self._history = self._new_history(size)

    def _caught_up(self) -> History:
        if self._mirror is not None:
            self._mirror.catch_up()
        return self._history

    def _changing(self, step: int) -> History:
        """The history, for the host to change after `step`."""
        if self._mirror is not None:
            self._mirror.catch_up()
            self._mirror.release(step)
        return self._history

    def _fit(self, shape: Shape, vocabulary: int) -> History:
        """The history, checked against the logits that have come."""
        self._begin(shape)
        history = self._history if self._mirror is None else self._caught_up()
        if history.largest_id >= vocabulary > 0:
            _check_ids(history, vocabulary)
        if vocabulary != self._vocabulary:
            self._mirror = None
            self._vocabulary = vocabulary
        return history

    def _wants_gpu(self, logits: Any) -> bool:
        is_possible = self._backend == "gpu" or hasattr(logits, "is_cuda")
        return is_possible and wants_gpu(self._backend, logits, self._chain)

    @contextlib.contextmanager
    def _on_gpu(self, logits: Any, mask: Any, negative: Any) -> Iterator[tuple["Mirror", Any]]:
        module = import_whole("logitsieve.mirror")  # It imports torch and Triton.
        with module.rows_on_device(logits, mask, negative) as rows:
            plan, _ = read_plans(self._chain, rows.shape, rows.vocabulary, negative is not None)
            if self._mirror is None or not self._mirror.fits(rows):
                history = self._fit(rows.shape, rows.vocabulary)
                stream = {"seed": self._seed, "lane": self._lane}
                self._mirror = module.Mirror(rows, plan, history, stream, self._flag)
            yield self._mirror, rows

    def _prepare(self, logits: Any, mask: Any, negative: Any) -> Batch:
        batch = Batch(logits, self._chain, mask, negative)
        history, rows = self._fit(batch.shape, batch.vocabulary), range(batch.size)
        if batch.size == 1:
            batch.prompt, batch.generated = history.prompts[0], history.generated(0)
        else:
            batch.prompt, batch.generated = self._prompt, list(map(history.generated, rows))
        if batch.state is not None:
            batch.state = history.states(history.steps)
        for plan in batch.plans:
            if plan.counted and not plan.custom and self._backend != "reference":
                counts = [history.counts(row, of_row(batch.plan, row).counted) for row in rows]
                batch.counts = counts if any(counts) else None
                break
        batch.set_stream(self._seed, None, self._lane)
        return batch

    def _record(self, shape: Shape, tokens: Ids, states: list[State] | None) -> None:
        history = self._history if self._mirror is None else self._changing(self.step)
        history.record(shape, tokens.tolist(), states)


def _own_counters(name: str, value: Any, bits: int) -> Any:
    """Check a seed or lane before the batch's shape is known."""
    shape = np.array(value, object).shape if isinstance(value, list | tuple) else np.shape(value)
    return arguments.read_counters(name, value, bits, tuple(shape))


def _check_ids(history: History, vocabulary: int) -> None:
    """The largest id that a row has held is too large, but it may have been rewound since."""
    for row, prompt in enumerate(history.prompts):
        for name, ids in (("prompt", prompt), ("generated", history.generated(row))):
            if (token := arguments.first_bad_id(ids, vocabulary)) is not None:
                raise arguments.bad_id_error(name, token, vocabulary)
    history.largest_id = vocabulary - 1
