"""A whole SGLang server on the CPU, with a tiny model, that has found our plugin by itself."""

import functools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
import torch
from files import ROOT, page_with
from serving_engines import (
    BAD_KEYS,
    BETWEEN,
    CHAIN,
    ENGINE_CHAINS,
    NEEDS_MASKS,
    SIDES,
    START,
    TEXT_BETWEEN,
    assert_a_trainer_agrees,
    assert_text_markers_work,
    by_hand,
    keys,
)

import logitsieve as ls

OPTIONS = """--device cpu --attention-backend torch_native --dtype float32 --max-total-tokens 2048
    --chunked-prefill-size 16 --enable-mixed-chunk --host 127.0.0.1"""
RETRACTING = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "5"}
SECONDS = 600


@pytest.fixture(scope="module")
def url(model_folder, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log = tmp_path_factory.mktemp("sglang") / "log"
    command = [sys.executable, ROOT / "tests/helpers/sglang_on_cpu.py", "serve", *OPTIONS.split()]
    with log.open("w") as output:
        server = subprocess.Popen(
            [*command, "--model-path", model_folder, "--port", str(port)],
            env=os.environ | RETRACTING,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + SECONDS
        while "ready to roll" not in log.read_text():
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@pytest.fixture(scope="module")
def model(make_model):
    network = make_model()
    return torch.no_grad()(lambda tokens: network(torch.tensor([tokens])).logits[0, -1])


@pytest.fixture
def post(url):
    return lambda route, body: requests.post(url + route, json=body, timeout=SECONDS)


@pytest.fixture
def generate(post):
    def generate(prompt, params, status=200, **fields):
        reply = post("/generate", {"input_ids": prompt, "sampling_params": params, **fields})
        assert reply.status_code == status, reply.text
        return reply.json() if status == 200 else reply.json()["error"]["message"]

    return generate


def asking(chain, seed=None, lane=None, draw=None, count=12, **options):
    custom = keys(chain=chain, seed=seed, lane=lane, draw=draw)
    return {"custom_params": custom, "max_new_tokens": count, "ignore_eos": True, **options}


def test_the_server_overlaps_steps_and_runs_no_clients_code(url, generate):
    info = requests.get(f"{url}/server_info", timeout=SECONDS).json()
    assert not info["disable_overlap_schedule"]
    refusal = generate([1], asking(""), status=400, custom_logit_processor="{}")
    assert "not configured to enable custom logit processor" in refusal


def test_each_request_has_its_own_chain_through_chunks_and_retractions(generate, model):
    cases = [(CHAIN, seed, list(range(1, 2 + 13 * seed)), seed % 2) for seed in range(4)]
    cases += [(BETWEEN, seed, prompt, 0) for seed, prompt in enumerate(SIDES)]
    cases += [("DRY(2) | TopP(0.9)", 2**64 - 1, [4], 0)]
    own = {"temperature": 0.2, "top_k": 2, "top_p": 0.3, "min_p": 0.5}
    params = [asking(chain, seed, lane, count=24, **own) for chain, seed, _, lane in cases]
    plain = {"temperature": 0, "max_new_tokens": 24, "ignore_eos": True}
    with ThreadPoolExecutor(len(cases) + 1) as pool:  # So that they join a running batch.
        *replies, other = pool.map(generate, [*(case[2] for case in cases), [9]], [*params, plain])
    for (chain, seed, prompt, lane), reply in zip(cases, replies, strict=True):
        assert reply["output_ids"] == by_hand(chain, seed, prompt, 24, lane, model)
    assert other["output_ids"] == by_hand("Greedy()", 0, [9], 24, model=model)
    assert any(reply["meta_info"]["num_retractions"] for reply in replies)


def test_sglangs_own_seed_gives_each_completion_its_own_text(generate, model):
    first, second = generate([1], asking("", n=2, sampling_seed=7))
    assert first["output_ids"] == by_hand("", 7, [1], 12, model=model) != second["output_ids"]
    assert generate([1], asking(""))["output_ids"] != generate([1], asking(""))["output_ids"]
    assert "all n completions alike" in generate([1], asking("", 7, n=2), status=400)


def test_text_is_resolved_with_the_servers_tokenizer(generate, tokenizer, model):
    chain = "Allow([1, 2, 3]) | DRY(9, allowed_length=0, breakers=['!'])"
    expected = by_hand(ls.resolve_text(chain, tokenizer), 7, [1], 12, model=model)
    assert generate([1], asking(chain, 7))["output_ids"] == expected
    assert_text_markers_work(
        tokenizer, lambda ids, count: generate(ids, asking(TEXT_BETWEEN, count=count))["output_ids"]
    )


def test_sglangs_bias_and_grammar_act_before_the_chain(generate):
    assert generate([1], asking("TopK(1)", count=2, logit_bias={17: 99}))["output_ids"] == [17, 17]
    reply = generate([1], asking("TopK(2)", regex="[ab]{4}", ignore_eos=False))
    assert re.fullmatch("[ab]{4}", reply["text"])
    assert "no token for step 0" in generate([1], asking("Allow([1])", regex="[ab]"), status=400)


@pytest.mark.parametrize("masks", [False, True])
def test_sglang_draws_and_reports_what_a_trainer_scores(generate, model, masks):
    chains, prompt = ENGINE_CHAINS + [NEEDS_MASKS] * masks, [1, *START]
    own = {"top_k": 4096} if masks else {}
    params = [asking(chain, draw="engine", sampling_seed=7, **own) for chain in chains]
    fields = {"return_logprob": True, "return_sampling_mask": masks}
    replies = generate([prompt] * len(chains), params, **fields)
    for chain, reply in zip(chains, replies, strict=True):
        info, text = reply["meta_info"], reply["output_ids"]
        check = functools.partial(assert_a_trainer_agrees, chain, prompt, text, model=model)
        kept = info["output_token_sampling_mask"] if masks else None
        check([logprob for logprob, *_ in info["output_token_logprobs"]], kept)
        if masks:
            check(info["output_token_sampling_logprobs"], kept)


def test_a_mask_is_never_cut_short(generate):
    asked = {"return_sampling_mask": True}
    reply = generate([1], asking("TopK(5)", draw="engine", top_k=5), **asked)
    assert set(map(len, reply["meta_info"]["output_token_sampling_mask"])) == {5}
    refusal = generate([1], asking("TopK(6)", draw="engine", top_k=5), status=400, **asked)
    assert "kept 6 tokens, but with top_k=5" in refusal


@pytest.mark.parametrize("draw", [None, "engine"])
def test_a_chain_that_fails_later_fails_only_its_own_request(generate, post, model, draw):
    runs_out = "Allow([1, 2]) | NoRepeatNGram(1)"
    with ThreadPoolExecutor() as pool:
        good = pool.submit(generate, [1], asking(CHAIN, 7, count=24))
        assert "no token for step 2" in generate([3], asking(runs_out, draw=draw), status=400)
    assert good.result()["output_ids"] == by_hand(CHAIN, 7, [1], 24, model=model)
    # With overlap, SGLang has begun the step after a request's last.
    ending = asking(runs_out, draw=draw, stop_token_ids=[2], ignore_eos=False)
    assert generate([1], ending)["output_ids"] == [2]
    body = {"input_ids": [3], "sampling_params": asking(runs_out, draw=draw), "stream": True}
    *events, last = map(json.loads, re.findall(r"data: (\{.*)", post("/generate", body).text))
    assert "no token for step 2" in json.dumps(last)
    assert max(len(event.get("output_ids", ())) for event in [*events, last]) <= 2


@pytest.mark.parametrize(
    ("params", "fields", "words"),
    [
        *[({"custom_params": keys(**given)}, {}, words) for given, words in BAD_KEYS],
        (asking("Ban([9999])"), {}, "Ban holds the token id 9999"),
        (asking(f"DRY(1, breakers={list(map(str, range(33)))})"), {}, "32 breakers"),
        (asking("", repetition_penalty=1.05), {}, "send repetition_penalty=1"),
        (asking("", beam_width=2), {}, "beam_width"),
        (asking(""), {"return_logprob": True}, "logitsieve_draw"),
        (asking("", top_k=5), {"return_sampling_mask": True}, "logitsieve_draw"),
        (asking("", draw="engine", temperature=0), {}, "send temperature=1.0, top_k=-1"),
        (asking("", draw="engine", top_p=0.9), {}, "send top_p=1.0"),
        (asking("", draw="engine"), {"return_sampling_mask": True}, "top_k=4096"),
    ],
)
def test_a_bad_request_is_rejected(generate, params, fields, words):
    assert re.search(words, generate([1], params, status=400, **fields), re.I)


def test_the_requests_in_the_docs(post, model, tokenizer):
    found = re.findall(r"localhost:30000(\S+) .*?-d '(\{.*?\})'", page_with("sglang serve"), re.S)
    (route, ours), (training_route, for_training) = ((at, json.loads(body)) for at, body in found)
    prompt = tokenizer.encode(ours["prompt"])
    chain, seed = ours["custom_params"].values()
    reply = post(route, ours).json()
    expected = by_hand(chain, seed, prompt, reply["usage"]["completion_tokens"], model=model)
    assert reply["choices"][0]["text"] == tokenizer.decode(expected, skip_special_tokens=True)
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "model": "tiny"}
    reply = post("/v1/chat/completions", chat | {"custom_params": keys(chain="Allow([1])")}).json()
    assert reply["choices"][0]["message"]["content"] == tokenizer.decode([1, 1, 1])

    reply = post(training_route, for_training).json()
    chain = for_training["sampling_params"]["custom_params"]["logitsieve_chain"]
    found = (reply["meta_info"][f"output_token_sampling_{name}"] for name in ("logprobs", "mask"))
    assert_a_trainer_agrees(chain, prompt, reply["output_ids"], *found, model=model)
