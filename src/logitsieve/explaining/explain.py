"""Follows the reference through a chain, taking notes."""

import itertools
from typing import Any

import numpy as np

from logitsieve.backends import reference
from logitsieve.backends.custom_stages import one_step
from logitsieve.backends.dispatch import backend_for
from logitsieve.core.arrays import to_numpy
from logitsieve.core.batch import Batch
from logitsieve.core.errors import error_for_token
from logitsieve.core.request import Request
from logitsieve.core.tokenizer import TokenLabels
from logitsieve.explaining.distribution import Distribution
from logitsieve.explaining.explanation import KEPT, NEVER_THERE, Explanation
from logitsieve.explaining.reports import StageReport
from logitsieve.sampling import BackendName, Chains
from logitsieve.support.torch_tracing import eager


@eager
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

    `sample` describes the arguments in full.

    Args:
        logits: The model's logits, with shape `(..., V)`.
        chain: A stage, a chain or its text, or a list with one for each row.
        seed: An integer in `[0, 2**64)`, or one for each row. None takes a fresh random seed.
        step: The position in the seed's random stream. By default, the length of `generated`.
        lane: Which of the seed's independent random streams to use, or one for each row.
        prompt: The prompt's token ids, for all rows or for each.
        generated: The token ids generated so far, for all rows or for each.
        state: The feedback stages' state, from the last `draw`. None starts them afresh.
        mask: The tokens allowed before the first stage: booleans, or bits packed in int32.
        negative: The negative prompt's logits, for `Guidance`.
        tokenizer: Gives tokens their text: a tokenizer, or a list or mapping from id to text.
        backend: The backend that draws the token. The stages are always traced by the reference.

    Returns:
        An `Explanation`, or for a batch a list with one for each row.

    Examples:
        >>> report = explain([4.0, 3.0, 2.0, 1.0], "TopK(3) | TopP(0.8)", seed=7)
        >>> [stage.kept for stage in report.stages], report.about(2).removed_by
        ([3, 2], 'TopP(0.8)')
    """
    request = Request(
        logits, chain, backend, False, mask, negative, seed, lane, step, prompt, generated, state
    )
    return explain_request(request, tokenizer)


@one_step()
def explain_request(request: Request, tokenizer: Any) -> Explanation | list[Explanation]:
    batch, text_of, rows = Batch(request), TokenLabels(tokenizer), []
    # The same draw, with any fresh seed fixed, and with nothing to record.
    fixed = {name: getattr(batch, name) for name in "seed step lane prompt generated state".split()}
    request = request._replace(flag=False, history=None, **fixed)
    tokens = to_numpy(backend_for(request).sample(request), "tokens").ravel().tolist()
    for index, token in enumerate(tokens):
        try:
            rows.append(_explain_row(batch.row(index), token, text_of))
        except reference.InvalidRowError as invalid:
            raise error_for_token(batch, index, invalid.token) from None
    return rows if batch.shape else rows[0]


def _explain_row(row: Batch, token: int, text_of: TokenLabels) -> Explanation:
    steps = reference.trace(row)
    masking = next(steps)
    # A copy, since the row may be a view of a buffer that the caller goes on to reuse.
    model = current = Distribution(masking.before.copy())
    removed_at = np.where(masking.before > -np.inf, np.int16(KEPT), np.int16(NEVER_THERE))
    reports: list[StageReport] = []
    for step in itertools.chain([masking], steps) if row.mask is not None else steps:
        planned, changed = step.planned, not np.array_equal(step.before, step.after)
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
                stage="mask" if planned is None else planned.text,
                kept=len(current.probs),
                mass_removed=mass_removed,
                entropy=current.entropy,
                floor=floor,
                ceiling=ceiling,
                changed=changed,
                note=planned.note(step.before, step.context, step.ran) if planned else "",
            )
        )
    stream = (int(row.seed), int(row.step), int(row.lane))
    plan = row.plans[0]
    ran = plan.stages if row.mask is None else (None, *plan.stages)
    return Explanation(plan.chain, token, stream, reports, model, current, removed_at, text_of, ran)
