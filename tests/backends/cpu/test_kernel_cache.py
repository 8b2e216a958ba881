"""The store of compiled kernels, and what happens when there is no kernel to be had."""

import ast
import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
from processes import python
from typer.testing import CliRunner

import logitsieve as ls
from logitsieve.backends import cpu
from logitsieve.backends.cpu.backend import address_of
from logitsieve.backends.cpu.build import cache
from logitsieve.cli import app

PACKAGE = Path(ls.__file__).parent
DRAW = """
import sys, numpy as np, logitsieve as ls
row = [9, 1, 2, 3]
print([ls.sample(np.array(row, kind), "Greedy()", backend="cpu") for kind in {kinds}], end=" ")
print("numba" in sys.modules)
"""
DRAW_SINGLE, DRAW_BOTH = DRAW.format(kinds=["f4"]), DRAW.format(kinds=["f4", "f8"])


@pytest.fixture
def filled(tmp_path):
    """A cache folder for NUMBA_CACHE_DIR, and its files for float32 and float64."""
    (folder := tmp_path / "cache" / "logitsieve").mkdir(parents=True)
    return folder.parent, *(Path(shutil.copy(path, folder)) for path in cpu.fill_cache())


@pytest.fixture
def package(tmp_path):
    """A copy of the package, for PYTHONPATH=tmp_path."""
    ignore = shutil.ignore_patterns("__pycache__")
    return Path(shutil.copytree(PACKAGE, tmp_path / "logitsieve", ignore=ignore))


def assert_silently_prints(result, text):
    assert (result.stdout, result.stderr) == (text, "")


def test_a_warm_process_neither_compiles_nor_imports_numba(filled):
    folder, *files = filled
    before = [path.stat().st_ino for path in files]
    assert_silently_prints(python(DRAW_BOTH, NUMBA_CACHE_DIR=folder), "[0, 0] False\n")
    assert [path.stat().st_ino for path in files] == before


def test_a_failed_write_costs_only_time(filled):
    folder, single, double = filled
    double.unlink()
    full_disk = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))"
    result = python(full_disk + DRAW_BOTH, NUMBA_CACHE_DIR=folder, PYTHONDONTWRITEBYTECODE=1)
    assert_silently_prints(result, "[0, 0] False\n")
    assert list(single.parent.iterdir()) == [single]


def test_a_damaged_file_is_compiled_again(filled):
    """Neither an odd process nor Numba's settings for debugging may get in the compiler's way."""
    folder, single, _ = filled
    data = single.read_bytes()
    single.write_bytes(data[:5000] + bytes(4096) + data[9096:])
    odd_process = """if True:
        import os, sys, tempfile, logitsieve
        with tempfile.TemporaryDirectory() as gone:
            os.chdir(gone)
        sys.path.append(None)
        sys.stderr = type("Log", (), {"write": sys.stderr.write, "flush": sys.stderr.flush})()
    """.rstrip()
    variables = {"NUMBA_CACHE_DIR": folder, "NUMBA_DISABLE_JIT": 1, "NUMBA_DUMP_IR": 1}
    result = python(odd_process + DRAW_SINGLE, **variables)
    assert_silently_prints(result, "[0] False\n")
    assert cache.unsealed(single.name, single.read_bytes())


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, _: b"",
        lambda data, _: data[:20],
        lambda data, _: data[:-1],
        lambda data, _: data + b"\0",
        lambda data, _: data[:999] + bytes([data[999] ^ 1]) + data[1000:],
        lambda _, other: other,
    ],
)
def test_any_damage_counts_as_missing(damage, filled, monkeypatch):
    folder, single, double = filled
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(folder))
    assert cache.read(double.name)[1] == double
    double.write_bytes(damage(double.read_bytes(), single.read_bytes()))
    assert cache.read(double.name) is None


