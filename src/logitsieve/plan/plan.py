"""All that is known about a chain before any logits are seen."""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

from logitsieve.chain import Chain, Ids
from logitsieve.plan.lowering import Instruction, PlannedStage, lower
from logitsieve.plan.state import State
from logitsieve.stages.base import Feedback, named_ids
from logitsieve.stages.control import Between, SpanTracker
from logitsieve.stages.edit import Allow
from logitsieve.stages.op import Kind, Op, Rule


class Plan:
    """A chain's stages and ops. It says nothing of any device.

    A plan can be derived from another, to run only some of its stages. Gates and state keep their
    numbers there, so both take the same arguments. A plan with a `between` never runs as it is: one
    of its `branches` does.
    """

    def __init__(self, chain: Chain) -> None:
        self.chain, self.all_stages = chain, tuple(lower(chain))
        stateful = [one for one in self.all_stages if one.slot >= 0]
        self.initial_state: State = tuple(one.initial_state for one in stateful)
        self.state_layout = tuple(type(one.stage) for one in stateful)
        """A state can pass between two plans in which this is the same."""
        named = ((max(ids), one.name) for one in self.all_stages for ids in _named_ids(one))
        self.largest_id, self.largest_id_owner = max(named, default=(-1, ""))
        self._analyse(self.all_stages)

    def _analyse(self, stages: Iterable[PlannedStage]) -> None:
        self.stages = tuple(stages)
        """Those that run."""
        undecided = (one.stage for one in self.stages if not one.side)
        self.between = next((stage for stage in undecided if isinstance(stage, Between)), None)
        self.program = tuple(one for stage in self.stages for one in stage.instructions())
        self.unlowered = tuple(one for one in self.stages if one.ops is None)
        self.stateful = tuple(one for one in self.stages if one.slot >= 0)
        chances = {one.gate: one.chance for one in self.stages}
        gates = range(sum(one.gate >= 0 for one in self.all_stages))
        self.chances = tuple(chances.get(gate, 0.0) for gate in gates)
        self.is_mixture = any(one.is_random for one in self.stages)
        self.needs_negative = any(one.needs_negative for one in self.stages)

        ops = [op for op, *_ in self.program]
        self._rules = frozenset(op.rule for op in ops)
        self.reads_history = bool(self.unlowered or self.between) or any(map(_reads_history, ops))
        self.counted = {op.sees_prompt for op in ops if _counts_whole_history(op)}
        """Which whole histories it counts the tokens of: True with the prompt, False without."""
        self.rejection_top_p, self.final_temperature = _find_rejection_top_p(self.program)
        self.encoded: dict[str, Any] = {}
        """Each backend's own layout of the program."""

    def with_stages(self, stages: Iterable[PlannedStage]) -> Self:
        derived = copy.copy(self)
        for name in ("branches", "segments"):
            vars(derived).pop(name, None)
        derived._analyse(stages)
        return derived

    @functools.cached_property
    def branches(self) -> tuple["Plan", ...]:
        """The plans that its `between` chooses among, numbered as in `stages.control`."""
        if self.between is None:
            return ()
        own = next(one for one in self.stages if one.is_between)

        def side(name: str) -> Plan:
            stages = (one for one in self.stages if one.side in ("", name))
            return self.with_stages(
                own._replace(side=name) if one is own else one for one in stages
            )

        @functools.cache
        def forcing(token: int) -> Plan:
            return self.with_stages([own._replace(side="forced", ops=(*Allow([token]).lower(),))])

        return side("outside"), side("inside"), *map(forcing, self.between.forced)

    @functools.cached_property
    def tracker(self) -> Callable[[], SpanTracker]:
        """Makes a tracker that chooses among `branches`."""
        assert self.between is not None
        return functools.partial(SpanTracker, self.between.markers, self.between.budget)

    def branch_after(self, prompt: Ids, generated: Ids) -> "Plan":
        """The plan that runs after this history."""
        if not self.between:
            return self
        return self.branches[self.tracker().branch_once(prompt, generated)]

    @functools.cached_property
    def segments(self) -> tuple[Self, ...]:
        """The runs of stages with ops: one before each of `unlowered`, and one after the last."""
        stops = [index for index, one in enumerate(self.stages) if one.ops is None]
        bounds = itertools.pairwise([-1, *stops, len(self.stages)])
        return tuple(self.with_stages(self.stages[after + 1 : stop]) for after, stop in bounds)

    def with_gates(self, is_open: Sequence[bool]) -> Self:
        """The plan that always does what this one does when its random gates fall so."""
        return self.with_stages(
            one._replace(chance=float(is_open[one.gate])) if one.is_random else one
            for one in self.stages
        )

    def outcomes(self) -> Iterator[tuple[float, Self]]:
        """Each way in which its gates can fall: the chance of it, and its plan."""
        for is_open in itertools.product((True, False), repeat=len(self.chances)):
            pairs = zip(self.chances, is_open, strict=True)
            if chance := math.prod(p if is_so else 1 - p for p, is_so in pairs):
                yield chance, self.with_gates(is_open)

    def next_state(self, state: State, logprobs: Sequence[float]) -> State:
        """`logprobs` has the token's log-probability at each feedback stage, by slot."""
        after = list(state)
        for one in self.stateful:
            assert isinstance(one.stage, Feedback)
            after[one.slot] = one.stage.update(state[one.slot], logprobs[one.slot])
        return tuple(after)

    @property
    def has_custom_stage(self) -> bool:
        return any(one.is_custom for one in self.unlowered)

    @property
    def ends_greedily(self) -> bool:
        """Whether its last op keeps only the top token."""
        if self.between:
            return all(side.ends_greedily for side in self.branches[:2])
        last = next((one.ops for one in reversed(self.stages) if one.ops != ()), None)
        return last == (Op(Kind.PREFIX, Rule.TOP_K, k=1),)

    def runs_on(self, rules: frozenset[Rule], backend: str, calls_apply: bool = False) -> bool:
        """Whether a backend with these rules can run it. One that was asked for by name must."""
        if (calls_apply or not self.unlowered) and self._rules <= rules:
            return True
        if backend == "auto":
            return False
        raise ValueError(
            f"the {backend} backend cannot run {self.first_outside(rules)}: "
            'use backend="auto" or "reference"'
        )

    def first_outside(self, rules: frozenset[Rule]) -> str:
        """Words for the first stage that needs more than these rules."""
        first = next(
            one
            for one in self.stages
            if one.ops is None or any(op.rule not in rules for op in one.ops)
        )
        return f"{'your own' if first.is_custom else 'the'} stage {first.name}"


