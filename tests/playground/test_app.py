import shlex
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import httpx
import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import logitsieve as ls
from logitsieve.cli import app
from logitsieve.playground.chains import PageChain
from logitsieve.playground.controls import describe
from logitsieve.stages.base import STAGES
from logitsieve.support.terminal import inert

PROMPT = "The lamp"


@pytest.fixture
def client(address):
    with httpx.Client(base_url=address, trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture
def ask(client):
    return lambda route, **body: client.post(f"/api/{route}", json={"prompt": PROMPT} | body).json()


def after(steps):
    masked = {position: step["masked"] for position, step in enumerate(steps)}
    midword = bool(steps and steps[-1].get("midword"))
    return {"tokens": [step["id"] for step in steps], "masked": masked, "midword": midword}


def write(ask, count, **body):
    steps = []
    while len(steps) < count and not (steps and steps[-1]["stop"]):
        steps.append(ask("step", **after(steps), **body))
    return steps


def test_the_charts_hold_the_librarys_numbers(ask, make_model, tokenizer):
    chain = "XTC(0.01) | TopK(20) | Temperature(2) | TopP(0.3)"
    logits = make_model()(torch.tensor([tokenizer.encode(PROMPT)])).logits[0, -1].detach().numpy()
    report, found = ls.explain(logits, chain, seed=5), ask("explain", chain=chain, seed=5)
    assert found["drawn"] == report.token
    for token in found["tokens"]:
        expected = report.about(token["id"])
        assert token["fate"] == (-1 if expected.removed_at is None else expected.removed_at)
        assert [token["before"], token["after"]] == pytest.approx([expected.before, expected.after])
    for length, line in enumerate(found["funnel"]):
        kept = ls.probs(logits, ls.parse(chain)[:length]) > 0
        assert line["kept"] == kept.sum()
        assert line["mass"] == pytest.approx(ls.probs(logits, "")[kept].sum(), abs=1e-6)
    assert found["curve"][-1][0] == len(logits)


@pytest.mark.parametrize(
    "chain",
    ["Ban([0]) | DRY(2, breakers=['.']) | Mirostat(3)", "Guidance(2) | Ban([0]) | TopP(0.9)"],
)
def test_the_copied_command_generates_the_same_text(chain, ask):
    setup = {"chain": chain, "seed": str(2**64 - 1), "negative": "$(sea)", "prompt": "-it's `x`"}
    text = "".join(step["text"] for step in write(ask, 20, **setup))
    words = shlex.split(ask("export", form="command", **setup)["text"])
    result = CliRunner().invoke(app, ["generate", "--max-tokens", "20", *words[2:]])
    assert result.stdout.rstrip("\ufffd\n") == inert(text).rstrip("\n") != ""


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    "setup",
    [
        {"chain": ""},
        {"chain": "LogitBias({0: -inf, 'sea': 3}) | Ban(['lamp']) | TopP(0.5)", "chat": True},
        {"chain": "Guidance(2) | Ban([0]) | Mirostat(3)", "negative": 'it\'s "dark"\n'},
        {"chain": "Allow(['sea', 'lamp', 'lit'])", "avoid": "lamp\r\n\r\n lit*"},
    ],
)
def test_the_copied_program_generates_the_same_text(setup, ask):
    steps, names = write(ask, 12, seed=9, **setup), {}
    copied = ask("export", form="python", seed=9, **after(steps), **setup)
    exec(copied["text"], names)
    assert names["reply"].tokens == [step["id"] for step in steps if step["stop"] != "end"]
    assert copied["notes"] == []


def test_the_copied_program_looks_as_far_ahead_for_phrases_as_the_page_did(ask):
    setup = {"chain": "Allow(['sea', 'lamp', 'lit'])", "avoid": "lamp sea\nlit*", "seed": 9}
    steps, names = write(ask, 12, **setup), {}
    copied = ask("export", form="python", **after(steps), **setup)
    exec(copied["text"], names)
    assert names["reply"].tokens[: len(steps)] == [step["id"] for step in steps]
    assert ["goes on a little" in note for note in copied["notes"]] == [True]


