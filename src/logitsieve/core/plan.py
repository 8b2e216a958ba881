"""Lowering: a chain becomes a short program that any fast backend can run."""

import copy
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from logitsieve.chain import Chain, Stage
from logitsieve.core import arguments
from logitsieve.core.arguments import Shape
from logitsieve.stages.base import Builtin, Feedback, is_builtin, named_ids
from logitsieve.stages.edit import NO_NEGATIVE, Guidance
from logitsieve.stages.op import Kind, Op, Rule
from logitsieve.stages.rank import XTC
from logitsieve.syntax import parse

ChainLike = Stage | Chain | str

# Longer chains are not kept in the caches, which would otherwise hold on to gigabytes.
_CACHED_TEXT, _CACHED_IDS = 4096, 1024


class Instruction(NamedTuple):
    """An op, and its place in the chain."""

    op: Op
    stage: int
    coin: int
    """Which of the chain's coins decides whether it runs, or -1."""
    slot: int
    """Where its state is, or -1."""


class Plan:
    """All that is known about a chain before any logits are seen."""

    def __init__(self, chain: Chain) -> None:
        self.chain = chain
        self.feedback = tuple(stage for stage in chain if isinstance(stage, Feedback))
        self.start_state = tuple(stage.start for stage in self.feedback)
        self.chances = tuple(stage.probability for stage in chain if isinstance(stage, XTC))
        self.is_mixture = any(0 < chance < 1 for chance in self.chances)
        self.needs_negative = any(isinstance(stage, Guidance) for stage in chain)

        self.program, self.unlowered = _lower(chain)
        """The ops; and the places of stages that have none, which only the reference can run."""
        self._rules = frozenset(op.rule for op, *_ in self.program)
        self.reads_history = bool(self.unlowered) or any(
            _reads_history(op) for op, *_ in self.program
        )
        self.counted = {op.sees_prompt for op, *_ in self.program if _counts_whole_history(op)}
        """Which whole histories it counts the tokens of: True with the prompt, False without."""
        named = [(ids, stage) for op, stage, *_ in self.program for ids in op.sequences]
        named += [(ids, stage) for stage in self.unlowered for ids in named_ids(chain[stage])]
        self.largest_id, self.largest_id_stage = max(
            ((max(ids), stage) for ids, stage in named), default=(-1, 0)
        )
        self.tested, self.final_temperature = _find_testable_top_p(self.program)
        self.is_plain = not (self.reads_history or self.feedback or self.needs_negative)
        """Whether a draw needs nothing but the logits and the noise."""
        self.encoded: dict[str, Any] = {}
        """Each backend's own layout of the program."""

    def check_ids(self, vocabulary: int) -> None:
        if self.largest_id >= vocabulary > 0:
            stage = type(self.chain[self.largest_id_stage]).__name__
            raise arguments.bad_id_error(f"chain: {stage}", self.largest_id, vocabulary)

    def runs_on(self, rules: frozenset[Rule], backend: str) -> bool:
        """Whether a backend with these rules can run it. One that was asked for by name must."""
        if not self.unlowered and self._rules <= rules:
            return True
        if backend == "auto":
            return False
        raise ValueError(
            f"the {backend} backend cannot run {self.first_outside(rules)}: "
            'use backend="auto" or "reference"'
        )

    def first_outside(self, rules: frozenset[Rule]) -> str:
        """Words for the first stage that needs more than these rules."""
        lacking = (stage for op, stage, *_ in self.program if op.rule not in rules)
        stage = self.chain[min([*self.unlowered, *lacking])]
        return f"{'the' if is_builtin(stage) else 'your own'} stage {type(stage).__name__}"


def _lower(chain: Chain) -> tuple[tuple[Instruction, ...], tuple[int, ...]]:
    program, unlowered, coins, slots = [], [], 0, 0
    for index, stage in enumerate(chain):
        tosses, has_state = isinstance(stage, XTC), isinstance(stage, Feedback)
        ops = stage.lower() if isinstance(stage, Builtin) else None
        # A user's subclass inherits ops that may be wrong for it.
        if ops is None or not is_builtin(stage):
            unlowered.append(index)
        for op in ops or ():
            if op.chance > 0:
                coin = coins if op.chance < 1 else -1
                program.append(Instruction(op, index, coin, slots if has_state else -1))
        coins, slots = coins + tosses, slots + has_state
    return tuple(program), tuple(unlowered)


