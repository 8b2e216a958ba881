"""`generate` and `chat` with a model that thinks."""

import sys

import pytest
import tiny_models
from commands import assert_refused, run


@pytest.fixture
def prompts(actor, monkeypatch):
    """Those that the commands' model is given."""
    seen = []

    def script(prompt):
        seen.extend([prompt] * (prompt not in seen))
        return "Yes" if prompt.endswith("</think>\n\n") else "<think>\nSo \x1b.\n</think>\n\nYes"

    model = actor("qwen3", script, "</think>Yes")
    for command in ("generate", "chat"):
        monkeypatch.setattr(
            sys.modules[f"logitsieve.cli.{command}"], "open_model", lambda *_: model
        )
    return seen


@pytest.mark.usefixtures("prompts")
def test_only_the_answer_goes_to_stdout():
    result = run("generate", color=True)
    assert result.stdout == "Yes\n"
    assert "\x1b[2mS\x1b[0m" in result.stderr
    assert "So \\x1b.\n" in run("generate").stderr
    bounded = run("generate", "--thinking-budget", 2, "--thinking-chain", "Greedy()")
    assert (bounded.stdout, "So" in bounded.stderr) == ("Yes\n", False)
    assert "Between('<think>', '</think>'" in bounded.stderr.replace('"', "'")
    cut = run("generate", "--max-tokens", 4)
    assert (cut.stdout, "had not begun its answer" in cut.stderr) == ("\n", True)
    assert_refused(run("generate", "--thinking", "maybe"), "on, off or one of")


def test_think_switches_a_chat_and_no_reasoning_enters_the_next_prompt(prompts):
    result = run("chat", input="Hi\n/think low\n/think off\nMore\n/think\n/why yes\n")
    assert result.stdout.startswith("Yes\nYes\nToken 1 of the reply")
    assert (result.stderr.count("So "), result.stderr.count("thinking: off")) == (1, 2)
    assert "takes no effort" in result.stderr
    assert "assistant\nYes<|im_end|>" in prompts[-1]
    assert "So " not in prompts[-1]


def test_the_commands_say_where_the_chain_came_from(tmp_path):
    stated = {"do_sample": True, "temperature": 0.6, "num_beams": 2}
    folder = tiny_models.scripted(tmp_path, generation=stated)
    told = (
        "chain: Temperature(0.6)\nfrom: the model's generation_config.json, without its num_beams\n"
    )
    assert run("generate", "--model", folder, "--max-tokens", 1).stderr.startswith(told)
    assert run("chat", "--model", folder, input="").stderr.startswith(told)
    assert (
        "from:" not in run("generate", "--model", folder, "--chain", "", "--max-tokens", 1).stderr
    )
    assert_refused(run("generate", "--model", folder, "--gpu-layers", 2), "for GGUF files")
