"""One call on one row, beside the peers."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import logitsieve as ls
from benchmarks import data
from benchmarks.timing import Timing, table, time_calls

HISTORY = 256
HARD_TARGET = 150
CALL_TARGETS = {
    "`sample`, bfloat16 tensor": 2,
    "`sample`, float16 tensor": 2,
    "`sample`, packed mask": 3,
    "`Sampler` step, `Mirostat(5)`": 7,
    "`draw`": 5.5,
    "`draw`, `top=20`": 8,
    "`draw`, `kept=True, raw=False`": 6,
    "`probs`": 10,
    "A stage of one's own that does nothing, in front": 20,
}


class Case(NamedTuple):
    text: str
    target: float
    """The most reads that the call should take."""
    label: str = ""

    @property
    def name(self) -> str:
        return self.label or f"`{self.text}`"


COMMON = [
    Case("Greedy()", 1.3),
    Case("Temperature(0.8)", 1.8),
    Case("MinP(0.05) | Temperature(1.5)", 1.8),
    Case("Temperature(0.8) | TopP(0.95)", 1.8),
    Case("TopP(0.95) | Temperature(0.8)", 1.8),
    Case("TopK(40) | TopP(0.95) | MinP(0.05) | Temperature(0.8)", 1.8),
    Case("RepetitionPenalty(1.1) | FrequencyPenalty(0.2) | Temperature(0.8) | TopP(0.95)", 2.5),
    Case("Temperature(1.5) | TopP(0.95)", 15),
    Case("Typical(0.95)", 5),
    Case("Typical(0.2, top_k=50)", 5),
    Case("Temperature(2.5) | TopK(3000) | TopP(0.9)", 12),
]
_SPREAD = range(7, 49_000, 490)
SINGLE = [
    *(
        Case(text, 10)
        for text in (
            "DynamicTemperature(0.5, 1.5)",
            "Smoothing(0.3)",
            "MinP(0.05) | Smoothing(0.3)",
            "Smoothing(0.3) | MinP(0.05)",
            "Temperature(0.8) | Smoothing(0.3, 1.5) | TopP(0.95)",
            "TailFree(0.95)",
            "XTC(0.1)",
            "TopA(0.2)",
            "Epsilon(0.0003)",
            "TopNSigma(1.0)",
            "PLess()",
            "Eta(0.0003)",
            "TopH(0.4)",
            "Mirostat(5.0, version=1)",
            "Mirostat(5.0)",
            "AdaptiveP(0.5)",
            "MinP(0.05) | AdaptiveP(0.5)",
            "RepetitionPenalty(1.1)",
            "RepetitionPenalty(1.1, slope=0.7)",
            "RepetitionPenalty(1.1, 128, decay=128)",
            "RepetitionPenalty(1.1, 256, slope=0.7) | TopK(40) | TopP(0.95) | Temperature(0.8)",
            "RepetitionPenalty(1.1, 128, decay=128) | Temperature(0.8) | TopP(0.95)",
            "PresencePenalty(0.5)",
            "DRY(0.8)",
            "NoRepeatNGram(3)",
            "Guidance(1.5)",
        )
    ),
    Case(str(ls.LogitBias(dict.fromkeys(_SPREAD, -2.0))), 10, "`LogitBias`, 100 ids"),
    Case(str(ls.Ban(_SPREAD)), 10, "`Ban`, 100 ids"),
    Case(str(ls.Allow(range(0, 49_000, 5))), 10, "`Allow`, 9,800 ids"),
]


def extras(chain: ls.Chain, rows: np.ndarray) -> dict[str, Any]:
    """The history, as a Python list, and the negative logits, for chains that use them."""
    given: dict[str, Any] = {}
    if any(hasattr(stage, "window") for stage in chain):
        given["generated"] = data.text(HISTORY).tolist()
    if any(isinstance(stage, ls.Guidance) for stage in chain):
        given["negative"] = data.real_rows(rows.shape[-1])[-1].astype(rows.dtype)
    return given


def time_ours(chain: ls.Chain, rows: np.ndarray, call: Any = ls.sample, **given: Any) -> Timing:
    given = extras(chain, rows) | given
    if not given and call is ls.sample:  # As a caller would write it: unpacking has a cost.
        return time_calls(lambda row, step: ls.sample(row, chain, seed=7, step=step), rows)
    return time_calls(lambda row, step: call(row, chain, seed=7, step=step, **given), rows)


def _peers(chain: ls.Chain, rows: np.ndarray) -> tuple[Timing | None, Timing | None]:
    from benchmarks import peers

    given = extras(chain, rows)
    history = given.get("generated", [])
    return (
        peers.time_llama_cpp(chain, rows, history),
        peers.time_transformers(chain, rows, history, given.get("negative")),
    )


def _beside_peers(cases: Sequence[Case]) -> Iterator[list[object]]:
    rows = data.real_rows()
    for case in cases:
        chain = ls.parse(case.text)
        ours = time_ours(chain, rows)
        reads = ours.reads
        ratios = [
            "" if peer is None else f"{peer.median:,.0f} ({peer.median / ours.median:,.1f}x)"
            for peer in _peers(chain, rows)
        ]
        verdict = f"{reads:.1f}{'' if reads <= case.target else ' MISSED'}"
        yield [case.name, ours, verdict, case.target, *ratios]


_HEADER = ["Chain", "logitsieve, µs", "Reads", "Target", "llama.cpp, µs", "transformers, µs"]


def common() -> None:
    read = time_calls(lambda row, _: np.max(row), data.real_rows()).read
    print(f"\nOne read of {data.VOCABULARY:,} float32 logits: {read:.1f} µs")
    table("Common chains", _HEADER, _beside_peers(COMMON))


def stages() -> None:
    table("The other stages, each at its usual setting", _HEADER, _beside_peers(SINGLE))


def hard() -> None:
    """Rows that are built to defeat the kernel's short cuts. `TailFree` must sort a flat one."""
    from benchmarks import peers

    kinds, leads = data.hard_rows(), []

    def row_for(case: Case) -> list[object]:
        chain, cells = ls.parse(case.text), []
        for rows in kinds.values():
            ours, given = time_ours(chain, rows), extras(chain, rows.astype(np.float32))
            peer = peers.time_transformers(
                chain, rows, given.get("generated", []), given.get("negative")
            )
            leads.extend([] if peer is None else [peer.median / ours.median])
            reads = ours.reads
            missed = reads > HARD_TARGET and not isinstance(chain[0], ls.TailFree)
            cells.append(f"{reads:.1f}{' MISSED' if missed else ''}")
        return [case.name, *cells]

    table("Worst-case rows, in reads", ["Chain", *kinds], map(row_for, COMMON + SINGLE))
    print(f"\nThe smallest lead over transformers on these rows: {min(leads):.1f}x")


