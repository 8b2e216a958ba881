"""Draw from logits whose vocabulary is split over ranks.

A call is two collectives. In a small one the ranks compare their widths, arguments and errors, so
that none can hang or go its own way. They then gather the rows, and each draws the same tokens.
"""

import contextlib
import math
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from logitsieve.backends.dispatch import backend_for, check_name
from logitsieve.core import arguments
from logitsieve.core.arguments import Shape, fresh_seed
from logitsieve.core.arrays import (
    BFLOAT16,
    Array,
    check_shape,
    is_tensor,
    read_logits,
    to_numpy,
    wrong_type,
)
from logitsieve.core.plan import Plan, read_plans
from logitsieve.core.request import NOTHING, Request
from logitsieve.core.results import wants_flags
from logitsieve.sampling import BackendName, Chains, OnInvalid
from logitsieve.stages.base import is_builtin
from logitsieve.support.extras import require
from logitsieve.support.limits import MAX_VOCABULARY

torch, distributed = require("torch", "hf"), require("torch.distributed", "hf")

__all__ = ["sample"]

_MUST_MATCH = ("leading shape and type of logits", "chain, seed, step, history, state and mask")
_BAD_ARGUMENT = ValueError, "rank {} was given a bad argument: see its error"
_FAILED_STAGE = RuntimeError, "a stage failed on rank {}: see its error"


def sample(
    part: Any,
    chain: Chains,
    *,
    group: Any = None,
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
) -> Any:
    """Give every rank the tokens that `logitsieve.sample` would draw from the whole rows.

    Every argument but `part` and `negative` must be the same on all ranks, and ids and masks span
    the whole vocabulary. What raises on one rank raises on all. `logitsieve.sample` describes the
    arguments in full.

    Args:
        part: This rank's slice of the logits' last axis. Slices are in rank order, of any widths.
        chain: A stage, a chain or its text, or a list with one for each row.
        group: The `torch.distributed` group, all of whose ranks make this call. None is the default
            group.
        seed: An integer in `[0, 2**64)`, or one for each row. With None, rank 0 picks one.
        step: The position in the seed's random stream. By default, the length of `generated`.
        lane: Which of the seed's independent random streams to use, or one for each row.
        prompt: The prompt's token ids, for all rows or for each.
        generated: The token ids generated so far, for all rows or for each.
        state: The feedback stages' state, from the last `draw`. None starts them afresh.
        mask: The tokens allowed before the first stage: booleans, or bits packed in int32.
        negative: The negative prompt's logits, for `Guidance`: this rank's slice, or whole rows.
        backend: "auto", "cpu", "gpu" or "reference".
        on_invalid: For a row that cannot be sampled, "raise" raises and "flag" gives token -1.
    """
    ranks = _Ranks(group)
    with ranks.agreeing(np.zeros(5, np.uint64), *_BAD_ARGUMENT) as (mine, said):
        check_name(backend)
        own, flag = _as_tensor(part, "part"), wants_flags(on_invalid)
        other = None if negative is None else _as_tensor(negative, "negative")
        request = Request(
            own, chain, backend, flag, mask, other, seed, lane, step, prompt, generated, state
        )
        shape, plans = (
            tuple(own.shape[:-1]),
            read_plans(chain, own.shape[:-1], MAX_VOCABULARY, True),
        )
        forms = [None if one is None else (*one.shape[:-1], one.dtype) for one in (own, other)]
        mine[:3] = _digest(forms), _fingerprint(request, plans[0], shape), fresh_seed()
        mine[3:] = own.shape[-1], 0 if other is None else other.shape[-1]
    for digests, what in zip(said.T, _MUST_MATCH, strict=False):
        if (differs := digests != digests[0]).any():
            raise ValueError(
                f"every rank needs the same {what}, but 0 and {differs.argmax()} differ"
            )

    widths = said[:, 3].tolist()
    check_shape((sum(widths),), "part")
    request = request._replace(
        logits=ranks.gathered(own, widths),
        negative=None
        if other is None
        else _whole_negative(other, ranks, widths, said[:, 4].tolist()),
        seed=int(said[0, 2]) if seed is None else seed,
    )
    if any(not is_builtin(plan.chain[place]) for plan in plans[1] for place in plan.unlowered):
        tokens = _agreed_tokens(request, ranks)
    else:
        tokens = backend_for(request).sample(request)
    return tokens if is_tensor(part) else tokens.numpy() if shape else tokens.item()


