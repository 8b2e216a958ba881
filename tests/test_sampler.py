import copy
import pickle
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import logitsieve as ls
from logitsieve.core.counts import Counts
from logitsieve.stages.history import repeat_lengths

CHAIN = ls.parse("DRY(2) | FrequencyPenalty(0.3) | XTC(0.1, 0.5) | Mirostat(2) | AdaptiveP(0.3)")
STEPS = np.random.default_rng(0).normal(size=(30, 2, 40)).astype(np.float32) * 2


def run(sampler, steps):
    return [(sampler(logits).tolist(), sampler.state) for logits in steps]


@pytest.mark.sampled(0, backend="gpu")
def test_it_equals_a_loop_over_draw(backend):
    prompt = [[1, 2], [3]]
    sampler = ls.Sampler(CHAIN, seed=7, prompt=prompt, backend=backend)
    generated, state = np.empty((2, 0), int), None
    steps = STEPS[:2] if backend == "gpu" else STEPS  # Interpreted, a step takes seconds.
    for step, logits in enumerate(steps):
        given = {"prompt": prompt, "generated": generated, "state": state, "backend": backend}
        expected = ls.draw(logits, CHAIN, seed=7, **given)
        assert np.array_equal(sampler.probs(logits), ls.probs(logits, CHAIN, **given))
        assert [report.token for report in sampler.explain(logits)] == expected.token.tolist()
        tokens = sampler(logits) if step % 2 else sampler.draw(logits).token
        assert (tokens.tolist(), sampler.state) == (expected.token.tolist(), expected.state)
        generated, state = np.column_stack([generated, tokens]), expected.state
    assert (sampler.generated, sampler.step) == (generated.tolist(), len(steps))


@pytest.mark.parametrize(
    "duplicate",
    [ls.Sampler.copy, copy.copy, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))],
)
def test_rewind_reset_and_copies_restore_it_exactly(duplicate):
    sampler = ls.Sampler(CHAIN)
    expected = run(sampler, STEPS)
    sampler.rewind(20)
    twin = duplicate(sampler)
    run(sampler, STEPS[:5])
    assert run(twin, STEPS[10:]) == expected[10:]
    sampler.rewind(5)
    assert run(sampler, STEPS[10:]) == expected[10:]
    sampler.reset()
    assert run(sampler, STEPS) == expected


def test_a_pickle_shares_no_memory_with_its_buffers():
    sampler = ls.Sampler(CHAIN, seed=[1, 2], prompt=np.array([[3, 4], [5, 6]]))
    expected, buffers = run(sampler, STEPS), []
    data = pickle.dumps(sampler, protocol=5, buffer_callback=buffers.append)
    memory = [bytearray(buffer) for buffer in buffers]
    twin = pickle.loads(data, buffers=[memoryview(one).toreadonly() for one in memory])
    for one in memory:
        one[:] = b"\xff" * len(one)
    twin.rewind(9)
    assert run(twin, STEPS[21:]) == expected[21:]


class Labelled(ls.Sampler):
    pass


class WithHooks(ls.Sampler):
    """The usual way to keep a lock out of a pickle."""

    def __getstate__(self):
        state = super().__getstate__() | {"label": "mine"}
        del state["lock"]
        return state

    def __setstate__(self, state):
        self.__dict__.update(state, lock=threading.Lock())


def test_a_subclass_keeps_its_attributes_and_its_own_pickle_hooks():
    plain, hooked = Labelled(CHAIN, seed=1), WithHooks(CHAIN, seed=1)
    plain.label, hooked.lock = "mine", threading.Lock()
    for sampler in (plain, hooked):
        run(sampler, STEPS[:3])
        twin = pickle.loads(pickle.dumps(sampler))
        assert (twin.label, run(twin, STEPS[3:6])) == ("mine", run(sampler, STEPS[3:6]))


def test_a_later_format_is_refused():
    sampler = ls.Sampler(CHAIN)
    with pytest.raises(ValueError, match="format 99"):
        sampler.__setstate__(sampler.__getstate__() | {"pickle_format": 99})


def test_accept_can_set_the_state():
    sampler = ls.Sampler("Mirostat(1)")
    sampler.accept([4, 5], state=[(3.0,), None])
    assert (sampler.generated, sampler.state) == ([[4], [5]], [(3.0,), (2.0,)])
    for mistake in ({"state": (1.0, 2.0)}, {"state": (1.0,), "logits": STEPS[0]}):
        with pytest.raises(ValueError, match="state"):
            sampler.accept([4, 5], **mistake)
    assert sampler.step == 1


@pytest.mark.parametrize("chain", ["DRY(0.8)", "RepetitionPenalty(1.1)"])
def test_a_long_prompt_costs_a_batch_little_memory(chain):
    logits, prompt = (
        np.zeros((32, 5000), np.float32),
        np.random.default_rng(0).integers(0, 2000, 20_000),
    )
    expected = ls.sample(logits, chain, seed=1, prompt=prompt)
    tracemalloc.start()
    try:
        tokens = ls.Sampler(chain, seed=1, prompt=prompt)(logits)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert tokens.tolist() == expected.tolist()
    assert peak < 2_000_000


