"""Drafts, on a toy model with a clock that the model moves."""

import pytest
from toy import Toy

import logitsieve as ls
from logitsieve.generation.drafting import look_up

PIECES = [chr(code) for code in range(0x4E00, 0x4E40)]


@pytest.fixture
def timed(monkeypatch):
    """Gives the time that a reply takes, if passes cost what they do on two cores."""

    def write(model, draft, chain, draft_cost=0.0):
        def now():
            own = sum(56 if size == 1 else 90 + size for size in model.passes)
            return own + draft_cost * len(getattr(draft, "passes", ()))

        model.passes.clear()
        monkeypatch.setattr("logitsieve.generation.runner.perf_counter", now)
        return ls.generate(model, "", f"Ban([0]) | {chain}", 3, 200, draft=draft).tokens, now()

    return write


def test_lookup_follows_the_longest_and_then_the_latest_repeat():
    assert look_up([1, 2, 3, 9, 2, 4, 1, 2], 3) == ([3, 9, 2], 2)
    assert look_up([5, 1, 6, 1, 7, 1], 5) == ([7, 1, 7, 1, 7], 1)
    assert look_up([1, 2, 3], 4) == look_up([1], 4) == ([], 0)


def test_lookup_is_fast_on_repeats_and_costs_little_elsewhere(timed):
    model = Toy(PIECES)
    for chain, most in (("Greedy()", 0.6), ("Temperature(1)", 1.05), ("TopK(2)", 1.05)):
        (tokens, plain), (drafted, seconds) = (
            timed(model, None, chain),
            timed(model, "lookup", chain),
        )
        assert drafted == tokens
        assert seconds <= most * plain


@pytest.mark.parametrize(("salt", "cost", "most"), [(0, 10, 0.4), (0, 56, 1.05), (1, 10, 1.1)])
def test_a_draft_model_is_used_only_while_it_pays(timed, salt, cost, most):
    model = Toy(PIECES)
    tokens, plain = timed(model, None, "Temperature(0.3)")
    drafted, seconds = timed(model, Toy(PIECES, salt=salt), "Temperature(0.3)", cost)
    assert drafted == tokens
    assert seconds <= most * plain


def test_a_cache_that_cannot_rewind_gets_no_drafts(timed):
    timed(model := Toy(PIECES, can_rewind=False), "lookup", "Greedy()")
    assert set(model.passes) == {1}


def test_a_draft_model_with_a_short_context_drops_out(timed):
    model, draft = Toy(PIECES), Toy(PIECES)
    draft.context_size = 20
    assert timed(model, draft, "TopK(5)")[0] == timed(model, None, "TopK(5)")[0]
    assert 0 < sum(draft.passes) <= 20
