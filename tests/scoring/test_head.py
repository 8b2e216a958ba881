"""`score` with a head, against `score` on the logits that the head stands for."""

import math
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from custom_stages import NotAgain
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import chains
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import logitsieve as ls
from logitsieve.scoring import head_gradient, head_logits

V, D, PROMPT = 40, 6, [1, 2, 1]
TOP_P = "Temperature(0.8) | TopP(0.9)"


@dataclass(frozen=True)
class Odd(ls.Bias):
    def bias(self, size, context):
        return (np.arange(size) + len(context.generated)) % 2


@dataclass(frozen=True)
class Near(ls.Cut):
    def keep(self, logits, context):
        return logits >= logits.max() - 2


class Following(ls.Bias):
    """Its state depends on every logit that reaches it."""

    initial_state = 0.0

    def bias(self, size, context):
        return np.arange(size) % 3 * context.state

    def advance(self, state, token, logits, context):
        return float(logits[logits > -np.inf].std()) / 3


POINTWISE = [
    TOP_P,
    "LogitBias({1: 2}) | RepetitionPenalty(1.5) | TopK(5) | RepetitionPenalty(1.2) | Ban([0])",
    "FrequencyPenalty(0.5) | DRY(1, allowed_length=0) | XTC(0.1, 0.5) | Mirostat(2)",
    ls.Between(2, 3, ls.PresencePenalty(1) | ls.TopK(3), ls.parse(TOP_P), budget=2, closing=(5, 3)),
    Odd() | ls.Temperature(2) | Near(),
    ls.TopK(4) | Following(),
]


