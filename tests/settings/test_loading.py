"""A verdict says what it owes to the settings of the model or the server beneath it."""

import json
import struct
from pathlib import Path

import pytest
from files import CASES
from huggingface_hub import constants
from typer.testing import CliRunner

import logitsieve as ls
from logitsieve.cli import app

PASTED = CASES / "pasted"
SAMPLES = {"do_sample": True, "repetition_penalty": 1.2}
REQUEST = {"model": "m", "messages": [], "top_k": 1}
LOADS = 'model = AutoModelForCausalLM.from_pretrained({}).to("cuda")\nmodel.generate(ids)'


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    files = {
        "hot/generation_config.json": SAMPLES,
        "old/config.json": SAMPLES | {"hidden_size": 8},
        "plain/config.json": {"hidden_size": 8},
        "broken/generation_config.json": {"top_k": "many"},
        "hub/models--Qwen--Qwen3-0.6B/snapshots/abc/generation_config.json": SAMPLES,
        "hub/models--only--half/snapshots/abc/config.json": {},
    }
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True)
        Path(name).write_text(json.dumps(content))
    for cached in Path("hub").iterdir():
        (cached / "refs").mkdir()
        (cached / "refs" / "main").write_text("abc")
    key = b"general.sampling.mirostat"
    header = b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, len(key))
    Path("hot.gguf").write_bytes(header + key + struct.pack("<Ii", 5, 2))


def audited(*words, **options):
    result = CliRunner().invoke(app, ["audit", *map(str, words), "--json"], **options)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("source", "verdict"),
    [
        ("model.generate(**inputs)", "unknown"),
        ("model.generate(ids, repetition_penalty=1.2)", "unknown"),
        ("model.generate(ids, do_sample=None)", "unknown"),
        ("GenerationConfig(max_new_tokens=9)", "unknown"),
        ("kwargs = {'max_new_tokens': 9, 'pad_token_id': 0, 'temperature': 1}", "unknown"),
        ("model.generate(ids, top_k=1)", "argmax"),
        ("model.generate(ids, do_sample=False)", "argmax"),
        ('{"transformers_version": "5", "temperature": 0.5}', "argmax"),
    ],
)
def test_a_verdict_never_rests_on_an_unstated_do_sample(source, verdict):
    assert ls.audit(ls.parse_settings(source)).verdict == verdict


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("llama-cli --top-k 1", "samplers, repeat_penalty, mirostat or suppress_tokens"),
        ('{"messages": [], "temperature": 0}', "presence_penalty or repetition_penalty"),
        ("PARAMETER temperature 0", "repeat_penalty"),
        ("model.generate(ids, do_sample=False)", "num_beams"),
        ((PASTED / "llama-server-props.json").read_text(), "logit_bias"),
    ],
    ids=lambda value: value[:30],
)
def test_the_verdicts_line_names_what_could_overturn_it(source, names):
    result = ls.audit(ls.parse_settings(source))
    (line,) = (line for line in str(result).splitlines() if line.startswith("Verdict: argmax"))
    assert names in line.partition("unless")[2]
    assert all(name in line for name in result.to_dict()["could_overturn"])


@pytest.mark.parametrize(
    "source", ["SamplingParams(temperature=0)", "./main --temp 0", "make_sampler(temp=0)"]
)
def test_nothing_could_overturn_it_where_the_model_has_no_say(source):
    result = ls.audit(ls.parse_settings(source))
    assert (result.verdict, result.could_overturn, result.changes) == ("argmax", (), {})


@pytest.mark.parametrize(
    ("source", "verdict"),
    [
        (PASTED / "generate-with-model-defaults.txt", "random"),
        (LOADS.format('"hot"'), "random"),
        (LOADS.format('"old"'), "random"),
        (LOADS.format('"plain"'), "argmax"),
        ('draft = AutoModel.from_pretrained("hot")\n' + LOADS.format('"plain"'), "argmax"),
        ("llama-server -m hot.gguf --top-k 1", "random"),
        ("LLAMA_ARG_MODEL=hot.gguf llama-server --top-k 1", "random"),
        ("FROM ./hot.gguf\nPARAMETER top_k 1", "random"),
        ("vllm serve hot --override-generation-config.temperature 0", "deterministic"),
        ("model: hot\noverride-generation-config:\n  temperature: 0", "deterministic"),
        (json.dumps(REQUEST | {"model": "hot"}), "deterministic"),
        ("python -m sglang.launch_server --model-path plain", "random"),
    ],
)
def test_a_model_on_disk_is_read(source, verdict):
    result = audited(source)
    assert (result["verdict"], result["could_overturn"]) == (verdict, [])
    assert "own settings were read from" in str(result["findings"])


@pytest.mark.parametrize(
    "arguments", ['"missing"', '"broken"', '"only/half"', '"plain", revision="b"', "name", '"\\0"']
)
def test_any_other_model_stays_unread(arguments):
    assert audited(LOADS.format(arguments))["verdict"] == "unknown"


def test_the_library_opens_nothing_that_a_text_names():
    assert ls.audit(ls.parse_settings(LOADS.format('"plain"'))).verdict == "unknown"


def test_the_model_option_outranks_the_text():
    assert audited(LOADS.format('"hot"'), "--model", "plain")["verdict"] == "argmax"


def mirostat_props():
    props = json.loads((PASTED / "llama-server-props.json").read_text())
    props["default_generation_settings"]["params"] |= {"mirostat": 2, "temperature": 0.8}
    return json.dumps(props)


@pytest.mark.parametrize("given", [json.dumps(REQUEST), '{"top_k": 1}', "top_k=1"])
@pytest.mark.parametrize(
    ("base", "engine", "verdict"),
    [
        (mirostat_props(), "llama.cpp", "random"),
        ("llama-server --mirostat 2", "llama.cpp", "random"),
        ("./server --mirostat 2", "llama.cpp-2024", "random"),
        ("hot.gguf", "llama.cpp", "random"),
        ("vllm serve hot", "vllm", "deterministic"),
    ],
    ids=lambda value: value[:30],
)
def test_a_request_goes_to_the_engine_beneath_it(given, base, engine, verdict):
    result = audited("-", "--model", base, input=given)
    assert (result["engine"], result["verdict"]) == (engine, verdict)


def test_a_request_over_a_modelfile_is_read_as_ollama_reads_it():
    result = ls.audit(ls.parse_settings(REQUEST, base=ls.parse_settings("PARAMETER top_p 0.5")))
    assert (result.engine, result.verdict) == ("ollama", "random")


def test_a_servers_command_does_not_stand_for_its_model():
    settings = ls.parse_settings(REQUEST, base=ls.parse_settings("llama-server --mirostat 0"))
    assert ls.audit(settings).could_overturn == ("samplers", "repeat_penalty", "suppress_tokens")


def test_a_request_for_another_server_is_refused():
    with pytest.raises(ValueError, match=r"ollama's settings.*llama\.cpp server"):
        ls.parse_settings({"options": {"top_k": 1}}, base=ls.parse_settings(mirostat_props()))
