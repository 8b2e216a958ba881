"""How the time grows with the vocabulary, the batch, the threads and the history."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np

import logitsieve as ls
from benchmarks import data
from benchmarks.chains import COMMON, time_ours
from benchmarks.timing import table, time_calls

TOP_P = ls.parse("Temperature(0.8) | TopP(0.95)")


def vocabulary() -> None:
    sizes = [49_152, data.VOCABULARY, 262_144, 10 * data.VOCABULARY]
    chosen = [COMMON[index] for index in (0, 3, 5, 6, 8)]
    rows = (
        [case.name]
        + [
            f"{time_ours(ls.parse(case.text), data.real_rows(size, 32)).median:,.0f}"
            for size in sizes
        ]
        for case in chosen
    )
    table("Vocabulary, in µs", ["Chain", *(f"V = {size:,}" for size in sizes)], rows)


def deep_sorts() -> None:
    rng, sizes = np.random.default_rng(0), (data.VOCABULARY, 10 * data.VOCABULARY)
    noise = [rng.normal(size=(2, size)).astype(np.float32) for size in sizes]

    def rows() -> Iterator[list[object]]:
        for text in ("TopH(0.9, 10000000)", "TailFree(0.95)"):
            small, large = (time_ours(ls.parse(text), logits).median / 1000 for logits in noise)
            yield [f"`{text}`", f"{small:.1f}", f"{large:.0f}", f"{large / small:.0f}x"]

    header = ["Chain", *(f"V = {size:,}" for size in sizes), "Growth"]
    table("Sorting a whole row of normal noise, in ms", header, rows())


def batch() -> None:
    def rows() -> Iterator[list[object]]:
        with ThreadPoolExecutor(1) as helper:

            def max_on_two(logits: np.ndarray, _: int) -> None:
                half = helper.submit(np.max, logits[len(logits) // 2 :], axis=1)
                np.max(logits[: len(logits) // 2], axis=1)
                half.result()

            for size in (64, 640):
                batches = np.resize(data.real_rows(), (1, size, data.VOCABULARY))
                rounds = []
                for _ in range(5):  # In turns, so that a busy machine slows all four alike.
                    times = []
                    for threads in "12":
                        with mock.patch.dict(os.environ, LOGITSIEVE_THREADS=threads):
                            times.append(time_ours(TOP_P, batches).median)
                    calls = (lambda logits, _: np.max(logits, axis=1), max_on_two)
                    rounds.append([*times, *(time_calls(call, batches).median for call in calls)])
                ours, shared, one, two = np.median(rounds, axis=0)
                speedups = f"{ours / shared:.2f}x", f"{one / two:.2f}x"
                yield [size, f"{ours / size:.1f}", f"{ours / one:.1f}", *speedups]

    header = ["Rows", "µs a row", "Reads", "Two threads", "`numpy.max` on two"]
    table(f"Batch, with `{TOP_P}`", header, rows())


def _time_step(chain: ls.Chain, history: np.ndarray) -> float:
    """A sampler's step at this length. The next token is the history's own, so loops go on."""
    sampler = ls.Sampler(chain, seed=7, prompt=history[:-1])
    sampler.accept(int(history[-1]))

    def step_back(row: np.ndarray) -> np.ndarray:
        sampler.rewind(sampler.step)
        sampler.accept(int(history[-1]))
        return row

    return time_calls(lambda row, _: sampler(row), data.real_rows(), step_back).median


def history() -> None:
    lengths = (100, 1_000, 10_000, 100_000)
    histories = {"text": data.text, "a loop": lambda length: np.resize(data.text(3), length)}

    def rows() -> Iterator[list[object]]:
        for text in ("RepetitionPenalty(1.1)", "DRY(0.8)", "NoRepeatNGram(3)"):
            chain = ls.parse(text)
            for kind, make in histories.items():
                calls = [
                    time_ours(chain, data.real_rows(), prompt=make(length), generated=()).median
                    for length in lengths
                ]
                steps = [_time_step(chain, make(length)) for length in lengths]
                cells = (
                    f"{call:,.0f} / {step:,.0f}" for call, step in zip(calls, steps, strict=True)
                )
                yield [f"`{text}`, {kind}", *cells]

    header = ["Chain and history", *(f"{length:,} tokens" for length in lengths)]
    table("History, in µs: a `sample` call / a `Sampler` step", header, rows())
