"""Draw from logits whose vocabulary is split over ranks.

In one small round the ranks compare their widths, arguments and errors, so that none can hang or go
its own way. They then gather the rows, and each draws the same tokens.
"""

import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from logitsieve.backends.dispatch import backend_for, check_name
from logitsieve.core.arguments import as_rows, fresh_seed, of_row
from logitsieve.core.arrays import BFLOAT16, Array, check_tensor, is_tensor, read_logits
from logitsieve.core.batch import Batch
from logitsieve.core.request import NOTHING, Request
from logitsieve.core.results import wants_flags
from logitsieve.plan import Plan
from logitsieve.sampling import BackendName, Chains, OnInvalid
from logitsieve.support.extras import require
from logitsieve.support.torch_tracing import eager

torch, distributed = require("torch", "hf"), require("torch.distributed", "hf")

__all__ = ["sample"]

_MUST_MATCH = {
    "form": "leading shape and type of logits",
    "fingerprint": "chain, seed, step, history, state and mask",
}


@eager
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
        seed: An integer in `[0, 2**64)`, or one for each row. For a None, rank 0 picks one.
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
    request = Request(
        part, chain, backend, False, mask, negative, seed, lane, step, prompt, generated, state
    )
    request, plans, widths = _agreed(request, on_invalid, ranks)
    request = request._replace(
        logits=ranks.gathered(request.logits, widths),
        negative=None if negative is None else ranks.gathered(request.negative, widths),
    )
    if not any(plan.has_custom_stage for plan in plans):
        tokens = backend_for(request).sample(request)
    else:
        tokens = _tokens_of_rank_0(request, ranks)
    return tokens if is_tensor(part) else tokens.numpy() if tokens.ndim else tokens.item()


class _Ranks:
    def __init__(self, group: Any) -> None:
        self.own, self._group = distributed.get_rank(group), group
        if self.own < 0:
            raise ValueError("this process is not in the group")
        self.count = distributed.get_world_size(group)
        self._device = "cuda" if distributed.get_backend(group) == "nccl" else "cpu"

    def _all_gather(self, sent: Any) -> Any:
        received = sent.new_empty((self.count, *sent.shape))
        if sent.numel():
            distributed.all_gather(list(received.unbind()), sent, group=self._group)
        return received

    def exchange(self, numbers: Sequence[int]) -> Any:
        """Every rank's list of numbers."""
        return self._all_gather(torch.tensor(numbers, device=self._device)).tolist()

    def gathered(self, part: Any, widths: list[int]) -> Any:
        if (missing := max(widths) - part.shape[-1]) > 0:
            part = torch.nn.functional.pad(part, (0, missing))
        parts = self._all_gather(part.to(self._device).contiguous())
        if min(widths) == max(widths):  # For one row, this copies nothing.
            return parts.movedim(0, -2).flatten(-2).to(part.device)
        trimmed = [one[..., :width] for one, width in zip(parts, widths, strict=True)]
        return torch.cat(trimmed, -1).to(part.device)


class _Report(NamedTuple):
    """What a rank says in the small round. -1 stands for what it lacks, or failed to find."""

    width: int = -1
    form: int = -1
    vocabulary: int = -1
    """The one that the rank checked its other arguments against."""
    negative_width: int = -1
    fingerprint: int = -1
    seed: int = -1


_vocabularies: dict[tuple[int, int], int] = {}
"""By the number of ranks and this rank's width: the last vocabulary that was a surprise."""


