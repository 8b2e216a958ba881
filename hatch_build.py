"""Builds the CPU kernels into every wheel and editable install.

With LOGITSIEVE_PLATFORM set to a key of `TARGETS`, the wheel is a portable one for that platform.
"""

import os
import platform
import runpy
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCE = Path(__file__).with_name("src")
BACKEND = "logitsieve/backends/cpu"
# The package itself cannot be imported until the hook's requirements are installed.
targets = runpy.run_path(str(SOURCE / BACKEND / "targets.py"))
linker = runpy.run_path(str(SOURCE / BACKEND / "build" / "linker.py"))
CHOSEN = os.environ.get("LOGITSIEVE_PLATFORM")
NEWEST_PYTHON_FOR_NUMBA = (3, 15)


def numba_has_a_wheel() -> bool:
    """To ask for one that does not exist would fail the whole install."""
    here = targets["this_platform"]()
    is_musl = sys.platform == "linux" and platform.libc_ver()[0] != "glibc"
    is_usual = sys.implementation.name == "cpython" and not sysconfig.get_config_var(
        "Py_GIL_DISABLED"
    )
    is_known = here in targets["TARGETS"] and here != "macosx-x86_64" and not is_musl
    return is_known and is_usual and sys.version_info[:2] <= NEWEST_PYTHON_FOR_NUMBA


class KernelHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        if not (CHOSEN or numba_has_a_wheel()):
            return []
        project = self.metadata.config["project"]
        needs_zig = CHOSEN or linker["system_compiler"]() is None
        return [*project["optional-dependencies"]["build"], *["ziglang>=0.13"] * bool(needs_zig)]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = Path(tempfile.mkdtemp())
        folder = SOURCE / BACKEND / "lib" if version == "editable" else self._scratch
        name = CHOSEN or targets["this_platform"]()
        try:
            sys.path.insert(0, str(SOURCE))
            from logitsieve.backends.cpu.build.libraries import build_libraries

            paths = build_libraries(name, folder, portable=bool(CHOSEN))
        except Exception as error:
            if CHOSEN:
                raise
            self.app.display_warning(f"logitsieve will use its slow reference backend: {error}")
            return
        if version != "editable":
            local = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            is_local = not CHOSEN and sys.platform == "linux"  # It needs this system's libc.
            tag = local if is_local else targets["TARGETS"][name].wheel_tag
            build_data.update(pure_python=False, tag=f"py3-none-{tag}")
            build_data["force_include"] |= {str(one): f"{BACKEND}/lib/{one.name}" for one in paths}

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self._scratch)
