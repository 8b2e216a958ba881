"""The kernels compile for an H100, which takes no GPU. Each test needs a fresh Triton."""

import functools

import pytest
from processes import python

COMPILE_ONLY = r"""
import re, types, torch, triton
from triton.backends.compiler import GPUTarget
import logitsieve as ls
from logitsieve.backends.gpu import availability, transfer

triton.runtime.driver.set_active(types.SimpleNamespace(
    get_current_device=lambda: 0,
    get_current_stream=lambda _: 0,
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
))
availability.obstacle, transfer.default_device = lambda: None, lambda: torch.device("cpu")
compiled, run = {}, triton.JITFunction.run

def compile_only(self, *arguments, warmup, **options):
    kernel = run(self, *arguments, warmup=True, **options)
    assert ".target sm_90a" in kernel.asm["ptx"] and kernel.asm["cubin"]
    for body in kernel.asm["ptx"].split("// -- Begin function")[1:]:
        first = re.search(r"bar\.sync|\.entry|(\bbra\b|(ld|st)(\.shared|matrix))", body)
        assert not first[1], f"{body[:80]} does not start with a barrier"
    compiled[kernel.hash] = kernel.name

triton.JITFunction.run = compile_only
flag, logits = {"backend": "gpu", "on_invalid": "flag"}, torch.zeros(17, 151_936).bfloat16()
ls.sample(logits, "TopP(0.9)", prompt=torch.arange(5), **flag)
ls.draw(logits, "", mask=logits > 0, **flag)
ls.Sampler("", **flag)(logits)
print(*sorted(set(compiled.values())))

count = len(compiled)
for chain in ["Greedy()", "TopK(16)", "DRY(1) | Mirostat(3)", "TailFree(0.5) | Guidance(2)"]:
    for rows in (1, 16, 17):
        given = {"prompt": torch.arange(rows), "negative": logits[0], "step": rows} | flag
        ls.sample(logits[-rows:], chain, seed=torch.arange(18)[-rows:], **given)
        ls.draw(logits[:rows], [chain] + [""] * (rows - 1), top=rows, seed=2**63, **given)
ls.PreparedBatch(32, 151_936, history=1).sample(logits, rows=torch.arange(17))
print(len(compiled) - count)
"""


run_python = functools.partial(python, TRITON_INTERPRET=None)


def test_every_kernel_compiles_and_a_new_chain_compiles_nothing():
    pytest.importorskip("triton")
    result = run_python(COMPILE_ONLY)
    kernels = "append_ids pack_mask pick_quickly record_tokens run_programs summarise"
    assert result.stdout.splitlines() == [kernels, "0"], result.stderr[-3000:]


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
