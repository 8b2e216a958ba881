"""Usage: python -m benchmarks.without_gpu [CAPABILITY]. Prints Markdown.

What can be measured with no GPU: the kernels' registers and spills, and Python's time for a call.
The launches do nothing, so CUDA's own time is left out. A CUDA graph spends none of Python's time
when it is replayed.
"""

import re
import statistics
import subprocess
import sys
import tempfile
import time
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

import logitsieve as ls
from benchmarks.timing import table
from logitsieve.backends.gpu import availability, self_test, transfer

FLAG = {"backend": "gpu", "on_invalid": "flag"}
DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
VOCABULARY = 151_936


def pretend(capability: int, on_launch: Callable[..., None] = lambda *_: None) -> list[Any]:
    """Have Triton compile for a card and do all but launch. Gives the kernels, as they load.

    `on_launch` is given each launch's compiled kernel and arguments.
    """
    kernels, load = [], triton.compiler.CompiledKernel._init_handles

    def load_and_note(kernel: Any) -> None:
        if kernel.module is None:
            kernels.append(kernel)
        load(kernel)

    def launcher(*_: Any) -> Callable[..., None]:
        kernel = kernels[-1]
        return lambda *given: on_launch(kernel, given[-len(kernel.src.signature) :])

    triton.compiler.CompiledKernel._init_handles = load_and_note
    triton.runtime.driver.set_active(
        types.SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            launcher_cls=launcher,
            utils=types.SimpleNamespace(
                load_binary=lambda *_: (1, 1, 0, 0, 1024),
                get_device_properties=lambda _: {"max_shared_mem": 99 * 1024},
                unload_module=lambda _: None,
            ),
        )
    )
    availability.obstacle = self_test.failure = lambda *_: None
    transfer.default_device = lambda: torch.device("cpu")
    return kernels


class Usage(NamedTuple):
    """For each thread."""

    registers: int
    stack_bytes: int
    """Spilled registers go here, and so do the frames of functions that are not inlined."""


def usage(kernel: Any) -> Usage:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = re.search(rf"Function {kernel.name}:\s+REG:(\d+) STACK:(\d+)", report)
    assert found, report
    return Usage(*map(int, found.groups()))


def microseconds(call: Callable[[], Any]) -> float:
    call()
    times = []
    for _ in range(3000):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def python_time() -> None:
    logits, chain = (
        torch.zeros(32, VOCABULARY).bfloat16(),
        ls.parse("Temperature(0.8) | TopP(0.95)"),
    )
    seeds, batch = torch.arange(32), ls.PreparedBatch(32, VOCABULARY)
    for row in range(32):
        batch.set_row(row, chain, seed=row)
    calls = {
        "`sample`, one seed": lambda: ls.sample(logits, chain, seed=7, step=3, **FLAG),
        "`sample`, a tensor of seeds": lambda: ls.sample(logits, chain, seed=seeds, **FLAG),
        "`draw`": lambda: ls.draw(logits, chain, seed=7, step=3, **FLAG),
        "`PreparedBatch.sample`": lambda: batch.sample(logits),
    }
    lines = ([name, f"{microseconds(call):.0f}"] for name, call in calls.items())
    table("Python's time for a call, with launches that do nothing", ["Call", "µs"], lines)


def main(capability: int) -> None:
    kernels, lines = pretend(capability), []
    for dtype in DTYPES:
        start = len(kernels)
        ls.sample(torch.zeros(2, VOCABULARY, dtype=dtype), "TopP(0.9)", **FLAG)
        cells = {one.name: "{} / {}".format(*usage(one)) for one in kernels[start:]}
        names = ("summarise", "run_fast_path", "run_programs")
        lines.append([str(dtype).removeprefix("torch."), *(cells.get(name, "") for name in names)])
    title = f"Registers / bytes of stack, for sm_{capability} with Triton {triton.__version__}"
    table(title, ["Logits", *(f"`{name}`" for name in names)], lines)
    python_time()


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 90)
