"""The feedback states that a chain would have passed through on a given text."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from logitsieve.backends import host
from logitsieve.chain import Chain
from logitsieve.core.arguments import State
from logitsieve.core.batch import Batch
from logitsieve.core.request import Request
from logitsieve.playground.rows import Ids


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
    given: dict[str, Any] = {"seed": seed, "prompt": prompt, "generated": ids, "state": state}
    request = Request(chain=chain, **given, **logits_after(tokens[:start]))
    batch = Batch(request)
    kernel = host.kernel_for(request, batch)
    for step in range(start, len(tokens)):
        for name, row in logits_after(tokens[:step]).items():
            setattr(batch, name, row[None])
        batch.step, batch.generated = step, ids[:step]
        _, batch.state = host.advance(kernel, batch, ids[step : step + 1], flag=False)
        yield batch.state[0]
