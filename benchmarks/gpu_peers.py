"""The calls that `benchmarks.gpu` times, each with the ways in which torch and FlashInfer do it."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

T, K, P, MIN_P, REPETITION, FREQUENCY, TOP = 0.8, 40, 0.95, 0.05, 1.1, 0.2, 5
_SEEDED = {
    "seed": 1,
    "offset": 0,
}  # Else FlashInfer reads torch's generator, which a capture forbids.


class Route(NamedTuple):
    """One way that FlashInfer has. The fastest that a card can run counts."""

    call: Callable[[Any, torch.Tensor], Any]
    only_on: int | None = None
    """The major compute capability, if it needs one."""


class Case(NamedTuple):
    chain: str
    in_torch: Callable[[torch.Tensor, torch.Tensor], Any] | None = None
    """It takes the logits and the generated tokens."""
    in_flashinfer: tuple[Route, ...] = ()
    top: int | None = None
    """With a number, the call is `draw`, and a peer gives raw log-probabilities too."""


def gumbel_max(probs: torch.Tensor) -> torch.Tensor:
    """vLLM's draw, which unlike `multinomial` needs no sync."""
    return probs.div_(torch.empty_like(probs).exponential_()).argmax(-1)


def sorted_cut(
    logits: torch.Tensor, _: Any = None, k: int = 0, p: float = 1, typical: bool = False
) -> torch.Tensor:
    logprobs = (logits.float() / T).log_softmax(-1)
    keys = -logprobs
    if typical:
        keys = (keys - (logprobs.exp() * keys).sum(-1, keepdim=True)).abs()
    order = keys.argsort(-1)
    probs = logprobs.gather(-1, order).exp()
    if k:
        probs[:, k:] = 0
    if p < 1:
        running = probs.cumsum(-1)
        probs.masked_fill_(running - probs >= p * running[:, -1:], 0)
    return order.gather(-1, gumbel_max(probs)[:, None])


def penalised(logits: torch.Tensor, generated: torch.Tensor) -> torch.Tensor:
    """As vLLM does it in torch: a count for every token of the vocabulary, then whole-row edits."""
    counts = torch.zeros_like(logits, dtype=torch.int64)
    counts.scatter_add_(1, generated, torch.ones_like(generated))
    factors, logits = torch.where(counts > 0, REPETITION, 1.0), logits.float()
    logits = torch.where(logits > 0, logits / factors, logits * factors)
    return sorted_cut(logits - FREQUENCY * counts, p=P)


def with_logprobs(logits: torch.Tensor, _: Any, p: float = 1, top: int = 0) -> tuple[Any, ...]:
    """As vLLM does by default: the model's own log-probabilities, and none after the chain."""
    raw = logits.log_softmax(-1, dtype=torch.float32)
    tokens = (
        sorted_cut(logits, p=p) if p < 1 else gumbel_max((logits.float() / T).softmax(-1))[:, None]
    )
    return tokens, raw.gather(-1, tokens), *(raw.topk(top) if top else ())


def _probs(peer: Any, logits: torch.Tensor) -> torch.Tensor:
    return peer.sampling.softmax(logits, T)


def _from_probs(name: str, *arguments: Any) -> Route:
    return Route(lambda f, x: getattr(f.sampling, name)(_probs(f, x), *arguments, **_SEEDED))


def _from_logits(name: str, *arguments: Any) -> tuple[Route, Route]:
    """These take a temperature only in their batch-invariant mode, which is for Blackwell."""
    invariant = {"batch_invariant": True, "temperature": T} | _SEEDED
    return (
        Route(lambda f, x: getattr(f.sampling, name)(x / T, *arguments, **_SEEDED)),
        Route(lambda f, x: getattr(f.sampling, name)(x, *arguments, **invariant), only_on=10),
    )


def _cake(peer: Any, logits: torch.Tensor) -> Any:
    cake = importlib.import_module("flashinfer.cake_sampling")
    probs = _probs(peer, logits)
    return cake.top_k_top_p_sampling_from_probs(probs, K, P, philox_seed=1, philox_offset=0)


_HEAT, _NUCLEUS = f"Temperature({T})", f"Temperature({T}) | TopP({P})"
CASES = [
    Case("Greedy()", lambda x, _: x.argmax(-1)),
    Case(
        _HEAT,
        lambda x, _: gumbel_max((x.float() / T).softmax(-1)),
        (*_from_logits("sampling_from_logits"), _from_probs("sampling_from_probs")),
    ),
    Case(
        _NUCLEUS, functools.partial(sorted_cut, p=P), (_from_probs("top_p_sampling_from_probs", P),)
    ),
    Case(
        f"{_HEAT} | TopK({K})",
        functools.partial(sorted_cut, k=K),
        (_from_probs("top_k_sampling_from_probs", K),),
    ),
    Case(
        f"{_HEAT} | TopK({K}) | TopP({P})",
        functools.partial(sorted_cut, k=K, p=P),
        (*_from_logits("top_k_top_p_sampling_from_logits", K, P), Route(_cake)),
    ),
    Case(f"{_HEAT} | MinP({MIN_P})", None, (_from_probs("min_p_sampling_from_probs", MIN_P),)),
    Case(f"{_HEAT} | Typical({P})", functools.partial(sorted_cut, p=P, typical=True)),
    Case(
        f"RepetitionPenalty({REPETITION}) | FrequencyPenalty({FREQUENCY}) | {_NUCLEUS}", penalised
    ),
    Case(_HEAT, with_logprobs, top=0),
    Case(_NUCLEUS, functools.partial(with_logprobs, p=P, top=TOP), top=TOP),
    Case(f"{_HEAT} | Mirostat(5)"),
]
