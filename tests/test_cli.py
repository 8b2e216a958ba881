import io
import json
import pickle
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import logitsieve as ls
from logitsieve.adapters.transformers import generate_kwargs
from logitsieve.cli import app
from logitsieve.stages.base import STAGES
from logitsieve.support.terminal import inert

CHAIN = "Ban([0]) | TopK(50) | Mirostat(4)"
PLUGIN = '''
from dataclasses import dataclass
import numpy as np
import logitsieve as ls

@dataclass(frozen=True)
class Only(ls.Stage):
    """Keep one id."""
    token: int
    def apply(self, logits, context):
        return np.where(np.arange(len(logits)) == self.token, logits, -np.inf)
'''


def run(*arguments, **options):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)


def assert_refused(result, words):
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.startswith("error: ")
    assert words in result.stderr


@pytest.fixture
def generate(model_folder):
    def call(*arguments, chain=CHAIN, **options):
        common = ["--model", model_folder, "--chain", chain, "--max-tokens", 30]
        return run("generate", *common, *arguments, **options)

    return call


def test_the_kernel_compiles_while_the_model_loads(monkeypatch):
    started = []
    monkeypatch.setattr("logitsieve.backends.cpu.start_loading", lambda: started.append(True))
    assert_refused(run("explain", "Hi", "--model", "./missing"), "no such folder")
    assert not started
    assert_refused(run("generate", "--model", "./missing"), "no such folder")
    assert started


@pytest.fixture
def plugin(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    return tmp_path / "mine.py"


@pytest.mark.parametrize(
    ("flags", "prompt"), [((), "User: Hi\nAnswer:"), (("--no-chat-template",), "Hi")]
)
def test_generate_writes_only_the_text_to_stdout(generate, make_model, tokenizer, flags, prompt):
    ids = torch.tensor([tokenizer(prompt).input_ids])
    if not flags:
        ids = tokenizer.apply_chat_template(
            [{"role": "user", "content": "Hi"}], return_tensors="pt"
        ).input_ids
        assert tokenizer.decode(ids[0]) == prompt
    output = make_model().generate(ids, max_new_tokens=30, **generate_kwargs(CHAIN, seed=7))
    result = generate("Hi", "--seed", 7, *flags)
    assert result.stdout == inert(tokenizer.decode(output[0, ids.shape[1] :])) + "\n"
    for words in (f"chain: {ls.parse(CHAIN)}", "seed: 7", "30 tokens", "tokens/s", "sampling took"):
        assert words in result.stderr


def test_the_seed_shown_gives_the_text_again(generate):
    first = generate("-", input="Hi")
    seed = first.stderr.split("seed: ")[1].split()[0]
    explained = generate("Hi", "--seed", seed, "--explain")
    assert explained.stdout == first.stdout
    assert explained.stderr.count("Drew ") == 30


def test_a_seed_of_minus_1_is_a_fresh_one(generate):
    first, second = (generate("Hi", "--seed", -1).stderr.split("seed: ")[1] for _ in range(2))
    assert 0 <= int(first.split()[0]) != int(second.split()[0])


def test_tokens_cannot_act_on_the_terminal(generate, tokenizer):
    assert generate(chain=f"Allow({tokenizer.encode(chr(27))})").stdout == "\\x1b" * 30 + "\n"


def test_generate_resolves_text_and_takes_plugins(generate, tokenizer, plugin):
    lamp, sea = tokenizer.encode(" lamp"), tokenizer.encode(" is")
    chain = f"Allow({lamp + sea}) | Ban(['is']) | DRY(0.8, breakers=[':'])"
    assert generate(chain=chain).stdout == " lamp" * 30 + "\n"
    assert generate("--plugin", plugin, chain=f"only({sea[0]})").stdout == " is" * 30 + "\n"


def test_a_negative_prompt_drives_guidance(generate):
    # At scale 0 the negative prompt alone decides.
    guided = generate("Hi", "--negative-prompt", "The sea", chain="Guidance(0) | Greedy()")
    assert guided.stdout == generate("The sea", chain="Greedy()").stdout
    assert guided.stdout != generate("Hi", chain="Greedy()").stdout


def test_generate_stops_at_the_end_of_the_context(generate):
    result = generate("Hi", "--max-tokens", 500)
    assert result.exit_code == 0
    assert "end of the model's context, 96 tokens" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--model", "no-such/model"], "cannot load the model 'no-such/model'"),
        (["--model", "./no-such-model"], "there is no such folder"),
        (["--chain", "TopQ(1)"], "did you mean"),
        (["--chain", "Guidance(2)"], "--negative-prompt"),
        (["--negative-prompt", "x"], "needs Guidance"),
        (["--seed", -2], "--seed must be"),
        (["--plugin", "missing.py"], "missing.py"),
        (["z" * 200], "prompt is too long"),
        (["", "--no-chat-template"], "prompt is empty"),
    ],
)
def test_generate_refuses_cleanly(generate, arguments, words):
    assert_refused(generate(*arguments), words)


