"""`score` against `logprobs`, against the rollout that it scores, and against plain torch."""

import gc
import math
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from custom_stages import NotAgain
from hypothesis import given
from hypothesis import strategies as st
from strategies import chains
from torch.utils.checkpoint import checkpoint

import logitsieve as ls

V, T = 40, 5
PENALISED = "LogitBias({1: -3}) | RepetitionPenalty(1.5, 3, decay=2) | FrequencyPenalty(0.3)"


def rollout(logits, chain, negative=None, **given):
    """Each position's `Draw` and whole row of log-probabilities, until a row has no token."""
    draws, rows, state = [], [], None
    for t, row in enumerate(logits):
        at = {"generated": [int(one.token) for one in draws], "state": state} | given
        at["negative"] = None if negative is None else negative[t]
        try:
            rows.append(np.asarray(ls.logprobs(row, chain, **at), np.float64))
        except ValueError:
            break
        draws.append(ls.draw(row, chain, seed=3, kept=True, **at))
        state = draws[-1].state
    return draws, np.reshape(rows, (-1, logits.shape[-1]))


def floats_of(scored):
    return scored.logprob, scored.raw_logprob, scored.entropy


def entropy_of(rows):
    return -(np.exp(rows) * np.nan_to_num(rows, neginf=0)).sum(-1)


@given(chains(V), st.integers(0, 2**32))
def test_it_scores_a_rollout_as_it_was_drawn(chain, seed):
    rng = np.random.default_rng(seed)
    logits, negative = rng.normal(0, 3, (2, T, V))
    given = {"prompt": [1, 2, 1], "mask": [None, np.arange(V) != 5][rng.integers(2)]}
    draws, rows = rollout(logits, chain, negative, **given)
    tokens = [one.token for one in draws] + [-1] * (T - len(draws))
    tosses = any(isinstance(stage, ls.XTC) and 0 < stage.probability < 1 for stage in chain)
    mixed = [row[one.token] for row, one in zip(rows, draws, strict=True)]
    for kept in (None, [one.kept for one in draws] + [None] * (T - len(draws))):
        try:
            found = ls.score(logits, tokens, chain, kept=kept, negative=negative, **given)
        except ValueError as error:
            cause = "reads the survivors" if kept else "whether the XTC before it acted"
            assert cause in str(error)  # noqa: PT017
            continue
        numbers = np.array([found.logprob, found.raw_logprob, found.entropy])
        assert not numbers[:, len(draws) :].any()
        assert np.isfinite(numbers).all()
        logprobs = mixed if tosses and not kept else [one.logprob for one in draws]
        expected = [logprobs, [one.raw_logprob for one in draws]]
        if not (kept and tosses):
            expected.append(entropy_of(rows))
        found = numbers[: len(expected), : len(draws)]
        np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-7)


@pytest.mark.sampled(99, backend="gpu")
@pytest.mark.parametrize(
    "chain",
    [
        "Temperature(0.8) | TopP(0.9)",
        f"{PENALISED} | Mirostat(3)",
        "DynamicTemperature(0.5, 1.5) | MinP(0.05) | AdaptiveP(0.3)",
    ],
)
def test_on_every_backend(chain, backend):
    logits = (torch.randn(3, V, generator=torch.Generator().manual_seed(0)) * 3).bfloat16()
    draws, rows = rollout(logits, chain, backend=backend)
    tokens, kept = torch.stack([one.token for one in draws]), [one.kept for one in draws]
    assert [ids.tolist() for ids in kept] == [np.flatnonzero(r > -np.inf).tolist() for r in rows]
    assert {ids.dtype for ids in kept} == {torch.int32}
    for sets, entropy in ((kept, True), (None, True), (None, False)):
        found = ls.score(logits, tokens, chain, kept=sets, entropy=entropy, backend=backend)
        for name in ("logprob", "raw_logprob"):
            drawn = [float(getattr(one, name)) for one in draws]
            assert getattr(found, name).tolist() == pytest.approx(drawn, abs=1e-5)
        assert not entropy or found.entropy.tolist() == pytest.approx(entropy_of(rows), abs=1e-5)


