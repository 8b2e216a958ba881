"""What chat apps and evaluation harnesses send."""

import json

import numpy as np
import pytest
import tiny_models
from files import ROOT
from served import CHAT, HI, LETTERS

import logitsieve as ls
from logitsieve.server.chains import ResolvedChain

APPS = json.loads((ROOT / "tests/cases/app-requests.json").read_text())
TAVERN = APPS["SillyTavern, text completion"]["body"]
COMPLETE = "/v1/completions"


def post(served, route, body):
    reply = served.http.post(route, json=body)
    assert reply.status_code == 200, reply.text
    return json.loads(reply.text.removeprefix("data: ").partition("\n")[0])


def chain_of(served, body):
    return post(served, COMPLETE, {"prompt": "A"} | body | {"max_tokens": 1})["logitsieve"]["chain"]


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("app", "chain"),
    [
        ("SillyTavern, text completion", "RepetitionPenalty(1.1) | TopP(0.95) | MinP(0.01)"),
        ("SillyTavern, chat completion", ""),
        (
            "mikupad",
            "RepetitionPenalty(1.1, window=256, exempt=[{}]) "
            "| TopK(40) | TopP(0.95) | Temperature(0.7)",
        ),
        ("Open WebUI", ""),
    ],
)
@pytest.mark.parametrize("family", ["smollm2", "qwen3_5_think", "gptoss", "gemma4_v5"])
def test_the_default_requests_of_apps(serve_api, actor, app, chain, family):
    model = actor(family, "Hello there")
    reply = post(serve_api(model=model), APPS[app]["route"], APPS[app]["body"])
    assert ls.parse(reply["logitsieve"]["chain"]) == ls.parse(
        chain.format(*model.texts.encode("\n"))
    )


@pytest.mark.parametrize(
    ("fields", "chain"),
    [
        ({"top_a": 0.2, "tfs": 0.9, "top_k": 9}, "TopK(9) | TopA(0.2) | TailFree(0.9)"),
        ({"smoothing_factor": 0.3, "temperature": 2}, "Temperature(2) | Smoothing(0.3)"),
        ({"mirostat_mode": 2, "top_k": 9}, "TopK(9) | Mirostat(5, 0.1, version=2)"),
        ({"mirostat": 2, "top_k": 9}, "Mirostat(5, 0.1, version=2)"),
        ({"repetition_penalty": 1.2}, "RepetitionPenalty(1.2, window=64)"),
        ({"repeat_penalty": 1.2, "repeat_last_n": 0}, ""),
        ({"rep_pen": 1.2, "repetition_penalty_range": 0}, "RepetitionPenalty(1.2)"),
        ({"epsilon_cutoff": 3e-4, "eta_cutoff": 3}, "Epsilon(3e-4) | Eta(3e-4)"),
        ({"custom_token_bans": "5,6", "nsigma": 2}, "Ban([5, 6]) | TopNSigma(2)"),
        ({"do_sample": False, "temperature": 2}, "Temperature(0)"),
        ({"min_tokens": 3, "stop_token_ids": [9]}, "Ban([0, 9], until=3)"),
        ({"temperature": 2, "top_k": 9, "temperature_last": False}, "Temperature(2) | TopK(9)"),
        (
            {"temperature": 2, "top_k": 9, "top_p": 0.5, "sampler_order": [5, 0]},
            "Temperature(2) | TopK(9)",
        ),
        (
            {"dynamic_temperature": True, "dynatemp_low": 0.5, "dynatemp_high": 2},
            "DynamicTemperature(0.5, 2)",
        ),
        (
            TAVERN
            | {
                "mirostat_mode": 2,
                "top_p": 1,
                "sampler_priority": ["min_p", "repetition_penalty", "mirostat"],
            },
            "MinP(0.01) | RepetitionPenalty(1.1) | Mirostat(5, 0.1, version=2)",
        ),
        (TAVERN | {"api_type": "llamacpp", "top_p": 1}, "MinP(0.01)"),
    ],
)
def test_every_sampler_runs_under_other_engines_names(serve_api, fields, chain):
    assert ls.parse(chain_of(serve_api(), fields)) == ls.parse(chain)


