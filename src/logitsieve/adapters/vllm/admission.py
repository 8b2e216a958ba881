"""Reads a request's chain, and refuses what this engine cannot serve."""

import functools
import inspect
from typing import Any, NamedTuple

from logitsieve.adapters._request_keys import (
    ENGINE_DRAW,
    RequestKeys,
    TextResolver,
    check_neutral,
    check_sampling_params,
    read_keys,
)
from logitsieve.adapters.vllm.no_token import stop_token, unbanned_token
from logitsieve.core.arguments import check_named_ids
from logitsieve.plan import Plan
from logitsieve.support.extras import require
from logitsieve.support.limits import MAX_VLLM_FEEDBACK, MAX_VOCABULARY

_EOS = "eos_token_id"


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
    engine_draws: bool = False


class Engine:
    """What a request must be checked against."""

    def __init__(self, config: Any, vocabulary: int, has_end_token: bool = True) -> None:
        self.config, self.vocabulary, self.has_end_token = config, vocabulary, has_end_token
        self.resolver = TextResolver("vLLM", self._load_tokenizer)
        self.returns_masks = self.option("model_config", "return_sampling_mask") is True

    def option(self, *path: str) -> Any:
        return functools.reduce(lambda part, name: getattr(part, name, None), path, self.config)

    def _load_tokenizer(self) -> Any:
        model = self.option("model_config")
        return model and require("vllm.tokenizers", "vllm").cached_tokenizer_from_config(model)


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
    if (keys := read_keys(params.extra_args, engine.resolver if engine else None)) is None:
        return None
    plan, seed, lane = keys.plan, keys.seed, keys.lane
    _check_params(params, keys)
    if engine:
        _check_engine(params, plan, engine)
        (_check_engine_draw if keys.engine_draws else _check_our_draw)(params, engine)
    if seed is None and params.seed is not None:
        seed = params.seed % 2**64
    fallback = _fallback_token(params, plan, engine or Engine(None, MAX_VOCABULARY))
    masks = params.logit_bias, params.allowed_token_ids, params.bad_words, params.min_tokens
    settings = repr((keys.text, seed, lane, keys.engine_draws, masks))
    return Request(plan, seed, lane, fallback, settings, engine_draws=keys.engine_draws)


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


def _check_params(params: Any, keys: RequestKeys) -> None:
    check_sampling_params(keys, params, "vLLM", "seed")
    if len(keys.plan.initial_state) > MAX_VLLM_FEEDBACK:
        raise ValueError(f"in vLLM a chain is limited to {MAX_VLLM_FEEDBACK} feedback stages")
    if params.trace_decode_token_ids:
        raise ValueError("trace_decode_token_ids would replace the tokens that the chain draws")


def _check_engine_draw(params: Any, engine: Engine) -> None:
    # With sampling masks vLLM insists on a top-k, and one as large as the vocabulary is none.
    is_off = params.top_k <= 0 and not engine.returns_masks
    keeps_all = is_off or params.top_k >= engine.vocabulary
    check_neutral(params, "vLLM", keeps_all, engine.vocabulary if engine.returns_masks else 0)


def _check_our_draw(params: Any, engine: Engine) -> None:
    if engine.returns_masks:
        raise ValueError(
            "with --return-sampling-mask, vLLM would give a set of one for every token that "
            f"logitsieve draws. For the chain's own, send {ENGINE_DRAW}"
        )
    mode = engine.option("model_config", "logprobs_mode") or ""
    if mode.startswith("processed") and (params.logprobs is not None or params.logprob_token_ids):
        raise ValueError(
            f"with --logprobs-mode {mode}, vLLM would give 0 for every token that logitsieve "
            f"draws. For the chain's own log-probabilities, send {ENGINE_DRAW}"
        )


def _check_engine(params: Any, plan: Plan, engine: Engine) -> None:
    check_named_ids(plan, engine.vocabulary, prefix="")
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
