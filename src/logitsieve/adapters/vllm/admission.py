"""Reads a request's chain, and refuses what this engine cannot serve."""

import functools
import inspect
from typing import Any, NamedTuple

from logitsieve.adapters.vllm.no_token import stop_token, unbanned_token
from logitsieve.chain import Chain
from logitsieve.core import arguments
from logitsieve.core.arguments import check_named_ids
from logitsieve.core.tokenizer import TokenTexts
from logitsieve.plan import Plan, plan_for
from logitsieve.plan.queries import UnresolvedTexts
from logitsieve.support.extras import require
from logitsieve.support.limits import MAX_VLLM_FEEDBACK, MAX_VOCABULARY
from logitsieve.syntax import parse

CHAIN, SEED, LANE = "logitsieve_chain", "logitsieve_seed", "logitsieve_lane"
MOST_BREAKERS = 32
"""A new one takes a search of the vocabulary, for which the whole batch waits."""
_EOS = "eos_token_id"
_NEUTRAL = {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}


class Request(NamedTuple):
    plan: Plan
    seed: int | None
    lane: int
    fallback_token: int
    """For a row with no token. It ends the request, or else is one that the chain never bans."""
    settings: str = ""
    """What the feedback state depends on, apart from the tokens."""
    prompt_length: int = 0
    is_possible: bool = True


class Engine:
    """What a request must be checked against."""

    def __init__(self, config: Any, vocabulary: int, has_end_token: bool = True) -> None:
        self.config, self.vocabulary, self.has_end_token = config, vocabulary, has_end_token
        self.resolve = functools.lru_cache(256)(self._resolve)

    def option(self, *path: str) -> Any:
        return functools.reduce(lambda part, name: getattr(part, name, None), path, self.config)

    @functools.cached_property
    def _texts(self) -> TokenTexts:
        load = require("vllm.tokenizers", "vllm").cached_tokenizer_from_config
        model = self.option("model_config")
        if (tokenizer := model and load(model)) is None:
            raise ValueError("this server has no tokenizer, so the chain must name token ids")
        return TokenTexts(tokenizer)

    def _resolve(self, chain: Chain) -> Chain:
        named = UnresolvedTexts(chain)
        if len(named.breaker_texts) > MOST_BREAKERS:
            raise ValueError(f"in vLLM a chain is limited to {MOST_BREAKERS} breakers as text")
        return self._texts.resolve(chain) if named else chain


_asking: Engine | None = None


def asking_engine() -> Engine | None:
    """The engine that is admitting a request, if one is.

    vLLM admits requests in a process that has no logits processor, and tells `validate_params`
    nothing of the model. The only way to learn of it is from the `InputProcessor` that is calling.
    """
    global _asking
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") == "vllm.v1.engine.input_processor" and (
            config := getattr(frame.f_locals.get("self"), "vllm_config", None)
        ):
            if (engine := _asking) is None or engine.config is not config:
                front = frame.f_locals["self"]
                ends = front.renderer.get_eos_token_id(), front.generation_config_fields.get(_EOS)
                has_end_token = any(ids not in (None, []) for ids in ends)
                size = config.model_config.get_vocab_size()
                engine = _asking = Engine(config, size, has_end_token)
            return engine
    return None


def read_request(params: Any, engine: Engine | None) -> Request | None:
    """None for a request that has no chain. With no engine, text is left for the worker."""
    given = {k: v for k, v in (params.extra_args or {}).items() if k.startswith("logitsieve")}
    if not given:
        return None
    if set(given) - {SEED, LANE} != {CHAIN} or not isinstance(given[CHAIN], str):
        raise ValueError(f"logitsieve takes {CHAIN}, which is text, and with it {SEED} and {LANE}")
    try:
        chain = parse(given[CHAIN])
        if engine:
            chain = engine.resolve(chain)
        plan = plan_for(Chain(stage for stage in chain if not UnresolvedTexts([stage])))
        seed, lane = _counter(given, SEED, 64), _counter(given, LANE, 32)
    except TypeError as error:  # vLLM turns only a ValueError into a reply.
        raise ValueError(str(error)) from None
    _check_params(params, plan, seed)
    if engine:
        _check_engine(params, plan, engine)
    if seed is None and params.seed is not None:
        seed = params.seed % 2**64
    fallback = _fallback_token(params, plan, engine or Engine(None, MAX_VOCABULARY))
    masks = params.logit_bias, params.allowed_token_ids, params.bad_words, params.min_tokens
    return Request(plan, seed, lane or 0, fallback, repr((given[CHAIN], seed, lane, masks)))


