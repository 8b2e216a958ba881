"""Sharded draws, in real processes on gloo."""

import dataclasses
import datetime
import itertools
import multiprocessing
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from strategies import ROWS

import logitsieve as ls
from benchmarks.sharding import CHAINS
from benchmarks.stored import stored_rows
from logitsieve.adapters import sharded


def serve(rank, count, store, jobs):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout, count, rank)
    while job := jobs.recv():
        try:
            jobs.send(job[0](rank, *job[1:]))
        except Exception as error:
            jobs.send(error)


@pytest.fixture(scope="module", params=[2, pytest.param(4, marks=pytest.mark.slow)])
def ranks(request, tmp_path_factory):
    """Runs a function on every rank, and gives what each returned or raised."""
    for dtype in (np.float32, np.float64):  # So that the ranks need not each compile the kernel.
        ls.sample(np.zeros(1, dtype), "")
    context, store = multiprocessing.get_context("spawn"), tmp_path_factory.mktemp("gloo") / "store"
    pipes = [context.Pipe() for _ in range(request.param)]
    workers = [
        context.Process(target=serve, args=(rank, len(pipes), store, theirs), daemon=True)
        for rank, (_, theirs) in enumerate(pipes)
    ]
    for worker in workers:
        worker.start()

    def run(*job):
        for ours, _ in pipes:
            ours.send(job)
        assert all(ours.poll(180) for ours, _ in pipes), "a rank hangs"
        return [ours.recv() for ours, _ in pipes]

    yield run
    for worker in workers:
        worker.kill()


def part_of(table, rank):
    shares = {2: [0, 0.37, 1], 4: [0, 0.003, 0.41, 0.77, 1]}[dist.get_world_size()]
    return table[..., int(shares[rank] * table.shape[-1]) : int(shares[rank + 1] * table.shape[-1])]


def draw(rank, logits, chain, given):
    if "negative" in given:
        given = given | {"negative": part_of(given["negative"], rank)}
    return np.asarray(sharded.sample(part_of(logits, rank), chain, **given)).tolist()


def check(ranks, logits, chain, **given):
    expected = np.asarray(ls.sample(logits, chain, backend="reference", **given)).tolist()
    for found in ranks(draw, logits, chain, given):
        assert found == expected


STAGES = """Temperature(0.6) Temperature(3) TopK(7) TopK(3,ties='keep') TopK(150) TopP(0.13) TopP(0)
    TopP(0.8317) TopP(0.5031,ties='keep') MinP(0.1) Greedy() RepetitionPenalty(1.5)
    FrequencyPenalty(0.5) DRY(2) LogitBias({0:1,(2,1):2}) Ban([2]) XTC(0.0731,ties='keep')
    Smoothing(0.3,1.5) RepetitionPenalty(2,slope=0.4) RepetitionPenalty(2,3,decay=20)""".split()


@pytest.mark.slow
@pytest.mark.parametrize("row", ROWS)
def test_any_order_of_the_common_stages(row, ranks):
    rng = np.random.default_rng(len(row))
    for size in (3, 301, 5003):
        chains = [" | ".join(rng.choice(STAGES, rng.integers(0, 5))) for _ in range(40)]
        logits = np.stack([ROWS[row](rng, size) for _ in chains]).astype(np.float32)
        history = {"prompt": rng.integers(0, size, 30), "generated": [0, 1, 2, 0, 1, 2]}
        masks = [rng.random(size) < 0.5 if n % 5 == 0 else None for n in range(40)]
        check(ranks, logits, chains, seed=size, mask=masks, on_invalid="flag", **history)


def test_state_guidance_and_other_shapes(ranks):
    chains = ["Typical(0.5)", "TopP(0.9)", "Mirostat(3)", "Guidance(2) | XTC(0.1, 0.5)"]
    logits = torch.tensor(stored_rows(49_152)[-8:, :3001]).bfloat16().reshape(2, 2, 2, -1)
    given = {"state": [None, None, (4.0,), None], "seed": [1, 2, 3, 2**64 - 1], "step": 9}
    check(ranks, logits[0], chains, negative=logits[1], **given)
    check(ranks, logits[0, 0, 0].double().numpy(), "TopP(0.9)", seed=1, lane=5)
    check(ranks, np.zeros((0, 9), np.float32), "TopP(0.9)")
    check(ranks, logits[0, 0, :1].float().numpy()[::-1], "TopP(0.9)", seed=1)


def with_negative(rank, logits, negative):
    return sharded.sample(part_of(logits, rank), "Guidance(2)", negative=negative, seed=1).tolist()


def test_the_negative_logits_may_be_whole_and_of_another_type(ranks):
    rng = np.random.default_rng(0)
    logits, negative = rng.normal(size=(9, 500)).astype(np.float16), rng.normal(size=500)
    expected = ls.sample(logits, "Guidance(2)", negative=negative, seed=1).tolist()
    assert all(tokens == expected for tokens in ranks(with_negative, logits, negative))
    for error in ranks(with_negative, logits, negative[1:]):
        assert "negative has 499 tokens in a row" in str(error)


def measure(rank, logits, chain):
    draw(rank, logits, chain, {})  # The first call learns the vocabulary.
    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gathers:
        tokens = draw(rank, logits, chain, {"seed": 1, "generated": [28, 260, 30]})
    return tokens, [call.args[1].nbytes for call in gathers.call_args_list]