def test_sillytaverns_dry_and_banned_strings(serve_api):
    served = serve_api()
    fields = TAVERN | {"dry_multiplier": 0.8, "dry_sequence_breakers": '["a", "b"]'}
    assert ls.DRY(0.8, breakers=["a", "b"]) in ls.parse(chain_of(served, fields))
    body = {"prompt": "A", "allowed_token_ids": [65, 66], "banned_strings": ["*a*", ""]}
    assert post(served, COMPLETE, body)["choices"][0]["text"] == "b" * 16
    unclear = {name: value for name, value in TAVERN.items() if name != "api_type"}
    assert "send only one" in served.http.post(COMPLETE, json=unclear).text


def test_fields_that_shape_the_reply(serve_api, actor):
    model = actor("smollm2", "ab<|im_start|>c")
    served, fields = serve_api(model=model), {"max_tokens": -1, "stop": ""}

    def text(**extra):
        return served.chat(**fields, extra=extra).choices[0].message.content

    assert text() == "abc"
    assert text(skip_special_tokens=False) == "ab<|im_start|>c"
    assert text(stop_token_ids=model.texts.encode("b")) == "a"
    refused = [*HI, {"role": "assistant", "content": None, "refusal": "No."}, *HI]
    said = [*HI, {"role": "assistant", "content": "No."}, *HI]
    assert served.chat(refused).usage.prompt_tokens == len(model.encode(said))


def test_a_requests_fields_override_the_authors_one_by_one(serve_api, tmp_path):
    stated = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}
    model = ls.load_model(tiny_models.scripted(tmp_path, generation=stated))
    served = serve_api(model=model)
    metadata = served.chat().logitsieve
    assert (
        metadata["chain"]
        == "TopK(20) | TopP(0.95) | Temperature(0.6)"
        == str(ls.generate(model, HI).chain)
    )
    assert metadata["defaults"] == "generation_config.json"
    assert (
        chain_of(served, {"top_k": 0, "min_p": 0.1, "temperature": 1}) == "TopP(0.95) | MinP(0.1)"
    )
    assert chain_of(served, {"chain": "Greedy()"}) == "Greedy()"


def test_the_terminal_is_told_once_of_overridden_fields(serve_api):
    said = []
    served = serve_api(choice=ResolvedChain(*[ls.parse(LETTERS)] * 2), say=said.append)
    served.chat()
    assert said == []
    for _ in range(2):
        post(served, CHAT, {"messages": HI, "top_p": 0.5, "max_tokens": 1})
    assert len(said) == 1
    assert "top_p" in said[0]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("max_tokens", "chain"), [(0, ""), (1, LETTERS), (1, "Allow([0])")])
def test_echo_scores_the_prompt(serve_api, tiny, stream, max_tokens, chain):
    ids = tiny.encode(text := "The lamp é " + "xyz" * 24)
    body = {"prompt": text, "echo": True, "logprobs": 2, "max_tokens": max_tokens, "chain": chain}
    (choice,) = post(serve_api(), COMPLETE, body | {"stream": stream})["choices"]
    scores, rows = choice["logprobs"], ls.logprobs(tiny.new_cache().logits(ids, len(ids)), "")
    assert choice["text"].startswith(text)
    # A harness drops the last entry, so there must be one even for an end token.
    assert {len(values) for values in scores.values()} == {len(ids) + max_tokens}
    assert (scores["token_logprobs"][0], scores["top_logprobs"][0]) == (None, None)
    expected = rows[np.arange(len(ids) - 1), ids[1:]]
    assert scores["token_logprobs"][1 : len(ids)] == pytest.approx(expected, abs=1e-4)
    best = [max(top.values()) for top in scores["top_logprobs"][1 : len(ids)]]
    assert best == pytest.approx(rows[:-1].max(axis=1), abs=1e-4)
    for token, offset in zip(scores["tokens"][: len(ids)], scores["text_offset"], strict=False):
        assert text.startswith(token, offset) or token.startswith("\\x")