def test_copied_settings_say_when_they_differ(ask):
    exact, near = (ask("export", form="vllm", chain=c) for c in ("Temperature(0.5)", "TopH(0.5)"))
    assert (ask("read", text=exact["text"], engine="vllm")["chain"], exact["notes"]) == (
        "Temperature(0.5)",
        [],
    )
    assert "TopH(0.5) cannot be expressed" in near["notes"][0]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("avoid", ["sea", "sea lamp sea\nlit lit\nlamp lamp", "*a l*"])
def test_each_step_writes_the_token_that_the_chart_marks_as_drawn(avoid, ask, tiny):
    setup = {"chain": "Allow([264, 288, 290]) | Temperature(9)", "avoid": avoid, "seed": 3}
    steps = write(ask, 12, **setup)
    drawn = [ask("explain", **after(steps[:n]), **setup)["drawn"] for n in range(12)]
    whole = ls.generate(tiny, PROMPT, setup["chain"], 3, 24, avoid=avoid.split("\n")).tokens
    assert drawn == [step["id"] for step in steps] == whole[:12]
    assert any(step["avoided"] for step in steps)


def test_a_phrase_that_step_wrote_as_the_start_of_a_word_is_not_left_whole(ask, tiny):
    # Only " sea" can come first, and of " sea", "," and "x" only the last can follow it.
    chain = (
        "Allow([290, 12, 88]) | LogitBias({290: 60}) | PresencePenalty(120) | Temperature(5)"
        "| MinP(0.01)"
    )
    for seed in range(4):
        steps = write(ask, 2, chain=chain, avoid="sea", seed=seed)
        whole = ls.generate(tiny, PROMPT, chain, seed, 8, avoid="sea")
        assert "".join(step["text"] for step in steps) == whole.text[:5] == " seax"

    def follows(chain, **page):
        return ask("step", chain=chain, avoid="sea", **after(steps[:1]) | page)

    prefers_a_comma = "Allow([12, 88]) | LogitBias({12: 60})"
    assert follows(prefers_a_comma, midword=False)["text"] == ","  # The user chose " sea".
    assert follows(prefers_a_comma)["text"] == "x"
    for ends_the_word in ("Allow([264])", "Allow([0])", "LogitBias({264: 60})"):
        assert "began a longer word" in follows(ends_the_word)["error"]


@pytest.mark.parametrize(
    ("chain", "engine", "written", "note"),
    [
        ("Ban(['lamp', 'The'])", "llama.cpp", "--logit-bias 264-inf", '"l"+"am"+"p"'),
        ("Ban(['lamp'])", "transformers", "[264]", "only for the tokenizer of"),
        ("Ban(['lamp'])", "vllm", '"bad_words": ["lamp"]', "history='generated'"),
        ("Ban(['lamp']) | DRY(1, breakers=[':'])", "llama.cpp", "breaker :", "single tokens"),
        ("Allow(['lamp'])", "llama.cpp", "llama-cli", 'Allow([" lamp"]) cannot be'),
        ("Guidance(2)", "llama.cpp-2024", "--cfg-negative-prompt dark", ""),
        ("Guidance(2)", "text-generation-webui", '"negative_prompt": "dark"', ""),
        ("Guidance(2)", "transformers", "guidance_scale", "do not hold the negative prompt"),
        ("Between('a', 'b', outside=Ban(['lamp']))", "llama.cpp", "264-inf", "Between('a', 'b')"),
    ],
)
def test_copied_settings_keep_words_and_the_negative_prompt(chain, engine, written, note, ask):
    copied = ask("export", form=engine, chain=chain, negative="dark")
    assert written in copied["text"]
    assert note in " ".join(copied["notes"]) if note else copied["notes"] == []


@pytest.mark.parametrize("form", ["python", "command"])
@pytest.mark.parametrize("chat", [False, True])
def test_what_the_page_copies_it_reads_back(form, chat, ask):
    chain = "Guidance(2.0) | Between('<', '>', budget=3, inside=Ban([\"it's\"]) | TopK(2))"
    setup = {"chain": chain, "negative": "--it's", "chat": chat, "prompt": "--chain"}
    found = ask("read", text=ask("export", form=form, **setup)["text"])
    assert (found["chain"], found["negative"]) == (chain, "--it's")


