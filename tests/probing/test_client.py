"""The probe is a polite client, and a bad reply ends it with a clear message."""

import email.utils
import itertools
import json
import socket
import time

import httpx
import pytest
from local_http import failing_after, listening

import logitsieve as ls
from benchmarks.probing import probe
from benchmarks.simulated_server import SimulatedServer
from logitsieve.probing import client

KEY = "sk-very/secret"


@pytest.fixture
def waits(monkeypatch):
    waits = []
    monkeypatch.setattr(client.time, "sleep", waits.append)
    return waits


def failure(respond, **options):
    with listening(respond) as address, pytest.raises(ls.ProbeError) as caught:
        ls.probe(address, **options)
    assert caught.value.findings.error == str(caught.value)
    return caught.value


def dripping():
    for _ in range(200):
        yield b" "
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("response", "words"),
    [
        (lambda: httpx.Response(200, text="<html>\x1b[2J"), r"not JSON: <html>\x1b[2J"),
        (lambda: httpx.Response(200, text="[" * 100_000), "not JSON"),
        (lambda: httpx.Response(200, json={"choices": []}), "not a chat completion"),
        (lambda: httpx.Response(200, json=[1]), "not a chat completion"),
        (lambda: httpx.Response(200, content=itertools.repeat(b" " * 2**20, 64)), "too large"),
        (lambda: httpx.Response(200, headers={"Content-Encoding": "gzip"}), "compressed"),
        (lambda: httpx.Response(200, headers={"Content-Length": "9"}), "connection failed"),
        (lambda: httpx.Response(401, json={"error": "who?"}), "who? (to send a key"),
        (lambda: httpx.Response(502, text="x" * 9999), "status 502: xxx"),
    ],
)
def test_a_bad_reply_is_named(response, words):
    message = str(failure(lambda _: response(), model="m"))
    assert words in message
    assert len(message) < 300


def test_the_timeout_holds_for_a_reply_that_trickles():
    error = failure(lambda _: httpx.Response(200, content=dripping()), model="m", timeout=0.1)
    assert "timed out after 0.1 s" in str(error)
    assert error.findings.tokens > 0  # The server may have generated them.


def test_a_refused_connection_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ls.ProbeError, match=r"could not connect to http://127\.0\.0\.1"):
            ls.probe(f"http://127.0.0.1:{unused.getsockname()[1]}")


def test_the_findings_so_far_survive_a_failure():
    respond = failing_after(40, SimulatedServer(), lambda _: httpx.Response(200, text="oops"))
    found = failure(respond).findings
    assert (found.verdict, found.fields["temperature"]) == ("random", "works")
    assert found.fields["rep_pen"] == "unknown"
    assert "Stopped early: the reply is not JSON: oops" in str(found)


def test_neither_a_redirect_nor_a_proxy_is_used(monkeypatch):
    reached = []
    with listening(lambda request: reached.append(request) or httpx.Response(200)) as other:
        for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, other)
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        error = failure(lambda _: httpx.Response(307, headers={"Location": other}))
    assert f"redirects to {other}" in str(error)
    assert reached == []


def test_a_key_comes_only_from_the_named_variable_and_is_never_shown(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    sent = []

    def echo(request):
        sent.append(request.headers.get("Authorization"))
        return httpx.Response(401, text="x" * 185 + json.dumps(sent[-1]).replace("/", "\\/"))

    failure(echo)
    error = failure(echo, api_key_env="OPENAI_API_KEY")
    assert sent == [None, f"Bearer {KEY}"]
    assert "sk-" not in f"{error} {error.findings} {error.findings.to_dict()}"


def test_a_key_is_not_shown_when_it_is_given_in_the_wrong_place(monkeypatch):
    monkeypatch.setenv("BROKEN_KEY", f"{KEY}\nmore")
    attempts = [
        ("http://simulated", KEY),
        ("http://simulated", "BROKEN_KEY"),
        (f"http://me:{KEY.replace('/', '')}@simulated", None),
    ]
    for url, variable in attempts:
        with pytest.raises(ValueError, match="key") as caught:
            probe(SimulatedServer(), url, api_key_env=variable)
        assert "secret" not in str(caught.value)


def test_a_429_is_retried_when_the_server_asks(waits):
    server, date = SimulatedServer(), email.utils.formatdate(time.time() + 30, usegmt=True)
    headers = [{"Retry-After": "7"}, {"Retry-After": date}, {}, {"Retry-After": "nan"}]

    def respond(request):
        return httpx.Response(429, headers=headers.pop(0)) if headers else server(request)

    assert probe(respond, budget=100).verdict == "random"
    assert waits == [7, pytest.approx(20, abs=10), 4, 8]


@pytest.mark.parametrize(("seconds", "expected"), [("1", [1] * 5), ("3600", [])])
def test_retries_are_bounded(waits, seconds, expected):
    with pytest.raises(ls.ProbeError, match="429"):
        probe(lambda _: httpx.Response(429, headers={"Retry-After": seconds}))
    assert waits == expected


@pytest.mark.parametrize(
    "url", ["", "localhost:8080", "ftp://host", "http://", "http://host:port", "http://a\x1bb"]
)
def test_a_bad_address_is_refused(url):
    with pytest.raises(ValueError, match="must look like"):
        probe(SimulatedServer(), url)
