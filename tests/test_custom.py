"""Stages of one's own: in the kernel's segments, with state, and as a `Cut` or a `Bias`."""

import functools
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from strategies import calls, chains

import logitsieve as ls
from logitsieve.adapters.transformers import generate_kwargs

ROWS = np.random.default_rng(0).normal(size=(10, 40)) * 2


class Spy(ls.Stage):
    def __init__(self):
        self.seen = []

    def apply(self, logits, context):
        self.seen.append(logits)
        return logits


class Cooling(ls.Stage):
    """Its state is the last token, and the sum of the drawn tokens' logits."""

    initial_state = (-1, 0.0)

    def apply(self, logits, context):
        last, total = context.state
        return (logits - 3 * (np.arange(len(logits)) == range(len(logits))[last])) * (
            1 + total / 99
        )

    def advance(self, state, token, logits, context):
        return token, state[1] + logits[token]


@dataclass(frozen=True)
class Within(ls.Cut):
    gap: float

    def keep(self, logits, context):
        return logits >= logits.max() - self.gap


class Rotating(ls.Bias):
    initial_state = 0

    def bias(self, size, context):
        return np.roll(np.linspace(-2, 2, size), self.shift(context))

    def shift(self, context):
        return context.state + len(context.generated)

    def advance(self, state, token, logits, context):
        return state + token


@given(calls(sizes=[5, 129, 2500]), st.data(), st.integers(0, 99))
def test_the_kernel_gives_it_the_references_logits(call, data, seed):
    logits, before, arguments = call
    after = data.draw(chains(len(logits)))
    arguments.setdefault("negative", np.zeros(len(logits), logits.dtype))
    found = {}
    for backend in ("reference", "cpu"):
        try:
            chain = before | (spy := Spy()) | after[:1]
            result = ls.draw(logits, chain, seed=seed, kept=True, backend=backend, **arguments)
        except ValueError as error:
            found[backend] = [str(error).split(",")[0]]
        else:
            kept = [-1] if result.kept is None else result.kept
            found[backend] = [*spy.seen, result.token, kept, result.raw_logprob, result.state]
    for ours, expected in zip(found["cpu"], found["reference"], strict=True):
        if isinstance(expected, str):
            assert ours == expected
        else:
            np.testing.assert_allclose(ours, expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(
    "call",
    [
        ls.sample,
        ls.probs,
        ls.explain,
        functools.partial(ls.draw, top=3),
        functools.partial(ls.draw, kept=True),
        lambda rows, chain, **given: ls.Sampler(chain, **given).draw(rows),
        lambda rows, chain, **given: ls.score(rows, [0, 0], chain, **given),
    ],
)
@pytest.mark.parametrize("rest", ["Mirostat(3)", "XTC(0.1, 0.5)"])
def test_apply_runs_once_for_a_row(call, rest, backend):
    call(ROWS[:2], ls.Temperature(2) | (spy := Spy()) | ls.parse(rest), backend=backend)
    assert len(spy.seen) == 2


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_state_is_each_rows_own_and_rewinds_copies_and_pickles(backend):
    chain = ls.Mirostat(4) | Cooling() | Rotating() | ls.AdaptiveP(0.3)
    batches = np.stack([ROWS, ROWS[::-1]], 1)
    sampler, state, texts = ls.Sampler(chain, seed=5, backend=backend), None, np.empty((2, 0), int)
    for rows in batches:
        found = ls.draw(rows, chain, seed=5, state=state, generated=texts, backend="reference")
        state, texts = found.state, np.column_stack([texts, found.token])
        assert sampler(rows).tolist() == found.token.tolist()
    (_, (last, total), shift, _), other = sampler.state
    assert (last, shift) == (texts[0, -1], texts[0].sum())
    assert (type(last), type(total), type(shift)) == (int, float, int)
    assert other[1] == pytest.approx(state[1][1])

    sampler.rewind(4)
    for twin in (sampler.copy(), pickle.loads(pickle.dumps(sampler))):
        assert [twin(rows).tolist() for rows in batches[6:]] == texts[:, 6:].T.tolist()
    sampler.select([1])
    before = sampler.state
    sampler.accept([3])
    assert sampler.state == before
    sampler.rewind(1)
    sampler.accept(texts[1:, 6], batches[6, 1:])
    assert sampler.state[0][1][0] == texts[1, 6]


def test_one_rows_nested_state_goes_back_in():
    first = ls.draw(ROWS[0], Cooling(), seed=1)
    assert first.state == ((first.token, ROWS[0, first.token]),)
    shared = ls.probs(ROWS[:2], Cooling(), state=first.state)
    np.testing.assert_equal(shared, ls.probs(ROWS[:2], Cooling(), state=[first.state] * 2))
    with pytest.raises(ValueError, match="not from this chain"):
        ls.sample(ROWS[0], Cooling(), state=(1.0,))


def test_state_waits_while_the_other_side_runs():
    chain = ls.Between(0, 1, inside=Rotating())
    assert ls.draw(ROWS[0], chain, state=(7,)).state == (7,)
    found = ls.draw(ROWS[0], chain, state=(7,), prompt=[0])
    assert found.state == (7 + found.token,)


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"initial_state": "a"}, "initial_state must be a finite number"),
        ({"initial_state": ((1, 2),)}, "initial_state must be a finite number"),
        ({"advance": lambda *_: 1}, "needs an initial_state"),
        ({"initial_state": (0, 0), "advance": lambda *_: (1,)}, "advance must return"),
        ({"initial_state": 0.0, "advance": lambda *_: np.nan}, "advance must return"),
        ({"initial_state": 0, "advance": lambda *_: 2**53 + 1}, r"at most 2\*\*53"),
    ],
)
def test_a_bad_state_is_named(members, words):
    stage = type("Odd", (ls.Stage,), {"apply": lambda _, logits, __: logits} | members)()
    with pytest.raises(ValueError, match=f"Odd.*{words}"):
        ls.draw(ROWS[0], stage)


