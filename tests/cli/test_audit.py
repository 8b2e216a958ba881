"""`logitsieve audit`."""

import json
import sys

from commands import assert_refused, run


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


def test_audit_tells_python_from_a_chain_and_picks_a_model():
    assert run("audit", "SamplingParams(temperature=0)", "--expect", "argmax").exit_code == 0
    assert run("audit", "model.generate(ids, do_sample=False)", "--expect", "argmax").exit_code == 0
    assert run("audit", "model.generate(ids)", "--expect", "argmax").exit_code == 3
    assert run("audit", "top_k=1", "--engine", "vllm", "--expect", "argmax").exit_code == 0
    presets = "[cold]\ntemp = 0\n[warm]\ntemp = 1"
    assert_refused(run("audit", presets), "cold, warm")
    assert run("audit", presets, "--pick", "cold", "--expect", "argmax").exit_code == 0
    assert_refused(run("audit", "Greedy()", "--pick", "cold"), "--pick")
