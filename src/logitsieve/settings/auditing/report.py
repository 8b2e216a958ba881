"""The result of an audit, as data and as text."""

import json
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from logitsieve.chain import Chain
from logitsieve.explaining.tables import percent
from logitsieve.settings.auditing.search import FILLER, Counterexample
from logitsieve.settings.auditing.unknown_settings import UNSTATED_DO_SAMPLE
from logitsieve.settings.engines import profile_of
from logitsieve.settings.findings import Finding, Topic, findings_from, plain_findings, unread_in
from logitsieve.settings.writers import PLAIN, Spelling, spell_changes
from logitsieve.support.pickling import Plain, Versioned, public
from logitsieve.support.terminal import visible

Verdict = Literal["argmax", "deterministic", "random", "unknown"]

JSON_FORMAT = 1
_SHOWN, _WIDEST, _MOST_OFF = 6, 100, 4
_MEANINGS = {
    "argmax": "always the model's top token",
    "deterministic": "no randomness, yet not always the model's top token",
    "random": "more than one token can be drawn",
    "unknown": "there is neither a proof nor a counterexample",
}
_ORIGINS = {"stated": "", "base": "  (the model's own)", "default": "  (hidden default)"}


class Link(NamedTuple):
    """A stage of an audited chain, and the setting that put it there.

    Attributes:
        stage: The stage as chain text.
        origin: Where the setting came from: "stated", "base" or "default", or "" for a bare chain.
        setting: A mapping from that setting's name to its value. It is empty for a bare chain.
    """

    stage: str
    origin: str
    setting: dict[str, Any]


