"""The kernels compile for real cards, which takes no GPU. Each test needs a fresh Triton."""

import functools
import os

import pytest
from processes import python

COMPILE_ONLY = r"""
import re, sys, torch, triton
import logitsieve as ls
from benchmarks.without_gpu import FLAG, pretend, usage
from logitsieve.backends.gpu.cached_launcher import Launcher

capability, dtype = int(sys.argv[1]), getattr(torch, sys.argv[2])
launched, launch = [], Launcher.__call__
kernels = pretend(capability, lambda kernel, _: launched.append(kernel))

def checked(self, form, programs, *arguments):
    launch(self, form, programs, *arguments)
    chosen = self._kernel.run(*arguments, grid=(1,), warmup=True, **self._options)
    assert launched[-1] is chosen, "a direct launch is not of the form that Triton would choose"

Launcher.__call__ = checked
logits = torch.zeros(17, 151_936, dtype=dtype)
ls.sample(logits, "TopP(0.9)", prompt=torch.arange(5), **FLAG)
ls.draw(logits, "", mask=logits > 0, **FLAG)
ls.Sampler("Between(1, 2)", **FLAG)(logits)
print(*sorted(kernel.name for kernel in kernels))

count = len(kernels)
for chain in ["Greedy()", "Ban([1])", "DRY(1) | Mirostat(3)", "TailFree(0.5) | Guidance(2)"]:
    for rows in (1, 16, 17):
        given = {"prompt": torch.arange(rows), "negative": logits[0], "step": rows} | FLAG
        ls.sample(logits[-rows:], chain, seed=torch.arange(18)[-rows:], **given)
        ls.draw(logits[:rows], [chain] + [""] * (rows - 1), top=rows, seed=2**63, **given)
ls.PreparedBatch(32, 151_936, history=1).sample(logits, rows=torch.arange(17))
print(len(kernels) - count)

for kernel in kernels:
    assert re.search(rf"\.target sm_{capability}a?\b", kernel.asm["ptx"])
    for body in kernel.asm["ptx"].split("// -- Begin function")[1:]:
        first = re.search(r"bar\.sync|\.entry|(\bbra\b|(ld|st)(\.shared|matrix))", body)
        assert not first[1], f"{body[:80]} does not start with a barrier"
print("stack:", *(kernel.name for kernel in kernels if usage(kernel).stack_bytes))
"""

run_python = functools.partial(python, TRITON_INTERPRET=None)
# `make test-compiling` tries them all, which takes some minutes.
EVERY_FORM = bool(os.environ.get("LOGITSIEVE_EVERY_FORM"))


@pytest.mark.slow
@pytest.mark.parametrize("capability", [90, 80][: 2 if EVERY_FORM else 1])
@pytest.mark.parametrize(
    "dtype", ["bfloat16", "float16", "float32", "float64"][: 4 if EVERY_FORM else 1]
)
def test_every_kernel_compiles_and_a_new_chain_compiles_nothing(capability, dtype):
    pytest.importorskip("triton")
    result = run_python(f"import sys; sys.argv[1:] = {capability}, {dtype!r}\n{COMPILE_ONLY}")
    fast_path = "" if dtype == "float64" else "run_fast_path "
    kernels = (
        f"append_ids choose_branches pack_mask record_tokens {fast_path}run_programs summarise"
    )
    assert result.stdout.splitlines() == [kernels, "0", "stack: run_programs"], result.stderr[
        -3000:
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "words"),
    [("", "torch finds no CUDA device"), ("sys.modules['triton'] = None", 'install ".[gpu]"')],
)
def test_what_is_missing_is_named(setup, words):
    pytest.importorskip("triton")
    code = f"import sys, logitsieve\n{setup}\nlogitsieve.sample([1.0], '', backend='gpu')"
    last = run_python(code, CUDA_VISIBLE_DEVICES="").stderr.splitlines()[-1]
    assert last.startswith("RuntimeError: the GPU backend cannot run")
    assert words in last
