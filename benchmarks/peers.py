"""The same chain in llama.cpp and in transformers, each at its best: the sampler alone."""

import ctypes
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import llama_cpp as llama
import numpy as np
import torch
import transformers as hf

import logitsieve as ls
from benchmarks.timing import Timing, time_calls

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
_DRAWS_ITSELF = (ls.Greedy, ls.Mirostat, ls.AdaptiveP)


def _llama_sampler(stage: ls.Stage, vocabulary: int, seen: int) -> Any:
    match stage:
        case ls.Greedy():
            return llama.llama_sampler_init_greedy()
        case ls.Temperature(t):
            return llama.llama_sampler_init_temp(t)
        case ls.DynamicTemperature(low, high, exponent):
            return llama.llama_sampler_init_temp_ext((low + high) / 2, (high - low) / 2, exponent)
        case ls.TopK(k):
            return llama.llama_sampler_init_top_k(k)
        case ls.TopP(p):
            return llama.llama_sampler_init_top_p(p, 1)
        case ls.MinP(p):
            return llama.llama_sampler_init_min_p(p, 1)
        case ls.Typical(mass, None):
            return llama.llama_sampler_init_typical(mass, 1)
        case ls.TopNSigma(n):
            return llama.llama_sampler_init_top_n_sigma(n)
        case ls.XTC(threshold, probability, ties="split"):
            return llama.llama_sampler_init_xtc(probability, threshold, 1, 0)
        case ls.Mirostat(tau, eta, 1):
            return llama.llama_sampler_init_mirostat(vocabulary, 0, tau, eta, 100)
        case ls.Mirostat(tau, eta, 2):
            return llama.llama_sampler_init_mirostat_v2(0, tau, eta)
        case ls.AdaptiveP(target, decay):
            return llama.llama_sampler_init_adaptive_p(target, decay, 0)
        case ls.RepetitionPenalty(r, slope=1, decay=0):
            return llama.llama_sampler_init_penalties(vocabulary, seen, r, 0, 0)
        case ls.FrequencyPenalty(f):
            return llama.llama_sampler_init_penalties(vocabulary, seen, 1, f, 0)
        case ls.PresencePenalty(p):
            return llama.llama_sampler_init_penalties(vocabulary, seen, 1, 0, p)
        case ls.DRY(multiplier, base, allowed):  # The vocabulary is read only for breakers.
            return llama.llama_sampler_init_dry(None, multiplier, base, allowed, seen, None, 0)
        case ls.LogitBias(bias):
            entries = (llama.llama_logit_bias * len(bias))(*bias.items())
            return llama.llama_sampler_init_logit_bias(vocabulary, len(bias), entries)
    return None


def time_llama_cpp(chain: ls.Chain, rows: np.ndarray, history: Sequence[int]) -> Timing | None:
    """Time `llama_sampler_apply`. Filling its list of candidates is not counted."""
    vocabulary, stages = rows.shape[1], list(chain)
    samplers = []
    match stages:
        case [ls.RepetitionPenalty(r, slope=1, decay=0), ls.FrequencyPenalty(f), *stages]:
            # One pass does both.
            samplers = [llama.llama_sampler_init_penalties(vocabulary, len(history), r, f, 0)]
    samplers += [_llama_sampler(stage, vocabulary, len(history)) for stage in stages]
    if None in samplers:
        return None
    whole = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
    if not isinstance(chain[-1], _DRAWS_ITSELF):
        samplers.append(llama.llama_sampler_init_dist(0))
    for sampler in samplers:
        llama.llama_sampler_chain_add(whole, sampler)
    for token in history:
        llama.llama_sampler_accept(whole, token)
    candidates, ids = np.zeros(vocabulary, _CANDIDATE), np.arange(vocabulary)

    def prepare(row: np.ndarray) -> Any:
        candidates["id"], candidates["logit"] = ids, row
        data = candidates.ctypes.data_as(llama.llama_token_data_p)
        return ctypes.byref(llama.llama_token_data_array(data, vocabulary, -1, False))

    timing = time_calls(lambda array, _: llama.llama_sampler_apply(whole, array), rows, prepare)
    llama.llama_sampler_free(whole)
    return timing


def _processor(stage: ls.Stage, negative: np.ndarray | None) -> Callable[..., Any] | None:
    match stage:
        case ls.Greedy():
            return lambda _, scores: scores
        case ls.Temperature(t):
            return hf.TemperatureLogitsWarper(t)
        case ls.TopK(k):
            return hf.TopKLogitsWarper(k)
        case ls.TopP(p):
            return hf.TopPLogitsWarper(p)
        case ls.MinP(p):
            return hf.MinPLogitsWarper(p)
        case ls.Typical(mass, None):
            return hf.TypicalLogitsWarper(mass)
        case ls.Epsilon(e):
            return hf.EpsilonLogitsWarper(e)
        case ls.Eta(e):
            return hf.EtaLogitsWarper(e)
        case ls.TopH(h):
            return hf.TopHLogitsWarper(h)
        case ls.RepetitionPenalty(r, slope=1, decay=0):
            return hf.RepetitionPenaltyLogitsProcessor(r)
        case ls.NoRepeatNGram(n):
            return hf.NoRepeatNGramLogitsProcessor(n)
        case ls.LogitBias(bias):
            return hf.SequenceBiasLogitsProcessor([[[token], b] for token, b in bias.items()])
        case ls.Ban(ids):
            return hf.SuppressTokensLogitsProcessor(list(ids))
        case ls.Guidance(scale):
            guide = hf.UnbatchedClassifierFreeGuidanceLogitsProcessor(scale, SimpleNamespace())
            ready = torch.from_numpy(negative)[None, None]
            guide.get_unconditional_logits = lambda _: ready
            return guide
    return None


def time_transformers(
    chain: ls.Chain, rows: np.ndarray, history: Sequence[int], negative: np.ndarray | None = None
) -> Timing | None:
    """Time the processors, then argmax or softmax and multinomial, as `generate` runs them."""
    # transformers has no frequency penalty. Leaving it out only helps the peer.
    stages = [s for s in chain if len(chain) == 1 or not isinstance(s, ls.FrequencyPenalty)]
    processors = [_processor(stage, negative) for stage in stages]
    if None in processors:
        return None
    ids, greedy = torch.tensor([list(history)], dtype=torch.long), chain[-1] == ls.Greedy()

    def call(scores: Any, _: int) -> Any:
        for processor in processors:
            scores = processor(ids, scores)
        return scores.argmax(-1) if greedy else torch.multinomial(scores.softmax(-1), 1)

    return time_calls(call, rows, lambda row: torch.from_numpy(row.astype(np.float32))[None])