def test_kept_is_the_side_that_the_random_gate_took(backend):
    logits = np.log(np.tile(np.float32([0.5, 0.3, 0.15, 0.05]), (8, 1)))
    logits[7] = np.nan
    given = {"seed": 2, "backend": backend, "on_invalid": "flag"}
    drawn = ls.Sampler("XTC(0.2, 0.5)", **given).draw(logits, kept=True)
    fired = [
        report.kept < 4
        for report in (one.stages[-1] for one in ls.explain(logits[:7], "XTC(0.2, 0.5)", seed=2))
    ]
    assert 0 < sum(fired) < 7
    sets = [ids if ids is None else ids.tolist() for ids in drawn.kept]
    assert sets == [[1, 2, 3] if one else None for one in fired] + [[]]
    assert ls.draw([0.0, -math.inf], "", kept=True, backend=backend).kept is None


def test_a_kept_that_lacks_its_token():
    logits = torch.zeros(4, 3, requires_grad=True)
    for chain in ("TopP(0.5)", "PresencePenalty(0) | TopP(0.5)"):
        for kept in ([[1, 1, 2], [], [0], None], [[2, 1, -1], [-1] * 3, [0, -1, -1], [0, 1, 2]]):
            found = ls.score(
                logits, [0, 0, 0, 0], chain, kept=kept if kept[1] == [] else np.array(kept)
            )
            assert found.logprob.tolist() == pytest.approx([-math.inf, -math.inf, 0, -math.log(3)])
            assert found.entropy.tolist() == pytest.approx([math.log(2), 0, 0, math.log(3)])
            (gradient,) = torch.autograd.grad(found.logprob.sum() + found.entropy.sum(), logits)
            assert gradient[:3].abs().max() < 1e-6 < gradient[3].abs().min()


