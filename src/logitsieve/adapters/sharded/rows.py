"""One row's draw, as a talk between the ranks."""

import math
from typing import NamedTuple

import numpy as np

from logitsieve import stream
from logitsieve.adapters.sharded.exchange import Talk
from logitsieve.adapters.sharded.prefix import Cut, find_prefix
from logitsieve.backends.arrays import FLOAT64, Array
from logitsieve.backends.batch import Batch, of_row
from logitsieve.backends.choice import pick
from logitsieve.backends.outcome import Fault, fault_token
from logitsieve.backends.program import Instruction, Plan, plan_for
from logitsieve.chain import Chain, Context, Floats
from logitsieve.stages.op import Kind, Op
from logitsieve.stages.rank import TopK
from logitsieve.stages.rowmath import affine
from logitsieve.stages.scale import Temperature

_CONTENDERS = 4
"""How many tokens a rank puts forward at once, when the best may turn out to be cut."""


class Layout(NamedTuple):
    starts: list[int]
    """Each rank's first id, and then the size of the vocabulary."""
    own: int

    @property
    def own_slice(self) -> slice:
        return slice(*self.starts[self.own : self.own + 2])


def _is_edit(op: Op) -> bool:
    return op.kind == Kind.EDIT or op.rule == "allow"


def _ends_greedily(program: tuple[Instruction, ...]) -> bool:
    ops = [op for op, *_ in program]
    is_greedy = any(op.rule == "top_k" and op.k == 1 and not op.keep_ties for op in ops)
    return is_greedy and not any(map(_is_edit, ops))


def _needs_gathering(plan: Plan) -> bool:
    ops = [op for op, *_ in plan.program]
    digits = sum(abs(math.log10(op.a)) for op in ops if op.rule == "temperature")
    is_known = all(
        _is_edit(op) or (op.rule in ("temperature", "top_k", "top_p", "min_p") and op.min_keep == 1)
        for op in ops
    )
    return plan.custom is not None or not is_known or digits > 100


def draw_row(row: Batch, layout: Layout, backend: str) -> Talk[int]:
    """The token, or a fault. `row` has only this rank's logits, in their true places."""
    if row.vocabulary == 0:
        return fault_token(Fault.ALL_MASKED)
    if not _needs_gathering(row.plans[0]):
        return (yield from _Slice(row, layout, backend).draw())
    row.logits = yield from _gathered(row.logits, layout)
    if row.negative is not None and row.plans[0].needs_negative:
        row.negative = yield from _gathered(row.negative, layout)
    if row.plans[0].custom is None:
        return int(pick(backend, row)[0])
    return (yield from _agreed_pick(row, backend))


def _agreed_pick(row: Batch, backend: str) -> Talk[int]:
    """A user's stage may fail on one rank alone, or give another token there."""
    try:
        token = int(pick(backend, row)[0])
    except Exception:
        yield np.array([False, 0])
        raise
    has_worked, tokens = (yield np.array([True, token])).T
    if not has_worked.all():
        raise RuntimeError(f"a stage failed on rank {has_worked.argmin()}: see its error")
    return int(tokens[0])


def _gathered(table: Array, layout: Layout) -> Talk[Array]:
    widths, own = np.diff(layout.starts), table[0, layout.own_slice]
    parts = yield np.pad(own, (0, widths.max() - len(own)))
    return np.concatenate([part[:width] for part, width in zip(parts, widths, strict=True)])[None]


