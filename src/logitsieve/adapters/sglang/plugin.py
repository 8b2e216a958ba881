"""The hooks that attach our processor to a request on the server's side.

SGLang runs a custom logit processor at the right moment, with the tokens that overlap and drafts
have not yet committed. But it takes one only as code from the client. These hooks give a request
ours in the scheduler, so the server can go on refusing its clients' code.
"""

import copy
import functools
from array import array
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from logitsieve.adapters._request_keys import TextResolver
from logitsieve.adapters.sglang.admission import read_request
from logitsieve.adapters.sglang.processor import ChainProcessor
from logitsieve.adapters.sglang.running import RUNNING, running_request
from logitsieve.support.extras import require

batch_info = require("sglang.srt.sampling.sampling_batch_info", "sglang")
devices = require("sglang.srt.utils.device", "sglang")
hooks = require("sglang.srt.plugins.hook_registry", "sglang")
req_types = require("sglang.srt.managers.req_types", "sglang")
structs = require("msgspec.structs", "sglang")
torch = require("torch", "sglang")

_SERIALISED = ChainProcessor.to_str()


def register() -> None:
    """Hook SGLang's scheduler. SGLang calls this in each of its processes as it starts.

    A request then gives its chain's text as `logitsieve_chain` in `custom_params`, and may give
    `logitsieve_seed`, `logitsieve_lane` and `logitsieve_draw`. Other requests are left alone.
    """
    for target, hook in {
        "managers.scheduler.Scheduler._handle_generate_request": _admit,
        "sampling.sampling_batch_info.SamplingBatchInfo.set_launch_state": _launch,
        "managers.req.Req.update_finish_state": _commit,
    }.items():
        hooks.HookRegistry.register(f"sglang.srt.{target}", hook, hooks.HookType.AROUND)


@functools.lru_cache(1)
def _resolver(scheduler: Any) -> TextResolver:
    return TextResolver("SGLang", lambda: scheduler.tokenizer)


def _admit(
    handle: Callable[..., None], scheduler: Any, received: Any, *rest: Any, **more: Any
) -> None:
    try:
        request = read_request(received, scheduler, _resolver(scheduler))
    except ValueError as error:
        _reject(scheduler, received, str(error))
        return
    if request:
        received = copy.copy(received)  # The scheduler's other parts expect it as it came.
        params = received.sampling_params = copy.copy(received.sampling_params)
        params.custom_params = params.custom_params | {RUNNING: request}
        received.custom_logit_processor = _SERIALISED
    handle(scheduler, received, *rest, **more)


def _reject(scheduler: Any, received: Any, message: str) -> None:
    req = scheduler._create_generation_req(
        received,
        received.rid,
        received.input_text,
        received.input_ids or array("q"),
        received.sampling_params,
        vocab_size=scheduler.model_config.token_id_vocab_size,
        http_worker_ipc=received.http_worker_ipc,
    )
    req.tokenizer = scheduler.tokenizer
    scheduler._reject_bad_request(req, message)


def _launch(set_state: Callable[..., None], info: Any, reqs: Any, *rest: Any, **more: Any) -> None:
    set_state(info, reqs, *rest, **more)
    if info.facts.custom_logit_processor:  # SGLang has loaded every request's processor itself.
        return
    if rows := [row for row, req in enumerate(reqs) if running_request(req)]:
        on_device = devices.async_h2d(rows, dtype=torch.long, device=info.device)
        info.custom_params = [req.sampling_params.custom_params for req in reqs]
        info.custom_logit_processors = [batch_info.ProcessorRows(ChainProcessor(), rows, on_device)]
        info.facts = structs.replace(info.facts, custom_logit_processor=True)


def _commit(update: Callable[..., None], req: Any, new_accepted_len: int = 1) -> None:
    """Fail a request that has taken a token from an invalid row.

    The processor cannot tell: SGLang also runs it on drafts, and past the end of a request.
    """
    was_finished = req.finished()
    update(req, new_accepted_len)
    if was_finished or not (request := running_request(req)):
        return
    count = len(req.output_ids)
    kept = count if req.finished_len is None else req.finished_len  # Drafts can pass a stop.
    for step in range(count - new_accepted_len, kept):
        if reason := request.failure_at(req.output_ids, step):
            message = f"logitsieve has no token for step {step}: {reason}"
            req.finish_outside_step(req_types.FINISH_ABORT(message, HTTPStatus.BAD_REQUEST))
            req.finished_len = step
            return
