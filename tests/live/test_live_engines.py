"""The profiles against the real engines, on a real model's logits. Run by `make test-engines`."""

import ctypes
from types import SimpleNamespace

import llama_cpp as llama
import numpy as np
import pytest
import torch

import logitsieve as ls
from benchmarks import data

VOCABULARY = 49_152
CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


def choose(seed, always, sometimes):
    rng = np.random.default_rng(seed)
    options = always | {name: values for name, values in sometimes.items() if rng.random() < 0.4}
    return {name: values[rng.integers(len(values))] for name, values in options.items()}


def assert_close(ours, theirs):
    """Engines sum in float32, which moves a deep cut by some tokens of next to no mass."""
    assert np.abs(ours - theirs).sum() / 2 < 2e-3
    if np.count_nonzero(theirs) <= 100:
        assert np.array_equal(ours > 0, theirs > 0)


def apply(sampler, row, history):
    for token in history:
        llama.llama_sampler_accept(sampler, token)
    candidates = np.zeros(len(row), CANDIDATE)
    candidates["id"], candidates["logit"] = np.arange(len(row)), row
    pointer = candidates.ctypes.data_as(llama.llama_token_data_p)
    array = llama.llama_token_data_array(pointer, len(row), -1, False)
    llama.llama_sampler_apply(sampler, ctypes.byref(array))
    # XTC removes the best tokens by moving the list's start.
    start = (ctypes.addressof(array.data.contents) - candidates.ctypes.data) // CANDIDATE.itemsize
    left, probs = candidates[start : start + array.size], np.zeros(len(row))
    if left["p"].sum() == 0:  # The greedy sampler only points at its choice.
        left["p"][array.selected] = 1
    probs[left["id"]] = left["p"]
    return probs / probs.sum()


def real_row(seed):
    """A row, and the text that led to it."""
    index = seed % data.ROWS
    return data.real_rows(VOCABULARY)[index], data.text(257 + 8 * index).tolist()


SHARED = {
    "temperature": [0.0, 0.5, 1.3],
    "top_k": [0, 5, 200],
    "top_p": [0.5, 0.9, 1.0],
    "min_p": [0.0, 0.01, 0.2],
    "typical_p": [0.3, 0.9],
    "repeat_penalty": [0.9, 1.3],
    "frequency_penalty": [0.4],
    "presence_penalty": [-0.3, 1.0],
}


@pytest.mark.parametrize("seed", range(200))
def test_llama_cpp(seed):
    order = ["penalties", "dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]
    # Top-n-sigma goes last: llama.cpp's later stages miscount the tokens that it masks.
    shuffled = [*np.random.default_rng(seed).permutation(order).tolist(), "top_n_sigma"]
    more = {
        "repeat_last_n": [0, 16, 256],
        "dry_multiplier": [0.8, 3.0],
        "dry_allowed_length": [1],
        "xtc_probability": [1.0],
        "dynatemp_range": [0.4],
        "top_n_sigma": [1.5],
        "min_keep": [3],
    }
    stated = choose(seed, {"samplers": [shuffled], "dry_sequence_breakers": [[]]}, SHARED | more)
    if stated.get("temperature") == 0:  # The same goes for the tokens that temperature 0 masks.
        stated["samplers"] = sorted(shuffled, key=lambda name: name == "temperature")
        stated.pop("top_n_sigma", None)
    settings = ls.parse_settings(stated, "llama.cpp")
    v = SimpleNamespace(**settings.values)
    penalties = (v.repeat_last_n, v.repeat_penalty, v.frequency_penalty, v.presence_penalty)
    dry = (v.dry_multiplier, v.dry_base, v.dry_allowed_length, v.dry_penalty_last_n)
    stages = {
        "penalties": llama.llama_sampler_init_penalties(VOCABULARY, *penalties),
        "dry": llama.llama_sampler_init_dry(None, *dry, None, 0),
        "top_n_sigma": llama.llama_sampler_init_top_n_sigma(v.top_n_sigma),
        "top_k": llama.llama_sampler_init_top_k(v.top_k),
        "typ_p": llama.llama_sampler_init_typical(v.typical_p, v.min_keep),
        "top_p": llama.llama_sampler_init_top_p(v.top_p, v.min_keep),
        "min_p": llama.llama_sampler_init_min_p(v.min_p, v.min_keep),
        "xtc": llama.llama_sampler_init_xtc(v.xtc_probability, v.xtc_threshold, v.min_keep, 0),
        "temperature": llama.llama_sampler_init_temp_ext(v.temperature, v.dynatemp_range, 1.0),
    }
    sampler = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
    for stage in (*map(stages.get, v.samplers), llama.llama_sampler_init_dist(0)):
        llama.llama_sampler_chain_add(sampler, stage)
    row, history = real_row(seed)
    theirs = apply(sampler, row, history)
    llama.llama_sampler_free(sampler)
    assert_close(
        ls.probs(row, settings.chain, prompt=history[:-20], generated=history[-20:]), theirs
    )


@pytest.mark.parametrize("seed", range(100))
def test_llama_cpp_python(seed):
    """Its own code puts the chain together, with its own defaults for what is not stated."""
    stated = choose(seed, {}, SHARED | {"mirostat_mode": [0, 2], "temperature": [-1.0, 0.0, 1.3]})
    model = SimpleNamespace(_n_vocab=VOCABULARY, last_n_tokens_size=64, _seed=0)
    given = {"temp" if name == "temperature" else name: value for name, value in stated.items()}
    sampler = llama.Llama._init_sampler(model, **given)
    row, history = real_row(seed)
    chain = ls.parse_settings(stated, "llama-cpp-python").chain
    ours = ls.probs(row, chain, prompt=history[:-80], generated=history[-80:])
    assert_close(ours, apply(sampler.sampler, row, history[-80:]))


@pytest.mark.parametrize("seed", range(100))
def test_transformers(seed):
    """Through the real `generate`, so its defaults and order are its own."""
    prompt = data.text(2000)[16 * seed :][:24].tolist()
    options = {
        "temperature": [0.5, 1.3],
        "top_k": [0, 5],
        "top_p": [0.5, 0.9],
        "min_p": [0.02],
        "typical_p": [0.3, 0.9],
        "top_h": [0.6],
        "epsilon_cutoff": [0.003],
        "eta_cutoff": [0.02],
        "repetition_penalty": [1.3],
        "no_repeat_ngram_size": [1, 2],
        "sequence_bias": [[[[260], 1.5], [[prompt[-1], 28], 3.0]]],
        "bad_words_ids": [[[30], [prompt[-1], 284]]],
        "suppress_tokens": [[282]],
        "begin_suppress_tokens": [[288]],
        "min_length": [24, 25],
    }
    stated = choose(seed, {"do_sample": [True, True, True, False], "eos_token_id": [260]}, options)
    model, _ = data.model_and_tokenizer()
    outputs = {"output_scores": True, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(torch.tensor([prompt]), max_new_tokens=1, **outputs, **stated)
    theirs = result.scores[0][0].double().softmax(-1).numpy()
    if not stated["do_sample"]:
        theirs = np.arange(VOCABULARY) == result.sequences[0, -1].item()
    chain = ls.parse_settings(stated, "transformers").chain
    assert_close(ls.probs(result.logits[0][0].numpy(), chain, prompt=prompt), theirs)
