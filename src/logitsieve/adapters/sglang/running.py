"""What we keep of a request while SGLang runs it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from logitsieve.adapters._engine_draw import Row
from logitsieve.adapters._request_keys import RequestKeys
from logitsieve.chain import Ids
from logitsieve.plan import State

RUNNING = "__logitsieve__"
"""The key in `custom_params` of the `RunningRequest`, which so lives as long as SGLang's `Req`."""
_KEY_TOKENS = 256
"""Two paths of one length in a draft tree differ within this many of their last tokens."""


@dataclasses.dataclass
class Step:
    """A row that SGLang has had us process. It may yet prove to be a rejected draft's."""

    row: Row
    state_after: State | None = None
    """None if SGLang draws, since the state then depends on a token that we have not seen."""
    is_valid: Any = True
    """It may be a tensor on its way to the host, where it arrives before the step's token does."""
    failure: str = "the chain and the masks removed every token, or the logits hold NaN or +inf"


@dataclasses.dataclass
class RunningRequest:
    keys: RequestKeys
    seed: int
    mask_limit: int | None
    """How many tokens a sampling mask can hold, if the request returns them."""
    has_prompt_ids: bool
    """SGLang makes up the ids of a prompt that is given as embeddings."""
    _prompt: Ids | None = None
    _steps: dict[tuple[int, bytes], Step] = dataclasses.field(default_factory=dict)
    """The latest steps, by the tokens before them."""

    def prompt(self, req: Any, vocabulary: int) -> Ids:
        if self._prompt is None:
            ids = np.array(req.origin_input_ids if self.has_prompt_ids else (), np.int64)
            self._prompt = ids[(ids >= 0) & (ids < vocabulary)]  # An image's ids are hashes.
        return self._prompt

    def step_after(self, generated: Sequence[int] | Ids, length: int) -> Step | None:
        return self._steps.get(_key(generated, length))

    def record(self, step: Step) -> None:
        self._steps[_key(step.row.generated, step.row.step)] = step

    def forget_before(self, committed: int) -> None:
        """Keep the last committed token's step: a retracted request resumes from its state."""
        self._steps = {key: step for key, step in self._steps.items() if key[0] >= committed - 1}

    def failure_at(self, generated: Sequence[int], length: int) -> str | None:
        step = self.step_after(generated, length)
        return step.failure if step and not step.is_valid else None


def running_request(req: Any) -> RunningRequest | None:
    found = (req.sampling_params.custom_params or {}).get(RUNNING)
    return found if isinstance(found, RunningRequest) else None


def _key(generated: Sequence[int] | Ids, length: int) -> tuple[int, bytes]:
    last = generated[max(length - _KEY_TOKENS, 0) : length]
    return length, np.asarray(last, np.int64).tobytes()
