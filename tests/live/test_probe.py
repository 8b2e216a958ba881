"""`probe` against a real llama-server, a real Ollama and `serve`. Run by `make test-servers`."""

import subprocess

import live_servers as servers
import pytest
from files import ROOT
from served import serving

import logitsieve as ls
from benchmarks import data
from logitsieve.probing.fields import NAMES

OTHER_SPELLINGS = {"repetition_penalty", "rep_pen"}
LLAMA_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    """It runs faster than float32, and its arithmetic is what people's servers have."""
    path = tmp_path_factory.mktemp("model") / "q8.gguf"
    program = ROOT / ".venv" / "llama-server" / "bin" / "llama-quantize"
    subprocess.run(
        [program, data.model_as_gguf(), path, "Q8_0", "1"], check=True, capture_output=True
    )
    return path


@pytest.fixture(scope="module")
def ollama(tmp_path_factory, quantised):
    with servers.ollama(tmp_path_factory.mktemp("ollama")) as running:
        (running.folder / "Modelfile").write_text(f"FROM {quantised}\nPARAMETER num_thread 1\n")
        running.run("ollama", "create", "smol")
        yield running


def probe(client, route, **request):
    found = ls.probe(f"{client.base_url}{route}", request=request)
    print(found)
    assert found.tokens <= 1500
    return found


def probe_llama(folder, model, flags, **request):
    with servers.llama_server(folder, flags.split(), model=model) as server:
        return probe(server.client, "/v1", **request)


def assert_fields(found, ignored, may_be_unknown=()):
    for name in NAMES:
        truth = "ignored" if name in ignored else "works"
        assert found.fields[name] in (truth, *["unknown"] * (name in may_be_unknown)), name


def assert_defaults(found, truth, *detected):
    assert set(detected) <= found.defaults.keys() <= truth.keys()
    for name, (low, high) in found.defaults.items():
        assert low <= truth[name] <= high, name


def test_llama_server_as_it_starts(tmp_path, quantised):
    found = probe_llama(tmp_path, quantised, "", top_k=1)
    assert (found.verdict, found.penalty) == ("argmax", "none")
    assert_fields(found, OTHER_SPELLINGS)
    assert_defaults(found, LLAMA_DEFAULTS, "temperature", "min_p")
    assert ls.audit(ls.parse_settings(found.argmax_fields, "llama.cpp")).verdict == "argmax"


def test_llama_server_with_mirostat_skips_its_other_stages(tmp_path, quantised):
    found = probe_llama(tmp_path, quantised, "--mirostat 2", top_k=1)
    assert found.verdict == "random"
    assert found.counterexample.probability < found.counterexample.top_probability
    assert_fields(found, set(NAMES) - {"temperature", "seed", "logit_bias"})
    assert_defaults(found, {"temperature": 0.8})
    assert found.argmax_fields["temperature"] == 0


def test_llama_server_with_dry(tmp_path, quantised):
    found = probe_llama(tmp_path, quantised, "--dry-multiplier 0.8", temperature=0)
    assert (found.verdict, found.penalty) == ("deterministic", "acts")
    assert_fields(found, OTHER_SPELLINGS)
    assert_defaults(found, LLAMA_DEFAULTS, "temperature", "min_p")
    assert found.argmax_fields["dry_multiplier"] == 0


def test_llama_server_with_other_defaults(tmp_path, quantised):
    found = probe_llama(tmp_path, quantised, "--min-p 0.15 --temp 1.3")
    assert (found.verdict, found.penalty) == ("random", "none")
    assert_fields(found, OTHER_SPELLINGS)
    assert_defaults(
        found, LLAMA_DEFAULTS | {"temperature": 1.3, "min_p": 0.15}, "min_p", "temperature"
    )
    assert found.defaults["temperature"][0] > 0.8


def test_ollamas_own_api(ollama):
    found = probe(ollama.client, "/api", temperature=0)
    assert (found.verdict, found.penalty) == ("deterministic", "acts")
    assert_fields(found, OTHER_SPELLINGS | {"dry_multiplier", "xtc_probability", "logit_bias"})
    assert_defaults(found, {"temperature": 0.8, "top_k": 40, "top_p": 0.9}, "temperature")
    assert found.argmax_fields["options"]["repeat_penalty"] == 1


def test_ollamas_openai_api_cannot_turn_its_penalty_off(ollama):
    found = probe(ollama.client, "/v1", temperature=0)
    assert (found.verdict, found.penalty) == ("deterministic", "acts")
    taken = {"temperature", "top_p", "seed", "frequency_penalty", "presence_penalty"}
    assert_fields(found, set(NAMES) - taken)
    assert_defaults(found, {"temperature": 1, "top_k": 40}, "temperature")
    assert found.argmax_fields is None


def test_our_own_server():
    """The model stores no settings, so a request with no fields gets its own distribution."""
    with serving(ls.load_model(data.MODEL)) as server:
        found = probe(server.http, "/v1", temperature=0)
        replies = {name: server.chat(extra={name: 1.5}, max_tokens=1) for name in OTHER_SPELLINGS}
    assert (found.verdict, found.penalty) == ("argmax", "none")
    assert_fields(
        found, {name for name, reply in replies.items() if name in reply.logitsieve["unused"]}
    )
    assert_defaults(found, {"temperature": 1}, "temperature")
    assert found.argmax_fields is not None