@pytest.mark.parametrize(
    "text",
    [
        "ls.TopK(40) | ls.MinP(0.1)",
        "\ufeff# temperature: 0.7\r\n\r\nTopK(40)\r\n| MinP(0.1)",
        "chain = (\n    logitsieve.TopK(k=40)\n    | ls.MinP(0.1)\n)",
        "$ python -m logitsieve chat \\\n  --chain='TopK(40) | MinP(0.1)' --seed 3",
    ],
)
def test_a_chain_is_read_in_the_forms_that_people_have(text, ask):
    assert ask("read", text=text)["chain"] == "TopK(40) | MinP(0.1)"


@pytest.mark.parametrize(
    ("chain", "position", "words"),
    [
        ("TopK(2) | Between(1, 2, inside=TopK(3), outside=TopP(7))", 3, "p must be"),
        ("Between(1, 2, inside=Ban([999])) | TopK(2)", 1, "999"),
        ("Between(1, 2, inside=TopK(3)) | Between(3, 4)", 2, "at most one Between"),
        (
            "Between(1, 2, inside=TopK(3), outside=Allow(['lamp']) | Ban(['lamp']))",
            3,
            "after stage 1 (outside), Ban(['lamp'])",
        ),
    ],
)
def test_a_mistake_names_the_position_of_a_nested_stage(chain, position, words, ask):
    found = ask("explain", chain=chain)
    assert (found["stage"], words in found["error"]) == (position, True)


def test_a_chain_that_names_text_is_audited_as_written(ask):
    found = ask("read", text="ban(['sea']) | greedy")
    assert (found["chain"], found["audit"]["verdict"]) == (
        "Ban(['sea']) | Greedy()",
        "deterministic",
    )
    assert "Ban(['sea'])" in found["audit"]["text"]


def test_a_paste_read_as_one_engines_names_the_engine_that_it_looks_like(ask):
    assert ask("read", text="PARAMETER top_k 3", engine="llama.cpp")["usual_engine"] == "ollama"


def test_a_paste_opens_no_file(ask, tmp_path):
    (tmp_path / "Modelfile").write_text("PARAMETER top_k 3")
    assert set(ask("read", text=str(tmp_path / "Modelfile"))) == {"error"}
    assert "TopK(3)" in ask("read", text="\ufeffPARAMETER top_k 3\r\n")["chain"]


def test_feedback_is_replayed_without_the_model(ask, model_runs):
    tokens = [step["id"] for step in write(ask, 9, chain="Ban([0]) | Mirostat(3)")]
    first = ask("explain", chain="Ban([0]) | Mirostat(3)", tokens=tokens[:8])
    model_runs.clear()
    assert ask("explain", chain="Ban([0]) | Mirostat(6)", tokens=tokens[:8]) != first
    assert ask("explain", chain="Ban([0])|Mirostat(3)", tokens=tokens[:8]) == first
    assert (first["drawn"], model_runs) == (tokens[8], [])


def test_texts_generated_at_once_are_those_generated_alone(ask):
    def ids(seed):
        steps = write(ask, 12, chain="Ban([0]) | AdaptiveP(0.2)", seed=seed % 3, prompt="Sea")
        return [step["id"] for step in steps]

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(ids, range(6))) == list(map(ids, range(3))) * 2


def test_a_character_split_over_tokens_comes_whole(ask, tokenizer):
    ids = tokenizer.encode("é灯")
    texts = [ask("step", tokens=ids[:n], token=ids[n])["text"] for n in range(len(ids))]
    assert texts == ["", "é", "", "", "灯"]


def test_a_bar_is_labelled_with_what_its_token_adds_to_the_text(ask, tokenizer):
    *start, last = tokenizer.encode("灯")
    bars = ask("explain", tokens=start, chain=f"Allow([{last}])")["tokens"]
    assert {bar["id"]: bar["text"] for bar in bars}[last] == "灯"


