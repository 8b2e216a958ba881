import signal
import subprocess
import sys

import pytest
import torch
from commands import CHAIN, PLUGIN, assert_refused

import logitsieve as ls
from logitsieve.adapters.transformers import generate_kwargs
from logitsieve.support.terminal import inert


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
    for name in [name for name in sys.modules if name.startswith("logitsieve.generation.transf")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert_refused(generate(), 'pip install ".[hf]"')


@pytest.mark.slow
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
