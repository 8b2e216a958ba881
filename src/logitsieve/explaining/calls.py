"""Follows the reference through a chain, taking notes."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from logitsieve.backends import reference
from logitsieve.backends.batch import Batch
from logitsieve.backends.choice import pick
from logitsieve.backends.outcome import fault_error
from logitsieve.explaining.distribution import Distribution
from logitsieve.explaining.explanation import KEPT, NEVER_THERE, Explanation
from logitsieve.explaining.reports import StageReport
from logitsieve.results import checked
from logitsieve.sampling import BackendName, Chains, prepare
from logitsieve.stages.base import Builtin
from logitsieve.stages.rank import XTC
from logitsieve.text import TokenTexts


def explain(
    logits: Any,
    chain: Chains,
    *,
    seed: Any = None,
    step: Any = None,
    lane: Any = None,
    prompt: Any = (),
    generated: Any = (),
    state: Any = None,
    mask: Any = None,
    negative: Any = None,
    tokenizer: Any = None,
    backend: BackendName = "auto",
) -> Any:
    """Say what each stage does in the draw that `sample` makes with the same arguments.

    Returns an `Explanation`, or for a batch a list with one for each row. `tokenizer` adds the
    tokens' text: it is a transformers tokenizer, or a list or mapping from id to text.

    >>> report = explain([4.0, 3.0, 2.0, 1.0], "TopK(3) | TopP(0.8)", seed=7)
    >>> [stage.kept for stage in report.stages], report.about(2).removed_by
    ([3, 2], 'TopP(0.8)')
    """
    batch = prepare(logits, chain, prompt, generated, state, mask, negative)
    batch.set_stream(seed, step, lane)
    return explain_batch(batch, backend, tokenizer)


def explain_batch(batch: Batch, backend: str, tokenizer: Any) -> Explanation | list[Explanation]:
    tokens = checked(batch, pick(backend, batch), flag=False).tolist()
    text_of, rows = _text_lookup(tokenizer), []
    for index, token in enumerate(tokens):
        try:
            rows.append(_explain_row(batch.row(index), token, text_of))
        except reference.RowFaultError as fault:
            raise fault_error(batch, index, fault.token) from None
    return rows if batch.shape else rows[0]


def _text_lookup(tokenizer: Any) -> Callable[[int], str | None]:
    if tokenizer is None:
        return lambda token: None
    if hasattr(tokenizer, "decode"):
        return TokenTexts(tokenizer).text_of
    if isinstance(tokenizer, Mapping):
        return tokenizer.get
    if isinstance(tokenizer, Sequence) and not isinstance(tokenizer, str):
        return lambda token: tokenizer[token] if token < len(tokenizer) else None
    raise TypeError(
        "tokenizer must be a tokenizer, or a list or mapping from id to text, "
        f"not {type(tokenizer).__name__}"
    )


def _explain_row(row: Batch, token: int, text_of: Callable[[int], str | None]) -> Explanation:
    steps = reference.walk(row)
    masking = next(steps)
    # A copy, since the row may be a view of a buffer that the caller goes on to reuse.
    model = current = Distribution(masking.before.copy())
    removed_at = np.where(masking.before > -np.inf, np.int16(KEPT), np.int16(NEVER_THERE))
    reports: list[StageReport] = []
    for step in itertools.chain([masking], steps) if row.mask is not None else steps:
        changed = not np.array_equal(step.before, step.after)
        entering, current = current, Distribution(step.after) if changed else current
        mass_removed, floor, ceiling = 0.0, None, None
        if len(current.probs) < len(entering.probs):
            gone = step.after[entering.ids] == -np.inf
            removed_at[entering.ids[gone]] = len(reports)
            kept, lost = entering.probs[~gone], entering.probs[gone]
            mass_removed = float(lost.sum())
            floor = float(kept.min()) if lost.min() <= kept.min() else None
            ceiling = float(kept.max()) if lost.max() > kept.max() else None
        reports.append(
            StageReport(
                stage="mask" if step.stage is None else str(step.stage),
                kept=len(current.probs),
                mass_removed=mass_removed,
                entropy=current.entropy,
                floor=floor,
                ceiling=ceiling,
                changed=changed,
                note=_note(step),
            )
        )
    stream = (int(row.seed), int(row.step), int(row.lane))
    return Explanation(
        row.plans[0].chain, token, stream, reports, model, current, removed_at, text_of
    )


def _note(step: reference.Step) -> str:
    if isinstance(step.stage, XTC):
        return "fired" if step.ran else "did not fire"
    return step.stage.note(step.before, step.context) if isinstance(step.stage, Builtin) else ""
