"""Mirostat against recordings of llama.cpp's own."""

import numpy as np
import pytest
from files import read_cases

import logitsieve as ls


@pytest.mark.sampled(99, backend="gpu")
@pytest.mark.parametrize("case", read_cases("mirostat-vectors"))
def test_mirostat_follows_llama_cpp(case, backend):
    settings = case["settings"]
    stage = ls.Mirostat(settings["mirostat_tau"], settings["mirostat_eta"], settings["mirostat"])
    sampler = ls.Sampler(ls.Temperature(settings["temperature"]) | stage, backend=backend)
    for step in case["steps"]:
        logits = np.array(step["logits"], np.float32)
        probs = sampler.probs(logits)
        found = {str(token): probs[token] for token in np.flatnonzero(probs)}
        assert found == pytest.approx(step["probs"], abs=1e-4)
        sampler.accept(step["token"], logits)
        assert sampler.state == pytest.approx((step["mu"],), abs=1e-4)
