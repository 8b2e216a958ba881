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
    with ranks.comparing(5, ValueError, "rank {} was given a bad argument") as numbers:
        check_name(backend)
        own, flag = _as_tensor(part, "part"), wants_flags(on_invalid)
        other = None if negative is None else _as_tensor(negative, "negative")
        request = Request(
            own, chain, backend, flag, mask, other, seed, lane, step, prompt, generated, state
        )
        shape = tuple(own.shape[:-1])
        plan, distinct = read_plans(chain, shape, MAX_VOCABULARY, has_negative=True)
        form = _digest((shape, own.dtype, other is not None and (other.shape[:-1], other.dtype)))
        numbers += form, _fingerprint(request, plan, shape), fresh_seed() >> 1, own.shape[-1]
        numbers.append(0 if other is None else other.shape[-1])
    forms, fingerprints, seeds, widths, negative_widths = numbers
    _check_same(forms, "leading shape and type of logits")
    _check_same(fingerprints, "chain, seed, step, history, state and mask")
    check_shape((sum(widths),), "part")

    if other is not None:
        other = ranks.gathered(_own_slice(other, ranks.own, widths, negative_widths), widths)
    seed = seeds[0] if seed is None else seed
    request = request._replace(logits=ranks.gathered(own, widths), negative=other, seed=seed)
    if all(is_builtin(one.chain[place]) for one in distinct for place in one.unlowered):
        tokens = backend_for(request).sample(request)
    else:  # A user's stage may fail on one rank alone, or give another token there.
        with ranks.comparing(math.prod(shape), RuntimeError, "a stage failed on rank {}") as drawn:
            drawn += backend_for(request).sample(request).ravel().tolist()
        tokens = own.new_tensor([first for first, *_ in drawn], dtype=torch.int64).reshape(shape)
    return tokens if is_tensor(part) else tokens.numpy() if shape else tokens.item()


class _Ranks:
    def __init__(self, group: Any) -> None:
        self.own, self._group = distributed.get_rank(group), group
        if self.own < 0:
            raise ValueError("this process is not in the group")
        self._count = distributed.get_world_size(group)
        self._device = "cuda" if distributed.get_backend(group) == "nccl" else "cpu"

    def _all_gather(self, sent: Any) -> Any:
        received = sent.new_empty((self._count, *sent.shape))
        if sent.numel():
            distributed.all_gather(list(received.unbind()), sent, group=self._group)
        return received

    @contextlib.contextmanager
    def comparing(self, size: int, error: type[Exception], words: str) -> Iterator[list[Any]]:
        """The body lists `size` integers, and each then becomes a tuple with every rank's.

        If the body raises on any rank, the others raise `error`.
        """
        numbers: list[Any] = []
        try:
            yield numbers
        except Exception:
            self._all_gather(torch.zeros(1 + size, dtype=torch.int64, device=self._device))
            raise
        sent = torch.tensor([1, *numbers], device=self._device)
        has_worked, *numbers[:] = zip(*self._all_gather(sent).tolist(), strict=True)
        if not all(has_worked):
            raise error(f"{words.format(has_worked.index(0))}: see its error")

    def gathered(self, part: Any, widths: list[int]) -> Any:
        if (missing := max(widths) - part.shape[-1]) > 0:
            part = torch.nn.functional.pad(part, (0, missing))
        parts = self._all_gather(part.to(self._device).contiguous())
        if min(widths) == max(widths):  # For one row, this copies nothing.
            return parts.movedim(0, -2).flatten(-2).to(part.device)
        trimmed = [one[..., :width] for one, width in zip(parts, widths, strict=True)]
        return torch.cat(trimmed, -1).to(part.device)


def _check_same(digests: list[int], what: str) -> None:
    for rank, digest in enumerate(digests):
        if digest != digests[0]:
            raise ValueError(f"every rank needs the same {what}, but 0 and {rank} differ")


def _as_tensor(logits: Any, name: str) -> Any:
    if not is_tensor(logits):
        array = np.require(read_logits(logits, name)[0], requirements=["C", "W"])
        tensor = torch.from_numpy(array)
        return tensor.view(torch.bfloat16) if array.dtype == BFLOAT16 else tensor
    if logits.dtype not in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
        raise wrong_type(name, logits.dtype)
    check_shape(logits.shape, name)
    return logits.detach().resolve_neg()


def _own_slice(negative: Any, own: int, widths: list[int], found: list[int]) -> Any:
    """Every rank checks every rank's width, so that all raise or none does."""
    for rank, width in enumerate(found):
        if width not in (widths[rank], sum(widths)):
            raise ValueError(
                f"negative has {width} tokens in a row, but rank {rank}'s slice has "
                f"{widths[rank]} and the vocabulary {sum(widths)}"
            )
    return negative.narrow(-1, 0 if found[own] == widths[own] else sum(widths[:own]), widths[own])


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
