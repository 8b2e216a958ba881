"""Chunks of positions that are scored together, each small enough to need little memory."""

import copy
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Self

import numpy as np

from logitsieve.backends.dispatch import backend_for
from logitsieve.chain import Context, Ids
from logitsieve.core.arguments import State
from logitsieve.core.arrays import Array, read_logits, widen
from logitsieve.core.request import Request
from logitsieve.plan import Plan, plan_for
from logitsieve.plan.kept_sets import KeptPlan
from logitsieve.scoring.inputs import Inputs
from logitsieve.scoring.kept_sets import LISTED, KeptSets
from logitsieve.scoring.teacher_forcing import TeacherForcing

_BYTES_PER_LOGIT = 320
"""A chunk's tables take some 30 bytes for each logit, and may take a tenth of the logits' size."""
_FEWEST_LOGITS, _MOST_ON_A_CPU, _MOST_ON_A_GPU = 2**14, 2**20, 2**26
_RENUMBERED_TOGETHER = 64


class Kind(IntEnum):
    """Which logits a chunk reads, and for what."""

    NOTHING = 0
    GATHERED = 1  # Only the kept logits, for the chain.
    ROWS = 2  # Whole rows, for the chain.
    RAW = 3  # Whole rows, for the model alone.


class ScoringPlan(NamedTuple):
    """The plan that stands for the rollout's, or for one branch of it."""

    plan: Plan
    kept_plan: KeptPlan | None = None
    may_gather: bool = False
    """Whether the kept logits are all that a score needs."""
    only_scales: bool = False
    """Whether it then needs no backend either."""
    required_ids: Ids | None = None
    """The ids that its stages name, if it can run on a smaller vocabulary."""


