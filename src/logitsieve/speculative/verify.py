"""Checking draft tokens, so that speculation gives the text that a seed would give anyway."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from logitsieve.backends import host
from logitsieve.backends.dispatch import backend_for
from logitsieve.core.arguments import fresh_seed
from logitsieve.core.arrays import is_tensor, like_input
from logitsieve.core.request import NOTHING, Request
from logitsieve.core.results import FLAGGED, wants_flags
from logitsieve.sampling import BackendName, Chains, OnInvalid
from logitsieve.scoring.sequence_batch import SequenceBatch
from logitsieve.scoring.teacher_forcing import TeacherForcing
from logitsieve.support.late_import import import_whole
from logitsieve.support.pickling import Versioned
from logitsieve.support.torch_tracing import eager


@dataclass(frozen=True)
class Verified(Versioned):
    """The result of `verify`.

    Attributes:
        tokens: For each sequence, the tokens up to and including the first that differs from its
            draft, padded with -1 to shape `(..., k + 1)`.
        state: The feedback stages' state after those tokens, as `draw` returns it.
    """

    tokens: Any
    state: Any


@eager
def verify(
    logits: Any,
    drafts: Any,
    chain: Chains,
    *,
    seed: Any = None,
    step: Any = None,
    lane: Any = None,
    prompt: Any = NOTHING,
    generated: Any = NOTHING,
    state: Any = None,
    mask: Any = None,
    negative: Any = None,
    backend: BackendName = "auto",
    on_invalid: OnInvalid = "raise",
) -> Verified:
    """Return the tokens that drawing one at a time would give, as far as the drafts are right.

    `sample` describes the arguments in full. Here those that it takes for each row are taken for
    each sequence, except `mask` and `negative`.

    Args:
        logits: The model's logits with shape `(..., k + 1, V)`: before each draft, and after the
            last one.
        drafts: The guessed token ids, with shape `(..., k)`. A negative id is padding.
        chain: A stage, a chain or its text, or a list with one for each sequence.
        seed: An integer in `[0, 2**64)`, or one for each sequence. None takes a fresh random seed.
        step: The first position's step in the random stream. By default, the length of
            `generated`. Each later position is one step further.
        lane: Which of the seed's random streams to use. A sequence has one for all its positions.
        prompt: The prompt's token ids, for all sequences or for each.
        generated: The token ids generated before the first position.
        state: The feedback stages' state before the first position. None starts them afresh.
        mask: The tokens allowed, in one row for all positions or in a row for each.
        negative: The negative prompt's logits, in one row for all positions or in a row for each.
        backend: "auto", "cpu", "gpu" or "reference".
        on_invalid: For a row that is reached and cannot be sampled, "raise" raises, and "flag" ends
            that sequence's tokens before it. With "flag", a draft in a tensor that is outside the
            vocabulary is simply wrong.

    Returns:
        A `Verified`. Each sequence has at least one token, unless its first row was flagged.

    Examples:
        >>> logits = [[9.0, 0.0, 0.0], [0.0, 9.0, 0.0], [0.0, 0.0, 9.0], [9.0, 0.0, 0.0]]
        >>> verify(logits, [0, 2, 2], "TopP(0.9)", seed=7).tokens
        array([ 0,  1, -1, -1])
    """
    flag = wants_flags(on_invalid)
    request = Request(
        logits, chain, backend, flag, mask, negative, seed, lane, step, prompt, generated, state
    )
    batch = SequenceBatch(request._replace(seed=_settled(seed)))
    if not batch.length:
        raise ValueError("logits must have a row for each draft and one more, but it has none")
    if backend_for(batch.request._replace(logits=batch.logits)) is not host:
        batch.read_mask(mask, on_host=False)
        on_device = import_whole("logitsieve.speculative.gpu")  # It imports torch and Triton.
        if found := on_device.verify(batch, drafts):
            return Verified(*found)
        # A row failed. Going through them again finds the first, and says what is wrong with it.
    batch.read_mask(mask, on_host=True)
    return _one_by_one(batch, drafts)


def _one_by_one(batch: SequenceBatch, drafts: Any) -> Verified:
    is_lenient = batch.request.flag and is_tensor(drafts)
    table = batch.read_tokens("drafts", drafts, batch.length - 1, check=not is_lenient)
    tokens, states = np.full((batch.size, batch.length), FLAGGED), []
    for sequence, start in enumerate(batch.starts()):
        forcing = TeacherForcing.along(start, table[sequence])
        guesses = [] if sequence in batch.invalid_rows else [*table[sequence].tolist(), FLAGGED]
        for position, draft in enumerate(guesses):
            with batch.naming(sequence, position):
                rows = batch.of_sequence(sequence, position)
                token = forcing.advance(forcing.at(position, **rows)).item()
            tokens[sequence, position] = token
            if token != draft or token < 0:
                break
        states.append(forcing.state)
    shaped = like_input(tokens.reshape(batch.positions), batch.device)
    return Verified(shaped, states if batch.shape else states[0])


def _settled(seed: Any) -> Any:
    """With a fresh seed for each None, so that all positions share it."""
    if isinstance(seed, list | tuple):
        return list(map(_settled, seed))
    return fresh_seed() if seed is None else seed
