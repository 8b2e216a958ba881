"""`logitsieve probe`."""

import json
import os
import signal
import subprocess
import sys

import httpx
import pytest
from commands import assert_refused, run
from local_http import failing_after, listening

from benchmarks.simulated_server import SimulatedServer


@pytest.fixture
def address():
    with listening(SimulatedServer()) as address:
        yield address


def test_progress_goes_to_stderr_and_expect_sets_the_status(address):
    options = ["probe", address, "--budget", 200, "--expect", "argmax"]
    result = run(*options, "--request", '{"top_k": 1}')
    assert result.exit_code == 0
    assert 'Verdict: argmax, for {"top_k": 1}\n  All 128 tokens' in result.stdout
    assert "verdict: argmax" in result.stderr
    result = run(*options, "--json")
    assert result.exit_code == 3
    assert json.loads(result.stdout).keys() >= {"verdict", "tokens", "fields", "defaults"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_request_may_be_a_file(address, tmp_path, encoding):
    (tmp_path / "request.json").write_text('{\r\n"top_k": 1}\r\n', encoding=encoding)
    result = run("probe", address, "--budget", 9, "--request", tmp_path / "request.json", "--json")
    assert json.loads(result.stdout)["request"] == {"top_k": 1}


def test_bad_input_is_refused(address, monkeypatch):
    assert_refused(run("probe", address, "--request", "missing.json"), "nor a file")
    assert_refused(run("probe", address, "--request", "{top_k: 1}"), "not valid JSON")
    assert_refused(run("probe", address, "--api-key-env", "NO_SUCH_KEY"), "NO_SUCH_KEY is not set")
    assert_refused(run("audit", address), "logitsieve probe")
    monkeypatch.setitem(sys.modules, "httpx", None)
    assert_refused(run("probe", address), '".[probe]"')


def test_the_servers_text_stays_text():
    server = SimulatedServer()

    def respond(request):
        text = server(request).text.replace('"sim"', '"s\\u001b[2J"').replace('":" ', '":"\\u001b ')
        return httpx.Response(200, text=text)

    with listening(respond) as address:
        result = run("probe", address, "--budget", 100)
    assert "it chose '\\x1b " in result.stdout
    assert "\x1b" not in result.output


def test_a_failure_prints_the_findings_so_far():
    respond = failing_after(30, SimulatedServer(), lambda _: httpx.Response(502))
    with listening(respond) as address:
        result = run("probe", address, "--json")
    assert result.exit_code == 1
    assert "error: status 502" in result.stderr
    assert json.loads(result.stdout)["verdict"] == "random"


def test_ctrl_c_prints_the_findings_so_far_and_torch_is_not_needed():
    def interrupt(_):
        os.kill(process.pid, signal.SIGINT)
        process.wait()
        return httpx.Response(200)

    program = "import sys; sys.modules['torch'] = None; from logitsieve.cli import main; main()"
    with listening(failing_after(30, SimulatedServer(), interrupt)) as address:
        command = [sys.executable, "-c", program, "probe", address]
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )
        output, errors = process.communicate(timeout=60)
    assert process.returncode == 130
    assert "Verdict: random" in output
    assert errors.endswith("interrupted\n")
