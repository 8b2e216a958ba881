"""Runs the examples in the README and the docs, with a tiny model in place of the real one."""

import doctest
import re
import shlex
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from logitsieve.cli import app
from logitsieve.stages.base import STAGES
from scripts import engine_table

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SMALLER = {
    "compare": ["--prompts", "2", "--max-tokens", "4"],
    "play": ["--port", "0", "--no-browser"],
}


@pytest.fixture
def _sandbox(any_model_is_tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("logitsieve.playground.loading.Loader.start", lambda self: self.run())
    monkeypatch.setattr("uvicorn.Server.run", lambda *_: None)  # It would serve for ever.


def run_command(line):
    words = shlex.split(line.replace("\\\n", ""), comments=True)
    words += SMALLER.get(words[1], [])
    result = CliRunner().invoke(app, words[1:], catch_exceptions=False)
    assert result.exit_code == 0, f"{line}\n{result.output}"
    return result.stdout


@pytest.mark.usefixtures("_sandbox")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, request):
    if page.name == "gpu.md":
        request.getfixturevalue("gpu")
    names = {}
    blocks = re.findall(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', page.read_text(), re.M | re.S)
    for language, title, text in blocks:
        if title:
            Path(title).write_text(text)
        elif language == "python":
            # `make test-engines` runs the example that needs llama.cpp.
            if "llama_cpp" in text or ("CUDAGraph" in text and not torch.cuda.is_available()):
                compile(text, page.name, "exec")
                continue
            exec(compile(text, page.name, "exec"), names)
        elif language == "pycon":
            text = text.replace("\n\n", "\n<BLANKLINE>\n")
            example = doctest.DocTestParser().get_doctest(text, names, page.name, page.name, 0)
            assert not doctest.DocTestRunner().run(example, clear_globs=False).failed
            names = example.globs
        elif language == "sh":
            for line in re.findall(r"^logitsieve (?:.*\\\n)*.*", text, re.M):
                run_command(line)
        elif language == "console":  # The output is shown, and must be what is printed.
            for line, output in re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:[^$].*\n|\n)*)", text, re.M):
                assert run_command(line).strip() == output.strip()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_table_of_engines_is_current():
    page = (ROOT / "docs" / "engines.md").read_text()
    assert engine_table.updated(page) == page, "run: make docs"


def test_every_stage_is_documented():
    page = (ROOT / "docs" / "stages.md").read_text()
    assert [name for name in STAGES if f"`{name}(" not in page] == []
