"""What a server needs: no waiting, CUDA graphs, prepared batches and little memory."""

import math
import pickle

import numpy as np
import pytest
import torch

import logitsieve as ls

STEPS = torch.tensor(np.random.default_rng(0).normal(size=(9, 3, 48)) * 2).float()
CHAINS = ["TopK(9) | TopP(0.9)", "FrequencyPenalty(2) | Mirostat(2)", "DRY(3) | AdaptiveP(0.3)"]
FLAG = {"backend": "gpu", "on_invalid": "flag"}


def test_bad_rows_are_flagged_without_waiting(gpu, no_waiting):
    logits = STEPS[:, 0].clone()
    prompt, seed, step = torch.full((9, 2), 5), torch.arange(9), torch.arange(9)
    mask = torch.ones(9, 48, dtype=torch.bool)
    given = {"prompt": prompt, "seed": seed, "step": step, "mask": mask}
    good = ls.sample(logits, CHAINS * 3, backend="reference", **given).tolist()
    logits[0, 47], logits[1, 0], logits[2], mask[3] = math.nan, math.inf, -math.inf, False
    prompt[4, 1], seed[5], step[6] = 2**40, -1, 2**32
    logits, on_device = logits.to(gpu), {name: value.to(gpu) for name, value in given.items()}
    with no_waiting():
        tokens = ls.sample(logits, CHAINS * 3, **on_device, **FLAG)
        result = ls.draw(logits, CHAINS * 3, top=2, **on_device, **FLAG)
    assert tokens.tolist() == result.token.tolist() == [-1] * 7 + good[7:]
    assert result.logprob.isnan().tolist() == [True] * 7 + [False] * 2
    assert result.top_tokens[:7].eq(-1).all()
    assert result.state[:3] == [(), (4.0,), (0.3,)]


@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        ("generated", [[1], [48], [-1]], r"generated\[1\] holds the token id 48"),
        ("prompt", [1, -1], "padding only in a 2-D"),
        ("seed", [1, -1, 2], "seed must"),
        ("lane", [1, 2, 2**32], "lane must"),
    ],
)
def test_a_bad_tensor_is_named(name, values, words, gpu):
    with pytest.raises(ValueError, match=words):
        ls.sample(STEPS[0].to(gpu), "", backend="gpu", **{name: torch.tensor(values, device=gpu)})


@pytest.mark.slow
def test_a_prepared_batch_runs_smoothing_and_penalties_that_depend_on_age(gpu):
    chains = [
        "Smoothing(0.3, 1.5) | XTC(0.05, ties='keep')",
        "RepetitionPenalty(9, slope=0.1) | TopK(3)",
        "RepetitionPenalty(9, 2, decay=30) | TopK(3)",
    ]
    batch, prompt = ls.PreparedBatch(3, 48, history=64, room_for=chains), list(range(48))
    for row, chain in enumerate(chains):
        batch.set_row(row, chain, seed=row, prompt=prompt)
    theirs = ls.Sampler(chains, seed=[0, 1, 2], prompt=prompt, backend="reference")
    for logits in STEPS[:2]:
        assert batch.sample(logits.to(gpu)).tolist() == theirs(logits).tolist()


def test_state_is_passed_on_without_waiting(gpu, no_waiting):
    steps, state, expected = STEPS[:3].to(gpu), None, None
    with no_waiting():
        for step, logits in enumerate(steps):
            state = ls.draw(logits, CHAINS, seed=1, step=step, state=state, **FLAG).state
    for step, logits in enumerate(STEPS[:3]):
        expected = ls.draw(
            logits, CHAINS, seed=1, step=step, state=expected, backend="reference"
        ).state
    assert [len(row) for row in state] == [0, 1, 1]
    assert state[1] + state[2] == pytest.approx(expected[1] + expected[2])
    on_host = ls.probs(STEPS[0], CHAINS, state=state, backend="reference")
    torch.testing.assert_close(
        on_host, ls.probs(STEPS[0], CHAINS, state=expected, backend="reference")
    )


def test_drafts_are_verified_without_waiting(gpu, no_waiting):
    logits, alone = STEPS[:3].transpose(0, 1), ls.Sampler(CHAINS, seed=1, backend="reference")
    drafts = torch.stack([alone(row) for row in STEPS[:2]], dim=1)
    drafts[1, 1] = (drafts[1, 1] + 1) % 48
    expected = ls.verify(logits, drafts, CHAINS, seed=1, backend="reference")
    logits, drafts = logits.to(gpu), drafts.to(gpu)
    with no_waiting():
        found = ls.verify(logits, drafts, CHAINS, seed=1, **FLAG)
    assert found.tokens.tolist() == expected.tokens.tolist()
    assert (found.tokens < 0).sum(1).tolist() == [0, 1, 0]
    assert found.state[1] + found.state[2] == pytest.approx(expected.state[1] + expected.state[2])


