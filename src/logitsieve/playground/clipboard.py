"""Chains coming in as pasted text, and going out as code, a command or settings."""

import contextlib
import dataclasses
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from logitsieve.chain import Chain, Stage
from logitsieve.core.tokenizer import TokenTexts
from logitsieve.playground.controls import values_of
from logitsieve.playground.messages import Export, Paste
from logitsieve.settings.auditing import Audit, audit
from logitsieve.settings.auditing.report import Link
from logitsieve.settings.converting import convert
from logitsieve.settings.loading import is_chain, looks_like_settings, read_source
from logitsieve.settings.settings import build, provenance
from logitsieve.stages.base import is_builtin
from logitsieve.stages.edit import Guidance
from logitsieve.support.terminal import inert
from logitsieve.syntax import parse


@dataclasses.dataclass(frozen=True)
class Launch:
    """What the command was given."""

    model: str
    device: str | None = None
    plugins: Sequence[Path] = ()
    stages: Sequence[type[Stage]] = ()
    chain: str = ""
    """The one that a new page starts with."""


def read_paste(paste: Paste, launch: Launch, texts: TokenTexts | None) -> dict[str, Any]:
    """The text is only ever read as text: no file or model that it names is opened."""
    usual = None
    if is_chain(paste.text) or not looks_like_settings(paste.text):
        chain = parse(paste.text, launch.stages)
        report = _audit_of(chain, texts)
    else:
        source = read_source(paste.text, paste.engine)
        settings = build(source, paste.engine, None, texts)
        chain, report = Chain(step.stage for step in provenance(settings).steps), audit(settings)
        with contextlib.suppress(ValueError):  # They may fit several engines.
            usual = (source if paste.engine is None else read_source(paste.text, None)).engine
    return {
        "chain": str(chain),
        "stages": list(map(values_of, chain)),
        "usual_engine": usual,
        "audit": report
        and {"engine": report.engine, "verdict": report.verdict, "text": str(report)},
    }


def _audit_of(chain: Chain, texts: TokenTexts | None) -> Audit | None:
    """None while the chain names text and the tokenizer has not loaded."""
    if texts is None:
        return None if _names_text(chain) else audit(chain)
    as_written = tuple(Link(str(stage), "", {}) for stage in chain)
    return dataclasses.replace(audit(texts.resolve(chain)), links=as_written)


def _names_text(chain: Chain) -> bool:
    values = [value for stage in chain if is_builtin(stage) for value in vars(stage).values()]
    return any(isinstance(item, str) for v in values if isinstance(v, tuple) for item in v)


def export(wanted: Export, launch: Launch) -> dict[str, Any]:
    chain = parse(wanted.chain, launch.stages)
    if wanted.form == "python":
        return {"text": _as_python(chain, wanted.seed), "notes": []}
    if wanted.form == "command":
        command = _as_command(chain, wanted, launch)
        notes = ["control characters are written as escapes"] * (inert(command) != command)
        return {"text": inert(command), "notes": notes}
    result = convert(chain, wanted.form)
    differences = [f"not the same chain: {difference}" for difference in result.differences]
    return {"text": result.text, "notes": differences + result.notes}


def _as_python(chain: Chain, seed: int) -> str:
    stages = " | ".join(f"ls.{stage}" if is_builtin(stage) else str(stage) for stage in chain)
    lines = ["from math import inf", ""] * ("-inf" in stages)
    lines += ["import logitsieve as ls", "", f"chain = {stages or 'ls.Chain()'}"]
    if _names_text(chain):
        lines.append("chain = ls.resolve_text(chain, tokenizer)")
    return "\n".join([*lines, f"sampler = ls.Sampler(chain, seed={seed})"])


def _as_command(chain: Chain, wanted: Export, launch: Launch) -> str:
    words = ["logitsieve", "generate", "--model", launch.model]
    words += ["--chain", str(chain), "--seed", str(wanted.seed)]
    words += [] if wanted.chat else ["--no-chat-template"]
    if any(isinstance(stage, Guidance) for stage in chain):
        words += ["--negative-prompt", wanted.negative]
    for path in launch.plugins:
        words += ["--plugin", str(path)]
    return shlex.join([*words, *["--"] * wanted.prompt.startswith("-"), wanted.prompt])