@pytest.mark.parametrize("decorate", [lambda cls: cls, dataclass, dataclass(frozen=True)])
def test_assigning_to_itself_points_to_advance(decorate):
    @decorate
    class Counting(ls.Stage):
        count = 0

        def apply(self, logits, context):
            self.count += 1
            return logits

    with pytest.raises(AttributeError, match=r"Counting assigns to itself.*advance"):
        ls.sample(ROWS[0], Counting())


def test_a_cached_property_and_a_change_between_calls_are_allowed():
    class Only(ls.Cut):
        token = 3

        @functools.cached_property
        def ids(self):
            return np.arange(40)

        def keep(self, logits, context):
            return self.ids == self.token

    chain = (stage := Only()) | ls.TopK(5)
    assert ls.sample(ROWS[0], chain) == 3
    stage.token = 4
    assert ls.sample(ROWS[0], chain) == 4


@pytest.mark.parametrize(
    ("base", "method", "result"), [(ls.Cut, "keep", np.ones(40)), (ls.Bias, "bias", 1.0)]
)
def test_a_result_of_the_wrong_form_is_named(base, method, result):
    with pytest.raises(ValueError, match=f"Odd.{method} must return a row of 40"):
        ls.sample(ROWS[0], type("Odd", (base,), {method: lambda *_: result})())


@pytest.mark.parametrize("with_kept", [False, True])
def test_score_trains_through_a_cut_and_a_bias(with_kept):
    chain = Rotating() | ls.RepetitionPenalty(1.5) | ls.TopK(20) | Within(3) | ls.Temperature(0.7)
    sampler = ls.Sampler(chain, seed=2)
    draws = [sampler.draw(row, kept=True) for row in ROWS]
    kept = [one.kept for one in draws] if with_kept else None

    def logprobs(logits):
        return ls.score(logits, sampler.generated, chain, kept=kept).logprob

    logits = torch.tensor(ROWS, requires_grad=True)
    assert logprobs(logits).tolist() == pytest.approx([one.logprob for one in draws])
    assert torch.autograd.gradcheck(logprobs, logits, fast_mode=True)


def test_kept_replaces_a_cut():
    found = ls.score([[2, -0.01, -5]], [1], Within(2.0), kept=[[0, 1]]).logprob
    assert found == pytest.approx(ls.logprobs([2, -0.01], "")[1])


def test_kept_is_refused_where_a_state_reads_the_survivors_between_two_cuts():
    with pytest.raises(ValueError, match="Rotating reads the survivors"):
        ls.score(ROWS[:1], [0], ls.TopK(9) | Rotating() | ls.TopK(3), kept=[[0]])


def test_output_scores_changes_neither_the_text_nor_the_number_of_calls(make_model):
    model, found = make_model(), []
    for scores in (False, True):
        given = generate_kwargs((spy := Spy()) | Cooling(), seed=3)
        result = model.generate(
            torch.tensor([[5, 6]]), max_new_tokens=6, output_scores=scores,
            return_dict_in_generate=True, **given,
        )  # fmt: skip
        found.append((result.sequences.tolist(), len(spy.seen)))
    assert found[0] == found[1]