@pytest.mark.parametrize("with_kept", [False, True])
@pytest.mark.parametrize(
    "chain",
    [
        "",
        "Temperature(0.7) | TopP(0.9) | Temperature(1.2)",
        f"Temperature(2) | {PENALISED} | TopK(4) | RepetitionPenalty(1.2) | Ban([0])",
        "DRY(1, allowed_length=0) | Mirostat(2)",
        "XTC(0.1, 0.4) | TopK(3) | XTC(0.3, 0.5)",
    ],
)
def test_gradcheck(chain, with_kept):
    logits = torch.randn(2, 3, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    prompt = [1, 2, 3, 4]
    draws = [rollout(rows, chain, prompt=prompt)[0] for rows in logits]
    tokens = torch.tensor([[int(one.token) for one in row] for row in draws])
    tokens[1, 2] = -100
    kept = [[one.kept for one in row] for row in draws] if with_kept else None

    def scored(x):
        return floats_of(ls.score(x, tokens, chain, kept=kept, prompt=prompt))

    assert torch.autograd.gradcheck(scored, logits.requires_grad_())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("with_kept", [False, True])
def test_the_gradient_is_plain_torchs(dtype, with_kept, backend):
    generator, chain = torch.Generator().manual_seed(0), "Temperature(0.7) | TopP(0.9)"
    whole = (torch.randn(2, 4, 300, generator=generator) * 3).to(dtype).requires_grad_()
    logits, weights = whole[:, :-1], torch.randn(3, 2, 3, generator=generator)
    drawn = ls.draw(logits.detach(), chain, seed=1, kept=True)
    kept = [drawn.kept[:3], drawn.kept[3:]] if with_kept else None
    ours = torch.stack(floats_of(ls.score(logits, drawn.token, chain, kept=kept, backend=backend)))

    removed, tokens = ls.probs(logits.detach(), chain) == 0, drawn.token[..., None]
    table = (logits.float() / 0.7).masked_fill(removed, -math.inf).log_softmax(-1)
    entropy = -(table.exp() * table.masked_fill(removed, 0)).sum(-1)
    raw = logits.float().log_softmax(-1).gather(-1, tokens)[..., 0]
    theirs = torch.stack([table.gather(-1, tokens)[..., 0], raw, entropy])
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)
    gradients = [torch.autograd.grad((one * weights).sum(), whole)[0] for one in (ours, theirs)]
    tolerance = 1e-5 if dtype == torch.float32 else 2e-2
    torch.testing.assert_close(*gradients, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("kept", [None, [[0, 1]] * 512])
def test_nothing_but_the_gradient_is_as_large_as_the_logits(kept):
    logits = torch.zeros(513, 4000, dtype=torch.bfloat16)[:-1].requires_grad_()
    # The profiler also sees what an operation allocates for itself.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        found = ls.score(logits, [0] * 512, "Temperature(2) | TopK(9)", kept=kept)
        sum(floats_of(found)).sum().backward()
    largest = max(event.nbytes() for event in profile.kineto_results.events())
    assert 0 < largest < logits.grad.nbytes / 40  # The gradient itself is allocated by NumPy.


def test_later_changes_to_the_arguments_leave_the_gradient_alone():
    logits = torch.randn(2, 5, requires_grad=True)
    given = {"tokens": np.array([0, 1]), "prompt": np.array([2]), "mask": np.ones(5, bool)}
    given["kept"] = np.array([[0, 2], [1, 2]])
    first, second = (ls.score(logits, chain="RepetitionPenalty(2)", **given) for _ in range(2))
    expected = torch.autograd.grad(first.logprob.sum(), logits)
    for array in given.values():
        array[...] = 0
    torch.testing.assert_close(torch.autograd.grad(second.logprob.sum(), logits), expected)


@pytest.mark.parametrize(
    "stage",
    ["Guidance(2)", "DynamicTemperature(1, 2)", "AdaptiveP(0.5)", "Smoothing(1)", NotAgain()],
)
def test_a_stage_with_no_gradient_is_refused_only_when_one_is_wanted(stage):
    logits, negative = torch.zeros(1, 3, requires_grad=True), torch.zeros(3)
    with pytest.raises(ValueError, match=f"no gradient through {str(stage).partition('(')[0]}"):
        ls.score(logits, [0], stage, negative=negative)
    with torch.no_grad():
        assert ls.score(logits, [0], stage, negative=negative).logprob == pytest.approx(
            -math.log(3)
        )


def test_logprobs_says_that_it_has_no_gradient():
    with pytest.warns(UserWarning, match="use score"):
        ls.logprobs(torch.zeros(3, requires_grad=True), "")


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"logits": np.zeros(3)}, r"shape \(..., T, V\)"),
        ({"tokens": [0]}, r"tokens has shape \(1,\).*need \(2,\)"),
        ({"tokens": [0, 3]}, "tokens holds the token id 3"),
        ({"kept": [[0]]}, "kept has 1 entries where tokens has 2"),
        ({"kept": [0, 1]}, r"kept\[0\] must be ids or None"),
        ({"kept": [[0], [[1]]]}, "nested more deeply"),
        ({"kept": [[0], [3]]}, r"kept\[1\] holds the token id 3"),
        ({"kept": [[0], [0.5]]}, "must hold integer"),
        ({"kept": True}, "kept must be a list"),
        ({"raw": "no"}, "raw must be True or False"),
        ({"logits": [[0, 0, 0], [0, 0, math.nan]]}, "position 1: the logits hold NaN"),
        ({"logits": [[0, 0, 0], [math.inf, 0, 0]], "kept": [[0], [0]]}, r"position 1: .*\+inf"),
        ({"chain": "TopK(2) | Smoothing(1) | MinP(0.1)", "kept": [[0], [0]]}, "Smoothing reads"),
        ({"chain": "TopK(2) | AdaptiveP(1) | Ban([1])", "kept": [[0], [0]]}, "AdaptiveP reads"),
        ({"chain": ls.TopK(2) | NotAgain(), "kept": [[0], [0]]}, "NotAgain comes after"),
        ({"chain": "XTC(0.1, 0.5) | Mirostat(3)"}, "whether the XTC before it acted"),
    ],
)
def test_bad_arguments(given, words):
    with pytest.raises((ValueError, TypeError), match=words):
        ls.score(**{"logits": np.zeros((2, 3)), "tokens": [0, 0], "chain": "TopK(2)"} | given)


def test_padding_is_neither_read_nor_remembered():
    logits = np.random.default_rng(0).normal(size=(1, 4, V))
    logits[0, [0, 2]] = np.nan
    chain = "PresencePenalty(3) | Mirostat(9)"
    padded = ls.score(logits, [[-100, 3, -1, 3]], [chain]).logprob[0]
    assert padded.tolist() == [
        0,
        *np.insert(ls.score(logits[0, 1::2], [3, 3], chain).logprob, 1, 0),
    ]
    assert ls.score(np.zeros((0, 2, V)), np.zeros((0, 2), int), "").entropy.shape == (0, 2)
    assert ls.score(np.zeros((0, V)), [], "", kept=[], raw=False).raw_logprob is None


