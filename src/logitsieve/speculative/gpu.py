"""`verify` on a GPU. All sequences take each position together, and nothing waits for a result."""

from typing import Any

import numpy as np
import torch

from logitsieve.backends.gpu import transfer
from logitsieve.backends.gpu.device_logits import device_for
from logitsieve.backends.gpu.launch_arguments import padded_ids
from logitsieve.core import arguments
from logitsieve.core.arrays import is_tensor
from logitsieve.core.device_state import DeviceState
from logitsieve.core.results import FLAGGED
from logitsieve.scoring.sequence_batch import SequenceBatch
from logitsieve.scoring.teacher_forcing import TeacherForcing


def verify(batch: SequenceBatch, drafts: Any) -> tuple[Any, Any] | None:
    """The tokens and the state, or None if a row failed and that is to be raised."""
    flag = batch.request.flag
    with transfer.launching_on(device := device_for(batch.logits)):
        guesses = _drafts(batch, drafts, device)
        forcing = _teacher_forcing(batch, guesses, device)
        going = torch.ones(batch.size, dtype=torch.bool, device=device)
        failed, columns, state = ~going, [], None
        for position in range(batch.length):
            tokens = forcing.advance(forcing.at(position, **batch.of_position(position)))
            tokens = tokens.where(going, FLAGGED)
            columns.append(tokens)
            failed |= going & (tokens < 0)
            if isinstance(forcing.state, DeviceState):
                after = forcing.state.tensor
                state = after if state is None else after.where(going[:, None], state)
            if position < batch.length - 1:
                going = (tokens == guesses[:, position]) & (tokens >= 0)
        if not flag and bool(failed.any()):
            return None
    final = forcing.state
    if isinstance(final, DeviceState):
        final = DeviceState(state, final.lengths, bool(batch.shape))
        final = final if flag else final.to_host()
    table = torch.stack(columns, 1).reshape(batch.positions)
    return table.numpy(force=True) if batch.device is None else table.to(batch.device), final


def _drafts(batch: SequenceBatch, drafts: Any, device: torch.device) -> torch.Tensor:
    length = batch.length - 1
    if not (batch.request.flag and is_tensor(drafts) and transfer.holds_integers(drafts)):
        return transfer.constant(batch.read_tokens("drafts", drafts, length), device)
    batch.check_shape("drafts", drafts.shape, length)
    ids = transfer.moved(drafts, device).reshape(batch.size, length)
    return ids.view(torch.int64) if ids.dtype == torch.uint64 else ids.to(torch.int64)


def _teacher_forcing(
    batch: SequenceBatch, guesses: torch.Tensor, device: torch.device
) -> TeacherForcing:
    request = batch.request
    before = padded_ids("generated", request.generated, batch.shape, batch.vocabulary, device)
    before = guesses[:, :0] if before is None else before.to(torch.int64)
    if before.ndim == 1:  # In a flat list -1 is no padding, and must stay an error.
        before = before.masked_fill(before == FLAGGED, -2).expand(batch.size, -1)
    step = request.step
    if is_tensor(step) and transfer.holds_integers(step):
        step = transfer.moved(step, device).to(torch.int64)  # A narrower type could wrap round.
    elif step is not None:
        step = np.asarray(arguments.read_counters("step", step, 32, batch.shape), np.int64)
    text = torch.cat([before, guesses.clamp(min=FLAGGED)], 1)
    lengths = range(before.shape[1], text.shape[1] + 1)
    return TeacherForcing(request._replace(flag=True, step=step), text, lengths)
