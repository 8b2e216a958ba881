"""Choosing a linker. The build hook reads this file alone."""

import os
import shlex
import subprocess
import sys


def system_compiler() -> list[str] | None:
    """The command, if it works. A Mac without its developer tools has a `cc` that only fails."""
    if sys.platform == "win32":  # Microsoft's takes other options, and other object files.
        return None
    command = shlex.split(os.environ.get("CC") or "cc")
    try:
        subprocess.run([*command, "--version"], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return command


def link_command(zig_target: str, is_portable: bool) -> list[str]:
    """A portable library loads on older systems than this one, which only Zig can link for."""
    compiler = None if is_portable else system_compiler()
    return [
        *(compiler or [sys.executable, "-m", "ziglang", "cc", "-target", zig_target]),
        "-shared",
    ]
