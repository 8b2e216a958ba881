"""Settings in every format, as people paste and save them."""

import json
import struct

import gguf
import pytest
from files import CASES
from hypothesis import given
from hypothesis import strategies as st

import logitsieve as ls

FOLDER = CASES / "settings"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
SAVINGS = {
    "as it is": lambda text: text,
    "BOM": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n"),
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
    "no last newline": str.rstrip,
    "a title": lambda text: "Here's what I use\n\n" + text,
    "Markdown": lambda text: f"```\n{text.rstrip()}\n```\n",
    "upper case": lambda text: text.upper().replace("TRUE", "true").replace("FALSE", "false")
    .replace("NULL", "null").replace("\\N", "\\n"),
}  # fmt: skip


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("name", EXPECTED)
def test_real_files(name, saving, tmp_path):
    path = tmp_path / "settings"
    path.write_bytes(SAVINGS[saving]((FOLDER / name).read_text()).encode())
    settings = ls.load_settings(path)
    assert {"engine": settings.engine, "stated": settings.stated} == EXPECTED[name]
    assert settings == ls.parse_settings(path.read_bytes().decode())


def findings(source, engine=None):
    return "\n".join(map(str, ls.parse_settings(source, engine).findings))


@pytest.mark.parametrize(
    "command",
    [
        "llama-cli --temp 0.5 --top-k 7",
        "--temp 0.5 --top_k 7",
        "$ GPUS=0 ./bin/llama-server --temperature=0.5 --top-k 7 2>&1 | tee -s x",
        "me@box:~/llama.cpp$ llama-cli \\\n> --temp .5 \\\n> --top-k 7  # not --top-k 9",
        "#!/bin/sh\n# was --temp 2\ncd llama.cpp && llama-cli --temp 0.5 --top-k 7; ls -l",
        "llama-cli\n  --temp 0.5\n  --top-k 7",
        "llama-cli -p --top-p -t 8 --temp 0.5 -fa on --color --top-k 7 -n -1",
        'llama-cli -p \'say "--min-p 1"\' -sys "it\'s \\" --min-p 1" --temp 0.5 --top-k 7',
        'llama-cli --temp 0.5 -p "two\nPARAMETER top_p 0.1\n{ lines" --top-k 7',
        "llama-cli -p $(cat -s p.txt) --temp 0.5 --top-k 7",
        "llama-cli –temp 0.5 -p “a --min-p 1” —top-k 7",
        'C:\\ai>llama-cli.exe -m "C:\\my models\\a.gguf" -p don\'t --temp 0.5 --top-k 7',
        "llama-cli.exe ^\nMore? --temp 0.5 ^\nMore? --top-k 7",
        'PS C:\\ai> & ".\\llama-cli.exe" `\n>> -p "a `" --min-p 1" --temp 0.5 `\n>> --top-k 7',
        "docker run -p 80:80 -l x ghcr.io/ggml-org/llama.cpp:server --temp 0.5 --top-k 7",
        "llama-cli --temp 9 --top-k 7 --temp 0.5",
    ],
)
def test_pasted_command_lines(command):
    settings = ls.parse_settings(command)
    assert (settings.engine, settings.stated) == ("llama.cpp", {"temperature": 0.5, "top_k": 7})


def test_flags_that_accumulate():
    command = r"-l 5+1 --logit-bias 6-inf --dry-sequence-breaker '\n' --dry_sequence_breaker ';'"
    stated = {"logit_bias": [[5, 1], [6, False]], "dry_sequence_breakers": ["\n", ";"]}
    assert ls.parse_settings(command).stated == stated
    assert ls.parse_settings("--dry-sequence-breaker none").values["dry_sequence_breakers"] == []


@pytest.mark.parametrize(
    ("source", "engine"),
    [
        ("./main -m a.gguf --top_k 1", "llama.cpp-2024"),
        ("llama-cli --tfs 0.9", "llama.cpp-2024"),
        ("./main --xtc-probability 1", "llama.cpp"),
        ("FROM llama3.2", "ollama"),
        ({"model": "m", "messages": [], "extra_body": {"min_p": 0.1, "ignore_eos": True}}, "vllm"),
        ({"model": "m", "messages": [], "repeat_penalty": 1.1}, "llama.cpp"),
        ({"prompt": "", "n_predict": 9, "tfs_z": 0.9}, "llama.cpp-2024"),
        ({"text": "", "sampling_params": {"top_k": 1}}, "sglang"),
        ({"do_sample": True}, "transformers"),
        ({"dynatemp_range": 1}, "llama.cpp"),
        ({"mirostat_mode": 2}, "llama-cpp-python"),
        ({"temp": 1}, "mlx-lm"),
    ],
)
def test_the_engine_is_recognised(source, engine):
    assert ls.parse_settings(source).engine == engine