def leaves(shape=(2, 5), vocabulary=V, width=D, dtype=torch.float64, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = (*shape, width), (vocabulary, width), (vocabulary,)
    return [torch.randn(one, generator=generator).to(dtype).requires_grad_() for one in shapes]


def logits_of(hidden, weight, bias=None, scale=1.0, softcap=None):
    logits = scale * (hidden.double() @ weight.double().T + (0 if bias is None else bias.double()))
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def roll_out(logits, chain, mask=None, negative=None):
    sampler = ls.Sampler(chain, seed=3, prompt=PROMPT, on_invalid="flag")
    given = {"kept": True, "mask": mask, "negative": negative}
    draws = [sampler.draw(rows, **given) for rows in logits.detach().unbind(1)]
    kept = [[one.kept[row] for one in draws] for row in range(len(logits))]
    return torch.stack([one.token for one in draws], 1), kept


def numbers(scored, inputs):
    """The results, and the gradients of a weighted sum of them."""
    fields = [
        one for one in (scored.logprob, scored.raw_logprob, scored.entropy) if one is not None
    ]
    results = torch.stack(fields)
    weights = torch.randn(results.shape, generator=torch.Generator().manual_seed(1))
    gradients = torch.autograd.grad(results, inputs, weights) if results.requires_grad else ()
    return [results.detach(), *gradients]


def assert_like_logits(inputs, tokens, chain, options=(), tolerance=1e-8, **given):
    head = ls.Head(*inputs[1:], **dict(options))
    found = ls.score(inputs[0], tokens, chain, head=head, prompt=PROMPT, **given)
    expected = ls.score(logits_of(*inputs, **dict(options)), tokens, chain, prompt=PROMPT, **given)
    close = {"atol": tolerance, "rtol": tolerance, "check_dtype": False}
    torch.testing.assert_close(numbers(found, inputs), numbers(expected, inputs), **close)
    return found


@settings(max_examples=40)
@given(chains(V), st.integers(0, 2**32), st.booleans(), st.booleans())
def test_any_chain_scores_or_is_refused_as_on_the_logits(chain, seed, with_kept, raw):
    inputs, options = leaves(seed=seed), [{}, {"scale": 0.7, "softcap": 9.0}][seed % 2]
    given = {"mask": [None, np.arange(V) != 5][seed // 2 % 2], "negative": np.linspace(0, 1, V)}
    logits = logits_of(*inputs, **options)
    tokens, kept = roll_out(logits, chain, **given)
    given |= {"kept": kept if with_kept else None, "raw": raw, "seed": 3}
    for is_trained in (True, False):
        with torch.set_grad_enabled(is_trained):
            try:
                ls.score(logits, tokens, chain, prompt=PROMPT, **given)
            except ValueError as error:
                with pytest.raises(ValueError, match=str(error)[:30]):
                    assert_like_logits(inputs, tokens, chain, options, **given)
                continue
            found = assert_like_logits(inputs, tokens, chain, options, 1e-6, **given)
            assert torch.equal(found.drawn, tokens)
            return


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("masked", [False, True])
def test_edits_on_the_kept_logits_alone_give_what_whole_rows_give(masked, backend):
    """Most ids are in no set, so that renumbering moves all that the chain and the history name."""
    hidden, weight, bias = inputs = leaves((2, 70), 300)
    bias.data[100:106] += 7
    chain = (
        ls.LogitBias({299: 9, (101, 102): -2, (250, 103): 5})
        | ls.Ban([(100, 100)], until=30)
        | ls.RepetitionPenalty(1.3, 20, exempt=[104, 200])
        | ls.DRY(0.5, breakers=[105, (101, 103)])
        | ls.NoRepeatNGram(4)
        | ls.Between(102, 280, ls.Allow(range(90, 290)), ls.PresencePenalty(1), budget=9)
        | ls.TopK(6)
    )
    mask = np.arange(300) != 103 if masked else None
    tokens, kept = roll_out(logits_of(*inputs), chain, mask)
    given = {"prompt": PROMPT, "mask": mask, "raw": False, "backend": backend}
    found = ls.score(hidden, tokens, chain, head=ls.Head(weight, bias), kept=kept, **given)
    expected = ls.score(logits_of(*inputs), tokens, chain, **given)
    assert (tokens == 280).any()
    torch.testing.assert_close(numbers(found, inputs), numbers(expected, inputs))


@pytest.mark.parametrize("chain", POINTWISE, ids=str)
def test_only_the_kept_rows_are_touched(chain):
    hidden, weight, bias = inputs = leaves(vocabulary=200)
    tokens, kept = roll_out(logits_of(*inputs, softcap=20), chain)
    given = {"kept": kept, "raw": False}
    assert_like_logits(inputs, tokens, chain, {"softcap": 20}, **given)
    head = ls.Head(weight, bias, softcap=20)
    expected = numbers(ls.score(hidden, tokens, chain, head=head, prompt=PROMPT, **given), inputs)
    unused = np.setdiff1d(range(200), torch.cat([ids for text in kept for ids in text]))
    assert len(unused) > 20
    weight.data[unused] = bias.data[unused] = math.nan
    found = numbers(ls.score(hidden, tokens, chain, head=head, prompt=PROMPT, **given), inputs)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert not found[2][unused].any()


@pytest.mark.parametrize("with_kept", [False, True])
@pytest.mark.parametrize("chain", POINTWISE[:-1], ids=str)
def test_gradcheck(chain, with_kept):
    inputs = leaves(vocabulary=12)
    tokens, kept = roll_out(logits_of(*inputs, 0.7, 4), chain)

    def scored(hidden, weight, bias):
        given = {"head": ls.Head(weight, bias, 0.7, 4), "kept": kept if with_kept else None}
        found = ls.score(hidden, tokens, chain, prompt=PROMPT, seed=3, **given)
        return found.logprob, found.raw_logprob, found.entropy

    assert torch.autograd.gradcheck(scored, inputs, fast_mode=True)


@pytest.mark.parametrize("chain", [Following() | ls.TopK(4), NotAgain() | ls.TopK(4)], ids=str)
def test_a_stage_that_reads_the_whole_row_is_shown_it(chain):
    hidden, weight, _ = (one.detach() for one in leaves())
    sampler = ls.Sampler(chain, seed=3, prompt=PROMPT)
    draws = [sampler.draw(row, kept=True) for row in logits_of(hidden[0], weight)]
    given = {"head": ls.Head(weight), "kept": [one.kept for one in draws], "prompt": PROMPT}
    found = ls.score(hidden[0], sampler.generated, chain, raw=False, **given)
    torch.testing.assert_close(found.logprob, torch.stack([one.logprob for one in draws]))


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(head_logits.HeadLogits.pieces, "__defaults__", (7 * D,))
    monkeypatch.setattr(head_logits, "_TILE_ON_A_CPU", 700 * D)
    monkeypatch.setattr(head_gradient, "_SUMMED_ON_A_CPU", 7 * D)


def mixed_sets(tokens, vocabulary):
    """Small sets, huge ones, None, an empty one, and one that lacks its token."""
    kinds = [
        lambda token: {token, 0, 1, 2}, lambda token: None, lambda token: {token, 5},
        lambda token: {token, *range(9, vocabulary)}, lambda token: {token, 7, 9},
        lambda token: {token}, lambda token: {(token + 1) % vocabulary, (token + 2) % vocabulary},
    ]  # fmt: skip
    sets = [[kinds[t % 7](token) for t, token in enumerate(text)] for text in tokens.tolist()]
    sets[0][0] = set()
    return [[ids if ids is None else list(ids) for ids in text] for text in sets]


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("chain", [TOP_P, "RepetitionPenalty(1.3) | TopP(0.9)"])
def test_sets_of_every_size_among_padding(chain, raw):
    hidden, weight, bias = leaves((3, 30), 3000)
    tokens = torch.randint(3000, (3, 30), generator=torch.Generator().manual_seed(0))
    kept = mixed_sets(tokens, 3000)
    tokens[0, 11:13] = tokens[1] = tokens[2, -3:] = -100
    logits, removed = logits_of(hidden, weight, bias), torch.zeros(3, 30, 3000, dtype=torch.bool)
    for index in np.ndindex(3, 30):
        removed[index][np.setdiff1d(range(3000), kept[index[0]][index[1]] or range(3000))] = True
    found = assert_like_logits([hidden, weight, bias], tokens, chain, kept=kept, raw=raw)
    if chain == TOP_P:
        table = (logits / 0.8).masked_fill(removed, -math.inf).log_softmax(-1)
        expected = table.gather(2, tokens.clamp(min=0)[..., None])[..., 0].where(tokens >= 0, 0)
        torch.testing.assert_close(found.logprob.flatten()[1:], expected.flatten()[1:])
    hidden.data[tokens < 0] = math.nan
    found = ls.score(hidden, tokens, chain, head=ls.Head(weight, bias), kept=kept, raw=raw)
    _, by_hidden, by_weight = numbers(found, [hidden, weight])
    assert not by_hidden[tokens < 0].any()
    assert by_weight.isfinite().all()


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("with_kept", [False, True])
@pytest.mark.parametrize(
    "types",
    [
        (torch.bfloat16,) * 2,
        (torch.float16,) * 2,
        (torch.bfloat16, torch.float32),
        (torch.float32, torch.bfloat16),
    ],
    ids=str,
)
def test_sixteen_bits_are_summed_in_float32(types, with_kept):
    """Hundreds of positions add to each row of the weight's gradient, which is rounded once."""
    hidden, weight = (leaves((2, 200), dtype=one)[n] for n, one in enumerate(types))
    tokens, kept = roll_out(logits_of(hidden, weight), "TopK(9)")
    given = {"kept": kept if with_kept else None, "raw": False}
    found = numbers(ls.score(hidden, tokens, "", head=ls.Head(weight), **given), [hidden, weight])
    exact = [one.detach().double().requires_grad_() for one in (hidden, weight)]
    expected = numbers(ls.score(logits_of(*exact), tokens, "", **given), exact)
    assert [one.dtype for one in found] == [torch.float32, *types]
    for one, right in zip(found, expected, strict=True):
        torch.testing.assert_close(one.double(), right, atol=3e-5, rtol=torch.finfo(one.dtype).eps)


def test_a_gpus_products_of_sixteen_bit_operands(monkeypatch):
    """Only CUDA has these calls. The meta device checks their arguments, and float32 stands in."""

    def on_a_cpu(product):
        def call(*operands, out_dtype, out=None):
            assert {one.dtype for one in operands[-2:]} == {torch.bfloat16}
            product(*(one.to("meta") for one in operands), out_dtype=out_dtype)
            return product(*(one.to(out_dtype) for one in operands), out=out)

        return call

    def as_on_cuda(self, *given, init=head_logits.HeadLogits.__init__):
        init(self, *given)
        self.operand_type = torch.bfloat16

    expected = trained(with_kept=False, dtype=torch.bfloat16)
    monkeypatch.setattr(head_logits.HeadLogits, "__init__", as_on_cuda)
    for name in ("mm", "addmm"):
        monkeypatch.setattr(torch, name, on_a_cpu(getattr(torch, name)))
    found = trained(with_kept=False, dtype=torch.bfloat16)
    torch.testing.assert_close(found, expected, atol=0.03, rtol=0.02)


def trained(score=ls.score, with_kept=True, dtype=torch.float32):
    hidden, weight, bias = inputs = leaves(dtype=dtype)
    tokens, kept = roll_out(logits_of(*inputs), TOP_P)
    given = {"head": ls.Head(weight, bias), "kept": kept if with_kept else None, "raw": False}
    return numbers(score(hidden, tokens, TOP_P, **given), inputs)


@pytest.mark.parametrize("with_kept", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_changes_nothing(dtype, with_kept):
    with torch.autocast("cpu", torch.bfloat16):
        found = trained(with_kept=with_kept, dtype=dtype)
    torch.testing.assert_close(found, trained(with_kept=with_kept, dtype=dtype), atol=0, rtol=0)


@pytest.mark.parametrize("with_kept", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_frees_the_hidden_states_and_keeps_the_gradient(reentrant, with_kept):
    inputs, held = leaves(), []
    tokens, kept = roll_out(logits_of(inputs[0] * 2, *inputs[1:]), TOP_P)

    def loss_of(half):
        held.append(weakref.ref((hidden := half * 2).untyped_storage()))
        given = {"head": ls.Head(*inputs[1:]), "kept": kept if with_kept else None}
        return ls.score(hidden, tokens, TOP_P, **given).logprob.sum()

    expected = torch.autograd.grad(loss_of(inputs[0]), inputs)
    loss = checkpoint(loss_of, inputs[0], use_reentrant=reentrant)
    assert [one() for one in held] == [None, None]
    loss.backward()
    torch.testing.assert_close([one.grad for one in inputs], list(expected), atol=0, rtol=0)


@pytest.mark.parametrize("with_kept", [False, True])
def test_under_torch_compile(with_kept):
    def step(hidden, tokens, chain, head, **given):
        made_inside = ls.Head(head.weight * 1, head.bias, softcap=1e6)
        return ls.score(hidden * 1, tokens, chain, head=made_inside, **given)

    found = trained(torch.compile(step, backend="aot_eager"), with_kept)
    torch.testing.assert_close(found, trained(step, with_kept), atol=0, rtol=0)


@pytest.mark.parametrize("with_kept", [False, True])
@pytest.mark.parametrize("trains", range(3))
def test_any_input_can_be_frozen(trains, with_kept):
    inputs = leaves()
    tokens, kept = roll_out(logits_of(*inputs), TOP_P)
    given = {"kept": kept if with_kept else None}
    expected = numbers(ls.score(logits_of(*inputs), tokens, TOP_P, **given), inputs)[1 + trains]
    hidden, *rest = (one if n == trains else one.detach() for n, one in enumerate(inputs))
    found = ls.score(hidden, tokens, TOP_P, head=ls.Head(*rest), **given)
    torch.testing.assert_close(numbers(found, [inputs[trains]])[1], expected)


def test_a_tied_and_transposed_weight_and_shifted_hidden_states():
    stored = leaves()[1].detach().T.contiguous().requires_grad_()
    ids = torch.arange(12).view(2, 6)
    tokens, kept = roll_out(logits_of(stored.T[ids][:, :-1], stored.T), "TopK(5)")
    for sets in (kept, None):
        found = ls.score(stored.T[ids][:, :-1], tokens, "", head=ls.Head(stored.T), kept=sets)
        expected = ls.score(logits_of(stored.T[ids][:, :-1], stored.T), tokens, "", kept=sets)
        torch.testing.assert_close(numbers(found, [stored]), numbers(expected, [stored]))


@pytest.mark.parametrize("shape", [(2, 3), (0, 3), (2, 0)])
def test_a_batch_with_no_token_has_gradients_of_zero(shape):
    hidden, weight, bias = inputs = leaves(shape)
    for kept in (None, torch.full((*shape, 2), -1)):
        found = ls.score(
            hidden, torch.full(shape, -1), TOP_P, head=ls.Head(weight, bias), kept=kept
        )
        assert not any(one.any() for one in numbers(found, inputs))


@pytest.mark.parametrize(("kept", "most"), [(None, 1 / 7), ([[0, 1, 2]] * 512, 1 / 50)])
def test_the_logits_are_never_held(kept, most):
    hidden, weight, _ = leaves((512,), 4000, dtype=torch.float32)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        found = ls.score(hidden, [0] * 512, "", head=ls.Head(weight), kept=kept, raw=not kept)
        numbers(found, [hidden, weight])
    assert 0 < max(one.nbytes() for one in profile.kineto_results.events()) < 512 * 4000 * 4 * most


def test_each_row_is_made_once_in_each_pass(monkeypatch):
    made, finished = [], head_logits.HeadLogits._finished
    monkeypatch.setattr(
        head_logits.HeadLogits, "_finished", lambda *a: made.append(len(a[1])) or finished(*a)
    )
    hidden, weight, _ = leaves((3, 70), 2000)
    found = ls.score(hidden, torch.ones(3, 70).long(), "", head=ls.Head(weight), seed=1)
    numbers(found, [hidden, weight])
    assert (sum(made), len(made) > 4) == (2 * 3 * 70, True)


def test_an_overflowed_loss_scale_reaches_the_gradients():
    hidden, weight, _ = leaves()
    tokens, kept = roll_out(logits_of(hidden, weight), "TopK(3)")
    found = ls.score(hidden, tokens, "TopK(3)", head=ls.Head(weight), kept=kept, raw=False)
    (found.logprob.sum() * math.inf).backward()
    assert not weight.grad.isfinite().all()


def test_what_autograd_cannot_do_is_refused():
    hidden, weight, _ = leaves((1,))
    with pytest.raises(ValueError, match="no gradient through Smoothing"):
        ls.score(hidden.detach(), [0], "Smoothing(1)", head=ls.Head(weight))
    with forward_ad.dual_level(), pytest.raises(ValueError, match="no forward-mode"):
        ls.score(hidden, [0], "", head=ls.Head(forward_ad.make_dual(weight, weight)))
    loss = ls.score(hidden, [0], "", head=ls.Head(weight)).logprob.sum()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, weight, create_graph=True)[0].sum().backward()
    weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


W = torch.zeros(3, 2)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ls.Head(np.zeros((3, 2))), "weight must be a torch tensor, not ndarray"),
        (lambda: ls.Head(W.char()), "weight must hold float64.* not torch.int8"),
        (lambda: ls.Head(W[0, :0]), r"weight must have shape \(V, D\).*sharded"),
        (lambda: ls.Head(W.to("meta")), "meta device"),
        (lambda: ls.Head(W, W[0]), r"bias must have shape \(3,\)"),
        (lambda: ls.Head(W, scale=0), "scale must be"),
        (lambda: ls.Head(W, scale=torch.tensor(2.0)), "scale must be a number"),
        (lambda: ls.Head(W, softcap=math.nan), "softcap must be"),
        (lambda: ls.score(W, [0] * 3, "", head=torch.nn.Linear(2, 3)), "Head, not Linear"),
        (lambda: ls.score(W.T, [0] * 2, "", head=ls.Head(W)), r"shape \(..., T, 2\), not \(2, 3\)"),
        (lambda: ls.score(W.numpy(), [0] * 3, "", head=ls.Head(W)), "hidden must be a torch"),
        (lambda: ls.score(W, [0, 0, 3], "", head=ls.Head(W)), "tokens holds the token id 3"),
        (lambda: ls.score(W, [0] * 3, "", head=ls.Head(W), kept=[[0], [3], [0]]), r"kept\[1\]"),
        (lambda: ls.score(W / 0, [-1, 0, 0], "", head=ls.Head(W)), "position 1: .* NaN"),
        (lambda: ls.score(W / 0, [-1, 0, 0], "", head=ls.Head(W), kept=[[0]] * 3), "1: .* NaN"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises((ValueError, TypeError), match=words):
        call()