def _fallback_token(params: Any, plan: Plan, engine: Engine) -> int:
    if (token := stop_token(params, engine.vocabulary)) is not None:
        return token
    is_alone = len(engine.option("model_config", "logits_processors") or ()) <= 1
    token = unbanned_token(params, plan, engine.vocabulary, is_alone)
    if engine.has_end_token and not params.ignore_eos:  # The worker will be told which it is.
        return token or 0
    if token is None:
        risk = "this chain could remove every token"
    elif plan.initial_state and engine.option("scheduler_config", "policy") == "priority":
        risk = "under --scheduling-policy priority a request could outwait its feedback state"
    else:
        return token
    cause = "ignore_eos" if params.ignore_eos else "a model that has no end token"
    raise ValueError(f"{risk}, and with {cause} nothing would end it: give stop_token_ids")


def _counter(given: dict[str, Any], name: str, bits: int) -> int | None:
    value = arguments.read_counters(name, given[name], bits, (0,)) if name in given else None
    if not isinstance(value, int | None):
        raise ValueError(f"{name} must be one integer")
    return value


def _check_params(params: Any, plan: Plan, seed: int | None) -> None:
    if plan.needs_negative:
        raise ValueError("Guidance needs a second set of logits, which vLLM does not give")
    if len(plan.initial_state) > MAX_VLLM_FEEDBACK:
        raise ValueError(f"in vLLM a chain is limited to {MAX_VLLM_FEEDBACK} feedback stages")
    for name, neutral in _NEUTRAL.items():
        if getattr(params, name) != neutral:
            raise ValueError(
                f"vLLM's own {name}={getattr(params, name)} would act before the chain. It can "
                f"come from the model's generation config: send {name}={neutral}"
            )
    if seed is not None and params.n > 1:
        raise ValueError(f"{SEED} would make all n completions alike: use vLLM's own seed")
    if params.trace_decode_token_ids:
        raise ValueError("trace_decode_token_ids would replace the tokens that the chain draws")


def _check_engine(params: Any, plan: Plan, engine: Engine) -> None:
    check_named_ids(plan, engine.vocabulary, prefix="")
    mode = engine.option("model_config", "logprobs_mode") or ""
    if mode.startswith("processed") and (params.logprobs is not None or params.logprob_token_ids):
        raise ValueError(
            f"with --logprobs-mode {mode}, vLLM would give 0 for every token that logitsieve "
            "draws. Ask for no logprobs, or serve with raw_logprobs; logitsieve.score gives the "
            "chain's own"
        )
    if engine.option("model_config", "return_sampling_mask") is True:
        raise ValueError(
            "with --return-sampling-mask, vLLM would give a set of one for every token that "
            "logitsieve draws. Serve without it; logitsieve.draw(kept=True) gives the chain's own"
        )
    if (
        plan.initial_state
        and engine.option("parallel_config", "enable_batch_sharded_sampling") is True
    ):
        raise ValueError("feedback state cannot follow it under --enable-batch-sharded-sampling")
    if engine.option("watermark_config") is not None and params.watermarking is not False:
        raise ValueError("a token that the chain draws has no watermark: send watermarking=false")
    if (rule := engine.option("speculative_config", "rejection_sample_method")) in (
        "synthetic",
        "fly",
    ):
        raise ValueError(
            f"rejection_sample_method={rule} accepts drafts that the chain did not draw"
        )
    if engine.option("model_config", "is_diffusion") is True:
        raise ValueError("a chain draws one token after another, which a diffusion model does not")