def _named_ids(planned: PlannedStage) -> list[tuple[int, ...]]:
    if isinstance(planned.stage, Between):
        return list(planned.stage.markers)
    if planned.ops is None:
        return named_ids(planned.stage)
    return [ids for op, *_ in planned.instructions() for ids in op.sequences]


def _reads_history(op: Op) -> bool:
    if op.rule == Rule.BIAS:
        return op.k >= 0 or any(len(ids) > 1 for ids in op.sequences)
    return op.kind == Kind.EDIT


def _counts_whole_history(op: Op) -> bool:
    finds_repeats = op.repeats is not None and op.repeats[1] > 0
    counts = op.kind == Kind.EDIT and op.rule not in (Rule.BIAS, Rule.SLOPED_REPETITION)
    return counts and op.window < 0 and not finds_repeats


def _find_rejection_top_p(program: tuple[Instruction, ...]) -> tuple[int, float]:
    """Find a top-p that only fixed temperatures follow: its index, or -1, and their product.

    To get a token from such a chain there is no need to find the boundary. Draw without the cut,
    and check that the token is inside. If it is not, neither is anything ranked after it.
    """
    temperatures: list[float] = []
    for index in reversed(range(len(program))):
        op = program[index].op
        if op.rule == Rule.TOP_P and op.min_keep == 1 and not op.keep_ties:
            is_safe = are_moderate(temperatures)
            return (index, math.prod(temperatures, start=1.0)) if is_safe else (-1, 1.0)
        if op.rule != Rule.TEMPERATURE:
            break
        temperatures.append(op.a)
    return -1, 1.0


def are_moderate(temperatures: Iterable[float]) -> bool:
    """Moderate factors cannot overflow on the way, so their product can stand for them."""
    return sum(abs(math.log10(t)) for t in temperatures) < 30