def _agreed(
    given: Request, on_invalid: str, ranks: _Ranks
) -> tuple[Request, list[Plan], list[int]]:
    """The request with this rank's slices as tensors, its plans, and every rank's width.

    Checking arguments needs the vocabulary, which only the round tells. So each rank assumes one,
    and all go round again if any was wrong.
    """
    vocabulary = None
    while True:
        mine, failure = _Report(), None
        try:
            own = _as_tensor(given.logits, "part")
            other = None if given.negative is None else _as_tensor(given.negative, "negative")
            shape, key = tuple(own.shape[:-1]), (ranks.count, own.shape[-1])
            vocabulary = (
                _vocabularies.get(key, math.prod(key)) if vocabulary is None else vocabulary
            )
            form = _digest(shape, own.dtype, other is not None and other.dtype)
            mine = _Report(key[1], form, vocabulary, -1 if other is None else other.shape[-1])
            check_name(given.backend)
            request = given._replace(flag=wants_flags(on_invalid))
            whole, against = _stand_in(own, vocabulary), _stand_in(other, vocabulary)
            seed = _filled(given.seed, 0)
            batch = Batch(request._replace(logits=whole, negative=against, seed=seed))
            mine = mine._replace(fingerprint=_fingerprint(batch, request), seed=fresh_seed() >> 1)
        except Exception as error:
            failure = error
        reports = [_Report(*numbers) for numbers in ranks.exchange(mine)]
        vocabulary = sum(widths := [report.width for report in reports])
        if min(widths) < 0 or all(report.vocabulary == vocabulary for report in reports):
            break
        _vocabularies[key] = vocabulary

    if failure is not None and (mine.width < 0 or min(widths) >= 0):
        raise failure
    _check_reports(reports)
    if other is not None:
        start = 0 if other.shape[-1] == mine.width else sum(widths[: ranks.own])
        rows = as_rows("negative", other.narrow(-1, start, mine.width), shape)
        other = rows.expand(batch.size, -1)
    seed = _filled(given.seed, reports[0].seed)
    return request._replace(logits=own, negative=other, seed=seed), batch.plans, widths


def _check_reports(reports: list[_Report]) -> None:
    """Every rank checks every report, so that all raise or none does."""
    for field in ("width", "fingerprint"):
        for rank, report in enumerate(reports):
            if getattr(report, field) < 0:
                raise ValueError(f"rank {rank} was given a bad argument: see its error")
    for rank, report in enumerate(reports):
        for field, what in _MUST_MATCH.items():
            if getattr(report, field) != getattr(reports[0], field):
                raise ValueError(f"every rank needs the same {what}, but 0 and {rank} differ")
        if report.negative_width not in (-1, report.width, report.vocabulary):
            raise ValueError(
                f"negative has {report.negative_width} tokens in a row, but rank {rank}'s slice "
                f"has {report.width} and the vocabulary {report.vocabulary}"
            )


def _tokens_of_rank_0(request: Request, ranks: _Ranks) -> Any:
    """A user's stage may fail on one rank alone, or give another token there."""
    try:
        tokens = backend_for(request).sample(request)
    except Exception:
        ranks.exchange([0] * (1 + math.prod(request.logits.shape[:-1])))
        raise
    reports = ranks.exchange([1, *tokens.ravel().tolist()])
    for rank, (has_worked, *_) in enumerate(reports):
        if not has_worked:
            raise RuntimeError(f"a stage failed on rank {rank}: see its error")
    return tokens.new_tensor(reports[0][1:]).reshape(tokens.shape)


def _filled(seed: Any, shared: int) -> Any:
    """With a seed for each None, the same on every rank."""
    if not isinstance(seed, list | tuple):
        return shared if seed is None else seed
    seeds = np.array(seed, object)
    missing = [index for index, one in enumerate(seeds.flat) if one is None]
    seeds.flat[missing] = [shared + index for index in missing]
    return seeds.tolist()


def _stand_in(part: Any, vocabulary: int) -> Array | None:
    """Whole rows in shape alone, to check the other arguments against."""
    if part is None:
        return None
    return np.broadcast_to(np.empty(vocabulary, np.float32), (*part.shape[:-1], vocabulary))


def _as_tensor(logits: Any, name: str) -> Any:
    if not is_tensor(logits):
        array = np.array(read_logits(logits, name)[0])  # torch takes few of NumPy's views.
        tensor = torch.from_numpy(array)
        return tensor.view(torch.bfloat16) if array.dtype == BFLOAT16 else tensor
    check_tensor(logits, name)
    return logits.detach().resolve_neg()


def _fingerprint(batch: Batch, request: Request) -> int:
    """Of the checked arguments, so that lists, arrays and tensors of equal values agree."""
    given = request.seed if isinstance(request.seed, list | tuple | None) else ()
    digest = _digest(
        batch.seed,
        batch.step,
        batch.lane,
        batch.state,
        batch.mask,
        batch.invalid_rows,
        request.flag,
        [index for index, one in enumerate(np.array(given, object).flat) if one is None],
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
        texts = [(one.side, one.name if one.is_custom else one.text) for one in plan.all_stages]
        digest = plan.encoded["sharded"] = _digest(texts)
    return int(digest)


def _digest(*values: Any) -> int:
    digest = 0
    for value in values:
        is_array = isinstance(value, np.ndarray)
        digest = zlib.crc32(value.tobytes() if is_array else repr(value).encode(), digest)
    return digest
