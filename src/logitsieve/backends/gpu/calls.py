"""The calls that keep nothing. `given` holds the other arguments of the public call."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from logitsieve.backends.arrays import widen
from logitsieve.backends.batch import Batch, read_plans
from logitsieve.backends.gpu import transfer
from logitsieve.backends.gpu.job import Drawn, Job
from logitsieve.backends.gpu.orders import check_on_host, make_order
from logitsieve.backends.gpu.rows import DeviceRows, device_for
from logitsieve.chain import Ids


@contextlib.contextmanager
def _job(logits: Any, chain: Any, flag: bool, given: dict[str, Any]) -> Iterator[Job]:
    with transfer.launching_on(device_for(logits)):
        rows = DeviceRows(logits, given.get("mask"), given.get("negative"))
        plan, _ = read_plans(chain, rows.shape, rows.vocabulary, rows.negative is not None)
        order = make_order(rows, plan, given)
        yield Job(rows, plan, order, flag, functools.partial(check_on_host, rows, given))


def sample(logits: Any, chain: Any, flag: bool, **given: Any) -> Any:
    with _job(logits, chain, flag, given) as job:
        return job.rows.shaped(job.pick().tokens)


def draw(logits: Any, chain: Any, flag: bool, top: int, **given: Any) -> Drawn:
    with _job(logits, chain, flag, given) as job:
        return job.draw(top)[0]


def whole_rows(logits: Any, chain: Any, exponentiate: bool, **given: Any) -> Any:
    with _job(logits, chain, False, given | {"seed": 0}) as job:
        return rows_of(job, exponentiate)


def rows_of(job: Job, exponentiate: bool) -> Any:
    logprobs = job.logprobs()
    return job.rows.shaped(logprobs.exp_() if exponentiate else logprobs)


def pick_for(batch: Batch) -> Ids:
    """The tokens of a batch that is already on the host, as it is for `explain`."""

    def rows(table: Any) -> Any:
        return table if table is None or len(table) > 1 else table[0]

    def floats(table: Any) -> Any:
        return table if table is None or table.itemsize > 2 else widen(table, batch.result_type)

    plan = batch.plan
    tokens: Ids = sample(
        floats(batch.logits),
        [one.chain for one in plan] if isinstance(plan, list) else plan.chain,
        flag=False,
        mask=rows(batch.mask),
        negative=rows(floats(batch.negative)),
        **{name: getattr(batch, name) for name in "seed step lane prompt generated state".split()},
    )
    return tokens
