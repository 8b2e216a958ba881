"""How often `probe` is right about simulated servers, whose true settings are known.

Usage: python -m benchmarks.probing [CASES [FIRST]]. It prints Markdown, and each mistake.
"""

import statistics
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import httpx
import numpy as np

import logitsieve as ls
from benchmarks.simulated_server import SimulatedServer
from logitsieve.probing.fields import NAMES
from logitsieve.probing.probe import Prober

CASES, FIRST = 300, 1000
_SPELLINGS = ("repeat_penalty", "repetition_penalty", "rep_pen")
_REQUESTS = (
    {},
    {"temperature": 0},
    {"temperature": 0},
    {"top_k": 1},
    {"temperature": 0.3, "seed": 5},
    {"temperature": 0, "frequency_penalty": 0.5},
    {"temperature": 0, "dry_multiplier": 0.8},
    {"temperature": 0, "xtc_probability": 0.5, "xtc_threshold": 0.1},
)


def probe(server: Any, url: str = "http://simulated/v1", **options: Any) -> ls.Probe:
    return Prober(url, transport=httpx.MockTransport(server), **options).run()


def case(number: int) -> tuple[SimulatedServer, dict[str, Any]]:
    """A seeded server, and the request to judge on it."""
    rng = np.random.default_rng(number)

    def sometimes(chance: float, values: Iterable[Any], otherwise: Any = None) -> Any:
        options = list(values)
        return options[rng.integers(len(options))] if rng.random() < chance else otherwise

    spelling = sometimes(1, _SPELLINGS)
    defaults = {
        "temperature": sometimes(0.8, [0, 0.3, 0.6, 0.7, 0.8, 0.8, 0.9, 1.2, 1.5]),
        "top_k": sometimes(0.35, [3, 5, 10, 20, 40, 64]),
        "top_p": sometimes(0.35, [0.7, 0.8, 0.9, 0.95]),
        "min_p": sometimes(0.45, [0.01, 0.02, 0.05, 0.05, 0.1, 0.2]),
        spelling: sometimes(0.2, [1.05, 1.1, 1.3]),
        "presence_penalty": sometimes(0.05, [0.5, 1.5]),
        "dry_multiplier": sometimes(0.08, [0.8]),
        "xtc_probability": sometimes(0.04, [0.5]),
    }
    unsupported = {
        name for name in NAMES if rng.random() < (0.05 if name == "temperature" else 0.2)
    }
    unsupported |= set(_SPELLINGS) - {spelling}
    is_strict = rng.random() < 0.15
    server = SimulatedServer(
        defaults={name: value for name, value in defaults.items() if value is not None},
        ignored=frozenset(() if is_strict else unsupported),
        refused=frozenset(unsupported if is_strict else ()),
        temperature_first=rng.random() < 0.35,
        logprobs=sometimes(0.25, [None, None, None, "penalties", "temperature", "chain"], "raw"),
        alternatives=sometimes(0.2, [5, 10], 20),
        decimals=sometimes(0.2, [1, 2, 3], 7),
        noise=sometimes(0.3, [0.001, 0.02, 0.05, 0.1], 0.0),
        bfloat16=rng.random() < 0.15,
        sharpness=sometimes(0.4, [0.9, 1.2, 1.5], 1.0),
        follows_instructions=rng.random() < 0.9,
        cache=sometimes(0.15, [(), ("seed",)]),
        thinking=sometimes(0.15, ["switchable", "switchable", "always", "inline", "fixed"]),
        model=number,
    )
    request = sometimes(1, _REQUESTS)
    return server, {name: value for name, value in request.items() if name not in server.refused}


def true_defaults(server: SimulatedServer) -> dict[str, float | None]:
    """Each default as if the cuts ran first. It is None where no one value would be right."""
    given = server.settings({})
    temperature = given["temperature"]
    truth: dict[str, float | None] = {"temperature": temperature}
    if temperature > 0:
        is_moved = server.temperature_first and temperature != 1
        if given["top_k"]:
            truth["top_k"] = given["top_k"]
        if given["top_p"] < 1:
            truth["top_p"] = None if is_moved else given["top_p"]
        if given["min_p"]:
            truth["min_p"] = given["min_p"] ** (temperature if is_moved else 1)
    return truth


