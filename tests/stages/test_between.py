"""`Between` against a model of it that reads the history one token at a time."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import logitsieve as ls
from logitsieve.plan.queries import as_python
from logitsieve.stages import control

V = 12
OPEN, CLOSE = 0, 1
ROW = np.linspace(2, 0, V).astype(np.float32)
INSIDE, OUTSIDE = 10, 11
SHOWING = {"inside": ls.Allow([INSIDE]), "outside": ls.Allow([OUTSIDE])}


def expected_token(start, end, budget, closing, prompt, generated):
    """What a `Between` with `SHOWING` gives."""
    text, is_inside, counted, spent_at_start = [], False, [], 0
    for index, token in enumerate([*prompt, *generated]):
        text.append(token)
        counted.append(is_inside and index >= len(prompt))
        for marker in sorted((start, end), key=len, reverse=True):
            if tuple(text[-len(marker) :]) == marker:
                counted[-len(marker) :] = [False] * len(marker)
                is_inside, spent_at_start = marker == start, sum(counted)
                break
    if not is_inside or budget is None or sum(counted) < budget:
        return INSIDE if is_inside else OUTSIDE
    return closing[(sum(counted) - max(budget, spent_at_start)) % len(closing)]


markers = st.lists(st.integers(0, 2), min_size=1, max_size=3).map(tuple)
texts = st.lists(st.integers(0, 3), max_size=25)


@st.composite
def spans(draw):
    start, end = draw(markers), draw(markers)
    assume(start != end)
    closing = (*draw(st.sampled_from([(), (5,), (5, 6, 5)])), *end)
    budget = draw(st.none() | st.integers(0, 8))
    given = closing if closing != end else None
    try:
        stage = ls.Between(start, end, budget=budget, closing=given, **SHOWING)
    except ValueError:  # The end holds the start.
        assume(False)
    return stage, (start, end, budget, closing)


@given(spans(), texts, texts, st.sampled_from(["reference", "cpu"]))
def test_the_branch_is_the_models(span, prompt, generated, backend):
    stage, model = span
    found = ls.sample(ROW, stage, prompt=prompt, generated=generated, backend=backend)
    assert found == expected_token(*model, prompt, generated)


@pytest.mark.slow
@settings(max_examples=2)
@given(st.lists(st.tuples(spans(), texts, texts), min_size=16, max_size=16))
def test_the_gpu_chooses_the_same_branches_in_one_batch(gpu, rows):
    stages = [stage for (stage, _), *_ in rows]
    prompts = [[3] * 1010 * (n % 2) + row[1] for n, row in enumerate(rows)]  # Across a chunk.
    given = {"prompt": prompts, "generated": [row[2] for row in rows]}
    found = ls.sample(
        np.tile(ROW, (16, 1)), [ls.Chain([s]) for s in stages], backend="gpu", **given
    )
    models = (model for (_, model), *_ in rows)
    assert found.tolist() == [
        expected_token(*m, *h) for m, *h in zip(models, *given.values(), strict=True)
    ]


@given(spans(), texts, st.lists(st.integers(-4, 3), max_size=40))
def test_a_sampler_follows_tokens_and_rewinds(span, prompt, moves):
    stage, model = span
    sampler = ls.Sampler(stage, prompt=prompt)
    for move in moves:
        sampler.accept(move) if move >= 0 else sampler.rewind(min(-move, sampler.step))
        if move % 2:  # Some steps are never looked at.
            expected = expected_token(*model, prompt, sampler.generated)
            assert sampler(ROW) == expected
            sampler.rewind(1)


@pytest.mark.parametrize(
    ("options", "prompt", "expected"),
    [
        ({"budget": 2}, [OPEN, 5, 5, 5], [INSIDE, INSIDE, CLOSE, OUTSIDE]),
        ({"budget": 0}, [OPEN], [CLOSE, OUTSIDE]),
        ({"budget": 0}, [OPEN, CLOSE], [OUTSIDE]),
        ({"budget": 1, "closing": (5, 5, CLOSE)}, [OPEN], [INSIDE, 5, 5, CLOSE, OUTSIDE]),
        ({"end": (7, 8), "budget": 1}, [OPEN], [INSIDE, 7, 8, OUTSIDE]),
    ],
)
def test_worked_texts(options, prompt, expected, backend):
    stage = ls.Between(**{"start": OPEN, "end": CLOSE} | SHOWING | options)
    sampler = ls.Sampler(stage, prompt=prompt, backend=backend)
    assert [sampler(ROW) for _ in expected] == expected


def test_a_span_that_reopens_has_only_what_is_left_of_the_budget():
    stage = ls.Between(OPEN, CLOSE, budget=3, closing=(5, CLOSE), **SHOWING)
    texts = [
        [OPEN, 4, 4, CLOSE, OPEN],
        [OPEN, 4, 4, CLOSE, OPEN, 4],
        [OPEN, 4, 4, 4, 5, CLOSE, OPEN],
    ]
    assert ls.sample(np.tile(ROW, (3, 1)), stage, generated=texts).tolist() == [INSIDE, 5, 5]


def test_a_forced_token_ignores_other_stages_but_not_a_mask(backend):
    chain = ls.parse("Ban([1]) | Mirostat(3) | Between(0, 1, budget=0) | TopK(1)")
    given = {"prompt": [OPEN], "state": (4.0,), "backend": backend}
    found = ls.draw(ROW, chain, kept=True, top=2, **given)
    assert (found.token, found.logprob, found.state) == (CLOSE, 0, (4.0,))
    assert (found.kept.tolist(), found.top_tokens.tolist()) == ([CLOSE], [CLOSE, -1])
    with pytest.raises(ValueError, match=r"budget of stage 3, Between.* must force is masked"):
        ls.sample(ROW, chain, mask=np.arange(V) != CLOSE, **given)


def test_gates_and_states_are_numbered_over_both_sides(backend):
    inside, outside = "XTC(0.1, 0.5) | Mirostat(3)", "XTC(0.1, 0.5) | AdaptiveP(0.2)"
    chain = ls.parse(f"Between(0, 1, outside={outside}, inside={inside})")
    given = {"seed": 2, "kept": True, "backend": backend}
    for step in range(3):
        found = ls.draw(ROW, chain, step=step, **given)
        flat = ls.draw(ROW, f"XTC(0.1, 0) | {outside}", step=step, **given)
        assert (found.token, found.state[0]) == (flat.token, 6)
        assert found.state[1:] == pytest.approx(flat.state)
        assert found.logprob == pytest.approx(flat.logprob, abs=1e-5)
        np.testing.assert_equal(found.kept, flat.kept)


CHAIN = ls.parse("""
    RepetitionPenalty(1.3) | Between(0, 1, inside=Mirostat(3) | Temperature(1.4), outside=TopP(0.8),
                                     budget=4, closing=[5, 1]) | Temperature(0.9)