@public
@dataclass(frozen=True, eq=False, repr=False)
class Audit(Versioned):
    """The result of `audit`. Print it, or call `to_dict`.

    Attributes:
        verdict: "argmax" if the token is always the model's top token, "deterministic" if there is
            no randomness yet it can be another token, and "random" if more than one token can be
            drawn. The first two assume that logits do not tie. It is "unknown" if neither a proof
            nor a counterexample was found, if a part of the settings was not read, or if it would
            rest on a `do_sample` that only the model's unread settings can give.
        counterexample: For "deterministic" and "random", an input that shows it. Otherwise None.
        findings: A `Finding` for each hidden default, setting with no effect or other surprise.
        engine: The engine's name, or None if a bare chain was audited.
        chain: The chain on which the counterexample was run. It has no text that lacks token ids,
            so sample with `Settings.chain` instead.
        links: A `Link` for each stage, which names the setting that put it there.
        changes: Values for this engine's settings that would make the verdict "argmax", and keep
            settings that were not read from overturning it. It is empty if none are needed, if
            none that this kind of source can give would do, or for a bare chain.
        could_overturn: The settings that could change the verdict if the model gives them, while
            its own settings are unread, or that a server's report does not show.
    """

    verdict: Verdict
    counterexample: Counterexample | None
    findings: tuple[Finding, ...]
    engine: str | None
    chain: Chain
    links: tuple[Link, ...]
    changes: dict[str, Any]
    _format: str
    could_overturn: tuple[str, ...] = ()
    _out_of_reach: tuple[str, ...] = ()
    _spelling: Spelling | None = None
    _has_base: bool = False

    def to_dict(self) -> dict[str, Any]:
        """Return the audit as plain data that `json.dumps` can write."""
        found = None
        if self.counterexample:
            fields = vars(self.counterexample).items()
            found = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in fields}
        return {
            "format": JSON_FORMAT,
            "engine": self.engine,
            "chain": str(self.chain),
            "stages": [
                {"stage": stage, "origin": origin, "setting": next(iter(setting), None)}
                for stage, origin, setting in self.links
            ],
            "verdict": self.verdict,
            "counterexample": found,
            "findings": [
                {"topic": str(f.topic), "setting": f.setting, "message": f.message}
                for f in self.findings
            ],
            "changes": self.changes,
            "could_overturn": list(self.could_overturn),
        }

    def __str__(self) -> str:
        sections = [
            self._heading(),
            self._chain(),
            *self._findings(),
            self._verdict(),
            self._advice(),
        ]
        return "\n\n".join("\n".join(map(visible, lines)) for lines in sections if lines)

    __repr__ = __str__

    def _to_plain(self) -> Plain:
        return {
            "counterexample": self.counterexample and vars(self.counterexample),
            "findings": plain_findings(self.findings),
            "links": list(map(tuple, self.links)),
        }

    def _from_plain(self, version: int) -> None:
        if version > 1:
            plain = vars(self)
            plain["counterexample"] = self.counterexample and Counterexample(
                **plain["counterexample"]
            )
            plain["findings"] = findings_from(plain["findings"])
            plain["links"] = tuple(Link(*link) for link in plain["links"])

    def _heading(self) -> list[str]:
        if self.engine is None:
            return []
        assumed = [f"  {finding}" for finding in self.findings if finding.topic == Topic.ASSUMED]
        return [f"Engine: {self.engine} ({profile_of(self.engine).version})", *assumed]

    def _chain(self) -> list[str]:
        stages = [_short(link.stage) for link in self.links]
        title = (
            "The chain, as far as it was read:"
            if unread_in(self.findings) or "do_sample" in self.could_overturn
            else "The chain that runs:"
        )
        width, lines = max(map(len, stages), default=0), [title]
        for stage, (_, origin, setting) in zip(stages, self.links, strict=True):
            said = "".join(
                f"{name} {_short(json.dumps(value), 24)}" for name, value in setting.items()
            )
            lines.append(f"  {stage:{width}}  {said}{_ORIGINS.get(origin, '')}".rstrip())
        return lines if stages else [*lines, "  (empty: the model's own distribution)"]

    def _findings(self) -> list[list[str]]:
        sections: dict[str, list[str]] = {"No effect:": [], "Mind:": [], "Not read:": []}
        titles = {Topic.NO_EFFECT: "No effect:", Topic.UNREAD: "Not read:"}
        # A preset or a server's report states every setting, and most of them are off.
        off = [f for f in self.findings if f.message.endswith(("turns it off", " is off"))]
        if len(off) > _MOST_OFF:
            names = ", ".join(finding.setting for finding in off)
            sections["No effect:"] = textwrap.wrap(
                f"turned off: {names}", _WIDEST, initial_indent="  ", subsequent_indent="    "
            )
        for finding in self.findings:
            is_above = finding.topic in (Topic.ASSUMED, Topic.HIDDEN_DEFAULT)
            if not is_above and (len(off) <= _MOST_OFF or finding not in off):
                sections[titles.get(finding.topic, "Mind:")].append(f"  {finding}")
        return [[title, *lines] for title, lines in sections.items() if lines]

    def _verdict(self) -> list[str]:
        if unread_in(self.findings):
            return ["Verdict: unknown (a part of the settings was not read)"]
        if "do_sample" in self.could_overturn:
            return [f"Verdict: unknown ({UNSTATED_DO_SAMPLE})"]
        lines = [f"Verdict: {self.verdict} ({_MEANINGS[self.verdict]})"]
        if self.could_overturn:
            lines[0] += f", unless {self._unseen_source()} sets {_either(self.could_overturn)}"
        if (found := self.counterexample) is None:
            return lines
        active = np.flatnonzero(found.logits != FILLER)
        ranked = active[np.argsort(-found.logits[active], kind="stable")]
        logits = ", ".join(f"{token}: {found.logits[token]:.10g}" for token in ranked[:_SHOWN])
        if len(ranked) > _SHOWN:
            logits += f", and {len(ranked) - _SHOWN:,} more down to {found.logits[ranked[-1]]:.10g}"
        if len(ranked) < len(found.logits):
            logits += f", all others {FILLER:g}"
        lines.append(f"  With the logits {{{logits}}}")
        if found.prompt:
            lines.append(f"  and the prompt {_short(str(found.prompt), 60)}, which opens a span")
        if found.generated:
            lines.append(f"  after generating {_short(str(found.generated), 60)}")
        if found.negative is not None:
            lines.append(f"  and a negative prompt that favours token {found.negative.argmax()}")
        drawn = np.argsort(-found.probs, kind="stable")[: np.count_nonzero(found.probs)]
        shares = ", ".join(f"token {token} ({percent(found.probs[token])})" for token in drawn[:3])
        more = f" or {len(drawn) - 3:,} more" if len(drawn) > 3 else ""
        return [*lines, f"  the top token is {ranked[0]}, and it draws {shares}{more}."]

    def _unseen_source(self) -> str:
        return "the server's command" if self._has_base else "the model"

    def _advice(self) -> list[str]:
        is_argmax = self.verdict == "argmax"
        if self.engine is None:
            return [] if is_argmax else ["For pure argmax, use: Greedy()"]
        if unread_in(self.findings):
            return ["For a verdict, write those parts out in full, or remove them."]
        profile, barred = profile_of(self.engine), self._out_of_reach
        if not self.changes and not is_argmax:
            if names := list(filter(profile.can_state, barred)):
                return [
                    f"No change here gives pure argmax: {self.engine} does not take "
                    f"{_either(names)} from this kind of source."
                ]
            return [
                f"No setting gives pure argmax: {self.engine} must follow the model's own file."
            ]
        lines = []
        if barred:
            lines.append(f"Only --model can rule out the model's {_either(barred)}.")
        if self.changes:
            pinning = f"To keep it argmax whatever else {self._unseen_source()} sets:"
            lines.append(pinning if is_argmax else f"For pure argmax in {self.engine}:")
        changes = spell_changes(profile, self.changes, self._format, self._spelling or PLAIN)
        return [*lines, *(f"  {change}" for change in changes)]


def _either(names: Sequence[str]) -> str:
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _short(text: str, width: int = _WIDEST) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."
