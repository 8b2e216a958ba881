"""`verify` on a GPU. All sequences take each position together, and nothing waits for a result."""

from typing import Any

import numpy as np
import torch

from logitsieve.along.texts import Texts
from logitsieve.along.walk import Walk
from logitsieve.backends.gpu import transfer
from logitsieve.backends.gpu.launch_arguments import padded_ids
from logitsieve.backends.gpu.rows import device_for
from logitsieve.core import arguments
from logitsieve.core.arrays import is_tensor
from logitsieve.core.device_state import DeviceState
from logitsieve.core.results import FLAGGED


def verify(texts: Texts, drafts: Any) -> tuple[Any, Any] | None:
    """The tokens and the state, or None if a row failed and that is to be raised."""
    flag = texts.request.flag
    with transfer.launching_on(device := device_for(texts.logits)):
        guesses = _drafts(texts, drafts, device)
        walk = _walk(texts, guesses, device)
        going = torch.ones(texts.size, dtype=torch.bool, device=device)
        failed, columns, state = ~going, [], None
        for position in range(texts.length):
            tokens = walk.advance(walk.at(position, **texts.of_position(position)))
            tokens = tokens.where(going, FLAGGED)
            columns.append(tokens)
            failed |= going & (tokens < 0)
            if isinstance(walk.state, DeviceState):
                after = walk.state.tensor
                state = after if state is None else after.where(going[:, None], state)
            if position < texts.length - 1:
                going = (tokens == guesses[:, position]) & (tokens >= 0)
        if not flag and bool(failed.any()):
            return None
    final = walk.state
    if isinstance(final, DeviceState):
        final = DeviceState(state, final.lengths, bool(texts.shape))
        final = final if flag else final.to_host()
    table = torch.stack(columns, 1).reshape(texts.positions)
    return table.numpy(force=True) if texts.device is None else table.to(texts.device), final


def _drafts(texts: Texts, drafts: Any, device: torch.device) -> torch.Tensor:
    length = texts.length - 1
    if not (texts.request.flag and is_tensor(drafts) and transfer.holds_integers(drafts)):
        return transfer.constant(texts.read_tokens("drafts", drafts, length), device)
    texts.check_shape("drafts", drafts.shape, length)
    ids = transfer.moved(drafts, device).reshape(texts.size, length)
    return ids.view(torch.int64) if ids.dtype == torch.uint64 else ids.to(torch.int64)


def _walk(texts: Texts, guesses: torch.Tensor, device: torch.device) -> Walk:
    request = texts.request
    before = padded_ids("generated", request.generated, texts.shape, texts.vocabulary, device)
    before = guesses[:, :0] if before is None else before.to(torch.int64)
    if before.ndim == 1:  # In a flat list -1 is no padding, and must stay an error.
        before = before.masked_fill(before == FLAGGED, -2).expand(texts.size, -1)
    step = request.step
    if is_tensor(step) and transfer.holds_integers(step):
        step = transfer.moved(step, device).to(torch.int64)  # A narrower type could wrap round.
    elif step is not None:
        step = np.asarray(arguments.read_counters("step", step, 32, texts.shape), np.int64)
    text = torch.cat([before, guesses.clamp(min=FLAGGED)], 1)
    lengths = range(before.shape[1], text.shape[1] + 1)
    return Walk(request._replace(flag=True, step=step), text, lengths)