@dataclass
class Rates:
    findings: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    intervals: defaultdict[str, list[tuple[bool, float]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    mistakes: list[str] = field(default_factory=list)
    cases: int = 0

    def add(self, number: int, server: SimulatedServer, request: dict[str, Any]) -> ls.Probe:
        self.cases += 1
        found = probe(server, request=request)
        assert server.generated <= found.tokens <= 1500

        def mark(kind: str, name: str, said: Any, *right: Any) -> None:
            outcome = "unknown" if said == "unknown" else "right" if said in right else "wrong"
            self.findings[kind][outcome] += 1
            if outcome == "wrong":
                self.mistakes.append(f"case {number}: {name} is {right[0]}, not {said}")

        verdict = ls.audit(server.chain(request)).verdict
        is_untested = verdict == "argmax" and "Argmax was not tested" in found.evidence["verdict"]
        mark("Verdict", "verdict", found.verdict, verdict, *["deterministic"] * is_untested)
        for name, status in found.fields.items():
            truth = (
                "refused"
                if name in server.refused
                else "ignored"
                if name in server.ignored
                else "works"
            )
            mark("Fields", name, status, truth)
        has_penalty = any(
            "penalty" in n or n in ("rep_pen", "dry_multiplier") for n in server.defaults
        )
        mark("Hidden penalty", "penalty", found.penalty, "acts" if has_penalty else "none")
        if found.argmax_fields is not None:
            mark(
                "Fields for argmax",
                "the advice",
                "argmax",
                ls.audit(server.chain(found.argmax_fields)).verdict,
            )
        elif ls.audit(server.chain(_everything_off(server))).verdict == "argmax":
            mark("Fields for argmax", "", "unknown")

        values = true_defaults(server)
        for name in values.keys() - found.defaults.keys():
            mark("Hidden temperature and cuts", name, "unknown")
        for name, (low, high) in found.defaults.items():
            mark("Hidden temperature and cuts", name, "set", "set" if name in values else "not set")
            if (value := values.get(name)) is not None:
                self.intervals[name].append((low <= value <= high, high - low))
                if not low <= value <= high:
                    self.mistakes.append(
                        f"case {number}: {name} is {value:.4g}, not {low} to {high}"
                    )
        return found

    def share(self, outcome: str) -> float:
        total = sum(self.findings.values(), Counter())
        return total[outcome] / total.total()

    def coverage(self) -> float:
        return statistics.mean(holds for one in self.intervals.values() for holds, _ in one)

    def median_width(self, name: str) -> float:
        return statistics.median(width for _, width in self.intervals[name])


def _everything_off(server: SimulatedServer) -> dict[str, Any]:
    fields = {"temperature": 0, "top_k": 1, "top_p": 0.001, "min_p": 1.0, "xtc_probability": 0}
    fields |= {"presence_penalty": 0, "dry_multiplier": 0} | dict.fromkeys(_SPELLINGS, 1)
    return {name: value for name, value in fields.items() if name not in server.refused}


def measure(numbers: Iterable[int]) -> tuple[Rates, Rates]:
    """The rates for servers that give the model's own log-probabilities, and for the others."""
    own, other = Rates(), Rates()
    for number in numbers:
        server, request = case(number)
        (own if server.logprobs == "raw" else other).add(number, server, request)
    return own, other


def probing(cases: int = CASES, first: int = FIRST) -> None:
    own, other = measure(range(first, first + cases))
    for rates, title in ((own, "with"), (other, "without")):
        print(f"\n{rates.cases} servers {title} the model's own log-probabilities\n")
        print("| Finding | Count | Wrong | Unknown |\n|---|---|---|---|")
        for kind, counts in [
            *rates.findings.items(),
            ("All", sum(rates.findings.values(), Counter())),
        ]:
            wrong, unknown = (counts[name] / counts.total() for name in ("wrong", "unknown"))
            print(f"| {kind} | {counts.total():,} | {wrong:.1%} | {unknown:.1%} |")
    print("\n| Interval | Count | Holds the true value | Median width |\n|---|---|---|---|")
    for name, results in own.intervals.items():
        holds = statistics.mean(holds for holds, _ in results)
        print(f"| `{name}` | {len(results)} | {holds:.1%} | {own.median_width(name):.3g} |")
    print("", *own.mistakes, *other.mistakes, sep="\n")


if __name__ == "__main__":
    probing(*map(int, sys.argv[1:]))
