"""What the probe finds on simulated servers, each awkward in one way."""

import contextlib
import json
import pickle

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import logitsieve as ls
from benchmarks.probing import probe
from benchmarks.simulated_server import SimulatedServer

LLAMA = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
COLD = {"temperature": 0}


def verdict(request, budget=300, **server):
    return probe(SimulatedServer(**server), request=request, budget=budget)


def edited(server, edit):
    """A server whose completions pass through `edit`, which changes them in place."""

    def respond(request):
        data = server(request).json()
        if "choices" in data:
            edit(data)
        return httpx.Response(200, content=json.dumps(data))

    return respond


def test_it_answers_all_three_questions():
    ignored = frozenset({"top_k", "presence_penalty", "repetition_penalty"})
    defaults = {"temperature": 0.8, "min_p": 0.1}
    server = SimulatedServer(defaults, ignored, refused=frozenset({"rep_pen", "typical_p"}))
    found = probe(server, request={"top_k": 1}, budget=2200)  # Enough to tell min-p from top-p.
    assert found.verdict == "random"
    assert found.counterexample.probability < found.counterexample.top_probability
    assert {name for name in found.fields if found.fields[name] == "ignored"} == ignored
    assert {name for name in found.fields if found.fields[name] == "refused"} == server.refused
    assert "unknown" not in found.fields.values()
    assert found.defaults.keys() == defaults.keys()
    assert all(low <= defaults[name] <= high for name, (low, high) in found.defaults.items())
    assert found.penalty == "none"
    assert ls.audit(server.chain(found.argmax_fields)).verdict == "argmax"
    assert found.tokens == server.generated
    assert json.loads(json.dumps(found.to_dict())) == found.to_dict()
    assert pickle.loads(pickle.dumps(ls.ProbeError("no", found))).findings == found


def test_a_hidden_penalty_is_found_and_turned_off_through_ollamas_api():
    server = SimulatedServer({"temperature": 0.8, "repeat_penalty": 1.1})
    found = probe(server, "http://simulated/api", request=COLD)
    assert (found.verdict, found.penalty) == ("deterministic", "acts")
    assert found.request == {"options": COLD}
    assert found.fields["repeat_penalty"] == "works"
    assert found.defaults["temperature"][0] <= 0.8 <= found.defaults["temperature"][1]
    assert found.argmax_fields["options"]["repeat_penalty"] == 1


def test_a_whole_ollama_request_is_judged_as_it_is():
    request = {"model": "mine", "prompt": "Hi", "temperature": 0, "options": {"num_ctx": 99}}
    server = SimulatedServer()
    assert probe(server, "http://simulated/api", request=request, budget=150).verdict == "random"
    assert {(body["model"], body["options"]["num_ctx"]) for body in server.bodies} == {("mine", 99)}


@pytest.mark.parametrize(
    ("request_fields", "server", "expected"),
    [
        (COLD, {}, "argmax"),
        (COLD, {"noise": 0.1, "bfloat16": True, "decimals": 1}, "argmax"),
        (COLD, {"alternatives": 1}, "argmax"),
        (COLD, {"refused": frozenset({"seed"})}, "argmax"),
        (COLD, {"defaults": {"dry_multiplier": 0.8}}, "deterministic"),
        (COLD, {"defaults": {"xtc_probability": 1.0}}, "deterministic"),
        (COLD, {"defaults": {"xtc_probability": 0.5}}, "random"),
        ({"temperature": 0.2, "seed": 1}, {}, "random"),
        ({"extra_body": {"top_k": 1}, "n": 9, "stream": True, "max_tokens": 999}, {}, "argmax"),
        ({}, {"cache": ()}, "random"),
        ({}, {"cache": ("seed",), "logprobs": None}, "random"),
        ({"top_k": 1}, {"refused": frozenset({"top_k"})}, "unknown"),
    ],
)
def test_the_verdict(request_fields, server, expected):
    assert verdict(request_fields, **server).verdict == expected


@pytest.mark.parametrize(
    "server",
    [
        {"logprobs": None},
        {"alternatives": 0},
        {"refused": frozenset({"logprobs"})},
        *({"logprobs": stage} for stage in ("penalties", "temperature", "chain")),
    ],
)
def test_argmax_needs_the_models_own_logprobs(server):
    found = verdict(COLD, **server)
    assert found.verdict == "deterministic"
    assert "Argmax was not tested" in found.evidence["verdict"]
    assert (found.defaults, found.argmax_fields) == ({}, None)


def test_noise_without_logprobs_is_not_called_random():
    assert verdict(COLD, 600, logprobs=None, noise=0.1).verdict in ("deterministic", "unknown")


@pytest.mark.parametrize("thinking", ["switchable", "always", "inline", "fixed", "hidden"])
def test_a_model_that_thinks_first_is_judged_on_its_answer_too(thinking):
    assert verdict(COLD, 600, thinking=thinking).verdict == "argmax"
    assert verdict(COLD, 600, thinking=thinking, answer_chain="TopK(20)").verdict == "random"


def test_a_cache_that_ignores_fields_does_not_make_them_look_ignored():
    keyless = ("seed", "temperature", "top_k", "top_p", "min_p", "typical_p")
    found = probe(SimulatedServer(cache=keyless), budget=500)
    assert (found.fields["temperature"], found.fields["top_k"]) == ("works", "works")
    assert "ignored" not in found.fields.values()