class SequenceToScore:
    """One text to score, and the plan for each of its positions."""

    def __init__(
        self, inputs: Inputs, index: int, start: Request, tokens: Ids, has_seed: bool
    ) -> None:
        self.inputs, self.index, self.tokens, self.has_seed = inputs, index, tokens, has_seed
        self.forcing, whole = TeacherForcing.along(start, tokens), plan_for(start.chain)

        def for_scoring(plan: Plan) -> ScoringPlan:
            if inputs.kept is None:
                return ScoringPlan(plan)
            own = KeptPlan(plan)
            only_scales = own.only_scales and inputs.batch.mask is None
            return ScoringPlan(own.plan, own, own.may_cut_first, only_scales, own.required_ids)

        self.plans = list(map(for_scoring, whole.branches or [whole]))
        self.branches = np.zeros(len(tokens), np.int64)
        """Which of `plans` each position has."""
        if whole.between:
            tracker, texts = whole.tracker(), map(self.forcing.generated, range(len(tokens)))
            self.branches[:] = [tracker.branch(start.prompt, text) for text in texts]

    def with_inputs(self, inputs: Any) -> Self:
        twin = copy.copy(self)
        twin.inputs = inputs
        return twin

    def chunks(self, raw: bool) -> list["Chunk"]:
        """In order of position, so that a head makes each row only once."""
        kinds, sizes = self._kinds()
        found = []
        for run in _runs(np.where(kinds, self.branches * len(Kind) + kinds, 0)):
            kind, own = Kind(kinds[run.start]), self.plans[self.branches[run.start]]
            if own.plan.stateful:  # State moves one position at a time.
                step = 1
            elif kind == Kind.ROWS:
                step = self._rows_in_a_chunk
            elif self.has_seed or own.required_ids is None:  # It fills whole rows on the host.
                step = max(_MOST_ON_A_CPU // self.inputs.batch.vocabulary, 1)
            elif own.only_scales:
                step = max(_MOST_ON_A_CPU // int(sizes[run].max()), 1)
            else:
                step = _RENUMBERED_TOGETHER
            found += [Chunk(self, span, kind) for span in _split(run, step)]
        for run in _runs(self.tokens >= 0) if raw else ():
            found += [Chunk(self, span, Kind.RAW) for span in _split(run, self._rows_in_a_chunk)]
        return sorted(found, key=lambda chunk: chunk.span.start)

    @property
    def _rows_in_a_chunk(self) -> int:
        batch = self.inputs.batch
        most = _MOST_ON_A_GPU if getattr(batch.logits, "is_cuda", False) else _MOST_ON_A_CPU
        size = math.prod(batch.logits.shape) * batch.logits.itemsize
        return max(min(max(size // _BYTES_PER_LOGIT, _FEWEST_LOGITS), most) // batch.vocabulary, 1)

    def _kinds(self) -> tuple[Ids, Ids]:
        """Each position's `Kind` under the chain, and how many ids its set lists."""
        kinds, kept = np.where(self.tokens >= 0, Kind.ROWS, Kind.NOTHING), self.inputs.kept
        if kept is None:
            return kinds, np.zeros_like(kinds)
        first, stop = self.index * len(kinds), (self.index + 1) * len(kinds)
        is_listed, sizes = (
            kept.mask_index[first:stop] == LISTED,
            np.diff(kept.offsets[first : stop + 1]),
        )
        kinds[is_listed & np.array([one.may_gather for one in self.plans])[self.branches]] = (
            Kind.GATHERED
        )
        kinds[is_listed & (sizes == 0)] = Kind.NOTHING
        return kinds, sizes


def _runs(labels: Array) -> Iterator[slice]:
    """The runs of equal labels, other than 0."""
    bounds = np.flatnonzero(np.diff(labels, prepend=0, append=0)).tolist()
    return (slice(start, stop) for start, stop in itertools.pairwise(bounds) if labels[start])


def _split(run: slice, step: int) -> Iterator[slice]:
    """At multiples of `step`, so that chunks of different kinds end together."""
    cuts = range((run.start // step + 1) * step, run.stop, step)
    return itertools.starmap(slice, itertools.pairwise([run.start, *cuts, run.stop]))


@dataclass
class Chunk:
    sequence: SequenceToScore
    span: slice
    kind: Kind
    state: State = ()

    @property
    def inputs(self) -> Inputs:
        return self.sequence.inputs

    @property
    def kept(self) -> KeptSets:
        assert self.inputs.kept is not None
        return self.inputs.kept

    @property
    def positions(self) -> range:
        """Its flat positions in the batch."""
        first = self.sequence.index * len(self.sequence.tokens)
        return range(first + self.span.start, first + self.span.stop)

    @property
    def tokens(self) -> Ids:
        return self.sequence.tokens[self.span]

    @property
    def scoring(self) -> ScoringPlan:
        return self.sequence.plans[int(self.sequence.branches[self.span.start])]

    @property
    def plan(self) -> Plan:
        return self.scoring.plan

    @property
    def logits(self) -> Any:
        """Its rows. Gathered logits are spread over rows of -inf, on the host."""
        if self.kind != Kind.GATHERED:
            return self.inputs.logits.rows(self.positions)
        return self.spread(self.kept.ids[self.entries], self.inputs.batch.vocabulary)

    @property
    def entries(self) -> slice:
        """Its part of the kept lists."""
        return self.kept.entries(self.positions)

    def spread(self, columns: Array, width: int) -> Array:
        """Rows of -inf, with its kept logits in these columns."""
        table = np.full((len(self.positions), width), -np.inf, self.inputs.batch.result_type)
        table[self.rows_of_entries(), columns] = self.inputs.kept_logits[self.entries]
        return table

    def rows_of_entries(self) -> Ids:
        """For each id in its kept lists, which of its positions has it."""
        sizes = np.diff(self.kept.offsets[self.positions.start : self.positions.stop + 1])
        return np.repeat(np.arange(len(sizes)), sizes)

    def request(self, plan: Plan | None = None, logits: Any = None) -> Request:
        """For its own plan, or for one that is derived from it."""
        own, forcing, positions = self.sequence, self.sequence.forcing, self.positions
        plans: Any = plan or self.plan
        kept_plan = self.scoring.kept_plan
        rows = self.inputs.batch.of_sequence(own.index, self.span)
        rows["logits"] = self.logits if logits is None else logits
        if self.kind == Kind.ROWS and kept_plan and self.kept.removes_any(positions):
            if kept_plan.may_cut_first:
                mask = self.kept.as_mask(positions)
                rows["mask"] = mask if rows["mask"] is None else mask & rows["mask"]
            else:
                plans = [kept_plan.with_cut(plans, self.kept.at(one)) for one in positions]
        request = forcing.at(self.span.start, chain=plans, **rows)._replace(
            state=self.state, step=forcing.steps(self.span) if own.has_seed else 0
        )
        if not self.plan.reads_history:
            return request._replace(prompt=(), generated=())
        texts = map(forcing.generated, range(self.span.start, self.span.stop))
        return request._replace(generated=list(texts))

    def logprobs(self, plan: Plan | None = None) -> Any:
        """A whole row for each position."""
        request = self.request(plan)
        return backend_for(request).logprobs(request, exponentiate=False)


def row_ranges(chunks: Iterable[Chunk]) -> list[range]:
    """The positions of those that read whole rows."""
    return [chunk.positions for chunk in chunks if chunk.kind != Kind.GATHERED]


def context_at(request: Request, row: int) -> Context:
    """What the stages see in one row of a chunk's request, if they read the history."""
    if (negative := request.negative) is not None:
        negative = widen(read_logits(negative if negative.ndim == 1 else negative[row])[0])
    return Context(request.prompt, request.generated[row], negative)