@pytest.mark.parametrize(
    ("source", "engine", "words"),
    [
        (
            "llama-cli --tempp 1",
            None,
            "--tempp: llama.cpp has no such sampling flag; did you mean --temp",
        ),
        ("llama-cli --repetition-penalty 1.1", None, "did you mean --repeat-penalty"),
        ("llama-cli --top-k=1", None, "--top-k=1: llama.cpp refuses this"),
        ("llama-cli --top-p 1.5", None, "top_p: llama.cpp treats 1.5 as 1"),
        ("llama-cli --dry-base 0.5", None, "dry_base: llama.cpp ignores 0.5"),
        ("llama-cli --top-k 1 --top-k 2", None, "top_k: 1 is overridden"),
        (
            "llama-cli --samplers typical_p",
            None,
            "no stage 'typical_p' and drops it; did you mean typ_p",
        ),
        ("llama-cli --tfs 0.9", "llama.cpp", "tfs_z: llama.cpp has no such setting; it belongs to"),
        ("PARAMTER top_k 1\nFROM a", None, "PARAMTER top_k 1: a Modelfile has no such instruction"),
        ("PARAMETER mirostat 2", None, "mirostat: Ollama no longer uses it"),
        ("PARAMETER temprature 2", None, "did you mean temperature"),
        ({"repeat_penalty": 1.1}, "vllm", "it calls it repetition_penalty"),
        (
            {"temperature": 0, "options": {}},
            None,
            'temperature: Ollama reads it only inside "options"',
        ),
        ('{"top_k": 1, "top_k": 2}', "vllm", "top_k: it is given more than once"),
        ({"Top-K": 1}, "vllm", "Top-K: read as top_k"),
        ({"do_sample": False, "eos_token_id": 1}, "vllm", "do_sample: this engine samples"),
    ],
)
def test_nothing_is_dropped_silently(source, engine, words):
    assert words in findings(source, engine)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (" \n", "empty"),
        ("Modelfile", "no known format"),
        ({"temperature": 1}, "name the engine, one of llama.cpp.*vllm"),
        ('{"top_k": 1,}', "JSON is broken.*line 1"),
        ('{"top_k": 1} {}', "more follows"),
        ("[1, 2]", "must be an object"),
        ('{"a":' * 100_000, "nested too deeply"),
        ('{"options": 3}', "options must be an object"),
        (" " * 2**24 + "{}", "16 MB"),
        ("llama-cli --temp", "--temp needs a value"),
        ("llama-cli --temp 0,7", "temperature must be a finite number, not '0,7'"),
        ("llama-cli --temp --top-k 1", "temperature must be"),
        ("llama-cli -l 5=1", "must look like 15043"),
        ('llama-cli -p "oops --temp 1', "never closed"),
        ("llama-cli -p " + "‘" * 10**6, "never closed"),
        ("llama-cli --temp 1\nllama-cli --temp 2", "2 llama.cpp commands"),
        ("ollama run llama3.2", "holds no sampling settings: give the output of `ollama show"),
        ('FROM a\nSYSTEM """x\nPARAMETER top_k 1', 'line 2.*opens """'),
        ("PARAMETER top_k=1", "line 1.*PARAMETER name value"),
        ("PARAMETER top_k", "line 1.*PARAMETER name value"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals(source, words):
    with pytest.raises(ValueError, match=words):
        ls.parse_settings(source)


_PIECES = [*"{}[]\"'\\^`\n :,#;=1", "llama-cli", "--temp", "-l", "PARAMETER ", "top_k", '"""', "\0"]


@given(st.lists(st.sampled_from(_PIECES)).map("".join), st.sampled_from([None, "vllm"]))
def test_any_text_is_read_or_refused(text, engine):
    try:
        result = ls.parse_settings(text, engine)
    except ValueError as error:
        result = str(error)
    assert result


def write_gguf(path, order=gguf.GGUFEndian.LITTLE):
    writer = gguf.GGUFWriter(path, "llama", endianess=order)
    writer.add_token_list(["a", "é", "<end>"])
    writer.add_token_scores([0.0, 1.0, 2.0])
    writer.add_eos_token_id(2)
    writer.add_sampling_sequence("top_p;top_k;temperature")
    writer.add_sampling_temp(0.6)
    writer.add_sampling_top_p(0.9)
    writer.add_sampling_top_k(20)
    writer.add_array("tokenizer.ggml.suppress_tokens", [1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("order", gguf.GGUFEndian)
def test_gguf_metadata(tmp_path, order):
    model = ls.load_settings(write_gguf(tmp_path / "model.gguf", order))
    assert model == ls.load_settings(tmp_path)
    assert model.chain == ls.parse("Ban([1]) | TopP(0.9) | TopK(20) | Temperature(0.6)")
    command = ls.parse_settings("llama-cli --temp 1 --ignore-eos", base=model)
    assert command.chain == ls.parse("Ban([1]) | Ban([2]) | TopP(0.9) | TopK(20)")
    ollama = ls.parse_settings("PARAMETER top_p 1", base=model)
    assert ollama.chain == ls.parse("Ban([1]) | TopK(40) | Temperature(0.8)")


def test_a_damaged_gguf_is_refused(tmp_path):
    path = write_gguf(tmp_path / "model.gguf")
    whole = path.read_bytes()
    for length in range(4, len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated"):
            ls.load_settings(path)
    start = b"GGUF" + struct.pack("<IQ", 3, 0)
    for rest in (
        struct.pack("<Q", 2**60),
        struct.pack("<QQ", 1, 2**60),
        struct.pack("<QQIIQ", 1, 0, 9, 8, 2**40),
    ):
        path.write_bytes(start + rest)
        with pytest.raises(ValueError, match="damaged"):
            ls.load_settings(path)


def test_files_and_folders(tmp_path):
    with pytest.raises(ValueError, match="holds no generation_config"):
        ls.load_settings(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.5}')
    assert ls.load_settings(tmp_path).chain == ls.Greedy()
    assert ls.load_settings(tmp_path, "vllm").chain == ls.Temperature(0.5)
    (tmp_path / "wide").write_text("PARAMETER top_k 1", "utf-16")
    with pytest.raises(ValueError, match="wide: it is not UTF-8"):
        ls.load_settings(tmp_path / "wide")
    with pytest.raises(TypeError, match="load_settings reads files"):
        ls.parse_settings(tmp_path)
