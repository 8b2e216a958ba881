"""The result of a probe, as data and as text."""

import json
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from logitsieve.support.pickling import Plain, Versioned, public
from logitsieve.support.terminal import visible

Verdict = Literal["argmax", "deterministic", "random", "unknown"]
Status = Literal["works", "ignored", "refused", "unknown"]
Penalty = Literal["acts", "none", "unknown"]

JSON_FORMAT = 1
_WIDEST, _LONGEST_TEXT = 100, 60


class Result(NamedTuple):
    status: Status
    evidence: str


class Miss(NamedTuple):
    """A real step at which the server did not choose the model's top token.

    Attributes:
        prompt: The user's message.
        after: The text that was generated before the step.
        token: The token that the server chose.
        probability: The model's probability for it, or None if the server gave none.
        top_token: The model's top token.
        top_probability: The model's probability for that.
    """

    prompt: str
    after: str
    token: str
    probability: float | None
    top_token: str
    top_probability: float


@public
@dataclass(frozen=True, repr=False)
class Probe(Versioned):
    """The result of `probe`. Print it, or call `to_dict`.

    Attributes:
        url: The root of the API that was probed.
        model: The model that the requests named, or None if they named none.
        request: The fields that the verdict is for, as they were sent.
        verdict: "argmax" if every token was the model's top token, "deterministic" if repeated
            requests agreed but argmax was refuted or could not be tested, "random" if they chose
            different tokens, and "unknown" if the evidence is too weak.
        counterexample: A `Miss`, which is a step that did not take the top token, or None.
        fields: For each sampling field, "works", "ignored", "refused" or "unknown".
        defaults: The lowest and highest plausible value of each setting that was detected in
            requests with no sampling fields. Cuts are given as if they ran before the temperature.
        penalty: Whether a penalty on repeats runs in such requests: "acts", "none" or "unknown".
        argmax_fields: The fields to add to a request for plain argmax, or None if none of those
            that were tried could be shown to give it.
        evidence: What each finding rests on. Its keys are "verdict", "penalty" and "argmax_fields"
            for a text, and "fields" and "defaults" for a mapping from each name to a text.
        notes: What else was learnt about the server, such as that its arithmetic varies.
        tokens: How many tokens the server generated.
        prompt_tokens: How many prompt tokens the server reported.
        requests: How many completions were asked for.
        error: Why the probe stopped early, or None if it finished.
    """

    url: str
    model: str | None
    request: dict[str, Any]
    verdict: Verdict
    counterexample: Miss | None
    fields: dict[str, Status]
    defaults: dict[str, tuple[float, float]]
    penalty: Penalty
    argmax_fields: dict[str, Any] | None
    evidence: dict[str, Any]
    notes: tuple[str, ...]
    tokens: int
    prompt_tokens: int
    requests: int
    error: str | None

    def to_dict(self) -> dict[str, Any]:
        """Return the findings as plain data that `json.dumps` can write."""
        plain = vars(self) | self._to_plain() | {"notes": list(self.notes)}
        plain["defaults"] = {name: list(interval) for name, interval in self.defaults.items()}
        return {"format": JSON_FORMAT} | plain

    def __str__(self) -> str:
        model = f", model {self.model}" if self.model else ""
        heading = [
            f"Server: {self.url}{model}",
            f"Used: {self.tokens:,} generated tokens and {self.prompt_tokens:,} prompt tokens, "
            f"in {self.requests} requests",
            *(line for note in self.notes for line in _wrapped(note, "Note: ")),
            *(_wrapped(self.error, "Stopped early: ") if self.error else ()),
        ]
        rows = [(name, self.fields[name], self.evidence["fields"][name]) for name in self.fields]
        sections = [
            heading,
            self._verdict(),
            ["Which fields take effect:", *_table(rows)],
            ["What runs when a request has no sampling fields:", *_table(self._default_rows())],
            self._advice(),
        ]
        return "\n\n".join("\n".join(map(visible, lines)) for lines in sections)

    __repr__ = __str__

    def _to_plain(self) -> Plain:
        return {"counterexample": self.counterexample and self.counterexample._asdict()}

    def _from_plain(self, version: int) -> None:
        plain = vars(self)
        plain["counterexample"] = self.counterexample and Miss(**plain["counterexample"])

    def _verdict(self) -> list[str]:
        request = json.dumps(self.request) if self.request else "a request with no sampling fields"
        lines = [f"Verdict: {self.verdict}, for {request}", *_wrapped(self.evidence["verdict"])]
        if miss := self.counterexample:
            after = (
                miss.after
                if len(miss.after) <= _LONGEST_TEXT
                else f"...{miss.after[-_LONGEST_TEXT:]}"
            )
            chance = (
                "no probability given" if miss.probability is None else _percent(miss.probability)
            )
            prompt = textwrap.shorten(miss.prompt, _LONGEST_TEXT + 10, placeholder=" ...")
            lines += [
                f"  Asked {prompt!r},",
                f"  {f'after {after!r}' if after else 'as its first token'}",
                f"  it chose {miss.token[:_LONGEST_TEXT]!r} ({chance}) "
                f"over {miss.top_token[:_LONGEST_TEXT]!r} ({_percent(miss.top_probability)}).",
            ]
        return lines

    def _default_rows(self) -> list[tuple[str, str, str]]:
        rows = []
        for name, evidence in self.evidence["defaults"].items():
            value = "unknown"
            if name in self.defaults:
                low, high = self.defaults[name]
                value = f"{low:g}" if low == high else f"{low:g} to {high:g}"
            rows.append((name, value, evidence))
        return [*rows, ("penalty", self.penalty, self.evidence["penalty"])]

    def _advice(self) -> list[str]:
        evidence = _wrapped(self.evidence["argmax_fields"])
        if self.argmax_fields is None:
            return ["No fields were shown to give plain argmax:", *evidence]
        return ["For plain argmax, send:", f"  {json.dumps(self.argmax_fields)}", *evidence]


@public
class ProbeError(OSError):
    """The server stopped giving usable replies, so the probe could not finish.

    Args:
        message: What went wrong.
        findings: What had been measured by then. It is kept as the attribute `findings`.
    """

    def __init__(self, message: str, findings: Probe) -> None:
        super().__init__(message)
        self.findings = findings

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.findings)


def _percent(share: float) -> str:
    return f"{share:.2%}" if share >= 1e-4 else f"{100 * share:.1e}%"


def _wrapped(text: str, start: str = "  ", indent: int = 2) -> list[str]:
    return textwrap.wrap(text, _WIDEST, initial_indent=start, subsequent_indent=" " * indent)


def _table(rows: Sequence[tuple[str, str, str]]) -> list[str]:
    names, values = (max(len(row[column]) for row in rows) for column in (0, 1))
    lines = []
    for name, value, evidence in rows:
        start = f"  {name:{names}}  {value:{values}}  "
        lines += _wrapped(evidence, start, len(start))
    return lines
