"""Finding the built kernel, building it again, and what happens when there is none."""

import ast
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from commands import run
from files import ROOT
from processes import python

import logitsieve as ls
from logitsieve.backends import cpu
from logitsieve.backends.cpu import loading
from logitsieve.backends.cpu.backend import address_of

PACKAGE = Path(ls.__file__).parent
DRAW = """
    import warnings, numpy as np, logitsieve as ls
    warnings.simplefilter("always")
    for row in np.float32([1, 9, 2]), np.float64([[1, 9, 2]] * 2):
        print(ls.sample(row, "Greedy()"), ls.Sampler("Mirostat(0)")(row))
    ls.sample(row, "Greedy()", backend="cpu")
"""


@pytest.fixture
def package(tmp_path):
    """A copy of the package, for PYTHONPATH=tmp_path."""
    ignore = shutil.ignore_patterns("__pycache__")
    return Path(shutil.copytree(PACKAGE, tmp_path / "logitsieve", ignore=ignore))


def change(package, name, old, new):
    text = (package / name).read_text()
    assert old in text
    (package / name).write_text(text.replace(old, new, 1))


def assert_uses_the_reference(folder, cause):
    result = python(DRAW, PYTHONPATH=folder)
    assert result.stdout == "1 1\n[1 1] [1 1]\n"
    (warning,) = [line for line in result.stderr.splitlines() if "Warning" in line]
    assert "reference backend" in warning
    assert cause in warning
    assert "the CPU backend cannot run" in result.stderr.splitlines()[-1]


def test_the_kernel_runs_without_numba_and_after_a_change_that_it_does_not_hold(package):
    change(package, "stages/rank.py", "FLAT_CURVE =", "# A comment.\nFLAT_CURVE =")
    for name in ("numba", "llvmlite"):
        (package.parent / f"{name}.py").write_text("raise ImportError")
    result = python(DRAW, PYTHONPATH=package.parent)
    assert (result.stdout, result.stderr) == ("1 1\n[1 1] [1 1]\n", "")


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("stages/rank.py", "FLAT_CURVE = 1e-6", "FLAT_CURVE = 1e-5"),
        ("stages/op.py", "    TOP_K =", "    NEW = auto()\n    TOP_K ="),
        ("backends/cpu/kernels/gumbel_max.py", "FEW = 64", "FEW = 65"),
    ],
)
def test_a_kernel_that_is_older_than_its_source_never_runs(package, name, old, new):
    change(package, name, old, new)
    assert_uses_the_reference(package.parent, "older than its source: run `logitsieve compile`")


def test_a_missing_or_damaged_kernel_warns_once_and_raises_if_named(package):
    libraries = list(package.glob("backends/cpu/lib/kernel-*"))
    for path in libraries:
        path.write_bytes(b"not a library")
    assert_uses_the_reference(package.parent, "does not load")
    for path in libraries:
        path.unlink()
    assert_uses_the_reference(package.parent, "was not built")


def test_kernels_take_nothing_from_outside_their_digest():
    covered = ("kernels", "build", "layout", "structs", "constants", "targets")
    backend = PACKAGE / "backends" / "cpu"
    compiled = [backend / "build" / f"{name}.py" for name in ("functions", "memory", "vectors")]
    for path in [*backend.glob("kernels/*.py"), *compiled, backend / "layout.py"]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("logitsieve"):
                assert node.module.removeprefix(f"{cpu.__name__}.").startswith(covered), path


def test_compile_prints_the_paths():
    result = run("compile")
    assert result.exit_code == 0
    assert sorted(map(Path, result.stdout.splitlines())) == sorted(loading.LIBRARIES.glob("kern*"))


@pytest.mark.slow
def test_a_failed_compile_names_the_cause_and_keeps_the_old_files(package):
    change(package, "backends/cpu/kernels/gumbel_max.py", "FEW = 64", "FEW = undefined_name")
    before = set(package.glob("backends/cpu/lib/*"))
    result = python("from logitsieve.cli import app; app(['compile'])", PYTHONPATH=package.parent)
    assert (result.returncode, result.stdout) == (1, "")
    assert "undefined_name" in result.stderr
    assert set(package.glob("backends/cpu/lib/*")) == before


def build_wheel(project, folder):
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "-d", folder]
    result = subprocess.run(command, cwd=project, capture_output=True, text=True, check=True)
    (wheel,) = folder.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(folder)
    return wheel.name, result.stderr


@pytest.mark.slow
def test_an_install_succeeds_where_the_kernel_cannot_be_built(package, tmp_path):
    change(package, "backends/cpu/kernels/gumbel_max.py", "FEW = 64", "FEW = undefined_name")
    (source := tmp_path / "project" / "src").mkdir(parents=True)
    shutil.move(package, source)
    for name in ("pyproject.toml", "hatch_build.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source.parent)
    name, said = build_wheel(source.parent, tmp_path / "wheel")
    assert name.endswith("-py3-none-any.whl")
    assert "slow reference backend" in said
    assert_uses_the_reference(tmp_path / "wheel", "was not built")


@pytest.mark.slow
def test_a_wheel_holds_kernels_that_run(tmp_path):
    name, _ = build_wheel(ROOT, tmp_path)
    assert "-py3-none-" in name
    assert not name.endswith("-any.whl")
    result = python(DRAW + "    print(ls.__file__)", PYTHONPATH=tmp_path)
    assert result.stderr == ""
    assert result.stdout.startswith(f"1 1\n[1 1] [1 1]\n{tmp_path}")


def test_an_arrays_address_is_where_numpy_says():
    table = np.arange(12.0).reshape(3, 4)
    for array in (table, table[::-1], table[1, 2:], np.broadcast_to(table, (2, 3, 4))):
        assert address_of(array) == array.ctypes.data