def test_files_are_for_all_users_and_the_oldest_go(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    (tmp_path / "logitsieve").mkdir()
    (bystander := tmp_path / "logitsieve" / "notes.txt").touch()
    paths = []
    for age in range(cache.MOST_FILES + 3):
        paths.append(cache.write(f"kernel-float32-{age}", b"code"))
        os.utime(paths[-1], (age, age))
    assert set(bystander.parent.iterdir()) == {bystander, *paths[3:]}
    assert stat.S_IMODE(paths[-1].stat().st_mode) == stat.S_IMODE(bystander.stat().st_mode)


def test_the_key_holds_what_the_kernel_is_made_from_and_no_more(package):
    def key(**variables):
        code = f"import numpy, {cache.__name__} as cache; print(cache.key_for(numpy.dtype('f')))"
        result = python(code, PYTHONPATH=package.parent, PYTHONDONTWRITEBYTECODE=1, **variables)
        assert result.stdout.startswith("kernel-float32-"), result.stderr
        return result.stdout

    def change(name, old, new):
        text = (package / name).read_text()
        assert old in text
        (package / name).write_text(text.replace(old, new, 1))
        return key()

    first = key()
    assert change("stages/rank.py", "FLAT_CURVE =", "# A comment.\nFLAT_CURVE =") == first
    keys = [
        first,
        change("stages/rank.py", "FLAT_CURVE = 1e-6", "FLAT_CURVE = 1e-5"),
        change("stages/op.py", "    TOP_K =", "    NEW = auto()\n    TOP_K ="),
        change("backends/cpu/kernels/race.py", "FEW = 64", "FEW = 65"),
        key(NUMBA_CPU_NAME="generic"),
    ]
    assert len(set(keys)) == len(keys)


def test_kernels_take_nothing_from_outside_their_key():
    keyed = ("kernels", "jit", "layout", "structs", "constants")
    backend = PACKAGE / "backends" / "cpu"
    compiled = [backend / "jit" / f"{name}.py" for name in ("functions", "memory", "vectors")]
    for path in [*backend.glob("kernels/*.py"), *compiled, backend / "layout.py"]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("logitsieve"):
                assert node.module.removeprefix(f"{cpu.__name__}.").startswith(keyed), path


def test_the_users_folder_serves_where_the_package_is_read_only(package, filled):
    """A file stands where a folder would go, which stops even root from making it."""
    (package / "backends" / "cpu" / "__pycache__").touch()
    folder, single, _ = filled
    code = DRAW_SINGLE + "print(ls.backends.cpu.jit.cache.write('kernel-float0', b'').parent)"
    result = python(code, PYTHONPATH=package.parent, XDG_CACHE_HOME=folder, NUMBA_CACHE_DIR=None)
    assert_silently_prints(result, f"[0] False\n{single.parent}\n")


def test_it_runs_with_nowhere_to_write_and_no_python_to_start(package):
    (blocked := package / "backends" / "cpu" / "__pycache__").touch()
    places = {"HOME": blocked, "XDG_CACHE_HOME": blocked, "NUMBA_CACHE_DIR": None}
    result = python(
        "import sys; sys.executable = ''" + DRAW_SINGLE, PYTHONPATH=package.parent, **places
    )
    assert_silently_prints(result, "[0] True\n")


def test_without_source_files_to_key_it_there_is_no_cache(filled, monkeypatch):
    folder, single, _ = filled
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(folder))
    monkeypatch.setattr(cache, "_BACKEND", folder / "package.zip" / "cpu")
    assert cache.read(single.name) is None
    with pytest.raises(OSError, match="without the source files"):
        cache.write(single.name, b"code")


def test_the_compile_command(filled, monkeypatch):
    folder, *files = filled
    shutil.rmtree(folder)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(folder))
    result = CliRunner().invoke(app, ["compile"])
    assert (result.exit_code, result.stdout.splitlines()) == (0, list(map(str, files)))
    assert all(cache.read(path.name) for path in files)

    monkeypatch.setenv("NUMBA_CACHE_DIR", str(files[0]))
    result = CliRunner().invoke(app, ["compile"])
    assert (result.exit_code, result.stdout) == (1, "")
    assert "cannot store the kernels" in result.stderr


@pytest.mark.parametrize(
    ("broken", "source", "cause"),
    [
        ("numba", "raise ImportError('Numba needs NumPy 1')", "Numba needs NumPy 1"),
        ("numba", "import os; os._exit(9)", "the compiler ended with 9"),
        ("llvmlite", "raise OSError('no libllvmlite.so')", "no libllvmlite.so"),
    ],
)
def test_without_a_kernel_auto_warns_once_and_cpu_raises(broken, source, cause, tmp_path):
    (tmp_path / f"{broken}.py").write_text(source)
    code = """
        import warnings, numpy as np, logitsieve as ls
        warnings.simplefilter("always")
        for row in np.float32([1, 9, 2]), np.float64([[1, 9, 2]] * 2):
            print(ls.sample(row, "Greedy()"), ls.Sampler("Mirostat(0)")(row))
        ls.sample(row, "Greedy()", backend="cpu")
    """
    result = python(code, PYTHONPATH=tmp_path, NUMBA_CACHE_DIR=tmp_path)
    assert result.stdout == "1 1\n[1 1] [1 1]\n"
    (warning,) = [line for line in result.stderr.splitlines() if "Warning" in line]
    assert "reference backend" in warning
    assert cause in warning
    assert "the CPU backend cannot run" in result.stderr.splitlines()[-1]


def test_a_program_that_ends_stops_its_compiler(tmp_path):
    (tmp_path / "numba.py").write_text("import time; time.sleep(300)")
    code = """
        import atexit, time
        atexit.register(lambda: print(process.wait(60)))
        from logitsieve.backends import cpu
        cpu.start_loading()
        while not cpu.jit.child._running:
            time.sleep(0.01)
        (process,) = cpu.jit.child._running
    """
    assert_silently_prints(python(code, PYTHONPATH=tmp_path, NUMBA_CACHE_DIR=tmp_path), "-9\n")


def test_an_arrays_address_is_where_numpy_says():
    table = np.arange(12.0).reshape(3, 4)
    for array in (table, table[::-1], table[1, 2:], np.broadcast_to(table, (2, 3, 4))):
        assert address_of(array) == array.ctypes.data
