"""What an install asks for."""

import re
import subprocess
import sys
import tomllib

from files import ROOT
from packaging.requirements import Requirement

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
TEXTS = [*PROJECT["dependencies"], *sum(PROJECT["optional-dependencies"].values(), [])]  # noqa: RUF017
DECLARED = {one.name: one for one in map(Requirement, TEXTS)}
TRITON_OF_TORCH = {"2.13.0": "3.7.1"}
"""From the metadata of PyPI's torch for Linux. A CPU build asks for no Triton, so cannot say."""


def test_everything_imported_is_declared():
    source = "\n".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    imports = re.findall(
        r"^ *(?:import (\w+)(?:[.\w]*| as \w+)$|from (\w+)\S* import )", source, re.M
    )
    modules = {*map("".join, imports), *re.findall(r'require\("(\w+)', source)}
    names = {module.replace("_", "-") for module in modules - sys.stdlib_module_names}
    assert names - set(DECLARED) == {"ahocorasick", "llama-cpp", "yaml"}
    assert {"pyahocorasick", "llama-cpp-python", "pyyaml"} <= set(DECLARED)  # Their packages.


def test_packages_whose_private_parts_we_use_are_capped():
    for name in ("numba", "llvmlite", "llama-cpp-python", "sglang", "vllm"):
        assert "<" in {one.operator for one in DECLARED[name].specifier}


def test_the_pinned_triton_is_the_one_that_the_pinned_torch_needs():
    pins = dict(re.findall(r"^(\w+)==(\S+)", (ROOT / "constraints.txt").read_text(), re.M))
    assert pins["triton"] == TRITON_OF_TORCH[pins["torch"]]
    assert not DECLARED["triton"].marker.evaluate({"sys_platform": "darwin"})


def test_make_run_installs_only_what_it_needs():
    command = ["make", "--dry-run", "--always-make", "run"]
    plan = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert re.findall(r"--editable (.*) >", plan) == ['".[hf]"']
