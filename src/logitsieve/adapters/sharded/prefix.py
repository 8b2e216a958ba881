"""Top-k and top-p over ranks. Among equal logits a lower rank comes first, as its ids do."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitsieve.adapters.sharded.exchange import Talk
from logitsieve.backends.arrays import Array
from logitsieve.chain import Floats, Ids
from logitsieve.stages.op import Op

_SAMPLES, _WHOLE_TOP_K = 16, 64
"""How many of its ranked tokens a rank shows in a round. A top-k this small takes one round."""


class Cut(NamedTuple):
    """A top-k or top-p, and this rank's logits as they reached it."""

    op: Op
    values: Floats
    top: float
    temperature: float

    @property
    def counts(self) -> bool:
        return self.op.rule == "top_k"

    def weights(self, values: Floats) -> Floats:
        if self.counts:
            return np.ones_like(values)
        with np.errstate(over="ignore", under="ignore"):
            return np.exp((values - self.top) / self.temperature)

    def weigh(self, tokens: list[tuple[float, int]], first_id: int) -> list[float]:
        """This rank's weight that ranks before each (value, id), and then all of its weight."""
        places = np.flatnonzero(self.values >= tokens[0][0])
        values, sums = self.values[places], []
        weights = self.weights(values)
        for value, token in tokens:
            ties = (values == value) & (places + first_id < token) & (not self.op.keep_ties)
            sums.append(float(weights[(values > value) | ties].sum()))
        return [*sums, 0.0 if self.counts else float(self.weights(self.values).sum())]

    def admits(self, sums: Floats) -> NDArray[np.bool_]:
        """Whether the cut keeps each token, given what `weigh` gave, summed over the ranks."""
        return self.has_room(sums[:-1], sums[-1])

    def has_room(self, ahead: Floats, total: float) -> NDArray[np.bool_]:
        if self.counts:
            return ahead < self.op.k
        share = ahead / total
        has_room: NDArray[np.bool_] = share <= self.op.a if self.op.strict else share < self.op.a
        has_room[ahead == 0] = True
        return has_room


def find_prefix(cut: Cut, widths: Ids, own: int, exact_type: np.dtype[Any]) -> Talk[Array]:
    """Which of this rank's tokens the cut keeps.

    Each rank's ranking has a window that is still in doubt. In a round every rank shows a few
    tokens of its window. They bound the weight ahead of each other, which narrows all windows.
    """
    ranked = np.sort(cut.values)[::-1]
    running = np.append(0, np.cumsum(cut.weights(ranked)))
    lows, highs = np.zeros_like(widths), np.minimum(widths, cut.op.k) if cut.counts else widths
    count = max(cut.op.k, 2) if cut.counts and cut.op.k <= _WHOLE_TOP_K else _SAMPLES
    # The weight is at the front, so the first round looks hardest there.
    spacing = np.linspace(0, 1, count) ** (1 if cut.counts else 8)
    settled, total, last = np.zeros(len(widths)), 0.0, cut.top
    while (doubt := (highs - lows).sum()) > 0:
        places = _spread(lows, highs, spacing)
        shown = np.minimum(places[own], len(ranked) - 1)
        mine = ranked[shown] if len(ranked) else np.zeros(count)
        if cut.counts:
            values, before = (yield mine.astype(exact_type)).astype(float), places.astype(float)
        else:
            values, before = (yield np.stack([mine, running[shown]])).transpose(1, 0, 2)
        live = places < highs[:, None]
        through = before + cut.weights(np.where(live, values, -math.inf))
        ranks = np.nonzero(live)[0]
        order = np.argsort(-values[live], kind="stable")
        position = np.empty_like(order)
        position[order] = np.arange(len(order))

        least, most = np.zeros((2, len(order)))
        for rank, line in enumerate(live):
            passed = np.searchsorted(position[ranks == rank], position)
            floors = np.append(settled[rank], through[rank, line])
            ceilings = np.append(before[rank, line], floors[-1])
            least += np.where(ranks == rank, ceilings[passed], floors[passed])
            most += ceilings[passed]
        total = total or float(np.where(live, through, 0).max(axis=1).sum())
        inside = position <= position[cut.has_room(most, total)].max(initial=-1)
        outside = position >= position[~cut.has_room(least, total)].min(initial=len(order))

        last = min(last, values[live][inside].min(initial=math.inf))
        highs = highs.copy()
        np.maximum.at(lows, ranks[inside], places[live][inside] + 1)
        np.maximum.at(settled, ranks[inside], through[live][inside])
        np.minimum.at(highs, ranks[outside], places[live][outside])
        highs = np.maximum(highs, lows)
        count *= 2 if 2 * (highs - lows).sum() > doubt else 1
        spacing = np.linspace(0, 1, count)

    if cut.op.keep_ties:
        return cut.values >= last
    edge = ranked[lows[own] - 1] if lows[own] else math.inf
    kept: Array = cut.values > edge
    kept[np.flatnonzero(cut.values == edge)[: lows[own] - kept.sum()]] = True
    return kept


def _spread(lows: Ids, highs: Ids, spacing: Floats) -> Ids:
    """Rising places in each window from its first to its last, running past a small one."""
    spare = np.maximum(highs - lows - len(spacing), 0)
    places: Ids = lows[:, None] + np.arange(len(spacing)) + (spare[:, None] * spacing).astype(int)
    return places
