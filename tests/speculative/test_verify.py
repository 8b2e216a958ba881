"""`verify` gives what drawing one at a time gives."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from strategies import chains

import logitsieve as ls

V = 40
CHAINS = [
    "Temperature(0.8) | TopP(0.9)",
    "FrequencyPenalty(2) | DRY(1, allowed_length=1) | XTC(0.1, 0.5) | Mirostat(2) | AdaptiveP(0.4)",
]


def in_turn(logits, chain, generated=(), state=None, step=None, mask=None, negative=None, **given):
    """Each position's token and the state after it, until a row has no token."""
    tokens, states = [], [state]
    for t, row in enumerate(logits):
        rows = {
            k: v if v is None else v[t] for k, v in {"mask": mask, "negative": negative}.items()
        }
        at = {"generated": [*generated, *tokens], "step": None if step is None else step + t}
        drawn = ls.draw(row, chain, state=states[-1], on_invalid="flag", **at, **rows, **given)
        tokens.append(int(drawn.token))
        states.append(tuple(drawn.state))
        if drawn.token < 0:
            break
    return tokens, states[1:]


def drafts_wrong_at(tokens, k, position):
    """Drafts that are right up to a position."""
    drafts = [max(token, 0) for token in [*tokens, *[0] * k][:k]]
    return [(draft + (t == position)) % V for t, draft in enumerate(drafts)]


@given(st.lists(chains(V), min_size=1, max_size=3), st.integers(0, 4), st.integers(0, 2**32))
def test_it_equals_drawing_one_at_a_time(each, k, seed):
    rng, size = np.random.default_rng(seed), len(each)
    logits, negative = rng.normal(0, 3, (2, size, k + 1, V)).astype(np.float32)
    mask, step = rng.random((size, k + 1, V)) < 0.9, [None, 7][rng.integers(2)]
    generated = [rng.integers(0, 4, rng.integers(6)).tolist() for _ in each]
    shared = {"seed": seed, "prompt": [1, 2], "step": step}
    drafts, expected, states = [], [], []
    for b, chain in enumerate(each):
        rows = {"mask": mask[b], "negative": negative[b], "generated": generated[b]}
        tokens, after = in_turn(logits[b], chain, lane=b, **rows, **shared)
        position = int(rng.integers(k + 1))
        drafts.append(drafts_wrong_at(tokens, k, position))
        expected.append([*tokens[: position + 1], *[-1] * (k + 1)][: k + 1])
        states.append(after[: position + 1][-1])
    rows = {"mask": mask, "negative": negative, "generated": generated}
    drafts = np.array(drafts, int).reshape(size, k)
    found = ls.verify(logits, drafts, each, on_invalid="flag", **rows, **shared)
    assert (found.tokens.tolist(), found.state) == (expected, states)


@pytest.mark.sampled(99, backend="gpu")
@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("on_invalid", ["raise", "flag"])
def test_on_every_backend(chain, on_invalid, backend):
    logits = torch.randn(3, 4, V, generator=torch.Generator().manual_seed(0)).bfloat16() * 3
    seeds, generated = [5, 6, 7], torch.tensor([[1, -1], [1, 2], [-1, -1]])
    histories = [[1], [1, 2], []]
    each = [in_turn(logits[b], chain, histories[b], seed=seeds[b]) for b in range(3)]
    drafts = [drafts_wrong_at(each[0][0], 3, 1), each[1][0][:3], [each[2][0][0], -1, -1]]
    logits[0, 2:] = logits[2, 2:] = torch.nan  # These rows are never reached.
    given = {"seed": seeds, "generated": generated, "backend": backend, "on_invalid": on_invalid}
    found = ls.verify(logits, torch.tensor(drafts), chain, **given)
    for b, count in enumerate([2, 4, 2]):
        assert found.tokens[b].tolist() == [*each[b][0][:count], -1, -1][:4]
        assert found.state[b] == pytest.approx(each[b][1][count - 1], rel=1e-5)


def test_a_row_that_is_reached_and_is_bad(backend):
    logits = np.zeros((2, 3, V), np.float32)
    logits[..., 3], logits[1, 1] = 99, np.nan
    drafts, given = [[3, 3], [3, 3]], {"backend": backend}
    with pytest.raises(ValueError, match="sequence 1, position 1: the logits hold NaN"):
        ls.verify(logits, drafts, "Mirostat(3)", **given)
    found = ls.verify(logits, drafts, "Mirostat(3)", on_invalid="flag", **given)
    assert found.tokens.tolist() == [[3, 3, 3], [3, -1, -1]]
    assert list(found.state) == [pytest.approx((6.9,)), pytest.approx((6.3,))]