def _reads_history(op: Op) -> bool:
    if op.rule == Rule.BIAS:
        return op.k >= 0 or any(len(ids) > 1 for ids in op.sequences)
    return op.kind == Kind.EDIT


def _counts_whole_history(op: Op) -> bool:
    finds_repeats = op.repeats is not None and op.repeats[1] > 0
    counts = op.kind == Kind.EDIT and op.rule not in (Rule.BIAS, Rule.SLOPED_REPETITION)
    return counts and op.window < 0 and not finds_repeats


def _find_testable_top_p(program: tuple[Instruction, ...]) -> tuple[int, float]:
    """Find a top-p that only fixed temperatures follow: its place, or -1, and their product.

    To get a token from such a chain there is no need to find the boundary. Race without the cut,
    and check that the winner is inside. If it is not, neither is anything ranked after it.
    """
    temperatures: list[float] = []
    for index in reversed(range(len(program))):
        op = program[index].op
        if op.rule == Rule.TOP_P and op.min_keep == 1 and not op.keep_ties:
            # Moderate factors cannot overflow on the way, so their product can stand for them.
            moderate = sum(abs(math.log10(t)) for t in temperatures) < 30
            return (index, math.prod(temperatures, start=1.0)) if moderate else (-1, 1.0)
        if op.rule != Rule.TEMPERATURE:
            break
        temperatures.append(op.a)
    return -1, 1.0


def plan_for(chain: Any) -> Plan:
    """The plan of a stage, a chain or chain text."""
    plan: Plan | None = getattr(chain, "_plan", None)
    if type(plan) is Plan:
        return plan
    if isinstance(chain, str):
        return _plan_for_text(chain) if len(chain) <= _CACHED_TEXT else Plan(parse(chain))
    if not isinstance(chain, Stage | Chain):
        raise TypeError(
            "chain must be a stage such as TopK(40), a chain, its text, or a list with one for "
            f"each row, not {chain!r}"
        )
    whole = Chain([chain])
    if not all(map(is_builtin, whole)):
        return Plan(whole)  # A user's stage may be mutable, so nothing about it is remembered.
    # The plan gets copies. Holding a stage that holds the plan, it would wait for the collector.
    whole = Chain(map(copy.copy, whole))
    plan = _shared_plan(whole) if _size(whole) <= _CACHED_IDS else Plan(whole)
    object.__setattr__(chain, "_plan", plan)
    return plan


def check_chain_list(chains: Sequence[Any]) -> None:
    """Refuse a list with a chain for each row that reads just as well as the stages of one."""
    if len(chains) < 2 or not all(isinstance(one, Stage) for one in chains):
        return
    if len(set(map(type, chains))) == len(chains):
        names = [f"{type(stage).__name__}(...)" for stage in chains]
        raise ValueError(
            "chain is a list of different stages, which could mean one chain for all rows or one "
            f"stage for each row. For one chain, write {' | '.join(names)} or Chain(stages). For "
            "one stage for each row, write [Chain([stage]) for stage in stages]"
        )


def read_plans(
    chain: Any, shape: Shape, vocabulary: int, has_negative: bool
) -> tuple[Plan | list[Plan], list[Plan]]:
    """The plan of all rows or of each, and the distinct ones."""
    of_rows: Plan | list[Plan]
    if isinstance(chain, (list, tuple)):
        check_chain_list(chain)
        of_rows = [plan_for(one) for one in arguments.one_for_each("chain", chain, shape)]
        plans = list(dict.fromkeys(of_rows))
    else:
        of_rows = plan_for(chain)
        plans = [of_rows]
    for plan in plans:
        plan.check_ids(vocabulary)
        if plan.needs_negative and not has_negative:
            raise ValueError(NO_NEGATIVE)
    return of_rows, plans


def _size(chain: Chain) -> int:
    values = (value for stage in chain for value in vars(stage).values())
    lists = (value for value in values if isinstance(value, tuple | Mapping))
    return sum(len(item) if isinstance(item, tuple) else 1 for items in lists for item in items)


_shared_plan = functools.lru_cache(maxsize=256)(Plan)


@functools.lru_cache(maxsize=256)
def _plan_for_text(text: str) -> Plan:
    return plan_for(parse(text))
