"""Usage: python -m benchmarks.gpu [BATCH | head ...]. Prints Markdown.

From logits to tokens: one read, torch, FlashInfer if it is installed, and logitsieve. Each side's
output is checked before it is timed, and any failure ends the run. `head` is the comparison in
heads.py, of scoring from hidden states.

The targets are twice FlashInfer's speed, and at most 2 reads at batch size 256 for temperature,
top-k, top-p and min-p.
"""

import functools
import importlib.util
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import triton

import logitsieve as ls
from benchmarks import heads
from benchmarks.gpu_peers import CASES, Case
from benchmarks.stored import stored_rows
from benchmarks.timing import table

BUFFERS, REPEATS = 8, 30
Call = Callable[[], Any]


class Times(NamedTuple):
    """Median microseconds for a call."""

    graph: float
    eager: float

    def __str__(self) -> str:
        return f"{self.graph:,.1f} / {self.eager:,.0f}"


def measure(calls: list[Call]) -> Times:
    """Each call has logits of its own, so that rows and winners vary as they do in use."""

    def run_all() -> None:
        for call in calls:
            call()

    def median(action: Callable[[], None], passes: int) -> float:
        seconds = []
        for _ in range(REPEATS):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(passes):
                action()
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
        return float(np.median(seconds)) * 1e6 / passes / len(calls)

    run_all()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_all()
    return Times(median(graph.replay, 8), median(run_all, 1))


def check_ours(found: Any, expected: Any) -> None:
    if isinstance(expected, ls.Draw):
        for name in ("logprob", "raw_logprob", *["top_logprobs"] * (found.top_tokens is not None)):
            ours, right = getattr(found, name).cpu(), getattr(expected, name)
            torch.testing.assert_close(ours, right, atol=1e-3, rtol=0)
        found, expected = found.token, expected.token
    assert found.tolist() == expected.tolist(), "logitsieve's tokens are not the reference's"


def check_peer(name: str, found: Any, logits: torch.Tensor, logprobs: torch.Tensor) -> None:
    """A peer has its own noise, and its own ties and rounding at a cut's edge."""
    tokens = (found[0] if isinstance(found, tuple) else found).cpu().long().view(-1, 1)
    assert len(tokens) == len(logits), f"{name} gave {len(tokens)} tokens"
    assert tokens.min() >= 0, f"{name} gave a negative token"
    logits, is_kept = logits.float(), logprobs.isfinite()
    lowest = logits.where(is_kept, torch.inf).amin(-1, keepdim=True)
    assert (logits.gather(1, tokens) >= lowest - 0.3).all(), f"{name} drew a token that is cut"
    # Drawn rightly, the mean surprise is near the entropy. Arbitrary tokens are far above it.
    surprises, probs = -logprobs.where(is_kept, 0), logprobs.exp()
    entropies = (probs * surprises).sum(-1)
    spread = ((probs * surprises**2).sum(-1) - entropies**2).sum().clamp(min=0).sqrt()
    excess = surprises.gather(1, tokens).sum() - entropies.sum()
    assert excess <= 6 * spread + 10, f"{name} drew tokens that are too unlikely"
    if isinstance(found, tuple):
        torch.testing.assert_close(
            found[1].cpu(), logits.log_softmax(-1).gather(1, tokens), atol=1e-3, rtol=0
        )


def checked_calls(
    peer: Any, case: Case, buffers: list[torch.Tensor]
) -> dict[str, list[list[Call]]]:
    """For each side, its ways of doing the case, each as a call on every buffer."""
    batch, device, chain = len(buffers[0]), buffers[0].device, ls.parse(case.chain)
    seeds = torch.arange(BUFFERS * batch * 2, device=device).view(BUFFERS, -1)[:, :batch]
    # Each row's history is 256 tokens that the model finds likely there.
    histories = [logits.topk(1024).indices[:, ::4].contiguous() for logits in buffers]
    function = ls.sample if case.top is None else functools.partial(ls.draw, top=case.top)
    given = [{"generated": one} if "Penalty" in case.chain else {} for one in histories]
    ours = [
        functools.partial(
            function, logits, chain, seed=seed, backend="gpu", on_invalid="flag", **more
        )
        for logits, seed, more in zip(buffers, seeds, given, strict=True)
    ]
    sides: dict[str, list[list[Call]]] = {"logitsieve": [ours], "FlashInfer": [], "torch": []}
    for route in case.in_flashinfer if peer else ():
        if route.only_on in (None, torch.cuda.get_device_capability()[0]):
            sides["FlashInfer"].append([functools.partial(route.call, peer, x) for x in buffers])
    if case.in_torch:
        pairs = zip(buffers, histories, strict=True)
        sides["torch"].append([functools.partial(case.in_torch, *pair) for pair in pairs])

    logits, more = buffers[0].cpu(), given[0] | {"backend": "reference"}
    check_ours(ours[0](), function(logits, chain, seed=seeds[0].tolist(), **more))
    logprobs = ls.logprobs(logits, chain, **more)
    for name in ("FlashInfer", "torch"):
        for calls in sides[name]:
            check_peer(f"{name}, on {case.chain},", calls[0](), logits, logprobs)
    return sides


def scratch_share(call: Callable[[], Any], logits: torch.Tensor) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / logits.nbytes


def lines(peer: Any, rows: torch.Tensor, batch: int) -> Iterator[list[object]]:
    buffers = [rows[(torch.arange(batch) + 2 * n) % len(rows)] for n in range(BUFFERS)]
    read = measure([functools.partial(torch.amax, logits, -1) for logits in buffers])
    yield ["one read", read, *[""] * 6]
    for case in CASES:
        sides = checked_calls(peer, case, buffers)
        ours, *others = (min(map(measure, ways), default=None) for ways in sides.values())
        assert ours is not None
        call = "" if case.top is None else f"`draw(top={case.top})`, "
        cells: list[object] = [f"{call}`{case.chain}`", ours, f"{ours.graph / read.graph:.1f}"]
        for other in others:
            cells += [other, f"{other.graph / ours.graph:.1f}x"] if other else ["", ""]
        yield [*cells, f"{scratch_share(sides['logitsieve'][0][0], buffers[0]):.1%}"]


def main(words: list[str]) -> None:
    batches = [int(word) for word in words if word != "head"]
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU, so there is nothing to measure")
    peer = importlib.import_module("flashinfer") if importlib.util.find_spec("flashinfer") else None
    if peer is None:
        print("Skipped: FlashInfer, which is not installed")
    versions = [f"{m.__name__} {m.__version__}" for m in (torch, triton, peer) if m]
    print(", ".join([torch.cuda.get_device_name(), *versions]))
    print("Median microseconds: in a CUDA graph / as an eager call. Ratios are of the former.")
    header = "Chain|logitsieve|reads|FlashInfer|ratio|torch|ratio|scratch".split("|")
    rows = torch.from_numpy(stored_rows()).cuda()
    for dtype, batch in itertools.product((torch.bfloat16, torch.float32), batches):
        table(f"{dtype}, batch {batch}", header, lines(peer, rows.to(dtype), batch))
    if "head" in words:
        heads.on_a_gpu()


if __name__ == "__main__":
    main(sys.argv[1:] or ["1", "32", "256", "head"])
