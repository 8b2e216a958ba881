"""A sampler for a decoding loop."""

import contextlib
import copy
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from logitsieve.backends import arguments
from logitsieve.backends.arguments import Shape, State
from logitsieve.backends.arrays import to_numpy
from logitsieve.backends.batch import Batch, fresh_seed, of_row, read_plans
from logitsieve.backends.choice import check_name, choose, wants_gpu
from logitsieve.backends.outcome import TOSS
from logitsieve.backends.program import plan_for
from logitsieve.backends.shortcut import FAST, try_pick
from logitsieve.chain import Chain, Ids
from logitsieve.explaining import Explanation, explain_batch
from logitsieve.limits import MAX_VOCABULARY
from logitsieve.results import FLAGGED, Draw, checked, next_states, shaped, wants_flags
from logitsieve.sampling import BackendName, Chains, OnInvalid, checked_top, draw_batch, probs_batch
from logitsieve.stages.parameters import Count
from logitsieve.transcript import Transcript

if TYPE_CHECKING:
    from logitsieve.mirror import Mirror


class Sampler:
    """Draws token after token, keeping the step, the history and any feedback state.

    It serves one sequence or a batch, whose size is fixed by the first step that it records.
    The arguments are those of `sample`. One sampler is for one thread at a time.

    >>> sampler = Sampler("FrequencyPenalty(9) | Greedy()", seed=7)
    >>> [sampler([3.0, 2.0, 1.0]) for _ in range(3)]
    [0, 1, 2]
    >>> sampler.rewind(2)
    >>> sampler.generated
    [0]
    """

    _rows: list[Transcript]
    _shape: Shape
    _steps: int
    _vocabulary: int
    _mirror: "Mirror | None" = None
    """The rows on a GPU. It may be some steps ahead of `_rows`: see `_transcripts`."""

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
        return self._steps

    @property
    def generated(self) -> list[Any]:
        """The tokens recorded; for a batch, a list for each row."""
        rows = [row.generated.tolist() for row in self._transcripts()]
        return rows if self._shape or not rows else rows[0]

    @property
    def state(self) -> State | list[State] | None:
        """The feedback state, as `draw` gives it. None before the first step."""
        states = [row.state for row in self._transcripts()]
        return None if not self._steps else states if self._shape else states[0]

    def __call__(self, logits: Any, *, mask: Any = None, negative: Any = None) -> Any:
        """Draw a token for each row, and record it."""
        if self._wants_gpu(logits):
            with self._on_gpu(logits, mask, negative, steps=1) as (mirror, rows):
                return mirror.sample(rows)
        if (
            len(self._rows) == 1
            and mask is negative is self._lane is self._mirror is None
            and self._backend in FAST
        ):
            (row,) = self._rows
            if done := try_pick(logits, self._chain, self._seed, row.length, row.largest_id):
                token, result, shape = done
                row.record(token, ())
                self._shape, self._vocabulary, self._steps = shape[:-1], shape[-1], self._steps + 1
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
            with self._on_gpu(logits, mask, negative, steps=1) as (mirror, rows):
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
            shape = self._shape if self._steps else given.shape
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
        if not (n := Count(0, self._steps).check("rewind: n", n)):
            return
        rows = self._transcripts()
        for _ in range(n):
            for row in rows:
                row.undo()
            self._steps -= 1
        if self._mirror is not None:
            self._mirror.host_has_changed()

    def reset(self) -> None:
        """Go back to the prompt. The seed stays."""
        self._rows, self._shape, self._mirror = [], (), None
        self._steps = self._vocabulary = 0

    def copy(self) -> Self:
        """An independent sampler at the same point."""
        twin = object.__new__(type(self))
        vars(twin).update(self.__getstate__(), _rows=copy.deepcopy(self._transcripts()))
        return twin

    __copy__ = copy

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_rows": self._transcripts(), "_mirror": None}

    def __repr__(self) -> str:
        return f"<Sampler {self._chain!r}, seed {self.seed}, step {self._steps}>"

    def _begin(self, shape: Shape) -> None:
        """Make the rows, unless a batch of this size is under way."""
        size = math.prod(shape)
        if size == len(self._rows):
            return
        if self._steps:
            raise ValueError(
                f"logits has {size} rows, but this sampler has recorded steps for "
                f"{len(self._rows)}: call reset() first, or make another sampler"
            )
        for name, value in (("chain", self._chain), ("prompt", self._prompt)):
            if isinstance(value, list):
                arguments.one_for_each(name, value, shape)
        self._mirror = None
        self._rows = [
            Transcript(of_row(self._prompt, row), plan_for(of_row(self._chain, row)).start_state)
            for row in range(size)
        ]

    def _transcripts(self) -> list[Transcript]:
        if self._mirror is not None:
            self._mirror.catch_up()
        return self._rows

    def _fit(self, shape: Shape, vocabulary: int) -> list[Transcript]:
        """The transcripts, checked against the logits that have come."""
        self._begin(shape)
        rows = self._transcripts()
        for row in rows:
            if row.largest_id >= vocabulary > 0:
                _check_ids(row, vocabulary)
        if vocabulary != self._vocabulary:
            self._vocabulary, self._mirror = vocabulary, None
        return rows

    def _wants_gpu(self, logits: Any) -> bool:
        is_possible = self._backend == "gpu" or hasattr(logits, "is_cuda")
        return is_possible and wants_gpu(self._backend, logits, self._chain)

    @contextlib.contextmanager
    def _on_gpu(
        self, logits: Any, mask: Any, negative: Any, steps: int = 0
    ) -> Iterator[tuple["Mirror", Any]]:
        from logitsieve.mirror import Mirror, rows_on_device  # They import torch and Triton.

        with rows_on_device(logits, mask, negative) as rows:
            plan, _ = read_plans(self._chain, rows.shape, rows.vocabulary, negative is not None)
            if self._mirror is None or not self._mirror.fits(rows):
                transcripts = self._fit(rows.shape, rows.vocabulary)
                stream = {"seed": self._seed, "lane": self._lane}
                self._mirror = Mirror(rows, plan, transcripts, stream, self._flag)
            yield self._mirror, rows
            if steps:
                self._shape, self._steps = rows.shape, self._steps + steps

    def _prepare(self, logits: Any, mask: Any, negative: Any) -> Batch:
        batch = Batch(logits, self._chain, mask, negative)
        rows = self._fit(batch.shape, batch.vocabulary)
        if len(rows) == 1:
            batch.prompt, batch.generated = rows[0].prompt, rows[0].generated
        else:
            batch.prompt, batch.generated = self._prompt, [row.generated for row in rows]
        if batch.state is not None:
            batch.state = [row.state for row in rows]
        for plan in batch.plans:
            if plan.unwindowed and not plan.custom and self._backend != "reference":
                tallies = [row.tallies(of_row(batch.plan, i)) for i, row in enumerate(rows)]
                batch.tallies = tallies if any(tallies) else None
                break
        batch.set_stream(self._seed, None, self._lane)
        return batch

    def _record(self, shape: Shape, tokens: Ids, states: list[State] | None) -> None:
        for index, (row, token) in enumerate(
            zip(self._transcripts(), tokens.tolist(), strict=True)
        ):
            row.record(token, row.state if states is None else states[index])
        if self._mirror is not None:
            self._mirror.host_has_changed()
        self._shape, self._steps = shape, self._steps + 1


def _own_counters(name: str, value: Any, bits: int) -> Any:
    """Check a seed or lane before the batch's shape is known."""
    shape = np.array(value, object).shape if isinstance(value, list | tuple) else np.shape(value)
    return arguments.read_counters(name, value, bits, tuple(shape))


def _check_ids(row: Transcript, vocabulary: int) -> None:
    """The largest id that a row has held is too large, but it may have been rewound since."""
    for name, ids in (("prompt", row.prompt), ("generated", row.generated)):
        if (token := arguments.first_bad_id(ids, vocabulary)) is not None:
            raise arguments.bad_id_error(name, token, vocabulary)
    row.largest_id = vocabulary - 1