class _Idle(ls.Stage):
    def apply(self, logits: np.ndarray, context: ls.Context) -> np.ndarray:
        return logits


def other_calls() -> None:
    import torch

    rows, chain = data.real_rows(), ls.parse("Temperature(0.8) | TopP(0.95)")
    mask = np.random.default_rng(0).random(data.VOCABULARY) < 0.5
    packed = np.packbits(mask, bitorder="little").view(np.int32)

    history, between = (
        [1, *data.text(999).tolist()],
        ls.Chain([ls.Between(1, 2, chain, budget=9999)]),
    )

    def on_tensor(dtype: Any) -> Timing:
        return time_calls(
            lambda row, step: ls.sample(row, chain, seed=7, step=step),
            rows,
            lambda row: torch.from_numpy(row).to(dtype),
        )

    def stepping(stages: str | ls.Chain) -> Timing:
        sampler = ls.Sampler(stages, seed=7)
        return time_calls(lambda row, _: sampler(row), rows)

    calls = {
        "`sample`, float32 tensor": lambda: on_tensor(torch.float32),
        "`sample`, bfloat16 tensor": lambda: on_tensor(torch.bfloat16),
        "`sample`, float16 tensor": lambda: on_tensor(torch.float16),
        "`sample`, float64 array": lambda: time_ours(chain, rows.astype(np.float64)),
        "`sample`, packed mask": lambda: time_ours(chain, rows, mask=packed),
        "`Sampler` step": lambda: stepping(chain),
        "`Sampler` step, `Mirostat(5)`": lambda: stepping("Mirostat(5)"),
        "`Sampler` step, `Mirostat(5, version=1)`": lambda: stepping("Mirostat(5, version=1)"),
        "`Sampler` step, `MinP(0.05) | AdaptiveP(0.5)`": lambda: stepping(
            "MinP(0.05) | AdaptiveP(0.5)"
        ),
        "A stage of one's own that does nothing, in front": lambda: time_ours(
            _Idle() | chain, rows
        ),
        "`sample`, 1,000 tokens of history": lambda: time_ours(chain, rows, generated=history),
        "The same in a `Between`": lambda: time_ours(between, rows, generated=history),
        "`draw`": lambda: time_ours(chain, rows, ls.draw),
        "`draw`, `top=20`": lambda: time_ours(chain, rows, ls.draw, top=20),
        "`draw`, `kept=True`": lambda: time_ours(chain, rows, ls.draw, kept=True),
        "`draw`, `kept=True, raw=False`": lambda: time_ours(
            chain, rows, ls.draw, kept=True, raw=False
        ),
        "`probs`": lambda: time_calls(lambda row, _: ls.probs(row, chain), rows),
        "`explain`, printed": lambda: time_ours(
            chain, rows, lambda *a, **k: str(ls.explain(*a, **k))
        ),
    }

    def cells(name: str) -> list[object]:
        timing, target = calls[name](), CALL_TARGETS.get(name)
        missed = " MISSED" if target and timing.reads > target else ""
        return [name, timing, f"{timing.reads:,.1f}{missed}", target or ""]

    header = ["Call", "µs", "Reads", "Target"]
    table(f"Other calls, with `{chain}` unless stated", header, map(cells, calls))
