"""Settings shaped like those in bug reports give their true verdict."""

import json

import pytest
from files import CASES

import logitsieve as ls

FOLDER = CASES / "pasted"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
DECLINED = {
    "comment-inside-command.sh": "# -c 16384",
    "generate-with-model-defaults.txt": "do_sample is not stated",
    "lmstudio-preset.json": "llm.prediction.temperature",
    "shell-default-var.txt": "${TEMP:-0.6}",
    "shell-unset-var.sh": "$EXTRA_ARGS",
    "sillytavern-no-engine.json": "name the engine",
}
SAVINGS = {
    "as it is": lambda text: text,
    "BOM and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n"),
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
    "no last newline": str.rstrip,
    "a title": lambda text: "Here's what I use\n\n" + text,
    "a label": lambda text: "Settings:\n" + text,
    "indented": lambda text: "".join(f"    {line}" for line in text.splitlines(keepends=True)),
    "Markdown": lambda text: f"It's slow (why?):\n```sh\n{text.rstrip()}\n```\nThat's all.\n",
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("name", EXPECTED)
def test_pasted_settings(name, saving, tmp_path):
    expected, path = EXPECTED[name], tmp_path / name
    path.write_bytes(SAVINGS[saving]((FOLDER / name).read_text()).encode())
    try:
        settings = ls.load_settings(path, expected.get("named_engine"))
        result = ls.audit(settings)
    except ValueError as error:
        result = error
    if name in DECLINED:
        assert expected["may_decline"]
        assert isinstance(result, ValueError) or result.verdict == "unknown"
        assert DECLINED[name] in str(result)
    else:
        assert not isinstance(result, ValueError), result
        assert (result.verdict, result.engine) == (expected["verdict"], expected["engine"]), result
        assert expected.get("stated", {}).items() <= settings.stated.items()