""")
ROWS = np.random.default_rng(0).normal(size=(14, V)) - 9 * (np.arange(V) <= CLOSE)


def rollout(chain=CHAIN, **options):
    sampler = ls.Sampler(chain, seed=1, prompt=[OPEN], **options)
    return [sampler.draw(row, kept=True) for row in ROWS], sampler


@pytest.mark.parametrize("with_kept", [False, True])
def test_score_gives_the_rollouts_numbers_and_the_gradient(with_kept):
    draws, _ = rollout()
    tokens = [one.token for one in draws]
    assert tokens[4:6] == [5, CLOSE]
    given = {"prompt": [OPEN], "kept": [one.kept for one in draws] if with_kept else None}
    logits = torch.tensor(ROWS, requires_grad=True)
    found = ls.score(logits, tokens, CHAIN, **given)
    assert found.logprob.tolist() == pytest.approx([one.logprob for one in draws])
    (found.logprob + found.entropy).sum().backward()
    assert not logits.grad[4:6].any()
    assert torch.autograd.gradcheck(
        lambda x: ls.score(x, tokens, CHAIN, **given).logprob, logits, fast_mode=True
    )


def test_verify_crosses_the_markers(backend):
    draws, sampler = rollout()
    tokens = [one.token for one in draws][:8]
    found = ls.verify(ROWS[:8], tokens[:-1], CHAIN, seed=1, prompt=[OPEN], backend=backend)
    assert found.tokens.tolist() == tokens
    assert found.state == pytest.approx(draws[7].state)
    sampler.rewind(11)
    twin = pickle.loads(pickle.dumps(sampler))
    assert twin.verify(ROWS[3:7], [tokens[3], 5, 9]) == tokens[3:6]


def test_a_prepared_batch_switches_on_the_device(gpu):
    batch = ls.PreparedBatch(3, V, history=4)
    stage = ls.Between(OPEN, CLOSE, budget=1, **SHOWING)
    batch.set_row(0, stage, prompt=[OPEN])
    batch.set_row(2, "Allow([3])")
    logits = torch.tensor(np.tile(ROW, (3, 1)), device=gpu)
    found = torch.stack([batch.sample(logits) for _ in range(5)]).T.tolist()
    assert found == [[INSIDE, CLOSE, OUTSIDE, OUTSIDE, -1], [-1] * 5, [3] * 5]
    with pytest.raises(ValueError, match="needs history="):
        ls.PreparedBatch(1, V).set_row(0, stage)


def test_explain_shows_the_side_that_ran():
    def stages(**given):
        report = ls.explain(ROW, CHAIN, seed=0, **given)
        return [one.stage.partition("(")[0] for one in report.stages], str(report)

    names, text = stages(prompt=[OPEN])
    assert names == ["RepetitionPenalty", "Between", "Mirostat", "Temperature", "Temperature"]
    assert "inside" in text
    assert stages()[0] == ["RepetitionPenalty", "Between", "TopP", "Temperature"]
    names, text = stages(prompt=[OPEN], generated=[4] * 4)
    assert names == ["Between"]
    assert "Between forced token 5" in text


def test_an_error_names_the_stage_and_its_side(backend):
    chain = "TopK(3) | Between(0, 1, inside=Temperature(2) | Allow([9]))"
    with pytest.raises(ValueError, match=r"after stage 2 \(inside\), Allow"):
        ls.sample(ROW, chain, prompt=[OPEN], backend=backend)


def test_a_samplers_step_reads_only_the_new_tokens(monkeypatch):
    lengths, stops = [], control._stops
    monkeypatch.setattr(control, "_stops", lambda t, m: lengths.append(len(t)) or stops(t, m))
    sampler = ls.Sampler(ls.Between((2, 0), 1, budget=5), seed=0, prompt=[4] * 5000)
    sampler(ROW)
    lengths.clear()
    for _ in range(200):
        sampler(ROW)
    assert 0 < max(lengths) <= 2


def test_it_survives_text_python_and_pickling():
    twins = ls.parse(str(CHAIN)), eval(as_python(CHAIN)), pickle.loads(pickle.dumps(CHAIN))
    assert {*twins} == {CHAIN}
    assert ls.parse("between(0, 1, greedy, Chain())") == ls.Between(0, 1, inside="Greedy()")


def test_text_is_resolved_on_both_sides(tokenizer):
    stage = ls.Between("<a>", "</a>", inside=ls.Ban(["sea"]), budget=1, closing="Go.</a>")
    with pytest.raises(ValueError, match="resolve_text"):
        ls.sample(ROW, stage)
    (found,) = ls.resolve_text(stage, tokenizer)
    assert [tokenizer.decode(ids) for ids in found.markers] == ["<a>", "</a>", "Go.</a>"]
    assert found.inside == ls.resolve_text(ls.Ban(["sea"]), tokenizer)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Between(1, [1])", "start and end must differ"),
        ("Between([], 1)", "start must be a token id"),
        ("Between(0, 1, budget=-1)", "budget must be an integer >= 0"),
        ("Between(0, 1, closing=[1, 5])", "closing must end with the end marker"),
        ("Between(0, 1, closing=[0, 1])", "no marker but"),
        ("Between(0, 1, closing=[1, 5, 1])", "no marker but"),
        ("Between('<a>', '</a>', closing='Go')", "closing must end with the end marker"),
        ("Between(0, 1, inside=Between(2, 3))", "no Between in it"),
        ("Between(0, 1) | Between(2, 3)", "at most one Between"),
        ("Between(0, 1, inside=3)", "expected a stage"),
        ("XTC(0.1) | Between(0, 1, XTC(0.1) | XTC(0.1), XTC(0.1) | XTC(0.1))", "at most 4 XTC"),
        ("Between(0, 12)", "Between holds the token id 12"),
        ("Between(0, 1, budget=1, closing=[99, 1])", "Between holds the token id 99"),
        ("Between(0, 1, inside=Ban([99]))", "Ban holds the token id 99"),
        ("Between(0, 1, inside=Guidance(2))", "pass negative="),
    ],
)
def test_mistakes_are_named(text, words):
    with pytest.raises(ValueError, match=words):
        ls.sample(ROW, text)


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("Between(0, 1, inside=Greedy(), outside=TopK(1))", "argmax"),
        ("Between('<think>', '</think>', inside=TopP(0.9)) | Greedy()", "argmax"),
        ("Greedy() | Between(0, 1, budget=500)", "deterministic"),
        ("Between(0, 1, inside=TopP(0.9), outside=Greedy(), budget=0)", "deterministic"),
        ("Between(0, 1, inside=RepetitionPenalty(2)) | Greedy()", "deterministic"),
        ("Between(0, 1, inside=TopP(0.9), outside=Greedy())", "random"),
        ("Between(0, 1, inside=Greedy(), budget=3)", "random"),
    ],
)
def test_audit(text, verdict):
    result = ls.audit(text)
    assert result.verdict == verdict
    if found := result.counterexample:
        probs = ls.probs(found.logits, result.chain, prompt=found.prompt, generated=found.generated)
        assert probs[found.logits.argmax()] < 1


def test_convert_says_what_an_engine_lacks():
    found = ls.convert("Between(0, 1, TopP(0.9), TopK(5), budget=9)", "vllm", nearest=True)
    assert ["inside" in one for one in found.differences] == [True, False]
    assert "budget" in found.differences[1]
    assert found.text == ls.convert("TopK(5)", "vllm").text
    assert any("logitsieve_chain" in note and "Between" in note for note in found.notes)
    assert not ls.convert("Between(0, 1, TopK(5), TopK(5))", "vllm").differences
