"""Runs the examples in the README and the docs, with a tiny model, and builds the site."""

import ast
import doctest
import re
import shlex
import subprocess
import sys
from pathlib import Path

import actors
import httpx
import pytest
import tiny_models
import torch
import transformers
from files import PAGES, ROOT, page_with
from typer.testing import CliRunner

import logitsieve as ls
from benchmarks.simulated_server import SimulatedServer
from logitsieve.cli import app
from logitsieve.stages.base import STAGES
from scripts import engine_table

# The site must build without these, so importing any of them is made to fail.
ENGINES = ["llama_cpp", "mlx", "mlx_lm", "sglang", "torch", "transformers", "vllm"]
QUICK = ("index", "sampling", "models", "server", "stages")
SMALLER = {
    "compare": ["--prompts", "2", "--max-tokens", "4"],
    "serve": ["--port", "0"],
    "play": ["--port", "0", "--no-browser"],
}


@pytest.fixture
def _sandbox(any_model_is_tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("logitsieve.playground.loading.ModelLoader.start", lambda self: self.run())
    monkeypatch.setattr("uvicorn.Server.run", lambda *_: None)  # It would serve for ever.
    # `probe` gets a simulated server, whatever address an example names.
    simulated = httpx.MockTransport(SimulatedServer())
    monkeypatch.setattr("httpx.HTTPTransport", lambda **_: simulated)


@pytest.fixture
def _a_model_that_thinks(tmp_path, monkeypatch):
    script = ["\n", "<think>", "Hm.", "</think>", "No.", "<|im_end|>"]
    tokens = actors.FAMILIES["qwen3"] | {"template": actors.template("qwen3")}
    folder = tiny_models.scripted(tmp_path / "model", script, **tokens)
    for auto, own in (
        ("AutoModelForCausalLM", "GPT2LMHeadModel"),
        ("AutoTokenizer", "TokenizersBackend"),
    ):
        load = getattr(transformers, own).from_pretrained
        monkeypatch.setattr(
            getattr(transformers, auto), "from_pretrained", lambda _, f=load, **k: f(folder, **k)
        )


def run_command(line):
    words = shlex.split(line.replace("\\\n", ""), comments=True)
    words += SMALLER.get(words[1], [])
    result = CliRunner().invoke(app, words[1:], catch_exceptions=False)
    assert result.exit_code == 0, f"{line}\n{result.output}"
    return result.stdout


@pytest.mark.usefixtures("_sandbox")
@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.slow] * (page.stem not in QUICK)) for page in PAGES],
    ids=lambda page: page.name,
)
def test_examples_run(page, request):
    if 'backend="gpu"' in page.read_text():
        request.getfixturevalue("gpu")
    if "Qwen3-0.6B" in page.read_text():
        request.getfixturevalue("_a_model_that_thinks")
    names = {}
    blocks = re.findall(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', page.read_text(), re.M | re.S)
    for language, title, text in blocks:
        if title:
            Path(title).write_text(text)
        elif language == "python":
            # `make test-engines` runs the examples that need llama.cpp or mlx.
            needs_engine = "llama_cpp" in text or "mlx_lm" in text
            if "127.0.0.1:8432" in text:
                port = request.getfixturevalue("serve_api")().port
                text = text.replace("8432", str(port))
            if needs_engine or ("CUDAGraph" in text and not torch.cuda.is_available()):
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
    page = page_with(engine_table.START)
    assert engine_table.updated(page) == page, "run: make docs-figures"


def test_every_stage_is_documented():
    texts = [page.read_text() for page in PAGES]
    missing = ([name for name in STAGES if f"`{name}(" not in text] for text in texts)
    assert min(missing, key=len) == [], "one page must list every stage"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The text of each page. The build is strict, so a broken link or anchor fails it."""
    folder = tmp_path_factory.mktemp("site")
    program = f"import sys; sys.modules.update(dict.fromkeys({ENGINES})); "
    program += "from mkdocs.__main__ import cli; cli()"
    command = [sys.executable, "-c", program, "build", "--strict", "--site-dir", folder]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return {str(page.relative_to(folder)): page.read_text() for page in folder.rglob("*.html")}


@pytest.mark.slow
def test_the_reference_has_every_public_name(site):
    names = [*ls.__all__, *(f"classic.{name}" for name in ls.classic.__all__)]
    for path in (ROOT / "src" / "logitsieve" / "adapters").glob("[!_]*.py"):
        (listed,) = re.findall(r"^__all__ = (\[.*?\])", path.read_text(), re.M | re.S)
        names += [f"adapters.{path.stem}.{name}" for name in ast.literal_eval(listed)]
    reference = "".join(text for name, text in site.items() if name.startswith("api/"))
    assert [name for name in names if f'id="logitsieve.{name}"' not in reference] == []


@pytest.mark.slow
def test_the_site_loads_nothing_from_other_hosts(site):
    loads = r"""<(?:script|link|img|iframe)\b[^>]*\b(?:src|href)="(?:https?:)?//[^"]*"""
    assert re.findall(loads, "".join(site.values())) == []


@pytest.mark.slow
def test_chains_in_the_sites_tables_have_no_backslash(site):
    cells = re.findall(r"<td>.*?</td>", "".join(site.values()), re.S)
    assert [cell for cell in cells if "\\|" in cell] == []
    assert any(re.search(r"<code>\w+\([^<]*\) \| \w+\(", cell) for cell in cells)
