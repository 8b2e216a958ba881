"""Runs of positions that are scored together, each small enough to need little memory."""

import copy
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from logitsieve.along import kept as kept_sets
from logitsieve.along import roles, tables
from logitsieve.along.kept import Kept
from logitsieve.along.texts import Texts
from logitsieve.along.walk import Walk
from logitsieve.backends.dispatch import backend_for
from logitsieve.chain import Chain, Ids
from logitsieve.core.arguments import State
from logitsieve.core.arrays import FLOAT64, is_tensor, read_logits, widen
from logitsieve.core.faults import Fault, row_error
from logitsieve.core.plan import plan_for
from logitsieve.core.request import Request
from logitsieve.stages.edit import Allow

_BYTES_FOR_A_CELL = 320
"""A run's tables take some 30 bytes for each logit, and may take a tenth of the logits' size."""
_FEWEST_CELLS, _MOST_ON_A_CPU, _MOST_ON_A_GPU = 2**14, 2**20, 2**26


class Table(NamedTuple):
    logprobs: Any
    """A line for each position."""
    ids: Ids | None = None
    """The token in each cell, or -1. None if a cell's column is its token."""


class Sequence:
    """One text to score, with the chain that stands for the rollout's."""

    def __init__(
        self, texts: Texts, index: int, start: Request, tokens: Ids, kept: Kept | None
    ) -> None:
        self.texts, self.index, self.tokens, self.kept = texts, index, tokens, kept
        self.chain = plan_for(start.chain).chain
        self.uncut = None if kept is None else roles.uncut(self.chain)
        if self.uncut:
            self.chain = self.uncut.before | self.uncut.after
            start = start._replace(state=tuple(start.state[slot] for slot in self.uncut.slots))
        else:
            self.chain = Chain(self.chain)  # Else the plan would come to hold itself.
        self.plan, self.walk = plan_for(self.chain), Walk.along(start, tokens)

    def with_texts(self, texts: Texts, kept: Kept | None) -> Self:
        twin = copy.copy(self)
        twin.texts, twin.kept = texts, kept
        return twin

    def spans(self, whole_rows: bool = False) -> Iterator[slice]:
        """Runs of positions that have a token, and are alike in how they are scored."""
        texts = self.texts
        most = _MOST_ON_A_GPU if getattr(texts.logits, "is_cuda", False) else _MOST_ON_A_CPU
        size = math.prod(texts.logits.shape) * texts.logits.itemsize
        cells = min(max(size // _BYTES_FOR_A_CELL, _FEWEST_CELLS), most)
        cells = 0 if self.plan.feedback and not whole_rows else cells
        first, before, widest = 0, 0, 0
        for position in range(texts.length + 1):
            width = self._width(position, whole_rows) if position < texts.length else 0
            cost = texts.vocabulary if width < 0 else 4 * width  # A gathered logit takes more.
            is_full = max(widest, cost) * (position - first + 1) > cells
            if is_full or width * before <= 0:
                if before:
                    yield slice(first, position)
                first, widest = position, 0
            before, widest = width, max(widest, cost)

    def _width(self, position: int, whole_rows: bool) -> int:
        """How many kept logits are gathered there; -1 for the whole row, and 0 for nothing."""
        kept = None if self.kept is None or whole_rows else self.kept[position]
        if self.tokens[position] < 0 or (kept is not None and not len(kept)):
            return 0
        return len(kept) if kept is not None and self.gathers else -1

    @functools.cached_property
    def gathers(self) -> bool:
        """Whether the kept logits are all that a score needs."""
        return bool(self.uncut and self.uncut.only_scales and self.texts.mask is None)


@dataclass
class Run:
    sequence: Sequence
    span: slice
    state: State

    @property
    def tokens(self) -> Ids:
        return self.sequence.tokens[self.span]

    @property
    def logits(self) -> Any:
        texts = self.sequence.texts
        return texts.logits[(*texts.index(self.sequence.index), self.span)]

    def request(self, chain: Chain | None = None) -> Request:
        """For the sequence's chain, or for one that begins like it or is a branch of it."""
        own, walk = self.sequence, self.sequence.walk
        chains: Any = own.chain if chain is None else chain
        rows = own.texts.of_sequence(own.index, self.span)
        if own.kept and own.uncut and any(ids is not None for ids in own.kept[self.span]):
            kept, place = own.kept[self.span], len(own.uncut.before)
            if own.uncut.may_cut_first:
                mask = kept_sets.as_mask(kept, own.texts.vocabulary)
                rows["mask"] = mask if rows["mask"] is None else mask & rows["mask"]
            else:
                cuts = (Chain([] if ids is None else [Allow(ids.tolist())]) for ids in kept)
                chains = [chains[:place] | cut | chains[place:] for cut in cuts]
        request = walk.at(self.span.start, chain=chains, **rows)._replace(state=self.state)
        if not own.plan.reads_history:
            return request._replace(prompt=(), generated=())
        places = range(self.span.start, self.span.stop)
        return request._replace(generated=list(map(walk.generated, places)))

    def table(self, chain: Chain | None = None) -> Table:
        own = self.sequence
        if own.kept and own.gathers and own.kept[self.span.start] is not None:
            return self._gathered(kept_sets.as_table(own.kept[self.span]))
        request = self.request(chain)
        return Table(backend_for(request).logprobs(request, exponentiate=False))

    def _gathered(self, ids: Ids) -> Table:
        values = self.values_at(np.maximum(ids, 0))
        xp = tables.library(values)
        values = xp.where(tables.beside(values, ids >= 0), values, -math.inf)
        if not bool((values < math.inf).all()):
            row = int((~(values < math.inf)).any(-1).nonzero()[0][0])
            raise row_error(row, Fault.NAN if bool(xp.isnan(values[row]).any()) else Fault.INFINITE)
        return Table(tables.log_softmax(values, roles.temperature_of(self.sequence.chain)), ids)

    def values_at(self, ids: Ids) -> Any:
        """Some of each position's logits, in float64."""
        logits = self.logits
        values = tables.picked(logits, tables.beside(logits, ids))
        if is_tensor(values):  # Some devices have no float64.
            return (values if values.is_cuda else values.cpu()).double()
        return widen(read_logits(values)[0], FLOAT64)

    def columns(self, table: Table) -> tuple[Any, Any]:
        """The column of each position's token, and whether it has one."""
        tokens = self.tokens[:, None]
        if table.ids is None:
            columns, is_there = tokens, np.ones(len(tokens), bool)
        else:
            matches = table.ids == tokens
            columns, is_there = matches.argmax(1)[:, None], matches.any(1)
        return tables.beside(table.logprobs, columns), tables.beside(table.logprobs, is_there)

    def logprobs_in(self, table: Table) -> Any:
        columns, is_there = self.columns(table)
        found = tables.picked(table.logprobs, columns)[:, 0]
        return tables.library(found).where(is_there, found, -math.inf)
