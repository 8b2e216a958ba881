"""Usage: python -m benchmarks.gpu [BATCH ...]. Prints Markdown.

From logits to tokens: one read, torch's sort, FlashInfer if it is installed, and logitsieve.
"""

import functools
import importlib
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import triton

import logitsieve as ls
from benchmarks.stored import stored_rows
from benchmarks.timing import table

Call = Callable[[torch.Tensor], Any]
T, K, P, MIN_P = 0.8, 40, 0.95, 0.05
BUFFERS, REPEATS = 8, 30


class Case(NamedTuple):
    chain: str
    by_sorting: Call | None = None
    in_flashinfer: tuple[Callable[[Any, torch.Tensor], Any], ...] = ()
    """Each way that FlashInfer can do it. The fastest counts."""


def race(probs: torch.Tensor) -> torch.Tensor:
    """vLLM's draw, which unlike `multinomial` needs no sync."""
    return probs.div_(torch.empty_like(probs).exponential_()).argmax(-1)


def sorted_cut(logits: torch.Tensor, k: int = 0, p: float = 1, typical: bool = False) -> Any:
    logprobs = (logits.float() / T).log_softmax(-1)
    keys = -logprobs
    if typical:
        keys = (keys - (logprobs.exp() * keys).sum(-1, keepdim=True)).abs()
    order = keys.argsort(-1)
    probs = logprobs.gather(-1, order).exp()
    if k:
        probs[:, k:] = 0
    if p < 1:
        running = probs.cumsum(-1)
        probs.masked_fill_(running - probs >= p * running[:, -1:], 0)
    return order.gather(-1, race(probs)[:, None])


def _probs(peer: Any, logits: torch.Tensor) -> torch.Tensor:
    return peer.sampling.softmax(logits, T)


def _cake(peer: Any, logits: torch.Tensor) -> Any:
    cake = importlib.import_module("flashinfer.cake_sampling")
    probs = _probs(peer, logits)
    return cake.top_k_top_p_sampling_from_probs(probs, K, P, philox_seed=1, philox_offset=0)


_SEEDED = {"seed": 1, "offset": 0}  # Else it reads torch's generator, which a capture forbids.
CASES = [
    Case("Greedy()", lambda x: x.argmax(-1)),
    Case(
        f"Temperature({T})",
        lambda x: race((x.float() / T).softmax(-1)),
        (
            lambda f, x: f.sampling.sampling_from_logits(x, temperature=T, **_SEEDED),
            lambda f, x: f.sampling.sampling_from_probs(_probs(f, x), **_SEEDED),
        ),
    ),
    Case(
        f"Temperature({T}) | TopP({P})",
        functools.partial(sorted_cut, p=P),
        (lambda f, x: f.sampling.top_p_sampling_from_probs(_probs(f, x), P, **_SEEDED),),
    ),
    Case(
        f"Temperature({T}) | TopK({K})",
        functools.partial(sorted_cut, k=K),
        (lambda f, x: f.sampling.top_k_sampling_from_probs(_probs(f, x), K, **_SEEDED),),
    ),
    Case(
        f"Temperature({T}) | TopK({K}) | TopP({P})",
        functools.partial(sorted_cut, k=K, p=P),
        (
            lambda f, x: f.sampling.top_k_top_p_sampling_from_logits(
                x, K, P, temperature=T, **_SEEDED
            ),
            _cake,
        ),
    ),
    Case(
        f"Temperature({T}) | MinP({MIN_P})",
        None,
        (lambda f, x: f.sampling.min_p_sampling_from_probs(_probs(f, x), MIN_P, **_SEEDED),),
    ),
    Case(f"Temperature({T}) | Typical({P})", functools.partial(sorted_cut, p=P, typical=True)),
    Case(f"RepetitionPenalty(1.1) | Temperature({T}) | TopP({P})"),
    Case(f"Temperature({T}) | Mirostat(5)"),
]


class Times(NamedTuple):
    """Median microseconds for a call."""

    graph: float
    eager: float

    def __str__(self) -> str:
        return f"{self.graph:,.1f} / {self.eager:,.0f}"


def measure(calls: list[Callable[[], Any]]) -> Times:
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


def flashinfer_times(peer: Any, case: Case, buffers: list[torch.Tensor]) -> Times | None:
    found = []
    for way in case.in_flashinfer if peer else ():
        try:
            found.append(measure([functools.partial(way, peer, logits) for logits in buffers]))
        except Exception as error:  # It compiles at run time, which can fail in many ways.
            print(f"FlashInfer failed on {case.chain}: {error!r:.200}", file=sys.stderr)
    return min(found, default=None)


def scratch_share(call: Callable[[], Any], logits: torch.Tensor) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / logits.nbytes


def lines(peer: Any, rows: torch.Tensor, batch: int) -> Iterator[list[object]]:
    buffers = [rows[(torch.arange(batch) + 2 * n) % len(rows)] for n in range(BUFFERS)]
    read = measure([functools.partial(torch.amax, logits, -1) for logits in buffers])
    yield ["one read", read, *[""] * 6]
    seeds = torch.arange(BUFFERS * batch * 2, device=rows.device).view(BUFFERS, -1)[:, :batch]
    history = rows.topk(1024).indices[:, ::64].flatten()  # 256 tokens that the model finds likely.
    for case in CASES:
        given = {"backend": "gpu", "on_invalid": "flag"}
        given |= {"prompt": history} if "Penalty" in case.chain else {}
        calls = [
            functools.partial(ls.sample, logits, ls.parse(case.chain), seed=seed, **given)
            for logits, seed in zip(buffers, seeds, strict=True)
        ]
        ours, theirs = measure(calls), flashinfer_times(peer, case, buffers)
        sorting = case.by_sorting and measure(
            [functools.partial(case.by_sorting, x) for x in buffers]
        )
        cells: list[object] = [f"`{case.chain}`", ours, f"{ours.graph / read.graph:.1f}"]
        for other in (theirs, sorting):
            cells += [other, f"{other.graph / ours.graph:.1f}x"] if other else ["", ""]
        yield [*cells, f"{scratch_share(calls[0], buffers[0]):.1%}"]


def main(batches: list[int]) -> None:
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU, so there is nothing to measure")
    try:
        peer = importlib.import_module("flashinfer")
    except ImportError as error:
        peer = None
        print(f"Skipped: FlashInfer ({error})")
    versions = [f"{m.__name__} {m.__version__}" for m in (torch, triton, peer) if m]
    print(", ".join([torch.cuda.get_device_name(), *versions]))
    print("Median microseconds: in a CUDA graph / as an eager call. Ratios are of the former.")
    header = "Chain|logitsieve|reads|FlashInfer|ratio|torch|ratio|scratch".split("|")
    rows = torch.from_numpy(stored_rows()).cuda()
    for dtype, batch in itertools.product((torch.bfloat16, torch.float32), batches):
        table(f"{dtype}, batch {batch}", header, lines(peer, rows.to(dtype), batch))


if __name__ == "__main__":
    main([int(word) for word in sys.argv[1:]] or [1, 32, 256])