@pytest.mark.parametrize("chain", CHAINS)
def test_a_call_is_one_small_round_and_one_gather(chain, ranks):
    logits = torch.tensor(stored_rows()[::2]).bfloat16()
    expected = ls.sample(logits, chain, seed=1, generated=[28, 260, 30]).tolist()
    for tokens, (small, gather) in ranks(measure, logits, chain):
        assert tokens == expected
        assert small < 100 < gather < logits.nbytes


def in_its_own_form(rank, logits):
    """Ranks differ in how they hold the same arguments, and rank 1 has no tokens at all."""
    form = torch.tensor if rank else list
    given = {"seed": form([3, 4]), "generated": form([[1], [2]]), "mask": form([True] * 9)}
    if rank:
        given |= {"mask": np.int32([511]), "step": [1, 1], "negative": np.zeros((2, 0))}
    given.setdefault("negative", np.zeros(9))
    part = logits if rank == 0 else torch.zeros(2, 0, dtype=torch.float64)
    return sharded.sample(part, ["TopK(3)", ls.PresencePenalty(2)], **given).tolist()


def test_ranks_may_hold_their_arguments_differently(ranks):
    logits, chains = np.cos(np.arange(18.0)).reshape(2, 9), ["TopK(3)", "PresencePenalty(2)"]
    expected = ls.sample(logits, chains, seed=[3, 4], generated=[[1], [2]]).tolist()
    assert all(tokens == expected for tokens in ranks(in_its_own_form, logits))


def with_equal_widths(rank, logits):
    part = logits.chunk(dist.get_world_size(), -1)[rank]
    return sharded.sample(part, "TopP(0.9) | Ban([599])", seed=1).tolist()


@pytest.mark.parametrize("shape", [(600,), (1, 600), (2, 3, 600)])
def test_equal_widths(shape, ranks):
    logits = torch.from_numpy(np.random.default_rng(0).normal(size=shape)).half()
    expected = ls.sample(logits, "TopP(0.9) | Ban([599])", seed=1).tolist()
    assert all(tokens == expected for tokens in ranks(with_equal_widths, logits))


def test_no_seed_agrees_across_ranks(ranks):
    first, second = (ranks(draw, np.zeros((9, 999), np.float32), "", {}) for _ in range(2))
    assert all(tokens == first[0] for tokens in first)
    assert first != second


def test_a_row_with_no_seed_agrees_across_ranks(ranks):
    logits, given = np.zeros((9, 999), np.float32), {"seed": [7, *[None] * 8]}
    first, second = (ranks(draw, logits, "", given) for _ in range(2))
    assert all(tokens == first[0] for tokens in first)
    assert first != second


@pytest.mark.parametrize(
    ("value", "chain", "words"),
    [
        *itertools.product([np.nan], ["TopP(0.9)", "Typical(0.9)"], ["row 1: the logits hold NaN"]),
        (np.inf, "Greedy()", "row 1: the logits hold +inf"),
        (9, "Ban([0]) | Greedy() | Ban([499])", "row 1: no token is left after stage 3"),
    ],
)
def test_a_bad_row_on_one_rank_raises_on_all(value, chain, words, ranks):
    logits = np.zeros((2, 500), np.float32)
    logits[1, -1] = value
    for error in ranks(draw, logits, chain, {}):
        assert isinstance(error, ValueError)
        assert words in str(error)
    check(ranks, logits, chain, seed=1, on_invalid="flag")


def disagree(rank, name, value):
    given = {"part": np.zeros((2, 50), np.float32), "chain": "TopK(3)", "seed": 1}
    return sharded.sample(**given | ({name: value} if rank == 1 else {}))


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("part", np.zeros((2, 50), int), "rank 1 was given a bad argument"),
        ("part", np.zeros((3, 50), np.float32), "the same leading shape"),
        ("part", np.zeros((2, 50, 1), np.float32), "the same leading shape"),
        ("chain", "TopK(", "rank 1 was given a bad argument"),
        ("chain", "TopP(0.5)", "the same chain"),
        ("seed", 2, "the same chain, seed"),
        ("generated", [7], "the same chain, seed"),
        ("lane", 5, "the same chain, seed"),
        ("mask", np.ones(7, bool), "rank 1 was given a bad argument"),
        ("negative", np.zeros(50), "the same leading shape"),
    ],
)
def test_a_bad_argument_on_one_rank_raises_on_all(name, value, words, ranks):
    errors = ranks(disagree, name, value)
    assert all(isinstance(error, ValueError | TypeError) for error in errors)
    assert words in str(errors[0])


@dataclasses.dataclass(frozen=True)
class Calls(ls.Stage):
    function: object

    def apply(self, logits, context):
        return self.function(logits)


def with_own_stage(rank, failing_rank):
    stage = Calls(lambda logits: logits * (1 // (rank - failing_rank) * 0 + 1))
    return sharded.sample(np.eye(2, 50) * 99 * (rank == 0), [stage, "TopP(0.9)"]).tolist()


def test_a_users_stage_agrees_or_fails_on_all_ranks(ranks):
    assert {tuple(tokens) for tokens in ranks(with_own_stage, -1)} == {(0, 1)}
    first, second, *_ = ranks(with_own_stage, 1)
    assert "failed on rank 1" in str(first)
    assert isinstance(second, ZeroDivisionError)


def in_a_group(rank, logits):
    group = dist.new_group([dist.get_world_size() - 1])
    is_member = rank == dist.get_world_size() - 1
    return sharded.sample(logits, "TopP(0.9)", seed=3, group=group) if is_member else None


def test_a_group_leaves_other_ranks_out(ranks):
    logits = stored_rows(49_152)[-1]
    assert ranks(in_a_group, logits)[-1] == ls.sample(logits, "TopP(0.9)", seed=3)