class _Slice:
    """A logit is `values / temperature`. Every rank takes the same branches."""

    def __init__(self, row: Batch, layout: Layout, backend: str) -> None:
        self._row, self._layout, self._backend = row, layout, backend
        self._whole: Floats = row.logits[0].astype(FLOAT64)
        self._temperature, self._exact_type = 1.0, row.logits.dtype
        self._top, self._best = math.nan, -1
        self._tests: list[Cut] = []

    @property
    def _values(self) -> Floats:
        return self._whole[self._layout.own_slice]

    def draw(self) -> Talk[int]:
        program, failure = self._row.plans[0].program, self._start()
        for place, (op, *_) in enumerate(program):
            if op.rule == "temperature":
                self._temperature *= op.a
            elif _is_edit(op):
                failure = failure or self._edit(program[place], self._temperature)
                self._top, self._temperature, self._exact_type = math.nan, 1.0, FLOAT64
            elif math.isnan(self._top) and (fault := (yield from self._find_top(failure))):
                return fault
            elif _ends_greedily(program[place:]):
                return self._best
            else:
                yield from self._cut(op, program[place + 1 :])
        if math.isnan(self._top) and (fault := (yield from self._find_top(failure))):
            return fault
        return (yield from self._race())

    def _start(self) -> int:
        """Apply the mask. Give the fault that this slice would have as a whole row, or 0."""
        values, mask = self._values, self._row.mask
        if np.isnan(values).any():
            return fault_token(Fault.NAN)
        if (top := values.max(initial=-math.inf)) in (math.inf, -math.inf):
            return fault_token(Fault.INFINITE if top > 0 else Fault.ALL_MASKED)
        if mask is not None:
            ids = np.arange(len(self._whole))[self._layout.own_slice]
            values[(mask[0, ids // 32] >> (ids % 32)) & 1 == 0] = -math.inf
        return 0 if values.max() > -math.inf else fault_token(Fault.MASK_LEFT_NONE)

    def _edit(self, instruction: Instruction, temperature: float) -> int:
        if self._values.max() == -math.inf:  # A cut has left this rank nothing.
            return fault_token(Fault.ALL_MASKED)
        context = Context(of_row(self._row.prompt, 0), of_row(self._row.generated, 0))
        if temperature != 1:
            self._values[:] = affine(self._values, over=temperature)
        self._whole = self._row.plans[0].chain[instruction.stage].apply(self._whole, context)
        is_left = self._values.max() > -math.inf
        return 0 if is_left else fault_token(Fault.STAGE_LEFT_NONE, instruction.stage)

    def _find_top(self, failure: int) -> Talk[int]:
        """Learn the top logit, and give the whole row's fault or 0."""
        best = 0 if failure else int(self._whole.argmax())
        said = yield np.array([failure, -math.inf if failure else self._whole[best], best])
        faults, tops, ids = said.T
        for fault in map(fault_token, (Fault.NAN, Fault.INFINITE)):
            if fault in faults:
                return fault
        self._top, self._best = float(tops.max()), int(ids[tops.argmax()])
        return 0 if self._top > -math.inf else int(faults.min())  # That of the last to empty.

    def _cut(self, op: Op, later: tuple[Instruction, ...]) -> Talk[None]:
        values = self._values
        if op.rule == "min_p":
            with np.errstate(over="ignore"):
                values[(values - self._top) / self._temperature < math.log(op.a)] = -math.inf
            return
        cut = Cut(op, values.copy(), self._top, self._temperature)
        if any(_is_edit(one) or one.rule == "top_p" for one, *_ in later):
            widths = np.diff(self._layout.starts)
            kept = yield from find_prefix(cut, widths, self._layout.own, self._exact_type)
            values[~kept] = -math.inf
        else:  # Nothing later depends on where it ends, so only the winner is held against it.
            self._tests.append(cut)

    def _race(self) -> Talk[int]:
        """A cut keeps a prefix of the ranking. If the winner is outside, so are all after it."""
        count, first = _CONTENDERS if self._tests else 1, self._layout.own_slice.start
        while True:
            said = yield self._contenders(count)
            ladder = self._ladder(said)
            if not self._tests:
                return ladder[0][1]
            ahead = yield np.array([cut.weigh(ladder, first) for cut in self._tests])
            inside = np.all(
                [cut.admits(sums) for cut, sums in zip(self._tests, ahead.sum(0), strict=True)], 0
            )
            if inside.any():
                return ladder[int(inside.argmax())][1]
            _keep_before(self._whole, *ladder[-1])

    def _contenders(self, count: int) -> Floats:
        """(value, id) of the race's winner here, then of the winner among those before it, ..."""
        found, left = np.full((count, 2), -math.inf), self._row.row(0)
        limits = [TopK(cut.op.k, ties="keep") for cut in self._tests if cut.op.rule == "top_k"]
        left.plan = plan_for(Chain([*limits, Temperature(self._temperature)]))
        left.plans, left.mask, left.negative = [left.plan], None, None
        left.logits = self._whole.astype(self._exact_type)[None]
        for line in found:
            if (token := int(pick(self._backend, left)[0])) < 0:
                break
            line[:] = self._whole[token], token
            _keep_before(left.logits[0], *line)
        return found

    def _ladder(self, said: Floats) -> list[tuple[float, int]]:
        """The same sequence for the whole row, as far as the ranks' contenders settle it."""
        values, live = said[..., 0], said[..., 0] > -math.inf
        ids = np.where(live, said[..., 1], 0).astype(np.intp)
        noise = stream.noise(ids, int(self._row.seed), int(self._row.step), int(self._row.lane))
        with np.errstate(over="ignore"):
            scores = (values - self._top) / self._temperature - np.log(noise)
        ladder: list[tuple[float, int]] = []
        while live.any() and len(ladder) < said.shape[1]:
            best = np.unravel_index(np.where(live, scores, -math.inf).argmax(), live.shape)
            if scores[~live[:, -1], -1].max(initial=-math.inf) > scores[best]:
                break  # A rank that has run out of contenders may hold a better one.
            ladder.append((float(values[best]), int(ids[best])))
            live &= (values > values[best]) | ((values == values[best]) & (ids < ids[best]))
        return ladder


def _keep_before(values: Array, value: float, token: float) -> None:
    earlier, later = values[: int(token)], values[int(token) :]
    earlier[earlier < value] = later[later <= value] = -math.inf
