"""Every public name has a docstring that lists exactly its arguments.

The source is read with `ast`, since some adapters import an engine that may not be installed.
"""

import ast
import doctest
import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import logitsieve as ls
from logitsieve.explaining.reports import StageReport, TokenReport
from logitsieve.probing.report import Miss
from logitsieve.settings.auditing.report import Link
from logitsieve.settings.auditing.search import Counterexample
from logitsieve.settings.findings import Finding
from logitsieve.stages.base import STAGES
from scripts.site_api import defining_module

# Users read these and do not make them, so they list attributes in place of arguments.
RESULTS = [
    ls.Audit, ls.Context, ls.Conversion, ls.Draw, ls.Explanation, ls.Model, ls.Reply, ls.Scored,
    ls.Settings, ls.Verified, ls.classic.Candidate, Counterexample, Finding, Link, StageReport,
    TokenReport, ls.Probe, Miss,
]  # fmt: skip
PACKAGE = Path(ls.__file__).parent


def definitions_in(path):
    return ast.parse(Path(path).read_text(encoding="utf-8")).body


def find(body, name):
    return next((node for node in body if getattr(node, "name", None) == name), None)


def public_definitions():
    exported = [getattr(module, name) for module in (ls, ls.classic) for name in module.__all__]
    for one in dict.fromkeys(exported + RESULTS):
        if not inspect.ismodule(one):
            yield one.__name__, find(definitions_in(defining_module(one).__file__), one.__name__)
    for path in sorted(PACKAGE.glob("adapters/[!_]*.py")):
        body = definitions_in(path)
        assigned = {ast.unparse(n.targets[0]): n.value for n in body if isinstance(n, ast.Assign)}
        for name in ast.literal_eval(assigned["__all__"]):
            yield f"{path.stem}.{name}", find(body, name)


def public_methods(node):
    """A built-in stage's methods are left out: only the backends call them."""
    if not isinstance(node, ast.ClassDef) or node.name in STAGES:
        return []
    methods = [one for one in node.body if isinstance(one, ast.FunctionDef)]
    names = dict.fromkeys(m.name for m in methods if m.name[0] != "_" or m.name == "__call__")
    return [find(methods, name) for name in names]  # A property's getter comes before its setter.


def arguments_of(node):
    if isinstance(node, ast.ClassDef):
        init = find(node.body, "__init__")
        return arguments_of(init) if init else fields_of(node)
    given = node.args
    names = [one.arg for one in given.posonlyargs + given.args if one.arg not in ("self", "cls")]
    names += [f"*{given.vararg.arg}"] if given.vararg else []
    names += [one.arg for one in given.kwonlyargs]
    return names + ([f"**{given.kwarg.arg}"] if given.kwarg else [])


def fields_of(node):
    names = [one.target.id for one in node.body if isinstance(one, ast.AnnAssign)]
    names = [] if node.name == "Stage" else names  # Its `initial_state` is set by subclasses.
    return [name for name in names if not name.startswith("_")]


def entries(docstring, heading):
    section = re.search(rf"^{heading}:\n((?: {{4}}.*\n?)+)", docstring, re.MULTILINE)
    return re.findall(r"^ {4}(\S.*?)(?:: \S.*)?$", section[1], re.MULTILINE) if section else []


PUBLIC = dict(public_definitions())
PUBLIC |= {f"{name}.{m.name}": m for name, node in PUBLIC.items() for m in public_methods(node)}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_starts_with_a_summary_of_one_line(name):
    summary = (ast.get_docstring(PUBLIC[name]) or "").partition("\n\n")[0]
    assert summary.endswith(".")
    assert "\n" not in summary


@pytest.mark.parametrize("name", [n for n in PUBLIC if n not in {r.__name__ for r in RESULTS}])
def test_args_names_exactly_the_arguments(name):
    node = PUBLIC[name]
    assert entries(ast.get_docstring(node) or "", "Args") == arguments_of(node)


@pytest.mark.parametrize("cls", RESULTS)
def test_attributes_names_exactly_the_fields(cls):
    node = PUBLIC[cls.__name__]
    fields = vars(ls.explain([0.0], "")) if cls is ls.Explanation else fields_of(node)
    listed = entries(ast.get_docstring(node) or "", "Attributes")
    assert sorted(listed) == sorted(name for name in fields if not name.startswith("_"))


@pytest.mark.parametrize("name", PUBLIC)
def test_examples_are_under_their_heading(name):
    """Elsewhere, Markdown would show `>>>` as a quotation."""
    before, _, _ = (ast.get_docstring(PUBLIC[name]) or "").partition("\nExamples:\n")
    assert ">>>" not in before


@pytest.mark.parametrize(
    "name", [name for name in ls.__all__ if inspect.isclass(getattr(ls, name))]
)
def test_the_examples_of_a_public_class_run(name):
    """pytest does not collect them, since the class names another module than its own."""
    cls = getattr(ls, name)
    names = vars(defining_module(cls)) | {"ls": ls, "np": np}
    for example in doctest.DocTestFinder().find(cls, module=False, globs=names):
        assert not doctest.DocTestRunner().run(example).failed
