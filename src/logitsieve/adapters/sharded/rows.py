"""One row's draw, as a talk between the ranks."""

import math

import numpy as np

from logitsieve import stream
from logitsieve.adapters.sharded.exchange import Talk
from logitsieve.adapters.sharded.gathering import draw_gathered
from logitsieve.adapters.sharded.prefix import Cut, find_prefix
from logitsieve.adapters.sharded.tokens import Layout, Tokens
from logitsieve.backends.arrays import Array, widen
from logitsieve.backends.batch import Batch, of_row
from logitsieve.backends.choice import pick
from logitsieve.backends.outcome import Fault, fault_token
from logitsieve.backends.program import Instruction, Plan, plan_for
from logitsieve.chain import Context, Floats
from logitsieve.stages.op import Kind, Op, Rule
from logitsieve.stages.rowmath import affine
from logitsieve.stages.scale import Temperature

_CONTENDERS = 4
"""How many tokens a rank puts forward at once, when the best may turn out to be cut."""


def _is_edit(op: Op) -> bool:
    return op.kind == Kind.EDIT or op.rule == Rule.ALLOW


def _ends_greedily(program: tuple[Instruction, ...]) -> bool:
    ops = [op for op, *_ in program]
    is_greedy = any(op.rule == Rule.TOP_K and op.k == 1 and not op.keep_ties for op in ops)
    return is_greedy and not any(map(_is_edit, ops))


def _needs_gathering(plan: Plan) -> bool:
    ops = [op for op, *_ in plan.program]
    digits = sum(abs(math.log10(op.a)) for op in ops if op.rule == Rule.TEMPERATURE)
    is_known = all(
        _is_edit(op)
        or (op.rule in (Rule.TEMPERATURE, Rule.TOP_K, Rule.TOP_P, Rule.MIN_P) and op.min_keep == 1)
        for op in ops
    )
    return plan.custom is not None or not is_known or digits > 100


def draw_row(
    row: Batch, part: Array, negative: Array | None, layout: Layout, backend: str
) -> Talk[int]:
    """The token, or a fault. Of `row.logits` only the type counts: the values are in `part`."""
    if row.vocabulary == 0:
        return fault_token(Fault.ALL_MASKED)
    if _needs_gathering(row.plans[0]):
        return (yield from draw_gathered(row, part, negative, layout, backend))
    return (yield from _Slice(row, part, layout, backend).draw())


class _Slice:
    """A logit is a token's value over the temperature. Every rank takes the same branches."""

    def __init__(self, row: Batch, part: Array, layout: Layout, backend: str) -> None:
        self._row, self._layout, self._backend = row, layout, backend
        self._tokens = Tokens(layout.ids, widen(part, row.logits.dtype))
        self._temperature, self._top, self._best = 1.0, math.nan, -1
        self._tests: list[Cut] = []

    def draw(self) -> Talk[int]:
        program, failure = self._row.plans[0].program, self._start()
        for place, (op, *_) in enumerate(program):
            if op.rule == Rule.TEMPERATURE:
                self._temperature *= op.a
            elif _is_edit(op):
                self._tokens = self._tokens._replace(values=widen(self._tokens.values))
                failure = failure or self._edit(program[place])
                self._top, self._temperature = math.nan, 1.0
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
        top = self._tokens.values.max(initial=-math.inf)
        if math.isnan(top):
            return fault_token(Fault.NAN)
        if math.isinf(top):
            return fault_token(Fault.INFINITE if top > 0 else Fault.ALL_MASKED)
        if self._row.mask is None:
            return 0
        allowed = np.unpackbits(self._row.mask[0].view(np.uint8), bitorder="little").view(bool)
        self._tokens = self._tokens.where(allowed[self._layout.span])
        return fault_token(Fault.MASK_LEFT_NONE) if self._tokens.are_gone else 0

    def _edit(self, instruction: Instruction) -> int:
        tokens, stage = self._tokens, self._row.plans[0].chain[instruction.stage]
        if tokens.are_gone:  # A cut has left this rank nothing.
            return fault_token(Fault.ALL_MASKED)
        if self._temperature != 1:
            tokens = tokens._replace(values=affine(tokens.values, over=self._temperature))
        context = Context(of_row(self._row.prompt, 0), of_row(self._row.generated, 0))
        with self._layout.whole_row(tokens) as whole:
            edited = stage.apply(whole, context)[self._layout.places(tokens)].copy()
        self._tokens = tokens._replace(values=edited)
        return fault_token(Fault.STAGE_LEFT_NONE, instruction.stage) if self._tokens.are_gone else 0

    def _find_top(self, failure: int) -> Talk[int]:
        """Learn the top logit, and give the whole row's fault or 0."""
        if failure:
            said = yield np.array([failure, -math.inf, 0])
        else:
            best = self._tokens.values.argmax()
            said = yield np.array([0, self._tokens.values[best], self._tokens.ids[best]], float)
        faults, tops, ids = said.T
        for fault in map(fault_token, (Fault.NAN, Fault.INFINITE)):
            if fault in faults:
                return fault
        self._top, self._best = float(tops.max()), int(ids[tops.argmax()])
        return 0 if self._top > -math.inf else int(faults.min())  # That of the last to empty.

    def _cut(self, op: Op, later: tuple[Instruction, ...]) -> Talk[None]:
        if op.rule == Rule.MIN_P:
            near = self._tokens.from_level(self._top + self._temperature * math.log(op.a))
            gaps = (widen(near.values) - self._top) / self._temperature
            self._tokens = near.where(gaps >= math.log(op.a))
            return
        if op.rule == Rule.TOP_K:  # The whole row's best are among each rank's best.
            self._tokens = self._tokens.best(op.k)
        cut = Cut(op, self._tokens, self._top, self._temperature)
        if any(_is_edit(one) or one.rule == Rule.TOP_P for one, *_ in later):
            self._tokens = yield from find_prefix(cut, self._layout)
        else:  # Nothing later depends on where it ends, so only the winner is held against it.
            self._tests.append(cut)

    def _race(self) -> Talk[int]:
        """A cut keeps a prefix of the ranking. If the winner is outside, so are all after it."""
        count = _CONTENDERS if self._tests else 1
        while True:
            said = yield self._contenders(count)
            ladder = self._ladder(said)
            if not self._tests:
                return ladder[0][1]
            ahead = yield np.array([cut.weigh(ladder) for cut in self._tests])
            inside = np.all(
                [cut.admits(sums) for cut, sums in zip(self._tests, ahead.sum(0), strict=True)], 0
            )
            if inside.any():
                return ladder[int(inside.argmax())][1]
            self._tokens = self._tokens.before(*ladder[-1])

    def _contenders(self, count: int) -> Floats:
        """(value, id) of the race's winner here, then of the winner among those before it, ..."""
        found, left, race = np.full((count, 2), -math.inf), self._tokens, self._row.row(0)
        race.plan = plan_for(Temperature(self._temperature))
        race.plans, race.mask, race.negative = [race.plan], None, None
        for place in range(count):
            if left.are_gone:
                break
            with self._layout.whole_row(left) as whole:
                race.logits = whole[None]
                token = int(pick(self._backend, race)[0])
                value = float(whole[token])
            found[place] = value, token
            if place + 1 < count:
                left = left.before(value, token)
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
