"""Whole generation on SmolLM2, with each engine's own sampler and with ours."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import llama_cpp
import numpy as np
import torch
import transformers

import logitsieve as ls
from benchmarks import data
from benchmarks.timing import table
from logitsieve.adapters import llama_cpp as llama_adapter
from logitsieve.adapters._tracker import TokenTracker
from logitsieve.adapters.transformers import generate
from logitsieve.adapters.transformers.decoding import LoopSampler
from logitsieve.adapters.transformers.loop_frames import DecodingLoop

PROMPT, NEW, RUNS = 32, 48, 3
SETTINGS = {"TopP(0.95)": {"top_p": 0.95}, "Typical(0.95)": {"typical_p": 0.95}}
HEADER = ["Chain", "Batch", "Engine, tokens/s", "Sampling", "logitsieve, tokens/s", "Sampling"]


@contextlib.contextmanager
def _timed(spent: list[float], *methods: tuple[Any, str]) -> Iterator[None]:
    def timing(method: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **options: Any) -> Any:
            start = time.perf_counter()
            result = method(*arguments, **options)
            spent.append(time.perf_counter() - start)
            return result

        return timed

    with contextlib.ExitStack() as stack:
        for owner, name in methods:
            stack.enter_context(mock.patch.object(owner, name, timing(getattr(owner, name))))
        yield


def _measure(run: Callable[[], Any], tokens: int, *methods: tuple[Any, str]) -> list[str]:
    """The median run's speed, and the share of it that was spent in `methods`."""
    runs = []
    for _ in range(RUNS):
        spent: list[float] = []
        with _timed(spent, *methods):
            start = time.perf_counter()
            run()
            runs.append((time.perf_counter() - start, sum(spent)))
    seconds, sampling = sorted(runs)[RUNS // 2]
    return [f"{tokens / seconds:,.1f}", f"{sampling / seconds:.1%}"]


def _in_transformers(chain: str, batch: int) -> list[object]:
    import transformers

    model, _ = data.model_and_tokenizer()
    ids = torch.tensor(data.text(batch * PROMPT)).view(batch, PROMPT)

    def generator(options: dict[str, Any]) -> Callable[[], Any]:
        return lambda: model.generate(ids, max_new_tokens=NEW, eos_token_id=None, **options)

    own = generator({"do_sample": True, "top_k": 0, "temperature": 1.0} | SETTINGS[chain])
    processors = (transformers.LogitsProcessorList, "__call__")
    theirs = _measure(own, batch * NEW, processors, (torch, "multinomial"))
    # transformers then takes the argmax of what we return, which is part of our cost.
    criteria = (transformers.StoppingCriteriaList, "__call__")
    ours = _measure(
        lambda: generate(model, chain, seed=1, inputs=ids, max_new_tokens=NEW, eos_token_id=None),
        batch * NEW, processors, criteria, (torch, "argmax"),
    )  # fmt: skip
    return [f"`{chain}`", batch, *theirs, *ours]


def _in_llama_cpp(chain: str) -> list[object]:
    cells: list[object] = [f"`{chain}`", 1]
    own = {"temp": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0} | SETTINGS[chain]
    for cls, options in ((llama_cpp.Llama, {}), (llama_adapter.Llama, {"chain": chain})):
        llama = cls(
            data.model_as_gguf(), n_threads=1, n_threads_batch=1, seed=1, verbose=False, **options
        )

        def run(llama: Any = llama) -> None:
            tokens = llama.generate(data.text(PROMPT).tolist(), **own)
            for _ in range(NEW):
                next(tokens)

        run()
        cells += _measure(run, NEW, (cls, "sample"))
    return cells


def engines() -> None:
    """The Sampling columns are the sampler's share of the whole time. Our target is under 3%."""
    rows = (_in_transformers(chain, batch) for chain in SETTINGS for batch in (1, 8, 32))
    table("In transformers", HEADER, rows)
    table("In llama-cpp-python", HEADER, map(_in_llama_cpp, SETTINGS))


def mlx() -> None:
    """mlx is lazy, so each sampler is timed alone, on logits that are ready."""
    import mlx.core as mx
    import mlx_lm
    from mlx_lm.sample_utils import make_sampler

    from logitsieve.adapters import mlx_lm as adapter

    model, tokenizer = mlx_lm.load(data.MODEL)
    rows, prompt = [mx.array(row[None]).astype(mx.bfloat16) for row in data.real_rows(49_152)], [1]
    mx.eval(rows)
    start = time.perf_counter()
    steps = len(list(adapter.stream_generate(model, tokenizer, prompt, "Ban([2])", max_tokens=8)))
    print(f"\nA step of the model in mlx: {(time.perf_counter() - start) / steps * 1e3:,.0f} ms")

    def line(chain: str, settings: dict[str, Any]) -> list[object]:
        own, sampler = make_sampler(**settings), ls.Sampler(chain, seed=1)

        def median(draw: Callable[[Any], Any]) -> float:
            times = []
            for row in rows * RUNS:
                start = time.perf_counter()
                draw(row).item()
                times.append(time.perf_counter() - start)
            return float(np.median(times)) * 1e6

        theirs = median(lambda row: own(row - mx.logsumexp(row, keepdims=True)))
        ours = median(lambda row: mx.array([int(sampler(row)[0])], mx.uint32))
        return [f"`{chain}`", f"{theirs:,.0f}", f"{ours:,.0f}", f"{theirs / ours:,.1f}"]

    lines = [
        line("Greedy()", {"temp": 0.0}),
        line("MinP(0.05) | Temperature(0.8)", {"temp": 0.8, "min_p": 0.05}),
        line("TopP(0.95) | Temperature(0.8)", {"temp": 0.8, "top_p": 0.95}),
    ]
    table("In mlx-lm, microseconds a token", ["Chain", "mlx-lm", "logitsieve", "Ratio"], lines)


def adapter_length() -> None:
    """The transformers processor alone, at batch 8, after texts of several lengths."""
    scores, lengths = torch.tensor(data.real_rows(49_152)[:8]), (100, 1000, 10_000, 100_000)

    def line(chain: str) -> Iterator[object]:
        yield f"`{chain}`"
        for length in lengths:
            ids, times = torch.tensor(data.text(length + 100)).repeat(8, 1), []
            prompt = ids[:, :length].numpy()
            loop = DecodingLoop(None, transformers.GenerationConfig(), [], [], {})
            tracker = TokenTracker(ls.Sampler(chain, seed=1, prompt=prompt), prompt)
            decoding = LoopSampler(None, loop, tracker, None)
            for end in range(length, length + 100):
                start = time.perf_counter()
                drawn = decoding.draw(ids[:, :end], scores)
                times.append(time.perf_counter() - start)
                ids[:, end] = drawn.argmax(1)
            yield f"{np.median(times) * 1e6:,.0f}"

    chains = ["TopP(0.95)", "Mirostat(5)", "RepetitionPenalty(1.1, window=64) | TopP(0.95)"]
    header = ["Chain", *(f"{length:,} tokens" for length in lengths)]
    table("The transformers adapter, microseconds a step", header, ([*line(c)] for c in chains))