def test_a_cache_of_prompts_stops_the_probe():
    with pytest.raises(ls.ProbeError, match="a cache answers"):
        probe(SimulatedServer(cache=("max_tokens", "seed", "logprobs", "top_logprobs")))


@pytest.mark.parametrize("logprobs", ["raw", None])
def test_a_server_with_a_seed_of_its_own_still_shows_its_fields(logprobs):
    server = SimulatedServer({"seed": 3}, frozenset({"seed", "top_k"}), logprobs=logprobs)
    found = probe(server, budget=750).fields
    assert [found[name] for name in ("temperature", "top_p")] == ["works", "works"]
    assert [found[name] for name in ("seed", "top_k")] == ["ignored", "ignored"]


@pytest.mark.parametrize("logprobs", ["raw", None])
def test_a_server_that_is_always_greedy_does_not_seem_to_honour_cuts(logprobs):
    found = probe(SimulatedServer(hidden="Greedy()", logprobs=logprobs), budget=700)
    assert found.fields["temperature"] == "ignored"
    assert {found.fields[name] for name in ("top_k", "top_p", "min_p", "seed")} == {"unknown"}


def test_a_hidden_top_k_of_1_does_not_make_the_temperature_look_ignored():
    assert probe(SimulatedServer({"top_k": 1}), budget=500).fields["temperature"] == "works"


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "server",
    [
        {"defaults": {"xtc_probability": 0.5}},
        {"hidden": "XTC(0.1, 0.5)"},
        {"hidden": "Epsilon(0.02)"},
        {"hidden": "Mirostat(3)"},
    ],
)
def test_another_sampler_is_not_reported_as_a_temperature_or_a_cut(server):
    found = probe(SimulatedServer(**server))
    low, high = found.defaults.pop("temperature", (1, 1))
    assert low <= 1 <= high
    assert found.defaults == {}


@pytest.mark.parametrize("budget", [1, 5, 40, 120, 333])
def test_it_stays_within_the_budget(budget):
    server = SimulatedServer(LLAMA)
    found = probe(server, budget=budget)
    assert server.generated == found.tokens <= budget
    assert found.fields["rep_pen"] == "unknown"
    assert f"budget of {budget} tokens ran out" in str(found)


def test_it_stops_if_the_server_does_not_keep_to_a_length():
    server = SimulatedServer()
    with pytest.raises(ls.ProbeError, match="generated 400 tokens when max_tokens was 3"):
        probe(edited(server, lambda data: data["usage"].update(completion_tokens=400)))
    assert len(server.bodies) == 1


def test_it_takes_the_newer_name_for_the_length_when_told_to():
    server = SimulatedServer()

    def respond(request):
        if b'"max_tokens"' in request.content:
            return httpx.Response(400, text="Use 'max_completion_tokens' instead.")
        return server(request)

    assert probe(respond, budget=100).verdict == "random"


def test_several_models_need_a_choice():
    models = {"data": [{"id": "big"}, {"id": "small"}]}
    with pytest.raises(ls.ProbeError, match="--model: big, small"):
        probe(lambda _: httpx.Response(200, json=models))


def test_empty_replies_prove_nothing():
    def empty(data):
        data["choices"] = [{"message": {"content": ""}, "finish_reason": "stop"}]

    found = probe(edited(SimulatedServer(), empty))
    assert {found.verdict, found.penalty, *found.fields.values()} == {"unknown"}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"budget": 0}, "budget"),
        ({"timeout": 0}, "timeout"),
        ({"request": [1]}, "JSON object"),
        ({"request": {"top_p": float("nan")}}, "cannot be sent"),
        ({"request": {"model": 3}}, "model"),
    ],
)
def test_bad_arguments_are_refused_before_any_request(options, words):
    server = SimulatedServer()
    with pytest.raises(ValueError, match=words):
        probe(server, **options)
    assert server.bodies == []


ODD = st.sampled_from([None, "", "x", -1, 0, 1e308, -9999, float("nan"), [], {}, [None], 10**400])
PATHS = [
    ("usage",),
    ("usage", "completion_tokens"),
    ("choices", 0, "message", "content"),
    ("choices", 0, "logprobs"),
    ("choices", 0, "logprobs", "content"),
    *(
        ("choices", 0, "logprobs", "content", 0, key)
        for key in ("token", "logprob", "top_logprobs")
    ),
    ("choices", 0, "logprobs", "content", 0, "top_logprobs", 0, "logprob"),
]


@pytest.mark.parametrize("examples", [2, pytest.param(120, marks=pytest.mark.slow)])
def test_an_odd_value_in_a_reply_never_gives_a_traceback(examples):
    @settings(max_examples=examples)
    @given(st.sampled_from(PATHS), ODD, st.sampled_from([0, 9, 40, 80]))
    def check(path, value, start):
        server = SimulatedServer(LLAMA)

        def spoil(data):
            if len(server.bodies) > start:
                with contextlib.suppress(LookupError, TypeError):
                    for key in path[:-1]:
                        data = data[key]
                    data[path[-1]] = value

        try:
            found = probe(edited(server, spoil), budget=900)
        except ls.ProbeError as error:
            found = error.findings
        assert "Verdict:" in str(found)
        assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["tokens"] > 0
        assert server.generated <= 900

    check()