@pytest.mark.parametrize(
    ("logits", "drafts", "given", "words"),
    [
        (np.zeros(V), [], {}, r"shape \(..., T, V\)"),
        (np.zeros((0, V)), [], {}, "has none"),
        (np.zeros((3, V)), [1], {}, r"drafts has shape \(1,\).*need \(2,\)"),
        (np.zeros((2, V)), [V], {}, "drafts holds the token id 40"),
        (np.zeros((2, V)), [0.5], {}, "drafts must hold integer"),
        (np.zeros((2, V)), [1], {"mask": np.ones((3, V), bool)}, "mask has shape"),
        (np.zeros((2, V)), [1], {"seed": [1, 2]}, "seed has shape"),
        (np.zeros((2, V)), [1], {"generated": [-1]}, "generated holds the token id -1"),
        (np.zeros((2, V), int), [1], {}, "must hold float64"),
    ],
)
def test_bad_arguments(logits, drafts, given, words, backend):
    with pytest.raises((ValueError, TypeError), match=words):
        ls.verify(logits, drafts, "", backend=backend, **given)


@pytest.mark.sampled(0, backend="gpu")
@pytest.mark.parametrize("chain", CHAINS)
def test_a_sampler_verifies_and_records(chain, backend):
    logits = np.random.default_rng(0).normal(0, 3, (5, V)).astype(np.float32)
    plain, sampler = (ls.Sampler(chain, seed=3, backend=backend) for _ in range(2))
    tokens = [plain(row) for row in logits[:3]]
    assert sampler.verify(logits, drafts_wrong_at(tokens, 4, 2)) == tokens
    assert (sampler.generated, sampler.state) == (plain.generated, plain.state)
    sampler.reset()
    logits[2] = np.nan
    with pytest.raises(ValueError, match="position 2: the logits hold NaN"):
        sampler.verify(logits, drafts_wrong_at(tokens, 4, 2))
    assert sampler.step == 0
    with pytest.raises(ValueError, match="one sequence"):
        sampler.verify(logits[:4].reshape(2, 2, V), [[1], [1]])


@pytest.mark.sampled(0, backend="gpu")
@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("seed", [5, [5, 6, 7]])
def test_a_selected_row_goes_on_as_it_would_have(seed, steps, backend):
    logits = np.random.default_rng(0).normal(size=(6, 3, V)).astype(np.float32)
    logits[1, 2] = np.nan
    given = {"seed": seed, "prompt": [[1], [], [2, 3]], "on_invalid": "flag", "backend": backend}
    whole, rows = ls.Sampler([*CHAINS, "Mirostat(3)"], **given), [2, 1, 2]
    for row in logits[:steps]:
        whole(row)
    part = whole.copy()
    part.select(rows)
    for row in logits[steps : steps + 2]:
        assert part(row[rows]).tolist() == whole(row)[rows].tolist()
    for sampler in (part, whole):
        sampler.rewind(steps // 2 + 1)
    assert part.generated == [whole.generated[row] for row in rows]
    assert part.state == [whole.state[row] for row in rows]


def test_select_refuses_what_is_no_row():
    sampler = ls.Sampler("", seed=1)
    sampler(np.zeros((2, V)))
    for rows in ([2], [-1], [True, False], 1, [[0]]):
        with pytest.raises((ValueError, TypeError), match="rows"):
            sampler.select(rows)
    assert len(sampler.generated) == 2
    sampler.select([])
    assert sampler(np.zeros((0, V))).tolist() == sampler.generated == []


def test_a_copy_can_take_another_lane():
    sampler, logits = ls.Sampler("FrequencyPenalty(1)", seed=1), np.zeros(1000)
    first = sampler(logits)
    expected = ls.sample(logits, sampler.chain, seed=1, lane=2, generated=[first])
    assert sampler.copy(lane=2)(logits) == expected != sampler.copy()(logits) == sampler(logits)


def test_a_list_of_seeds_may_hold_none(backend):
    logits = np.zeros((3, 5000), np.float32)
    draws = [ls.sample(logits, "", seed=[None, 4, None], backend=backend) for _ in range(3)]
    assert {int(tokens[1]) for tokens in draws} == {ls.sample(logits[0], "", seed=4)}
    assert len({int(tokens[row]) for tokens in draws for row in (0, 2)}) > 3
    assert None not in ls.Sampler("", seed=[None, 4]).seed


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_a_packed_mask_may_be_narrow(kind, backend):
    mask = kind(np.array([[-1, 1], [0, 2]], np.int32))
    allowed = ls.probs(np.zeros((2, 200), np.float32), "", mask=mask, backend=backend) > 0
    assert [np.flatnonzero(row).tolist() for row in allowed] == [list(range(33)), [33]]
