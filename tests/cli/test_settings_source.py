"""The commands that take an engine's settings."""

import json

from commands import assert_refused, run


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


def test_generate_and_explain_take_settings(generate, model_folder):
    options = ["Hi", "--model", model_folder, "--settings", "llama-cli --top-k 9 --min-p 0 -s 5"]
    result = run("generate", *options, "--max-tokens", 30)
    chain = "TopK(9) | TopP(0.95) | Temperature(0.8)"
    assert result.stdout == generate("Hi", "--seed", 5, chain=chain).stdout
    assert json.loads(run("explain", *options, "--json").stdout)["chain"] == chain
    assert_refused(generate(*options), "either --chain or --settings")
