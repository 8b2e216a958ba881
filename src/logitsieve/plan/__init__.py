"""Lowering a chain, and every question about its stages. No other package asks a stage's class."""

from logitsieve.plan.cache import ChainLike, check_chain_list, plan_for
from logitsieve.plan.lowering import Instruction, PlannedStage
from logitsieve.plan.plan import Plan
from logitsieve.plan.state import State

__all__ = [
    "ChainLike",
    "Instruction",
    "Plan",
    "PlannedStage",
    "State",
    "check_chain_list",
    "plan_for",
]