@pytest.mark.parametrize("cls", STAGES.values(), ids=STAGES)
def test_every_control_starts_and_slides_within_its_range(cls, tiny):
    controls = describe(cls)["parameters"]
    start = {control["name"]: control["start"] for control in controls}
    ends = [
        {c["name"]: c["slider"][end]} for c in controls if c["slider"] for end in ("min", "max")
    ]
    if cls is ls.DynamicTemperature:  # Its two ends may not cross.
        start |= {"low": 0, "high": 9}
    for change in [{}, *ends]:
        arguments = ", ".join(f"{name}={value}" for name, value in (start | change).items())
        assert type(PageChain(f"{cls.__name__}({arguments})", (), tiny).chain()[0]) is cls


def test_a_plugins_stage_has_controls_and_runs(serve, model_folder):
    @dataclass(frozen=True)
    class Only(ls.Stage):
        token: int

        def apply(self, logits, context):
            return np.where(np.arange(len(logits)) == self.token, logits, -np.inf)

    address = serve(model_folder, stages=[Only]).address
    with httpx.Client(base_url=address, trust_env=False) as client:
        assert client.get("/api/catalogue").json()["stages"][-1]["name"] == "Only"
        assert client.post("/api/step", json={"prompt": "a", "chain": "Only(7)"}).json()["id"] == 7


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"chain": "TopP(2)"}, "p must be"),
        ({"chain": "Allow([1]) | Ban([1])"}, "Ban"),
        ({"tokens": [300]}, "no token 300"),
        ({"token": 10**30}, "no token"),
        ({"tokens": [-1]}, "tokens:"),
        ({"tokens": [1] * 513}, "at most 512"),
        ({"tokens": [1] * 95}, "limited to"),
        ({"prompt": "x " * 99}, "too long"),
        ({"prompt": "x" * 32_001}, "at most 32000"),
        ({"seed": "1e3x"}, "seed:"),
        ({"tokens": [70, 0]}, "the text has ended"),
        ({"tokens": [0, 70], "chat": True}, "the text has ended"),
        ({"avoid": "young, boy"}, "one phrase or several"),
    ],
)
@pytest.mark.parametrize("route", ["step", "explain"])
def test_mistakes_and_limits_are_named(route, body, words, ask):
    assert words in ask(route, **body)["error"]


@pytest.mark.parametrize(
    ("given", "status"),
    [
        ({"headers": {"Host": "rebound.example"}}, 403),
        ({"headers": {"Host": "localhost.rebound.example"}}, 403),
        ({"headers": {"Origin": "https://other.example"}}, 403),
        ({"headers": {"Origin": "http://127.0.0.1:1"}}, 403),
        ({"headers": {"Origin": "null"}}, 403),
        ({"headers": {"Sec-Fetch-Site": "same-site"}}, 403),
        ({"content": b" " * 300_000}, 413),
        ({"content": iter([b"{}"])}, 411),
        (
            {"content": b'{"prompt": "\\ud800"}', "headers": {"Content-Type": "application/json"}},
            422,
        ),
        ({"content": b"[" * 99_999, "headers": {"Content-Type": "application/json"}}, 400),
    ],
)
def test_foreign_and_oversized_requests_are_refused(given, status, client, model_runs):
    assert client.post("/api/step", **given).status_code == status
    assert model_runs == []


def test_another_site_may_link_to_the_page_but_not_frame_it(client):
    link, frame = (
        client.get("/", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": kind})
        for kind in ("document", "iframe")
    )
    assert (link.status_code, frame.status_code) == (200, 403)
    assert "default-src 'self'" in link.headers["Content-Security-Policy"]


@pytest.mark.slow
def test_the_command_answers_before_its_model_and_stops_cleanly(model_folder):
    command = [sys.executable, "-m", "logitsieve", "play", "--model", model_folder]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--port", "0", "--no-browser"], **pipes) as process:
        try:
            address = process.stdout.readline().strip()
            assert address.startswith("http://127.0.0.1:")
            status = httpx.get(f"{address}api/status", trust_env=False, timeout=60).json()
            assert status["state"] == "loading"
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = CliRunner().invoke(app, ["play", "--port", str(taken.getsockname()[1])])
    assert result.exit_code == 1
    assert "try --port 0" in result.stderr