def test_a_missing_extra_gives_its_install_command(generate, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert_refused(generate(), 'pip install ".[hf]"')


@pytest.mark.parametrize(("ending", "status"), [("interrupt", 130), ("close", 141)])
def test_generate_ends_cleanly_when_stopped(model_folder, tmp_path, ending, status):
    slow = PLUGIN.replace(
        "        return np", "        __import__('time').sleep(0.2)\n        return np"
    )
    (tmp_path / "slow.py").write_text(slow)
    options = ["--model", model_folder, "--plugin", tmp_path / "slow.py", "--chain", "Only(70)"]
    with subprocess.Popen(
        [sys.executable, "-m", "logitsieve", "generate", "Hi", *options],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A test run started in the background would pass on its own deafness to Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stdout.read(1)
        process.send_signal(signal.SIGINT) if ending == "interrupt" else process.stdout.close()
        assert process.wait(60) == status
        assert b"Error" not in process.stderr.read()


def test_explain_shows_the_token_that_generate_draws(generate, model_folder):
    options = ["Hi", "--model", model_folder, "--chain", "Allow([70, 71, 72])", "--seed", 3]
    data = json.loads(run("explain", *options, "--json").stdout)
    assert generate(*options).stdout.startswith(data["text"])
    answer = run("explain", *options, "--token", "lamp").stdout.splitlines()[-1]
    assert answer.startswith('" lamp" had rank')
    assert answer.endswith("removed by Allow([70, 71, 72]), stage 1.")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_explain_reads_json_without_torch(tmp_path, monkeypatch, encoding):
    monkeypatch.setitem(sys.modules, "torch", None)
    path = tmp_path / "logits.JSON"
    path.write_bytes('\r\n{"the": 4, "é": 3.0,\r\n"our": 2, "no": "-inf"}\r\n'.encode(encoding))
    options = ["explain", "--logits", path, "--chain", "Ban(['the']) | Greedy()"]
    assert (
        '"our" had rank 3 and 9.00%, and was removed by Greedy()'
        in run(*options, "--token", "our").stdout
    )
    assert json.loads(run(*options, "--json").stdout)["text"] == "é"
    assert_refused(run(*options, "--token", "nope"), "no tokens for 'nope'")


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def test_explain_reads_npy(tmp_path, plugin):
    path = tmp_path / "row.npy"
    path.write_bytes(npy(np.array([[1, 3, 2]], ">f2")))
    options = ["explain", "--logits", path, "--json", "--plugin", plugin, "--chain"]
    assert json.loads(run(*options, "Only(0)").stdout)["token"] == 0
    penalised = run(*options, "PresencePenalty(5) | Greedy()", "--generated-ids", "1, 1")
    assert json.loads(penalised.stdout)["token"] == 2
    for chain in ("Ban(['a'])", "DRY(1, breakers=['a'])"):
        assert_refused(run(*options, chain), "must name tokens by their ids")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (b"the,4\na,3", "expected a .npy array or JSON"),
        (b'{"the": 4, "a": ', "line 1 column 17"),
        (b'{"the": "4"}', "logit of 'the' must be a finite number"),
        (b'{"the": NaN}', "not NaN"),
        (b'{"the": true}', "not true"),
        (b'{"a": 1, "a": 2}', "'a' is given twice"),
        (b"{}", "no tokens"),
        (b"[" * 100_000, "nested too deeply"),
        (pickle.dumps([1.0]), "pickle"),
        (npy(np.array([{}], object)), "pickle is never loaded"),
        (npy(np.zeros(50))[:-9], "cut short"),
        (npy(np.zeros((2, 3))), "shape (2, 3)"),
        (npy(np.array(["a"])), "must be numbers"),
        (npy(np.array([1, np.nan])), "NaN"),
    ],
    ids=range(15),
)
def test_a_bad_logits_file_is_refused(tmp_path, content, words):
    (tmp_path / "bad").write_bytes(content)
    assert_refused(run("explain", "--logits", tmp_path / "bad"), words)


def test_explain_needs_one_source():
    assert_refused(run("explain"), "either a PROMPT or --logits")
    assert_refused(run("explain", "--logits", "missing.npy"), "cannot read missing.npy")


