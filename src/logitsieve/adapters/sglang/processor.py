"""The logit processor in SGLang's scheduler."""

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from logitsieve.adapters._engine_draw import Row, row_arguments, states_after, write_logprobs
from logitsieve.adapters.sglang.running import RUNNING, RunningRequest, Step
from logitsieve.sampling import draw, sample
from logitsieve.support.extras import require

interface = require("sglang.srt.sampling.custom_logit_processor", "sglang")
torch = require("torch", "sglang")


class _Task(NamedTuple):
    logits_row: int
    request: RunningRequest
    step: Step


class ChainProcessor(interface.CustomLogitProcessor):  # type: ignore[name-defined,misc]
    """Leaves in each row only the token drawn, or the log-probabilities for SGLang to draw from."""

    supports_uncommitted_output_ids = True

    def __call__(self, logits: Any, custom_param_list: Sequence[dict[str, Any]]) -> Any:
        # A draft's row needs the state after its parent's, so rows with feedback go by depth.
        groups: dict[tuple[int, bool], list[_Task]] = collections.defaultdict(list)
        first_steps: dict[int, int] = {}
        recorded: set[int] = set()
        for index, params in enumerate(custom_param_list):
            request, req = params[RUNNING], params["__req__"]
            step = Step(_row(request, req, params, logits.shape[1]))
            row = step.row
            if id(request) not in first_steps:
                first_steps[id(request)] = row.step
                request.forget_before(len(req.output_ids))
            # A tree's padding comes after the root, with the same tokens but other logits.
            if id(request.step_after(row.generated, row.step)) not in recorded:
                request.record(step)
                recorded.add(id(step))
            depth = row.step - first_steps[id(request)] if row.state else 0
            groups[depth, request.keys.engine_draws].append(_Task(index, request, step))

        for (_, engine_draws), tasks in sorted(groups.items()):
            rows = torch.tensor([task.logits_row for task in tasks])
            rows = rows.to(logits.device, non_blocking=True)
            ours = logits[rows]
            lost = _set_states(tasks)
            (_write_logprobs if engine_draws else _draw)(ours, tasks)
            logits[rows] = ours
            for step in lost:
                step.is_valid, step.failure = False, "the state of its feedback stages is gone"
        return logits


def _row(request: RunningRequest, req: Any, params: dict[str, Any], vocabulary: int) -> Row:
    generated = np.array(interface.output_ids_with_uncommitted(req, params), np.int64)
    # A draft that is only padding can hold any id. SGLang rejects it, and never uses its row.
    generated.clip(0, vocabulary - 1, out=generated)
    plan = request.keys.plan
    return Row(
        plan,
        request.seed,
        len(generated),
        request.prompt(req, vocabulary),
        generated,
        plan.initial_state,
        returns_mask=request.mask_limit is not None,
    )


def _set_states(tasks: Sequence[_Task]) -> list[Step]:
    """Give each row the state after its last token, and return the steps that have none."""
    lost: list[Step] = []
    parents: list[Row] = []
    children: list[Row] = []
    for _, request, step in tasks:
        row = step.row
        if not (row.state and row.step):
            continue
        if (parent := request.step_after(row.generated, row.step - 1)) is None:
            lost.append(step)
        elif parent.state_after is not None:
            row.state = parent.state_after
        else:
            parents.append(parent.row)
            children.append(row)
    states = states_after(parents, [int(row.generated[-1]) for row in children])
    for row, state in zip(children, states, strict=True):
        row.state = state
    return lost


def _draw(logits: Any, tasks: Sequence[_Task]) -> None:
    rows = [task.step.row for task in tasks]
    given: dict[str, Any] = row_arguments(rows) | {
        "seed": [row.seed for row in rows],
        "lane": [task.request.keys.lane for task in tasks],
        "step": [row.step for row in rows],
        "on_invalid": "flag",
    }
    if "state" in given:
        result = draw(logits, raw=False, **given)
        tokens = result.token
        for task, state in zip(tasks, result.state, strict=True):
            task.step.state_after = state
    else:
        tokens = sample(logits, **given)
    is_valid = tokens >= 0
    for task, flag in zip(tasks, is_valid.to("cpu", non_blocking=True), strict=True):
        task.step.is_valid = flag
    _keep_only(logits, tokens.where(is_valid, _placeholder(logits)))


def _write_logprobs(logits: Any, tasks: Sequence[_Task]) -> None:
    valid = write_logprobs(logits, [task.step.row for task in tasks])
    has_masks = any(task.request.mask_limit for task in tasks)
    sizes = logits.isfinite().sum(1).tolist() if has_masks else []
    for (index, (_, request, step)), is_valid in zip(enumerate(tasks), valid, strict=True):
        if not is_valid:
            step.is_valid, row = False, logits[index : index + 1]
            _keep_only(row, _placeholder(row))
        elif request.mask_limit and sizes[index] > request.mask_limit:
            step.is_valid = False
            step.failure = (
                f"the chain kept {sizes[index]} tokens, but with top_k={request.mask_limit} a "
                "sampling mask cannot hold so many. Raise top_k and --sampling-mask-max-tokens, "
                "or end the chain with TopK"
            )


def _placeholder(logits: Any) -> Any:
    """A token for an invalid row. It is never sent, but a grammar sees it and must allow it."""
    return logits.argmax(1)


def _keep_only(logits: Any, tokens: Any) -> None:
    logits.fill_(-math.inf).scatter_(1, tokens[:, None], 0.0)
