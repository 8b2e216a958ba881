"""The feedback states that a chain would have passed through on a given text."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from logitsieve.backends.arguments import State
from logitsieve.backends.batch import Batch
from logitsieve.backends.choice import choose
from logitsieve.backends.outcome import TOSS
from logitsieve.chain import Chain
from logitsieve.playground.rows import Ids
from logitsieve.results import checked, next_states


def replay(
    chain: Chain,
    seed: int,
    prompt: Ids,
    tokens: Ids,
    logits_after: Callable[[Ids], dict[str, Any]],
    start: int,
    state: State,
) -> Iterator[State]:
    """The state after each token from `start` on, as `Sampler.accept` would leave it.

    A slider waits for the whole text, so one batch is checked once and then moved along it.
    `logits_after` must give contiguous float32 rows of one length.
    """
    ids = np.array(tokens, np.int64)
    batch = Batch(chain=chain, **logits_after(tokens[:start]))
    batch.set_history(prompt, ids)
    batch.seed, batch.state = seed, [state]
    backend = choose("auto", batch)
    for step in range(start, len(tokens)):
        for name, row in logits_after(tokens[:step]).items():
            setattr(batch, name, row[None])
        batch.step, batch.generated = step, ids[:step]
        scores = backend.score(batch, 0, ids[step : step + 1], TOSS)
        batch.state = next_states(batch, checked(batch, scores.token, flag=False), scores)
        yield batch.state[0]