def test_accept_moves_state_only_for_a_kept_token_with_logits(backend):
    sampler, logits = ls.Sampler("Mirostat(1, eta=1)", backend=backend), np.log([0.45, 0.45, 0.1])
    sampler.accept(0)
    sampler.accept(2, logits)
    assert sampler.state == (2.0,)
    sampler.accept(torch.tensor(1), np.log([0.6, 0.3, 0.1]))
    assert sampler.state == pytest.approx((2 - (np.log2(3) - 1),))
    assert sampler.generated == [0, 2, 1]


def test_a_flagged_row_records_nothing():
    sampler, bad = ls.Sampler(CHAIN, seed=1, on_invalid="flag"), STEPS[1].copy()
    first = run(sampler, STEPS[:1])
    bad[0, 0] = np.nan
    assert sampler(bad)[0] == -1
    assert list(map(len, sampler.generated)) == [1, 2]
    sampler.rewind(1)
    assert (np.ravel(sampler.generated).tolist(), sampler.state) == first[0]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda s: s(np.full((2, 40), np.nan)), "NaN"),
        (lambda s: s(STEPS[0, 0]), "has 1 rows, but this sampler"),
        (lambda s: s(STEPS[0, :, :20]), "prompt holds the token id 39"),
        (lambda s: s.accept([1, 40]), "token holds the token id 40"),
        (lambda s: s.accept([1, -1]), "token holds the token id -1"),
        (lambda s: s.accept([1, 2, 3]), "token has 3 entries"),
        (lambda s: s.rewind(4), r"n must be an integer in \[0, 3\]"),
    ],
)
def test_a_mistake_changes_nothing(mistake, words):
    sampler = ls.Sampler(CHAIN, seed=1, prompt=[39])
    run(sampler, STEPS[:3])
    twin = sampler.copy()
    with pytest.raises(ValueError, match=words):
        mistake(sampler)
    assert run(sampler, STEPS[3:6]) == run(twin, STEPS[3:6])


def test_it_keeps_its_own_prompt():
    prompt = np.array([0])
    sampler = ls.Sampler("NoRepeatNGram(1) | Greedy()", prompt=prompt)
    prompt[0] = 10**9
    assert sampler([2.0, 1.0]) == 1


@pytest.mark.parametrize(
    "chain",
    [
        "DRY(0.01, 1.05) | RepetitionPenalty(1.2) | FrequencyPenalty(0.001, history='all')",
        "DRY(0.5, allowed_length=0, breakers=[3, (1, 2)])",
        "NoRepeatNGram(6) | PresencePenalty(1) | DRY(1, history='generated')",
        "NoRepeatNGram(1)",
        "RepetitionPenalty(1.5, slope=0.2) | RepetitionPenalty(2, 3, decay=1500)",
    ],
)
@pytest.mark.parametrize("period", [1, 7, 1500])
def test_a_long_history_is_counted_rightly(chain, period):
    rng, logits = np.random.default_rng(period), STEPS[0, 0].astype(float)
    tokens = np.resize(rng.integers(0, 5, period), 4000).tolist()
    prompt, sampler = tokens[:1100], ls.Sampler(chain, prompt=tokens[:1100])
    for accepted, rewound in [(3, 2), (1200, 0), (5, 3), (40, 0), (1100, 1090), (1, 0), (0, 1100)]:
        for _ in range(accepted):
            sampler.accept(tokens[1100 + sampler.step] if rng.random() < 0.99 else 6)
        for _ in range(2):
            expected = ls.probs(
                logits, chain, prompt=prompt, generated=sampler.generated, backend="reference"
            )
            np.testing.assert_allclose(sampler.probs(logits), expected, rtol=1e-9)
            sampler.rewind(rewound)
            rewound = 0


def slow_repeat_lengths(seen, reach):
    lengths = {}
    for end, token in enumerate(seen):
        length = 0
        while length < min(end, reach) and seen[end - 1 - length] == seen[-1 - length]:
            length += 1
        lengths[token] = max(lengths.get(token, 0), length)
    return lengths


@given(st.lists(st.integers(0, 2), max_size=80), st.integers(0, 12))
def test_the_repeat_finder_agrees_with_the_definition(seen, reach):
    expected = slow_repeat_lengths(seen, reach)
    scanned = repeat_lengths(np.array(seen, np.int64), reach, 3)
    assert scanned.tolist() == [expected.get(token, -1) for token in range(3)]


@given(st.lists(st.integers(0, 5), max_size=9), st.lists(st.integers(-1, 9), max_size=40))
def test_counts_depend_on_the_tokens_alone(seen, moves):
    counts = Counts(np.array(seen, np.int64))
    for move in [*range(300), *moves]:
        if move >= 0:
            counts.add(move)
            seen.append(move)
        else:
            counts.remove(seen.pop())
    assert counts.table.tolist() == [t << 32 | seen.count(t) for t in sorted(set(seen))]
