"""Each level of instructions in the library, and the choice between them."""

import json
import shutil
import subprocess
import sys

import pytest
from files import ROOT
from hypothesis import assume, given
from hypothesis import strategies as st
from like_reference import is_like_reference
from strategies import calls

from logitsieve.backends.cpu import loading, workspace
from logitsieve.backends.cpu.targets import TARGETS, this_platform

LEVELS = TARGETS[this_platform()].levels
RELEASE = ROOT / "tests" / "release"
PINNED = json.loads((RELEASE / "v2" / "tokens.json").read_text())
DRAW_ALL = """
import json, sys, scenes
from logitsieve.backends.cpu import loading, targets
level = loading.best_level(targets.TARGETS[targets.this_platform()].levels)
asked = json.load(sys.stdin).items()
tokens = {key: {kind: scenes.tokens_of(key, kind, "cpu") for kind in kinds} for key, kinds in asked}
print(json.dumps([level.name, tokens]))
"""


@pytest.fixture(params=LEVELS[1:], ids=lambda level: level.name)
def slower_level(request, monkeypatch):
    """The other tests run the fastest level that this processor has."""
    if LEVELS.index(request.param) <= LEVELS.index(loading.best_level(LEVELS)):
        pytest.skip("this processor lacks it, or the other tests run it")
    monkeypatch.setattr(loading, "best_level", lambda _: request.param)
    monkeypatch.setattr(workspace._local, "workspace", None)
    loading._load.cache_clear()
    yield
    loading._load.cache_clear()


@pytest.mark.sampled(2)
@given(call=calls(), seed=st.integers(0, 2**64 - 1))
def test_a_slower_level_is_like_the_reference(slower_level, call, seed):
    assume(is_like_reference(call, seed, "cpu"))


@pytest.mark.slow
@pytest.mark.skipif(
    this_platform() != "linux-x86_64" or not shutil.which("qemu-x86_64"),
    reason="`make test-old-cpu` installs qemu",
)
@pytest.mark.parametrize(
    ("processor", "level"),
    [
        ("Nehalem", "baseline"),  # The oldest that NumPy runs on.
        ("SandyBridge", "baseline"),
        ("Haswell,-xsave", "baseline"),  # The system would not save the wide registers.
        ("Haswell", "avx2"),
    ],
)
def test_an_older_processor_gives_the_same_tokens(processor, level):
    command = ["qemu-x86_64", "-cpu", processor, sys.executable, "-c", DRAW_ALL]
    result = subprocess.run(
        command, cwd=RELEASE, input=json.dumps(PINNED), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == [level, PINNED]
