"""Draw from logits whose vocabulary is split over ranks.

A call is two collectives. In a small one the ranks learn each other's widths. The other gathers the
rows, with a digest of each rank's arguments, which could not be checked without the widths. Both
carry any error, so no rank can hang or go its own way.
"""

import contextlib
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from logitsieve.backends.dispatch import backend_for, check_name
from logitsieve.core import arguments
from logitsieve.core.arguments import fresh_seed, of_row
from logitsieve.core.arrays import BFLOAT16, Array, check_shape, is_tensor, read_logits, wrong_type
from logitsieve.core.batch import Batch
from logitsieve.core.plan import Plan
from logitsieve.core.request import NOTHING, Request
from logitsieve.core.results import wants_flags
from logitsieve.sampling import BackendName, Chains, OnInvalid
from logitsieve.stages.base import is_builtin
from logitsieve.support.extras import require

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
    with ranks.failing_together(4):
        own = _as_tensor(part, "part")
        other = None if negative is None else _as_tensor(negative, "negative")
    shape = tuple(own.shape[:-1])
    form = _digest(shape, own.dtype, other is not None and other.dtype)
    numbers = [form, fresh_seed() >> 1, own.shape[-1], 0 if other is None else other.shape[-1]]
    (forms, seeds, widths, negative_widths), _ = ranks.exchange(numbers)
    _check_same(forms, "leading shape and type of logits")

    with ranks.failing_together(1, own := _padded(own, widths)):
        check_name(backend)
        if other is not None:
            other = _own_slice(other, ranks.own, widths, negative_widths)
        whole, against = (_stand_in(one, sum(widths)) for one in (own, other))
        flag, seed = wants_flags(on_invalid), seeds[0] if seed is None else seed
        request = Request(
            whole, chain, backend, flag, mask, against, seed, lane, step, prompt, generated, state
        )
        batch = Batch(request)
    (fingerprints,), parts = ranks.exchange([_fingerprint(batch, flag)], own)
    _check_same(fingerprints, "chain, seed, step, history, state and mask")
    if other is not None:
        rows = arguments.as_rows("negative", other, shape).expand(batch.size, -1)
        other = _joined(ranks.exchange([], _padded(rows, widths))[1], widths)

    request = request._replace(logits=_joined(parts, widths), negative=other)
    if all(is_builtin(plan.chain[place]) for plan in batch.plans for place in plan.unlowered):
        tokens = backend_for(request).sample(request)
    else:  # A user's stage may fail on one rank alone, or give another token there.
        with ranks.failing_together(0, own.new_empty(shape, dtype=torch.int64)):
            tokens = backend_for(request).sample(request)
        tokens = ranks.exchange([], tokens, RuntimeError, "a stage failed on rank {}")[1][0]
    return tokens if is_tensor(part) else tokens.numpy() if shape else tokens.item()


class _Ranks:
    def __init__(self, group: Any) -> None:
        self.own, self._group = distributed.get_rank(group), group
        if self.own < 0:
            raise ValueError("this process is not in the group")
        self._count = distributed.get_world_size(group)
        self._device = "cuda" if distributed.get_backend(group) == "nccl" else "cpu"

    def _all_gather(self, numbers: list[int], tensor: Any) -> tuple[list[list[int]], Any]:
        """The numbers travel as the first bytes of the tensor's message."""
        sent = torch.tensor(numbers, device=self._device)
        if tensor is not None:
            sent = torch.cat([sent.view(tensor.dtype), tensor.to(self._device).reshape(-1)])
        received = sent.new_empty((self._count, len(sent)))
        distributed.all_gather(list(received.unbind()), sent, group=self._group)
        if tensor is None:
            return received.tolist(), None
        start = len(sent) - tensor.numel()
        heads = torch.cat(received[:, :start].unbind()).view(torch.int64).view(self._count, -1)
        return heads.tolist(), received[:, start:].reshape(self._count, *tensor.shape).to(
            tensor.device
        )

    def exchange(
        self,
        numbers: list[int],
        tensor: Any = None,
        error: type[Exception] = ValueError,
        words: str = "rank {} was given a bad argument",
    ) -> tuple[list[Any], Any]:
        """Each number as a tuple with every rank's, and their tensors along a new first axis."""
        heads, tensors = self._all_gather([1, *numbers], tensor)
        has_worked, *columns = zip(*heads, strict=True)
        if not all(has_worked):
            raise error(f"{words.format(has_worked.index(0))}: see its error")
        return columns, tensors

    @contextlib.contextmanager
    def failing_together(self, size: int, tensor: Any = None) -> Iterator[None]:
        """If the body raises, take part in the next exchange all the same, to tell the others."""
        try:
            yield
        except Exception:
            self._all_gather([0] * (1 + size), tensor)
            raise


def _padded(part: Any, widths: list[int]) -> Any:
    missing = max(widths) - part.shape[-1]
    return torch.nn.functional.pad(part, (0, missing)) if missing else part


def _joined(parts: Any, widths: list[int]) -> Any:
    return torch.cat([one[..., :width] for one, width in zip(parts, widths, strict=True)], -1)


def _stand_in(part: Any, vocabulary: int) -> Array | None:
    """Whole rows in shape alone, to check the other arguments against."""
    if part is None:
        return None
    return np.broadcast_to(np.empty(vocabulary, np.float32), (*part.shape[:-1], vocabulary))


def _check_same(digests: list[int], what: str) -> None:
    for rank, digest in enumerate(digests):
        if digest != digests[0]:
            raise ValueError(f"every rank needs the same {what}, but 0 and {rank} differ")


def _as_tensor(logits: Any, name: str) -> Any:
    if not is_tensor(logits):
        array = np.array(read_logits(logits, name)[0])  # torch takes few of NumPy's views.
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


def _fingerprint(batch: Batch, flag: bool) -> int:
    """Of the checked arguments, so that lists, arrays and tensors of equal values agree."""
    digest = _digest(
        batch.seed, batch.step, batch.lane, batch.state, batch.mask, batch.spoiled, flag
    )
    for row in range(batch.size):
        prompt, generated = of_row(batch.prompt, row), of_row(batch.generated, row)
        digest = _digest(
            digest, _chain_digest(of_row(batch.plan, row)), len(prompt), prompt, generated
        )
    return digest


def _chain_digest(plan: Plan) -> int:
    if (digest := plan.encoded.get("sharded")) is None:
        # The text of a user's stage can hold an address, which is another in each process.
        texts = [str(stage) if is_builtin(stage) else type(stage).__name__ for stage in plan.chain]
        digest = plan.encoded["sharded"] = _digest(texts)
    return int(digest)


def _digest(*values: Any) -> int:
    digest = 0
    for value in values:
        is_array = isinstance(value, np.ndarray)
        digest = zlib.crc32(value.tobytes() if is_array else repr(value).encode(), digest)
    return digest