class _Ranks:
    def __init__(self, group: Any) -> None:
        self.own, self._group = distributed.get_rank(group), group
        if self.own < 0:
            raise ValueError("this process is not in the group")
        self._count = distributed.get_world_size(group)
        self._device = "cuda" if distributed.get_backend(group) == "nccl" else "cpu"

    def _exchange(self, tensor: Any) -> Any:
        """Every rank's tensor, along a new first axis. Bytes suit any backend."""
        sent = tensor.to(self._device).contiguous()
        received = sent.new_empty((self._count, *sent.shape))
        if sent.numel():
            rows = received.view(self._count, -1).view(torch.uint8)
            distributed.all_gather(list(rows), sent.view(-1).view(torch.uint8), group=self._group)
        return received

    @contextlib.contextmanager
    def agreeing(
        self, mine: Array, error: type[Exception], words: str
    ) -> Iterator[tuple[Array, Array]]:
        """The body fills in `mine`. All then learn every rank's, or raise if any body raised."""
        said, has_worked = np.empty((self._count, len(mine)), mine.dtype), False
        try:
            yield mine, said
            has_worked = True
        finally:
            message = np.append(mine.view(np.int64), has_worked)
            received = self._exchange(torch.from_numpy(message)).numpy(force=True)
        if not received[:, -1].all():
            raise error(words.format(received[:, -1].argmin()))
        said[:] = received[:, :-1].view(mine.dtype)

    def gathered(self, part: Any, widths: list[int]) -> Any:
        if (missing := max(widths) - part.shape[-1]) > 0:
            part = torch.nn.functional.pad(part, (0, missing))
        parts = zip(self._exchange(part), widths, strict=True)
        return torch.cat([one[..., :width] for one, width in parts], -1).to(part.device)


def _as_tensor(logits: Any, name: str) -> Any:
    if not is_tensor(logits):
        array = np.require(read_logits(logits, name)[0], requirements=["C", "W"])
        tensor = torch.from_numpy(array)
        return tensor.view(torch.bfloat16) if array.dtype == BFLOAT16 else tensor
    if logits.dtype not in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
        raise wrong_type(name, logits.dtype)
    check_shape(logits.shape, name)
    return logits.detach().resolve_neg()


def _whole_negative(table: Any, ranks: _Ranks, widths: list[int], found: list[int]) -> Any:
    vocabulary = sum(widths)
    for rank, width in enumerate(found):
        if width not in (widths[rank], vocabulary):
            raise ValueError(
                f"negative has {width} tokens in a row, but rank {rank}'s slice has "
                f"{widths[rank]} and the vocabulary {vocabulary}"
            )
    if found[ranks.own] != widths[ranks.own]:
        table = table.narrow(-1, sum(widths[: ranks.own]), widths[ranks.own])
    return ranks.gathered(table, widths)


def _agreed_tokens(request: Request, ranks: _Ranks) -> Any:
    """A user's stage may fail on one rank alone, or give another token there."""
    size = math.prod(request.logits.shape[:-1])
    with ranks.agreeing(np.zeros(size, np.int64), *_FAILED_STAGE) as (mine, said):
        tokens = backend_for(request).sample(request)
        mine[:] = tokens.numpy(force=True).ravel()
    return torch.from_numpy(said[0]).reshape(tokens.shape).to(tokens.device)


def _fingerprint(request: Request, plans: Plan | list[Plan], shape: Shape) -> int:
    """Equal for equal arguments, whether they come as lists, arrays or tensors."""
    chains = [_chain_digest(plan) for plan in (plans if isinstance(plans, list) else [plans])]
    counters = [
        None if value is None else arguments.read_counters(name, value, bits, shape)
        for name, bits in (("seed", 64), ("step", 32), ("lane", 32))
        for value in [getattr(request, name)]
    ]
    histories = [
        arguments.read_history(name, getattr(request, name), shape)
        for name in ("prompt", "generated")
    ]
    # With "flag", a bad id raises or not by whether it is in a tensor.
    flags = request.flag and [is_tensor(request.prompt), is_tensor(request.generated)]
    starts = [arguments.of_row(plans, row).start_state for row in range(math.prod(shape))]
    states = arguments.read_states(request.state, starts, shape)
    return _digest([chains, counters, histories, flags, repr(states), _mask_rows(request.mask)])


def _mask_rows(mask: Any) -> Any:
    if isinstance(mask, list | tuple) and mask and not np.isscalar(mask[0]):
        return list(map(_mask_rows, mask))
    return None if mask is None else to_numpy(mask, "mask")


def _chain_digest(plan: Plan) -> int:
    if (digest := plan.encoded.get("sharded")) is None:
        # The text of a user's stage can hold an address, which is another in each process.
        texts = [str(stage) if is_builtin(stage) else type(stage).__name__ for stage in plan.chain]
        digest = plan.encoded["sharded"] = _digest(texts)
    return int(digest)


def _digest(value: Any, digest: int = 0) -> int:
    if isinstance(value, list):
        for item in value:
            digest = _digest(item, zlib.crc32(b",", digest))
        return digest
    return zlib.crc32(
        value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode(), digest
    )
