"""Usage: python -m scripts.check_wheel WHEEL. Fails if its kernels need more than its tag says."""

import subprocess
import sys
import zipfile
from pathlib import Path

import lief

SYSTEM_LIBRARIES = ("libm.so", "libc.so", "api-ms-win-crt-", "KERNEL32", "/usr/lib/libSystem.B")
ENTRY = "logitsieve_run_rows_baseline"


def check(wheel: Path) -> None:
    archive, tag = zipfile.ZipFile(wheel), wheel.stem.partition("-py3-none-")[2]
    kernels = [name for name in archive.namelist() if "/cpu/lib/kernel-" in name]
    if len(kernels) != 2 or not tag:
        sys.exit(f"{wheel.name} should be tagged py3-none, and hold two kernels")
    for name in kernels:
        library = lief.parse(archive.read(name))
        needed = [getattr(one, "name", one) for one in library.libraries]
        needed = [one for one in needed if Path(one).name != Path(name).name]  # Mach-O's own name.
        if others := [one for one in needed if not one.startswith(SYSTEM_LIBRARIES)]:
            sys.exit(f"{name} needs {', '.join(others)}")
        if not any(one.name.lstrip("_") == ENTRY for one in library.exported_functions):
            sys.exit(f"{name} does not export {ENTRY}")
        print(f"{Path(name).name} needs {', '.join(needed)}")
    if tag.startswith("manylinux"):
        command = [sys.executable, "-m", "auditwheel", "show", wheel]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        verdict = " ".join(report.split()).partition("following platform tag: ")[2].split('"')[1]
        if int(verdict.split("_")[2]) > int(tag.split("_")[2]) or "manylinux" not in verdict:
            sys.exit(report)
        print(f"auditwheel finds that {wheel.name} meets {verdict}")


if __name__ == "__main__":
    check(Path(sys.argv[1]))
