"""Runs examples/, with a tiny model in place of the real one."""

import runpy

import pytest
import torch
from files import ROOT

import logitsieve as ls

pytestmark = pytest.mark.usefixtures("any_model_is_tiny")


def run(name):
    path = ROOT / "examples" / f"{name}.py"
    return runpy.run_path(str(path), run_name="__main__")


def test_decoding_loop():
    names = run("decoding_loop")
    prompt, sampler = names["prompt"], names["sampler"]
    uncached = ls.Sampler(sampler.chain, seed=7, prompt=prompt)
    for _ in sampler.generated:
        uncached(names["model"](torch.tensor([prompt + uncached.generated])).logits[0, -1])
    assert uncached.generated == sampler.generated != []


def test_continuous_batch():
    names = run("continuous_batch")
    for request in names["requests"]:
        tokens, request.generated = request.generated, []
        alone = ls.Sampler(request.chain, seed=request.seed, prompt=request.prompt)
        while alone.step < request.length:
            request.generated.append(alone(names["model"](request), mask=request.mask))
        assert request.generated == tokens


def test_rollouts():
    names = run("rollouts")
    tokens, prompt = torch.tensor(names["sampler"].generated), names["prompt"]
    logits = names["model"](torch.cat([torch.tensor([prompt] * 4), tokens], 1)).logits
    scored = logits[:, len(prompt) - 1 : -1].log_softmax(-1).gather(2, tokens[..., None])[..., 0]
    torch.testing.assert_close(names["raw_logprobs"], scored, atol=1e-4, rtol=0)
    assert len(tokens.unique(dim=0)) == 4


def test_custom_stage(capsys):
    stage = run("custom_stage")["BiggestGap"]()
    assert "BiggestGap" in capsys.readouterr().out
    assert (ls.probs([5.0, 4.5, 4.2, 1.0, 0.5], stage) > 0).tolist() == [True] * 3 + [False] * 2


def test_policy_gradient():
    names = run("policy_gradient")
    found = names["found"]
    assert (found["kept"] - 1).abs().max() < 0.1
    assert (found["kept"] - 1).abs().mean() < (found["no cut"] - 1).abs().mean() / 5
    assert names["after"] > names["before"]


def test_speculation(make_model, monkeypatch):
    models = [make_model(), make_model()]
    models[1].lm_head.weight.data *= 0.5  # A drafter that is often right.
    monkeypatch.setattr(
        "transformers.AutoModelForCausalLM.from_pretrained", lambda _: models.pop(0)
    )
    names = run("speculation")
    assert names["sampler"].generated == names["alone"].generated
    assert 0 < names["accepted"] < names["checked"]


def test_watermark():
    plain, marked = run("watermark")["scores"]
    assert abs(plain) < 3 < 10 < marked


def test_entropy_temperature():
    sure, unsure = run("entropy_temperature")["means"]
    assert sure < 2 < unsure


def test_trained_cut():
    first, *_, last = run("trained_cut")["chances"]
    assert first < 0.3 < 0.9 < last
