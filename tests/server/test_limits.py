"""One request must not take the server from the others."""

import json
import threading
import tracemalloc
import types

import pytest
from served import CHAT, HI

from logitsieve.playground.chains import PageChain
from logitsieve.playground.messages import StageError
from logitsieve.server import limits, scheduler
from logitsieve.server.errors import ApiError
from logitsieve.server.requests import ChatBody, CompletionBody

LETTERS = list("abcdefghijklmnopqrstuvwxyz ")
MANY = 100_000


def chain_of(stage, count):
    return " | ".join([stage] * count)


@pytest.mark.parametrize(
    ("kind", "fields", "param"),
    [
        (ChatBody, {"messages": [1] * MANY}, "messages[0]"),
        (ChatBody, {"messages": [{}] * MANY}, None),
        (ChatBody, {"messages": [HI[0] | {"content": [1] * MANY}]}, "messages[0].content[0]"),
        (ChatBody, {"messages": HI, "stop": [1] * MANY}, "stop[0]"),
        (ChatBody, {"messages": HI, "avoid": [1] * MANY}, "avoid[0]"),
        (CompletionBody, {"prompt": [None] * MANY}, "prompt[0]"),
        (CompletionBody, {"prompt": [1] * MANY + [None]}, f"prompt[{MANY}]"),
        (CompletionBody, {"prompt": [[None] * MANY]}, "prompt[0][0]"),
        (CompletionBody, {"prompt": "", **dict.fromkeys(map(str, range(MANY)), 1)}, None),
    ],
)
def test_a_long_list_of_mistakes_takes_little_memory(kind, fields, param):
    data = json.dumps(fields).encode()
    tracemalloc.start()
    try:
        with pytest.raises(ApiError) as caught:
            kind.read(data)
        assert tracemalloc.get_traced_memory()[1] < 30 * MANY
    finally:
        tracemalloc.stop()
    assert caught.value.param == param


def test_brackets_in_a_string_are_not_counted():
    text = '\\"{[:' * limits.MAX_JSON_NODES
    assert CompletionBody.read(json.dumps({"prompt": text}).encode()).prompt == text


DRY = {"dry_multiplier": 1, "dry_sequence_breakers": LETTERS}
RANDOM_GATES = f"{chain_of('XTC(0.1, 0.5)', 4)} | TailFree(0.9)"
COSTLY = [
    ({"chain": chain_of(f"DRY(1, breakers={LETTERS})", 256)}, "32 stages"),
    ({"chain": chain_of(f"DRY(1, breakers={LETTERS})", 3)}, "64 breakers"),
    ({"samplers": ["dry"] * 256, **DRY}, "64 breakers"),
    (DRY | {"dry_sequence_breakers": [letter * 40 for letter in LETTERS]}, "bytes of breakers"),
    ({"samplers": "k" * 33, "top_k": 5}, "32 stages"),
    ({"chain": RANDOM_GATES, "logprobs": True}, "4 XTC stages"),
    ({"chain": f"Allow({[1] * 30_000})"}, "bytes of chain text"),
    ({"chain": f"Ban({list(map(str, range(2001)))})"}, "2,000 words"),
    ({"logit_bias": [["word " * 20_000, 1]]}, "characters of words"),
    ({"logit_bias": [[[1] * 200_000, 1]]}, "bytes of sampling fields"),
    ({"stop": [chr(0x20000 + n) for n in range(60_000)]}, "1,000 strings"),
    ({"avoid": ["x" * 1000] * 401}, "400,000 characters"),
    ({"messages": HI * 10_001}, "at most 10000"),
    (dict.fromkeys(map(str, range(257)), 1), "unknown fields"),
    ({"response_format": {"type": "json_object", "schema": {"const": "x" * 2**17}}}, "of schema"),
]


def test_costly_requests_are_refused_by_name(serve_api):
    http = serve_api().http
    for fields, words in COSTLY:
        reply = http.post(CHAT, json={"messages": HI, "max_tokens": 1} | fields)
        assert (reply.status_code, words in reply.text) == (400, True), (words, reply.text[:200])


def test_a_demanding_real_request_runs(serve_api):
    fields = DRY | {"xtc_probability": 0.5, "top_k": 40, "top_p": 0.9, "min_p": 0.1}
    fields |= {"stop": [f"User {n}:" for n in range(1000)], "logprobs": True, "top_logprobs": 20}
    fields |= {"avoid": [f"phrase number {n}" for n in range(10_000)]}
    served = serve_api()
    assert served.chat(extra=fields).choices
    assert served.chat(extra={"chain": RANDOM_GATES}).choices


def test_a_schema_that_would_take_minutes_to_compile_is_given_up(serve_api, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SCHEMA_SECONDS", 0.5)
    schema = {"patternProperties": {f"^a{n}b$": {} for n in range(3000)}}
    form = {"type": "json_object", "schema": schema}
    reply = serve_api().http.post(CHAT, json={"messages": HI, "response_format": form})
    assert (reply.status_code, "seconds to compile" in reply.text) == (400, True)


def test_the_playground_limits_breakers_too(tiny):
    with pytest.raises(StageError, match="64 breakers"):
        PageChain(chain_of(f"DRY(1, breakers={LETTERS})", 100), [], tiny).runnable()


def test_slow_steps_get_fewer_turns(monkeypatch):
    costs, done, thread = [], threading.Event(), scheduler.Scheduler()
    monkeypatch.setattr(scheduler, "time", types.SimpleNamespace(perf_counter=lambda: sum(costs)))

    def steps(cost):
        for _ in range(20):
            costs.append(cost)
            yield

    for cost in (10, 1):
        thread.admit(entry := scheduler.QueueEntry(lambda _: done.set()))
        thread.begin(entry, steps(cost))
    thread.start()
    assert done.wait(30)
    thread.stop()
    thread.join()
    assert costs[:22] == [10, *[1] * 10] * 2
