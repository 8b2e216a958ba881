"""`logitsieve convert`."""

import json

from commands import assert_refused, run


def test_convert_refuses_to_be_inexact_unless_told():
    options = ["convert", "llama-cli --temp 0.7", "--to", "vllm"]
    refused, accepted = run(*options), run(*options, "--nearest")
    assert (refused.exit_code, refused.stdout, accepted.exit_code) == (3, "", 0)
    assert "the order differs" in refused.stderr
    assert json.loads(accepted.stdout)["temperature"] == 0.7
    assert_refused(run(*options[:3], "kobold"), "unknown engine")
