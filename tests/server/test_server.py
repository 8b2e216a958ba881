"""`logitsieve serve`, over real HTTP, with OpenAI's own client."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest
from served import CHAT, HI, LETTERS
from typer.testing import CliRunner

import logitsieve as ls
from logitsieve.cli import app
from logitsieve.generation.transformers import TransformersModel
from logitsieve.server.access import Access
from logitsieve.server.app import MAX_BODY_BYTES
from logitsieve.server.chains import ResolvedChain
from logitsieve.server.scheduler import MAX_RUNNING, MAX_WAITING


@pytest.fixture
def served(serve_api):
    return serve_api()


def text_of(completion):
    return completion.choices[0].message.content


def test_a_chat_completion_is_what_generate_returns(served, tiny):
    parts = [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
    reply = served.chat([{"role": "user", "content": parts}], n=3, temperature=0.7, top_p=0.9)
    chain = "TopP(0.9) | Temperature(0.7)"
    expected = [ls.generate(tiny, HI, chain, 7, 12, lane=lane) for lane in range(3)]
    found = [(one.index, one.message.content, one.finish_reason) for one in reply.choices]
    assert found == [(n, one.text, one.finish_reason) for n, one in enumerate(expected)]
    assert reply.logitsieve == {"chain": chain, "seed": 7, "unused": {}}
    prompt, written = len(tiny.encode(HI)), sum(len(one.tokens) for one in expected)
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (prompt, prompt + written)
    type(reply).model_validate(reply.to_dict())
    assert [model.id for model in served.client.models.list()] == [reply.model]
    assert served.client.models.retrieve(reply.model).id == reply.model


def test_a_stream_has_the_same_content(served):
    fields = {"n": 2, "logprobs": True, "top_logprobs": 2, "max_tokens": 40, "stop": "e"}
    whole = served.chat(**fields)
    *chunks, last = served.chat(stream=True, stream_options={"include_usage": True}, **fields)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert chunks[0].logitsieve == chunks[-1].logitsieve == whole.logitsieve
    for chunk in chunks:
        type(chunk).model_validate(chunk.to_dict())
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(one.delta.content or "" for one in own) == choice.message.content
        assert [one.finish_reason for one in own] == [None] * (len(own) - 1) + [
            choice.finish_reason
        ]
        entries = [entry for one in own if one.logprobs for entry in one.logprobs.content]
        assert [one.bytes for one in entries] == [one.bytes for one in choice.logprobs.content]
    raw = served.http.post(CHAT, json={"messages": HI, "stream": True, "max_tokens": 2})
    assert raw.text.endswith("\n\ndata: [DONE]\n\n")


def test_logprobs_are_the_models_own(served, tiny):
    choice = served.chat(temperature=0, logprobs=True, top_logprobs=5, max_tokens=40).choices[0]
    entries = choice.logprobs.content
    assert (
        bytes(b for one in entries for b in one.bytes).decode(errors="replace")
        == choice.message.content
    )
    expected = np.sort(ls.logprobs(tiny.new_cache().logits(tiny.encode(HI))[0], ""))[:-6:-1]
    assert [one.logprob for one in entries[0].top_logprobs] == pytest.approx(expected, abs=1e-4)
    assert entries[0].logprob == pytest.approx(expected[0], abs=1e-4)


def test_completions(served, tiny):
    create, extra = served.client.completions.create, {"chain": LETTERS}
    texts = [ls.generate(tiny, p, LETTERS, 1, 16, lane=n).text for p in ("A", "B") for n in (0, 1)]
    for prompts in (["A", "B"], [tiny.encode("A"), tiny.encode("B")]):
        reply = create(model="m", prompt=prompts, n=2, seed=1, echo=True, extra_body=extra)
        assert [one.text for one in reply.choices] == [
            p + t for p, t in zip("AABB", texts, strict=True)
        ]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (2, 64)
    chunks = list(create(model="m", prompt="A", seed=1, stream=True, logprobs=1, extra_body=extra))
    assert "".join(chunk.choices[0].text for chunk in chunks) == texts[0]
    scores = chunks[2].choices[0].logprobs
    assert (scores.tokens, scores.text_offset) == ([texts[0][2]], [3])
    assert scores.top_logprobs[0][texts[0][2]] == scores.token_logprobs[0]


def test_limits_biases_formats_and_phrases(serve_api):
    served = serve_api(avoid=("*z*",))
    reply = served.chat(max_completion_tokens=3, logit_bias={"70": 100})
    assert (text_of(reply), list(reply.logitsieve["unused"])) == ("fff", ["max_tokens"])
    shape = {"name": "x", "schema": {"enum": ["yes", "no", "zero"]}}
    form = {"type": "json_schema", "json_schema": shape}
    for seed in range(3):
        assert (
            text_of(served.chat(response_format=form, seed=seed, extra={"avoid": ["YES"]}))
            == '"no"'
        )
    assert text_of(served.chat(response_format={"type": "json_object"})).startswith("{")
    fresh = served.chat(seed=-1)
    assert text_of(served.chat(seed=fresh.logitsieve["seed"])) == text_of(fresh)


def test_fields_run_in_llama_cpps_order_and_the_rest_are_off(served):
    assert served.chat().logitsieve["chain"] == ""
    extra = {"xtc_probability": 0.5, "dry_multiplier": 0.8, "dry_penalty_last_n": -1, "min_p": 0.1}
    extra |= {"mirostat_tau": 4, "repetition_penalty": 1.1, "top_k": 0, "grammar": "", "x": None}
    metadata = served.chat(temperature=0.5, model="gpt", tools=[], extra=extra).logitsieve
    chain = ls.parse(metadata["chain"])
    assert [
        type(stage).__name__ for stage in chain
    ] == "RepetitionPenalty DRY MinP XTC Temperature".split()
    assert set(metadata["unused"]) == {"mirostat_tau", "model", "grammar"}


def test_a_requests_chain_beats_the_servers_which_beats_the_fields(serve_api):
    served = serve_api(choice=ResolvedChain(*[ls.parse("Allow([70])")] * 2))
    reply = served.chat(temperature=2, max_tokens=2)
    assert text_of(reply) == "ff"
    assert reply.logitsieve["unused"] == {"temperature": "the server has a chain"}
    assert text_of(served.chat(max_tokens=2, extra={"chain": "Allow([71])"})) == "gg"
    guided = served.chat(extra={"chain": "Guidance(0) | Greedy()", "negative_prompt": "So"})
    assert text_of(guided) == text_of(
        served.chat([{"role": "user", "content": "So"}], extra={"chain": "Greedy()"})
    )


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x.png"}}]}]
BAD_FIELDS = [
    ({"tools": [{"type": "function"}]}, "tools", "tool 0 must be"),
    ({"tool_choice": "required"}, "tool_choice", "tool_choice"),
    ({"messages": IMAGE}, "messages[0].content[0]", "image_url"),
    ({"messages": [{"role": "function", "content": "x"}]}, "messages[0]", "role function"),
    ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages", 'a "function"'),
    ({"messages": [{"role": "user", "content": [{}]}]}, "messages[0].content[0].type", "required"),
    ({"messages": [{"role": "user"}]}, "messages[0].content", "no content"),
    ({"messages": []}, "messages", "at least 1"),
    ({"messages": [{"role": "user", "content": "z" * 99}]}, "messages", "too long"),
    ({"modalities": ["text", "audio"]}, "modalities", "modalities"),
    ({"grammar": "root ::= 'a'"}, "grammar", "grammar"),
    ({"n": 0}, "n", "greater"),
    ({"max_tokens": "5"}, "max_tokens", "integer"),
    ({"temperature": "hot"}, "temperature", "finite number"),
    ({"temperature": -1}, "temperature", ">= 0"),
    ({"top_p": 1.5}, "top_p", "[0, 1]"),
    ({"logit_bias": {"300": 1}}, "logit_bias", "ids below"),
    ({"logit_bias": {"3": 101}}, "logit_bias", "[-100, 100]"),
    ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
    ({"stop": ["a" * 1001]}, "stop", "characters"),
    ({"stop_token_ids": [300]}, "stop_token_ids", "ids below"),
    ({"max_tokens": 0}, "max_tokens", "1 or more"),
    ({"skew": 0.5}, "skew", "no stage"),
    ({"num_beams": 2}, "num_beams", "no stage"),
    ({"encoder_repetition_penalty": 1.2}, "encoder_repetition_penalty", "no stage"),
    ({"repeat_penalty": 1.1, "rep_pen": 1.2}, "rep_pen", "send only one"),
    ({"repetition_penalty": -1}, "repetition_penalty", "> 0"),
    ({"top_a": "x"}, "top_a", "finite number"),
    ({"dry_sequence_breakers": "["}, "dry_sequence_breakers", "JSON"),
    ({"thinking_budget": 5}, "thinking_budget", "markers"),
    ({"thinking_budget": 5, "reasoning_budget_tokens": 6}, "thinking_budget", "differ"),
    ({"thinking_chain": "Nope()"}, "thinking_chain", "Nope"),
    ({"reasoning_effort": "low"}, "reasoning_effort", "no effort"),
    ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs", "cannot be set"),
    ({"avoid": ["*"]}, "avoid", "any text"),
    ({"chain": "/etc/chain.txt"}, "chain", "chain"),
    ({"chain": "Ban([300])"}, "chain", "Ban"),
    ({"chain": "Guidance(2)"}, "chain", "negative prompt"),
    ({"chain": "Allow([1]) | Ban([1])"}, None, "no token is left"),
    ({"response_format": {"type": "json_schema"}}, "response_format.json_schema", "json_schema"),
    (
        {"response_format": {"type": "json_object", "schema": {"type": 1}}},
        "response_format",
        "schema",
    ),
]


@pytest.mark.parametrize("stream", [False, True])
def test_bad_fields_get_a_400_that_names_them(served, stream):
    for fields, param, words in BAD_FIELDS:
        with pytest.raises(openai.BadRequestError) as caught:
            served.chat(stream=stream, extra=fields)
        assert (caught.value.param, caught.value.type) == (param, "invalid_request_error"), fields
        assert words in caught.value.body["message"]
    served.wait_for_entries(0)


def test_bad_bodies_and_routes(served):
    chunked = iter([b" " * MAX_BODY_BYTES, b"{}"])
    for route, body, status in [
        (CHAT, b"{", 400),
        (CHAT, b"[]", 400),
        (CHAT, b"\xff", 400),
        (CHAT, b"[" * 100_000, 400),
        (CHAT, b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400),
        (CHAT, b" " * (MAX_BODY_BYTES + 1), 413),
        (CHAT, chunked, 413),
        ("/v1/completions", b'{"prompt": "a", "temperature": NaN}', 400),
        ("/v1/completions", b'{"prompt": [300]}', 400),
        ("/v1/completions", b'{"prompt": "a", "tools": [{}]}', 400),
        ("/v1/completions", b'{"prompt": "a", "suffix": "b"}', 400),
        ("/v1/embeddings", b"{}", 404),
        ("/health", b"{}", 405),
    ]:
        reply = served.http.post(route, content=body)
        assert reply.status_code == status, reply.text
        assert set(reply.json()["error"]) == {"message", "type", "param", "code"}


def test_an_error_in_the_middle_of_a_stream_reaches_the_client(served):
    with pytest.raises(openai.APIError, match="no token is left"):
        list(served.chat(stream=True, extra={"chain": "Allow([70]) | NoRepeatNGram(2)"}))


def test_conversations_keep_their_own_caches(serve_api, tiny, model_runs):
    served, chats = serve_api(), [[{"role": "user", "content": f"Hello {name}"}] for name in "AB"]
    for chat in chats:
        reply = served.chat(chat, extra={"chain": LETTERS})
        chat += [
            {"role": "assistant", "content": text_of(reply)},
            {"role": "user", "content": "So"},
        ]
    for chat in chats:
        model_runs.clear()
        reply = served.chat(chat, extra={"chain": LETTERS})
        cached = reply.usage.prompt_tokens_details.cached_tokens
        assert cached == len(tiny.encode(f"User: {chat[0]['content']}\n"))
        assert len(model_runs[0]) == reply.usage.prompt_tokens - cached
        assert text_of(reply) == ls.generate(tiny, chat, LETTERS, 7, 12).text


def test_the_caches_memory_is_limited(serve_api):
    served = serve_api(cache_bytes=20_000)
    for number in range(8):
        served.chat([{"role": "user", "content": str(number)}], extra={"chain": LETTERS})
        served.wait_for_entries(0)
        assert 0 < served.server._pool.nbytes <= 20_000


def test_concurrent_requests_get_the_text_that_they_would_alone(served, tiny):
    def ask(number):
        messages = [{"role": "user", "content": f"Hi {number % 3}"}]
        reply = served.chat(messages, seed=number, max_tokens=30, extra={"avoid": "*e*"})
        return text_of(reply), ls.generate(tiny, messages, "", number, 30, avoid="*e*").text

    with ThreadPoolExecutor(10) as pool:
        ours, alone = zip(*pool.map(ask, range(20)), strict=True)
    assert ours == alone


def test_a_full_queue_gives_429_until_a_client_leaves(served, monkeypatch):
    may_run, passes, run = threading.Event(), [], TransformersModel.run
    monkeypatch.setattr(
        TransformersModel, "run", lambda *a: (may_run.wait(), passes.append(1), run(*a))[-1]
    )
    try:
        held = [served.hold(stream=n % 2 == 0) for n in range(MAX_RUNNING + MAX_WAITING)]
        served.wait_for_entries(len(held))
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            served.chat()
        assert served.http.get("/health").json() == {"status": "ok"}
        for connection in held:
            connection.close()
        served.wait_for_entries(0)
    finally:
        may_run.set()
    served.chat(max_tokens=1)
    assert len(passes) <= 1 + MAX_RUNNING


def test_a_short_request_does_not_wait_for_a_long_one(served, monkeypatch):
    run = TransformersModel.run
    monkeypatch.setattr(TransformersModel, "run", lambda *a: (time.sleep(0.1), run(*a))[-1])
    with served.hold(stream=True) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        served.chat(max_tokens=1)
        served.wait_for_entries(1)
    served.wait_for_entries(0)


def test_other_sites_and_names_are_refused(serve_api):
    http = serve_api(Access(origins=("http://app.example",))).http
    for headers in (
        {"host": "evil.example"},
        {"origin": "http://evil.example"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
    ):
        reply = http.post(CHAT, json={"messages": HI}, headers=headers)
        assert (reply.status_code, "access-control-allow-origin" in reply.headers) == (403, False)
    allowed = {"origin": "http://app.example", "sec-fetch-site": "cross-site"}
    reply = http.get("/v1/models", headers=allowed)
    assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (
        200,
        allowed["origin"],
    )


def test_a_key(serve_api):
    http = serve_api(Access("0.0.0.0", "secret", ("*",))).http  # The test's socket is on loopback.
    for given in (b"", b"Bearer wrong", b"Basic secret", "Bearer é".encode()):
        reply = http.get("/v1/models", headers={"authorization": given})
        assert (reply.status_code, reply.json()["error"]["code"]) == (401, "invalid_api_key")
    assert http.get(
        "/v1/models", headers={"authorization": "Bearer secret", "host": "pc"}
    ).is_success
    asking = {"origin": "http://a.example", "access-control-request-method": "POST"}
    assert http.options(
        CHAT, headers=asking | {"access-control-request-headers": "authorization"}
    ).is_success
    assert http.get("/health").is_success


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--host", "0.0.0.0"], "--host 0.0.0.0 needs a key"),
        (["--allow-origin", "*"], "needs a key"),
        (["--api-key", ""], "the key must be"),
        (["--allow-origin", "localhost:3000"], "must be like"),
        (["--chain", "Ban([300])"], "Ban"),
        (["--plugin", "x.py"], "--plugin goes with --chain"),
    ],
)
def test_the_command_refuses_before_it_serves(model_folder, flags, words):
    result = CliRunner().invoke(app, ["serve", "--model", model_folder, "--port", "0", *flags])
    assert (result.exit_code, result.stdout, words in result.stderr) == (1, "", True)


@pytest.mark.slow
def test_the_command(model_folder):
    options = ["--model", model_folder, "--port", "0", "--settings", "llama-cli --top-k 3 --seed 5"]
    with subprocess.Popen(
        [sys.executable, "-m", "logitsieve", "serve", *options],
        env=os.environ | {"LOGITSIEVE_API_KEY": "secret"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            address, http = process.stdout.readline().strip(), httpx.Client(trust_env=False)
            client = openai.OpenAI(base_url=address, api_key="secret", http_client=http)
            metadata = client.chat.completions.create(model="m", messages=HI).logitsieve
            assert (metadata["chain"][:7], metadata["seed"]) == ("TopK(3)", 5)
            assert http.get(f"{address}/models").status_code == 401
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        assert "Traceback" not in process.stderr.read()
