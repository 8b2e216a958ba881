"""Building a platform's libraries, each in a process of its own."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from logitsieve.backends.cpu.build.linker import link_command
from logitsieve.backends.cpu.loading import LIBRARIES, PRECISIONS, KernelError, library_name
from logitsieve.backends.cpu.targets import TARGETS

# PYTHONPATH would not do: pip's build isolation drops the folder of an earlier editable install.
_COMPILE = """
import sys
sys.path.insert(0, sys.argv[1])
from logitsieve.backends.cpu.build.compiler import write_objects
write_objects(*sys.argv[2:])
"""


def build_libraries(platform: str, folder: Path = LIBRARIES, portable: bool = False) -> list[Path]:
    """Build those that the folder lacks, remove its stale ones, and give their paths."""
    if platform not in TARGETS:
        raise KernelError(f"there is no kernel for {platform}, only for {', '.join(TARGETS)}")
    paths = {precision: folder / library_name(precision, platform) for precision in PRECISIONS}
    if missing := [precision for precision, path in paths.items() if not path.exists()]:
        link = link_command(TARGETS[platform].zig, portable)
        for module in ["numba", *{"ziglang"}.intersection(link)]:
            if importlib.util.find_spec(module) is None:
                raise KernelError(
                    f"building the kernel needs {module}, which is not installed: install "
                    "logitsieve again, which builds the kernel with its own copy"
                )
        folder.mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda one: _build(one, platform, link, paths[one]), missing))
        for stale in {*folder.glob(f"kernel-*-{platform}-*")} - {*paths.values()}:
            stale.unlink()
    return list(paths.values())


def _build(precision: str, platform: str, link: list[str], path: Path) -> None:
    # Beside the library, so that it can be moved into place whole.
    with tempfile.TemporaryDirectory(dir=path.parent, prefix="building-") as scratch:
        source = str(Path(__file__).parents[4])
        _run([sys.executable, "-c", _COMPILE, source, precision, platform], scratch)
        objects = [f"{level.name}.o" for level in TARGETS[platform].levels]
        _run([*link, "-o", path.name, *objects, "-lm"], scratch)
        if library_name(precision, platform) != path.name:
            raise KernelError("the kernel's source changed while it was being built")
        Path(scratch, path.name).replace(path)


def _run(command: list[str], folder: str) -> None:
    # Numba's settings would change the code.
    variables = {name: value for name, value in os.environ.items() if name[:6] != "NUMBA_"}
    result = subprocess.run(command, cwd=folder, env=variables, capture_output=True)
    if result.returncode:
        said = result.stderr.decode(errors="replace").strip()[-2000:]
        raise KernelError(f"the kernel could not be built: {said or f'status {result.returncode}'}")
