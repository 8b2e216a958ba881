"""Reads a request's chain, and refuses what this server cannot serve."""

from typing import Any

from logitsieve.adapters._request_keys import (
    ENGINE_DRAW,
    RequestKeys,
    TextResolver,
    check_neutral,
    check_sampling_params,
    read_keys,
)
from logitsieve.adapters.sglang.running import RunningRequest
from logitsieve.core.arguments import check_named_ids
from logitsieve.support.extras import require

context = require("sglang.srt.runtime_context", "sglang")
devices = require("sglang.srt.utils.device", "sglang")
envs = require("sglang.srt.environ", "sglang").envs
watermarking = require("sglang.srt.sampling.watermarking.runtime", "sglang")

_DETERMINISTIC_SEED = 42
"""What SGLang gives a request that has no seed under `--enable-deterministic-inference`."""


def read_request(received: Any, scheduler: Any, resolver: TextResolver) -> RunningRequest | None:
    """None for a request that has no chain."""
    params, vocabulary = received.sampling_params, scheduler.model_config.token_id_vocab_size
    if (keys := read_keys(params.custom_params, resolver)) is None:
        return None
    check_sampling_params(keys, params, "SGLang", "sampling_seed")
    check_named_ids(keys.plan, vocabulary, prefix="")
    _check_request(received)
    _check_server(scheduler)
    if keys.engine_draws:
        _check_engine_draw(received, scheduler, vocabulary)
    elif received.return_logprob or received.return_sampling_mask:
        raise ValueError(
            "SGLang would give a log-probability of 0 and a sampling mask of one token for every "
            f"token that logitsieve draws. For the chain's own, send {ENGINE_DRAW}"
        )
    return RunningRequest(
        keys,
        _seed(keys, received),
        mask_limit=params.top_k if received.return_sampling_mask else None,
        has_prompt_ids=received.input_embeds is None,
    )


def _seed(keys: RequestKeys, received: Any) -> int:
    """The same on all tensor-parallel ranks: SGLang sends them one random `filler_seed`."""
    if keys.seed is not None:
        return keys.seed
    if (seed := received.sampling_params.sampling_seed) is not None:
        return int(seed % 2**64)
    if context.get_exec().deterministic.enable_deterministic_inference:
        return _DETERMINISTIC_SEED
    return int(received.filler_seed)


def _check_request(received: Any) -> None:
    if received.custom_logit_processor:
        raise ValueError("a request cannot have both a chain and a custom_logit_processor")
    if (received.sampling_params.beam_width or 1) > 1:
        raise ValueError("beam search draws no tokens, so beam_width cannot go with a chain")
    if watermarking.watermark_request_enabled(received.sampling_params):
        raise ValueError("a chain cannot go with a watermark: send watermark={'enabled': false}")


def _check_server(scheduler: Any) -> None:
    if scheduler.dllm_config is not None:
        raise ValueError("a chain draws one token after another, which a diffusion model does not")
    # In both, a request's tokens are committed by processes that have not seen our draws.
    if context.get_parallel().pp_size > 1:
        raise ValueError("logitsieve cannot serve a chain under pipeline parallelism (--pp-size)")
    if context.get_disagg().disaggregation_mode != "null":
        raise ValueError("logitsieve cannot serve a chain under --disaggregation-mode")
    if scheduler.spec_algorithm.is_none():
        return
    if scheduler.spec_algorithm.is_uno():
        raise ValueError("UNO speculative decoding runs no logit processor, and so no chain")
    spec = context.get_spec()
    for name, is_set in {
        "--speculative-accept-threshold-single": spec.speculative_accept_threshold_single != 1,
        "--speculative-accept-threshold-acc": spec.speculative_accept_threshold_acc != 1,
        "SGLANG_SIMULATE_ACC_LEN": envs.SGLANG_SIMULATE_ACC_LEN.get() > 0,
    }.items():
        if is_set:
            raise ValueError(f"with {name}, SGLang accepts drafts that the chain did not draw")


def _check_engine_draw(received: Any, scheduler: Any, vocabulary: int) -> None:
    params = received.sampling_params
    if received.return_sampling_mask:  # SGLang wants a top-k then. We check that it removes none.
        limit = context.get_exec().features.sampling_mask_max_tokens
        check_neutral(params, "SGLang", 1 < params.top_k <= limit, limit)
    else:
        check_neutral(params, "SGLang", params.top_k >= vocabulary, -1)
    if received.return_logprob and envs.SGLANG_RETURN_ORIGINAL_LOGPROB.get():
        raise ValueError(
            "SGLANG_RETURN_ORIGINAL_LOGPROB asks for the model's own log-probabilities, but SGLang "
            "would compute them after the chain"
        )
    if context.get_exec().deterministic.rl_on_policy_target is not None:
        raise ValueError(
            "with --rl-on-policy-target, SGLang would round the chain's log-probabilities to "
            f"bfloat16, so it cannot serve {ENGINE_DRAW}"
        )
    if not (scheduler.spec_algorithm.is_none() or devices.is_cuda()):
        raise ValueError(
            f"on this device SGLang may verify drafts greedily, so it cannot serve {ENGINE_DRAW}"
        )
