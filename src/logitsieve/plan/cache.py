"""From whatever a caller gives as a chain to its plan, which is made once."""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from logitsieve.chain import Chain, Stage, flattened
from logitsieve.plan.plan import Plan
from logitsieve.stages.base import is_builtin
from logitsieve.syntax import parse

ChainLike = Stage | Chain | str

# Longer chains are not kept in the caches, which would otherwise hold on to gigabytes.
_CACHED_TEXT, _CACHED_IDS = 4096, 1024


def plan_for(chain: Any) -> Plan:
    """The plan of a stage, a chain or chain text. A plan stands for itself."""
    plan = getattr(chain, "_plan", chain)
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
    if own := [stage for stage in flattened(whole) if not is_builtin(stage)]:
        plan = Plan(whole)
        # A user's stage may be mutable, and of what it holds a plan keeps only its initial state.
        if isinstance(chain, Chain) and all(stage.initial_state is None for stage in own):
            chain._plan = plan
        return plan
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


def _size(chain: Chain) -> int:
    values = (value for stage in flattened(chain) for value in vars(stage).values())
    lists = (value for value in values if isinstance(value, tuple | Mapping))
    return sum(len(item) if isinstance(item, tuple) else 1 for items in lists for item in items)


_shared_plan = functools.lru_cache(maxsize=256)(Plan)


@functools.lru_cache(maxsize=256)
def _plan_for_text(text: str) -> Plan:
    return plan_for(parse(text))
