"""The chain for a model: its authors' settings, and another chain or a budget for its reasoning."""

from typing import Any, NamedTuple

from logitsieve.chain import Chain
from logitsieve.generation.model import LoadedModel
from logitsieve.generation.response_formats import Markers
from logitsieve.plan import ChainLike
from logitsieve.plan.queries import between_in
from logitsieve.settings.request_fields import chain_of_fields, stored_fields
from logitsieve.stages.control import Between
from logitsieve.stages.parameters import Count
from logitsieve.syntax import as_chain, parse

DEFAULT_CHAIN = "MinP(0.1) | Temperature(0.8)"


class ModelsChain(NamedTuple):
    chain: Chain
    """It may name text."""
    origin: str


class ThinkingOptions(NamedTuple):
    chain: Any = None
    budget: int | None = None
    message: str = ""
    """What is forced before the end marker, once the budget is spent."""

    def __bool__(self) -> bool:
        return self.chain is not None or self.budget is not None


def models_chain(model: LoadedModel, is_chat: bool, default: str = DEFAULT_CHAIN) -> ModelsChain:
    """The one to run when none is given."""
    stored, left_out = stored_fields(model.stored_settings)
    lacking = f", without its {', '.join(left_out)}" if left_out else ""
    if not stored:
        return ModelsChain(
            parse(default), f"the default, since the model states no settings{lacking}"
        )
    found = chain_of_fields({}, stored, model.end_tokens_for(is_chat), model.texts)
    return ModelsChain(found.shown, f"the model's {model.settings_file}{lacking}")


def with_thinking(model: LoadedModel, chain: ChainLike, thinking: ThinkingOptions) -> Chain:
    """It keeps any text that the chains name, and names the model's markers by their text."""
    outside = as_chain(chain)
    if not thinking:
        return outside
    budget = Count(0, optional=True).check("thinking_budget", thinking.budget)
    inside = None if thinking.chain is None else as_chain(thinking.chain)
    if between_in([*outside, *(inside or ())]):
        raise ValueError(
            "a thinking chain or budget makes a Between, and the chain has one already: put the "
            "settings in that one"
        )
    start, end = _markers(model)
    closing = thinking.message + end if thinking.message and budget is not None else None
    if inside is None:
        return outside | Between(start, end, budget=budget, closing=closing)
    return Chain([Between(start, end, inside, outside, budget, closing)])


def _markers(model: LoadedModel) -> Markers:
    form = model.chat_template.format if model.has_chat_template else None
    if not (form and form.markers):
        raise ValueError(
            "a thinking chain or budget needs the markers of the model's reasoning, and its chat "
            "template has none that are known: name them in a Between"
        )
    for marker in form.markers:
        own = f" {' '.join(map(str, model.texts.marker(marker)))} "
        for text in (f".{marker}\n\n", f"\n{marker}\n"):
            if own not in f" {' '.join(map(str, model.texts.encode(text)))} ":
                raise ValueError(
                    f"a thinking chain or budget needs {marker!r} to be the same tokens wherever "
                    "it stands, and this tokenizer joins it with the text around it"
                )
    return form.markers
