"""The keys with which a request to vLLM or SGLang asks for a chain."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from logitsieve.chain import Chain
from logitsieve.core import arguments
from logitsieve.core.tokenizer import TokenTexts
from logitsieve.plan import Plan, plan_for
from logitsieve.plan.queries import UnresolvedTexts
from logitsieve.syntax import parse

CHAIN, SEED, LANE, DRAW = (f"logitsieve_{key}" for key in ("chain", "seed", "lane", "draw"))
ENGINE_DRAW = f'{DRAW}="engine"'
MOST_BREAKERS = 32
"""A new one takes a search of the vocabulary, for which the whole batch waits."""
_NO_PENALTIES = {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}


class RequestKeys(NamedTuple):
    text: str
    plan: Plan
    seed: int | None
    lane: int
    engine_draws: bool
    """Whether the engine draws from the chain's log-probabilities, in place of taking our token."""


class TextResolver:
    """Resolves the text that chains name with a server's tokenizer, which is loaded when needed."""

    def __init__(self, engine: str, load_tokenizer: Callable[[], Any]) -> None:
        self._engine, self._load_tokenizer = engine, load_tokenizer
        self.resolve = functools.lru_cache(256)(self._resolve)

    @functools.cached_property
    def _texts(self) -> TokenTexts:
        if (tokenizer := self._load_tokenizer()) is None:
            raise ValueError("this server has no tokenizer, so the chain must name token ids")
        return TokenTexts(tokenizer)

    def _resolve(self, chain: Chain) -> Chain:
        named = UnresolvedTexts(chain)
        if len(named.breaker_texts) > MOST_BREAKERS:
            raise ValueError(
                f"in {self._engine} a chain is limited to {MOST_BREAKERS} breakers as text"
            )
        return self._texts.resolve(chain) if named else chain


def read_keys(extra: Mapping[str, Any] | None, resolver: TextResolver | None) -> RequestKeys | None:
    """None for a request that has no chain. With no resolver, stages with text are left out."""
    given = {key: value for key, value in (extra or {}).items() if key.startswith("logitsieve")}
    if not given:
        return None
    if set(given) - {SEED, LANE, DRAW} != {CHAIN} or not isinstance(given[CHAIN], str):
        raise ValueError(
            f"logitsieve takes {CHAIN}, which is text, and with it {SEED}, {LANE} and {DRAW}"
        )
    if (draw := given.get(DRAW, "logitsieve")) not in ("logitsieve", "engine"):
        raise ValueError(f'{DRAW} must be "logitsieve" or "engine", not {draw!r:.40}')
    try:
        chain = parse(given[CHAIN])
        if resolver:
            chain = resolver.resolve(chain)
        plan = plan_for(Chain(stage for stage in chain if not UnresolvedTexts([stage])))
        seed, lane = _counter(given, SEED, 64), _counter(given, LANE, 32)
    except TypeError as error:  # An engine turns only a ValueError into a reply.
        raise ValueError(str(error)) from None
    return RequestKeys(given[CHAIN], plan, seed, lane or 0, draw == "engine")


def check_sampling_params(keys: RequestKeys, params: Any, engine: str, own_seed: str) -> None:
    """Check the fields that both engines' `SamplingParams` have. `own_seed` names the seed's."""
    if keys.plan.needs_negative:
        raise ValueError(f"Guidance needs a second set of logits, which {engine} does not give")
    for name, neutral in _NO_PENALTIES.items():
        if getattr(params, name) != neutral:
            raise ValueError(
                f"{engine}'s own {name}={getattr(params, name)} would act before the chain. It can "
                f"come from the model's generation config: send {name}={neutral}"
            )
    if keys.engine_draws and (keys.seed is not None or keys.lane):
        raise ValueError(
            f"with {ENGINE_DRAW}, {SEED} and {LANE} cannot choose the tokens: use {engine}'s own "
            f"{own_seed}"
        )
    if keys.seed is not None and params.n > 1:
        raise ValueError(
            f"{SEED} would make all n completions alike: use {engine}'s own {own_seed}"
        )


def check_neutral(params: Any, engine: str, keeps_all: bool, top_k: int) -> None:
    """Refuse settings that would change the distribution that the engine is to draw from.

    `keeps_all` says whether the request's top-k is harmless, and `top_k` is a value that would be.
    """
    neutral = {"temperature": 1.0, "top_p": 1.0, "min_p": 0.0}
    wrong = {name: value for name, value in neutral.items() if getattr(params, name) != value}
    if not keeps_all:
        # SGLang has by now turned a temperature of 0 into top_k=1, so name both.
        wrong |= {"temperature": 1.0, "top_k": top_k}
    if wrong:
        advice = ", ".join(f"{name}={value}" for name, value in wrong.items())
        raise ValueError(
            f"with {ENGINE_DRAW}, {engine}'s own temperature and cuts would act after the chain. "
            f"They can come from the model's generation config: send {advice}"
        )


def _counter(given: dict[str, Any], name: str, bits: int) -> int | None:
    value = arguments.read_counters(name, given[name], bits, (0,)) if name in given else None
    if not isinstance(value, int | None):
        raise ValueError(f"{name} must be one integer")
    return value