def test_stages_lists_them_all(plugin):
    listing = run("stages", "--plugin", plugin).stdout
    for name, cls in STAGES.items():
        assert f"  {name}(" in listing
        assert all(
            f"{parameter}: {domain}" in listing for parameter, domain in cls.domains().items()
        )
    assert "Only(token)\n    Keep one id." in listing


def test_audit_sets_the_exit_status_for_ci():
    assert run("audit", "llama-cli --top-k 1", "--expect", "argmax").exit_code == 0
    result = run("audit", "-", "--expect", "argmax", "--json", input="PARAMETER temperature 2")
    assert result.exit_code == 3
    data = json.loads(result.stdout)
    assert (data["engine"], data["verdict"]) == ("ollama", "random")
    assert [stage["origin"] for stage in data["stages"]] == ["default", "default", "stated"]


def test_audit_lays_settings_over_the_models_own(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    (tmp_path / "generation_config.json").write_text('{"repetition_penalty": 1.1}')
    options = ["audit", '{"temperature": 0}', "--engine", "vllm"]
    alone, over = run(*options).stdout, run(*options, "--model", tmp_path).stdout
    assert "Verdict: argmax" in alone
    assert "were not read" in alone
    assert "repetition_penalty 1.1  (the model's own)" in over
    assert "Verdict: deterministic" in over
    assert "were not read" not in over


def test_audit_takes_a_chain_and_keeps_text_inert(plugin):
    assert "Verdict: unknown" in run("audit", "Only(1) | Greedy()", "--plugin", plugin).stdout
    assert "Verdict: argmax" in run("audit", "TopK(40) | TopP(0.02)").stdout
    assert "\x1b" not in run("audit", '{"\\u001b[2J": 1}', "--engine", "vllm").stdout
    assert_refused(run("audit", "missing.json"), "no file or folder")
    assert_refused(run("audit", "no-such/model"), "nor a model on the hub")


def test_convert_refuses_to_be_inexact_unless_told():
    options = ["convert", "llama-cli --temp 0.7", "--to", "vllm"]
    refused, accepted = run(*options), run(*options, "--nearest")
    assert (refused.exit_code, refused.stdout, accepted.exit_code) == (3, "", 0)
    assert "the order differs" in refused.stderr
    assert json.loads(accepted.stdout)["temperature"] == 0.7
    assert_refused(run(*options[:3], "kobold"), "unknown engine")


def test_every_command_stops_at_a_part_that_was_not_read(model_folder):
    text = "llama-server --temp 0 $MORE"
    assert run("audit", text, "--expect", "argmax").exit_code == 3
    refused = run("convert", text, "--to", "llama.cpp")
    assert (refused.exit_code, refused.stdout, "$MORE" in refused.stderr) == (3, "", True)
    assert run("convert", text, "--to", "llama.cpp", "--nearest").exit_code == 0
    for command in ("generate", "explain"):
        assert_refused(run(command, "Hi", "--model", model_folder, "--settings", text), "$MORE")


def test_settings_that_no_chain_holds_are_refused_with_the_nearest_chain(model_folder):
    result = run("generate", "Hi", "--model", model_folder, "--settings", "m.generate(num_beams=2)")
    assert_refused(result, "num_beams")
    assert "--chain 'Greedy()'" in result.stderr


def test_audit_tells_python_from_a_chain_and_picks_a_model():
    assert run("audit", "SamplingParams(temperature=0)", "--expect", "argmax").exit_code == 0
    assert run("audit", "model.generate(ids, do_sample=False)", "--expect", "argmax").exit_code == 0
    assert run("audit", "model.generate(ids)", "--expect", "argmax").exit_code == 3
    assert run("audit", "top_k=1", "--engine", "vllm", "--expect", "argmax").exit_code == 0
    presets = "[cold]\ntemp = 0\n[warm]\ntemp = 1"
    assert_refused(run("audit", presets), "cold, warm")
    assert run("audit", presets, "--pick", "cold", "--expect", "argmax").exit_code == 0
    assert_refused(run("audit", "Greedy()", "--pick", "cold"), "--pick")


def test_generate_and_explain_take_settings(generate, model_folder):
    options = ["Hi", "--model", model_folder, "--settings", "llama-cli --top-k 9 --min-p 0 -s 5"]
    result = run("generate", *options, "--max-tokens", 30)
    chain = "TopK(9) | TopP(0.95) | Temperature(0.8)"
    assert result.stdout == generate("Hi", "--seed", 5, chain=chain).stdout
    assert json.loads(run("explain", *options, "--json").stdout)["chain"] == chain
    assert_refused(generate(*options), "either --chain or --settings")
