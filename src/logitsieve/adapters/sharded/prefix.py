"""Top-k and top-p over ranks. Among equal logits a lower rank comes first, as its ids do."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitsieve.adapters.sharded.exchange import Talk
from logitsieve.adapters.sharded.tokens import Layout, Tokens
from logitsieve.backends.arrays import Array
from logitsieve.chain import Floats, Ids
from logitsieve.stages.op import Op, Rule

_SAMPLES, _WHOLE_TOP_K = 16, 64
"""How many of its ranked tokens a rank shows in a round. A top-k this small takes one round."""


class Cut(NamedTuple):
    """A top-k or top-p, and this rank's tokens as they reached it."""

    op: Op
    tokens: Tokens
    top: float
    temperature: float

    @property
    def counts(self) -> bool:
        return self.op.rule == Rule.TOP_K

    def weights(self, values: Array) -> Array:
        """Exponentials are float32, as in the fast backends. Add them up in float64."""
        if self.counts:
            return np.ones(values.shape, np.float32)
        with np.errstate(over="ignore", under="ignore"):
            gaps = np.subtract(values, self.top, dtype=float)
            gaps /= self.temperature
            weights: Array = np.exp(gaps, dtype=np.float32)
        return weights

    def weigh(self, ladder: list[tuple[float, int]]) -> list[float]:
        """This rank's weight that ranks before each (value, id), and then all of its weight."""
        near = self.tokens.from_level(ladder[0][0])
        ahead = [near.before(value, 0 if self.op.keep_ties else token) for value, token in ladder]
        return [float(self.weights(one.values).sum(dtype=float)) for one in (*ahead, self.tokens)]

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


def find_prefix(cut: Cut, layout: Layout) -> Talk[Tokens]:
    """The tokens of this rank that the cut keeps.

    Each rank's ranking has a window that is still in doubt. In a round every rank shows a few
    tokens of its window. They bound the weight ahead of each other, which narrows all windows.
    """
    tokens, widths, own = cut.tokens, layout.widths, layout.own
    # The -inf at the end stands for all the tokens that this rank has lost.
    ranked = np.pad(np.sort(tokens.values)[::-1], (0, 1), constant_values=-math.inf)
    running = np.append(0, np.cumsum(cut.weights(ranked), dtype=float))
    lows, highs = np.zeros_like(widths), np.minimum(widths, cut.op.k) if cut.counts else widths
    count = max(cut.op.k, 2) if cut.counts and cut.op.k <= _WHOLE_TOP_K else _SAMPLES
    # The weight is at the front, so the first round looks hardest there.
    spacing = np.linspace(0, 1, count) ** (1 if cut.counts else 8)
    settled, total, last = np.zeros(len(widths)), 0.0, cut.top
    while (doubt := (highs - lows).sum()) > 0:
        places = _spread(lows, highs, spacing)
        shown = np.minimum(places[own], len(ranked) - 1)
        if cut.counts:
            values, before, through = (yield ranked[shown]), places + 0.0, places + 1.0
        else:  # Weights are sent, since another processor could round an exponential otherwise.
            said = yield np.stack([ranked[shown], running[shown], running[shown + 1]])
            values, before, through = said.transpose(1, 0, 2)
        live = places < highs[:, None]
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
        return tokens.from_level(last)
    near = tokens.best(lows[own]) if lows[own] else tokens.from_level(math.inf)
    is_edge = near.values == near.values.min(initial=math.inf)
    return near.where(~is_edge | (np.cumsum(is_edge) <= lows[own] - np.count_nonzero(~is_edge)))


def _spread(lows: Ids, highs: Ids, spacing: Floats) -> Ids:
    """Rising places in each window from its first to its last, running past a small one."""
    spare = np.maximum(highs - lows - len(spacing), 0)
    places: Ids = lows[:, None] + np.arange(len(spacing)) + (spare[:, None] * spacing).astype(int)
    return places