@pytest.mark.slow
def test_a_sampler_steps_without_waiting_and_can_still_go_back(gpu, no_waiting):
    given = {"seed": 3, "prompt": [[1], [], [2, 2, 2]]}
    ours = ls.Sampler(CHAINS, **given, **FLAG)
    theirs = ls.Sampler(CHAINS, **given, backend="reference")
    steps = STEPS.to(gpu)
    with no_waiting(), torch.inference_mode():
        tokens = [ours(logits) for logits in steps[:3]]
    assert torch.stack(tokens).tolist() == [theirs(logits).tolist() for logits in STEPS[:3]]
    for sampler, rows in ((ours, steps), (theirs, STEPS)):
        sampler.rewind(2)
        sampler.accept([7, 7, 7])
        sampler.accept(rows[3].argmax(-1), rows[3])
        sampler.draw(rows[4])
    twin = pickle.loads(pickle.dumps(ours))
    assert twin(steps[5]).tolist() == ours(steps[5]).tolist() == theirs(STEPS[5]).tolist()
    assert ours.generated == theirs.generated
    assert ours.state[1] == pytest.approx(theirs.state[1])


@pytest.mark.slow
def test_a_sampler_outgrows_its_first_buffers(gpu, monkeypatch):
    monkeypatch.setattr("logitsieve.backends.gpu.device_history.SPARE", 1)
    sampler = ls.Sampler("NoRepeatNGram(1) | Greedy()", backend="gpu")
    logits = -torch.arange(80.0, device=gpu)
    assert [sampler(logits).item() for _ in range(8)] == sampler.generated == list(range(8))


@pytest.mark.slow
def test_a_call_replays_with_new_tensors(gpu, capture):
    logits, seed, step = STEPS[0].clone().to(gpu), *torch.zeros(2, 3, dtype=int, device=gpu)
    generated = torch.full((3, 4), -1, device=gpu)
    given = {"seed": seed, "step": step, "generated": generated}
    ls.sample(logits, CHAINS, **given, **FLAG)
    tokens, replay = capture(lambda: ls.sample(logits, CHAINS, **given, **FLAG))
    for n in range(3):
        logits.copy_(STEPS[n])
        seed += n
        step += 1
        replay()
        assert tokens.tolist() == ls.sample(logits, CHAINS, backend="reference", **given).tolist()
        generated[:, n] = tokens


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: ls.sample(x, "", **FLAG), "with a seed"),
        (lambda x: ls.sample(x, "", seed=1, backend="gpu"), 'on_invalid="flag"'),
        (lambda x: ls.Sampler("", **FLAG)(x), "PreparedBatch"),
        (lambda x: ls.sample(x, "", seed=1, prompt=[1] * 70_000, **FLAG), "256 KB"),
    ],
)
def test_what_cannot_replay_is_refused(call, words, gpu, capture):
    logits = STEPS[0].to(gpu)
    call(logits)
    with pytest.raises(RuntimeError, match=words):
        capture(lambda: call(logits))


@pytest.mark.slow
def test_a_chain_too_long_to_be_cached_can_be_captured(gpu, capture):
    logits, chain = STEPS[0].to(gpu), f"Ban({list(range(47))}) | TopK(5)" + " " * 5000
    ls.sample(logits, chain, seed=1, **FLAG)
    tokens, replay = capture(lambda: ls.sample(logits, chain, seed=1, **FLAG))
    replay()
    assert tokens.tolist() == [47] * 3


@pytest.mark.usefixtures("gpu")
def test_a_cpu_tensor_is_not_frozen_into_a_graph(monkeypatch):
    from logitsieve.backends.gpu import transfer

    monkeypatch.setattr(transfer, "is_capturing", lambda _: True)
    with pytest.raises(RuntimeError, match="give a CUDA tensor"):
        transfer.moved(torch.arange(3), torch.device("cuda"))


def test_a_wider_negative_does_not_widen_the_results(gpu):
    logits, given = torch.tensor([0, -3e38, -math.inf], device=gpu), {"backend": "gpu"}
    chain, given["negative"] = "Guidance(1) | Temperature(0.001)", [0.0] * 3
    result, row = ls.draw(logits, chain, top=2, **given), ls.logprobs(logits, chain, **given)
    assert {x.dtype for x in (result.logprob, result.top_logprobs, row)} == {torch.float32}
    assert row.isfinite().tolist() == [True, True, False]


