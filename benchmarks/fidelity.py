"""Checks that need a real model: the same tokens as the reference, and Mirostat's target."""

import math

import numpy as np

import logitsieve as ls
from benchmarks import data
from benchmarks.chains import COMMON, SINGLE, extras
from benchmarks.timing import table
from logitsieve import stream

DRAWS_A_ROW = 50


def exactness() -> None:
    rows, draws, different = data.real_rows(49_152), 0, 0
    for case in COMMON + SINGLE:
        chain = ls.parse(case.text)
        given = extras(chain, rows)
        for seed, row in enumerate(rows):
            # This is the reference's draw, with its distribution worked out once for all steps.
            probs = ls.probs(row.astype(np.float64), chain, backend="reference", **given)
            for step in range(DRAWS_A_ROW):
                token = ls.sample(row, chain, seed=seed, step=step, **given)
                different += token != stream.gumbel_max(probs, seed, step, 0)
                draws += 1
    header = ["Draws on real rows, over all chains above", "Tokens that differ from the reference"]
    table("Exactness", header, [[f"{draws:,}", different]])


def mirostat() -> None:
    import torch

    model, tokenizer = data.model_and_tokenizer()
    prompt = tokenizer.encode("The history of the lighthouse begins")

    def mean_surprises(stage: ls.Stage) -> list[str]:
        sampler = ls.Sampler(ls.Ban(tokenizer.all_special_ids) | stage, seed=7, prompt=prompt)
        ids, cache, draws = prompt, None, []
        for _ in range(500):
            with torch.inference_mode():
                output = model(torch.tensor([ids]), cache=cache, use_cache=True)
            draws.append(sampler.draw(output.logits[0, -1].numpy()))
            ids, cache = [draws[-1].token], output.cache
        means = np.mean([(draw.logprob, draw.raw_logprob) for draw in draws], axis=0)
        return [f"{-mean / math.log(2):.2f}" for mean in means]

    stages = [ls.Mirostat(tau, version=version) for version in (1, 2) for tau in (2, 4)]
    header = ["Stage", "Mean surprise after the cut, bits", "Under the model alone"]
    table("Mirostat over 500 tokens", header, ([f"`{s}`", *mean_surprises(s)] for s in stages))
