"""Usage: python -m benchmarks [SECTION ...]. Prints Markdown; with no section, all of them."""

import platform
import re
import sys
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks import (
    chains,
    engines,
    fidelity,
    generation,
    heads,
    playground,
    probing,
    resources,
    scaling,
    scoring,
    sharding,
)

SECTIONS = {
    section.__name__: section
    for section in (
        chains.common,
        chains.stages,
        chains.other_calls,
        chains.hard,
        scoring.score,
        heads.head,
        heads.drawn,
        scoring.verify,
        scaling.vocabulary,
        scaling.deep_sorts,
        scaling.batch,
        scaling.history,
        engines.engines,
        engines.mlx,
        engines.adapter_length,
        generation.loop,
        generation.drafts,
        generation.server,
        sharding.sharding,
        playground.playground,
        resources.startup,
        resources.memory,
        fidelity.exactness,
        fidelity.mirostat,
        probing.probing,
    )
}
PACKAGES = ("numpy", "llama-cpp-python", "transformers", "torch")


def processor() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{name[1] if name else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"


def main(names: list[str]) -> None:
    if not set(names) <= set(SECTIONS):
        sys.exit(f"the sections are: {', '.join(SECTIONS)}")
    torch.set_num_threads(1)
    versions = ", ".join(f"{package} {version(package)}" for package in PACKAGES)
    print(f"{processor()}, Python {platform.python_version()}, {versions}")
    for name in names or SECTIONS:
        SECTIONS[name]()


if __name__ == "__main__":
    main(sys.argv[1:])