@pytest.mark.sampled(0, backend="gpu")
@pytest.mark.parametrize(
    "chain",
    [
        "XTC(0.1, 0.5)",
        "XTC(0.1, 0.4) | TopK(3) | XTC(0.3, 0.5) | Temperature(0.7)",
        "XTC(0.1, 0.5) | Mirostat(3)",
    ],
)
def test_with_kept_a_draw_has_the_logprobs_of_its_outcome(chain, backend):
    logits = np.log(np.tile(np.float32([0.4, 0.3, 0.15, 0.1, 0.05]), (7, 1)))
    logits[6] = np.nan
    chains, given = [chain] * 5 + ["TopK(2)", chain], {"backend": backend, "on_invalid": "flag"}
    mixed = ls.draw(logits, chains, seed=2, top=3, **given)
    rows = ls.logprobs(logits[:6], chains[:6])
    np.testing.assert_allclose(mixed.logprob[:6], rows[range(6), mixed.token[:6]], atol=1e-5)
    for drawn in (
        ls.draw(logits, chains, seed=2, top=3, kept=True, **given),
        ls.Sampler(chains, seed=2, **given).draw(logits, top=3, kept=True),
    ):
        assert (drawn.token.tolist(), list(drawn.state)) == (mixed.token.tolist(), [*mixed.state])
        assert np.isnan(drawn.logprob[6])
        assert not np.allclose(drawn.logprob[:5], mixed.logprob[:5])
        for row in range(6):
            kept = [drawn.kept[row]] * 5
            scores = ls.score(logits[:5], range(5), chains[row], kept=kept).logprob
            best = np.argsort(-scores, kind="stable")[:3]
            assert drawn.logprob[row] == pytest.approx(scores[drawn.token[row]], abs=1e-5)
            assert drawn.top_logprobs[row] == pytest.approx(scores[best], abs=1e-5)
            assert list(drawn.top_tokens[row]) == list(np.where(scores[best] > -np.inf, best, -1))


@pytest.mark.sampled(0, backend="gpu")
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("with_kept", [False, True])
@pytest.mark.parametrize("chain", ["Temperature(2) | TopK(9)", f"{PENALISED} | Mirostat(9)"])
def test_the_logits_are_freed_when_autograd_would_free_them(
    chain, with_kept, checkpointed, backend
):
    weights, held = torch.randn(2, 2, V, generator=torch.Generator().manual_seed(0)), []
    tokens, mask = weights.requires_grad_().argmax(-1), torch.arange(V) != 5
    kept = [[range(V), None], [[], range(V)]] if with_kept else None

    def loss_of(weights):
        logits, negative = weights * 2, torch.zeros(2, 2, V)
        held.extend(weakref.ref(one.untyped_storage()) for one in (logits, negative))
        given = {"kept": kept, "mask": mask, "negative": negative, "backend": backend}
        return sum(floats_of(ls.score(logits, tokens, chain, **given))).clamp(min=-99).sum()

    def are_alive():
        if backend == "gpu":
            gc.collect()  # Triton's interpreter leaves each launch's arguments in a cycle.
        return [one() is not None for one in held]

    (expected,) = torch.autograd.grad(loss_of(weights), weights)
    loss = checkpoint(loss_of, weights, use_reentrant=False) if checkpointed else loss_of(weights)
    assert are_alive()[-2:] == [not checkpointed, False]
    loss.backward()
    assert not any(are_alive())
    assert torch.equal(weights.grad, expected)


def test_the_kept_sets_and_the_mask_are_freed_too():
    logits, size = torch.zeros(16, 50_000, requires_grad=True), 16 * 50_000 // 8
    given = {"kept": [np.arange(50_000)] * 16, "mask": np.ones(logits.shape, bool)}
    torch.autograd.grad(ls.score(logits, [0] * 16, "TopK(9)", **given).logprob.sum(), logits)
    tracemalloc.start()
    try:
        loss = ls.score(logits, [0] * 16, "TopK(9)", **given).logprob.sum()
        torch.autograd.grad(loss, logits)
        assert tracemalloc.get_traced_memory()[0] < size / 2
    finally:
        tracemalloc.stop()


def test_a_second_derivative_is_refused():
    weights = torch.tensor([[1.0, 2.0, 3.0]], requires_grad=True)
    loss = ls.score(weights**2, [0], "TopK(3)").logprob.sum()
    (gradient,) = torch.autograd.grad(loss, weights, create_graph=True)
    assert torch.equal(gradient, torch.autograd.grad(loss, weights, retain_graph=True)[0])
    with pytest.raises(RuntimeError, match="score has no second derivative"):
        gradient.square().sum().backward()