def test_a_prepared_batch_replays_as_requests_come_and_go(gpu, capture, no_waiting):
    batch = ls.PreparedBatch(4, 48, history=16, room_for=CHAINS)
    logits, rows = STEPS[0].clone().to(gpu), torch.tensor([2, 0, 3], device=gpu)
    assert batch.draw(logits, rows=rows).token.tolist() == [-1] * 3
    result, replay = capture(lambda: batch.draw(logits, rows=rows))
    samplers = {}

    def admit(row, chain, seed):
        samplers[row] = ls.Sampler(chain, seed=seed, prompt=[4, 5], backend="reference")
        with no_waiting():
            batch.set_row(row, chain, seed=seed, prompt=[4, 5])

    def step(n, order):
        logits.copy_(STEPS[n])
        rows.copy_(torch.tensor(order))
        replay()
        for line, row in enumerate(order):
            expected = samplers[row].draw(STEPS[n, line]) if row in samplers else None
            assert result.token[line].item() == (expected.token.item() if expected else -1)
            if expected:
                assert result.logprob[line].item() == pytest.approx(
                    expected.logprob.item(), abs=1e-5
                )
                assert batch.state(row) == pytest.approx(expected.state)

    admit(2, CHAINS[1], 2**64 - 1)
    admit(0, CHAINS[0], 5)
    step(0, [2, 0, 3])
    admit(3, CHAINS[2], 6)
    step(1, [3, 2, 0])
    batch.clear_row(0)
    del samplers[0]
    step(2, [0, 3, 2])
    admit(2, "Typical(0.5)", 7)
    step(3, [-1, 2, 99])


def test_changing_a_chain_keeps_the_row_going(gpu):
    batch, logits = ls.PreparedBatch(1, 48, history=2), -torch.arange(48.0, device=gpu)
    batch.set_row(0, "Greedy()", seed=1)
    assert batch.sample(logits).item() == 0
    batch.set_chain(0, "NoRepeatNGram(1) | Greedy()")
    assert [batch.sample(logits).item() for _ in range(3)] == [1, 2, -1]  # Its history is full.
    batch.set_chain(0, "Temperature(99)")
    expected = ls.sample(logits.cpu(), "Temperature(99)", seed=1, step=3, backend="reference")
    assert batch.sample(logits).item() == expected


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda b: b.set_row(2, ""), r"row must be an integer in \[0, 1\]"),
        (lambda b: b.set_row(0, "TailFree(0.9)"), "room_for="),
        (lambda b: b.set_row(0, "DRY(1)", prompt=[1] * 5), "history=4"),
        (lambda b: b.set_row(0, "", generated=[48]), "generated holds the token id 48"),
        (lambda b: b.set_row(0, "Ban([48])"), "Ban holds the token id 48"),
        (lambda b: b.set_row(0, "", seed=-1), "seed must"),
        (lambda b: b.set_chain(1, ""), "row 1 is clear"),
        (lambda b: b.sample(np.zeros((3, 48), np.float32)), "1 to 2 rows of 48"),
        (lambda b: b.sample(np.zeros(48, np.float32), rows=[0, 1]), "rows has shape"),
    ],
)
def test_a_mistake_leaves_a_prepared_batch_as_it_was(mistake, words, gpu):
    batch, logits = ls.PreparedBatch(2, 48, history=4), STEPS[0, 0]
    batch.set_row(0, "TopP(0.99)", seed=9, step=4)
    with pytest.raises(ValueError, match=words):
        mistake(batch)
    expected = ls.sample(logits, "TopP(0.99)", seed=9, step=4, backend="reference")
    assert batch.sample(logits.to(gpu)).item() == expected


@pytest.mark.parametrize(
    "chain", ["TopK(40) | TopP(0.9)", "Typical(0.9) | XTC(0.1)", "DRY(1) | TopH(0.5) | Mirostat(3)"]
)
def test_scratch_is_under_a_tenth_of_the_logits(chain, gpu, monkeypatch):
    from logitsieve.backends.gpu import launch

    sizes = []

    class Measured(Exception):  # noqa: N818
        pass

    def measure(**tensors):
        sizes.extend(tensor.nbytes for tensor in tensors.values())
        raise Measured

    monkeypatch.setattr(launch, "Scratch", measure)
    logits = torch.zeros(2, 151_936, dtype=torch.bfloat16, device=gpu)
    with pytest.raises(Measured):
        ls.sample(logits, chain, prompt=range(256), **FLAG)
    assert 0 < sum(sizes) < logits.nbytes / 10


def test_the_callers_stream_and_device_are_respected(full_size):
    if not full_size:
        pytest.skip("needs a GPU")
    for index in range(torch.cuda.device_count()):
        logits = torch.zeros(3, 48, device=f"cuda:{index}")
        ls.sample(logits, "Greedy()")
        current = torch.cuda.current_device()
        with torch.cuda.stream(torch.cuda.Stream(index)):
            torch.cuda._sleep(10**8)  # Any other stream would run ahead of the next line.
            logits[:, 9] = 1
            assert ls.sample(logits, "Greedy()").tolist() == [9] * 3
        assert ls.sample(logits, "Greedy()").device == logits.device
        assert torch.cuda.current_device() == current
