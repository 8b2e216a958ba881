"""The forms that arguments and results take."""

import ml_dtypes
import numpy as np
import pytest
import torch

import logitsieve as ls

CHAIN = ls.parse("RepetitionPenalty(1.3) | Temperature(1.5) | TopP(0.9)")
# Multiples of 1/8 this small are exact in every float type.
LOGITS = np.random.default_rng(0).integers(-40, 40, (6, 301)) / 8


def sample(logits, chain=CHAIN, **given):
    return np.asarray(ls.sample(logits, chain, **{"seed": 5} | given)).tolist()


def read_only(array):
    array.flags.writeable = False
    return array


FORMS = {
    "list": lambda x: x.tolist(),
    "float16": lambda x: x.astype(np.float16),
    "bfloat16": lambda x: x.astype(ml_dtypes.bfloat16),
    "read-only": lambda x: read_only(x.astype(np.float32)),
    "big-endian": lambda x: x.astype(">f4"),
    "column-major": lambda x: np.asfortranarray(x, np.float32),
    "reversed rows": lambda x: x[::-1].astype(np.float32)[::-1],
    "reversed columns": lambda x: x[:, ::-1].astype(np.float32)[:, ::-1],
    "last position": lambda x: np.stack([-x, x], 1).astype(np.float32)[:, -1],
    "unaligned": lambda x: np.frombuffer(b"\0" + x.tobytes(), offset=1).reshape(x.shape),
    "torch float64": torch.tensor,
    "torch float16": lambda x: torch.tensor(x).half(),
    "torch bfloat16": lambda x: torch.tensor(x.T).bfloat16().T,
    "torch with grad": lambda x: torch.tensor(x, dtype=torch.float32, requires_grad=True),
}


@pytest.mark.sampled(99, backend="gpu")
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_logits_gives_the_same(form, backend):
    logits, given = FORMS[form](LOGITS), {"prompt": [1, 2, 300], "backend": backend}
    assert sample(logits, **given) == sample(LOGITS, prompt=[1, 2, 300], backend="reference")
    probs = ls.probs(logits, CHAIN, **given)
    assert isinstance(probs, torch.Tensor) == form.startswith("torch")
    assert probs.dtype.itemsize == (8 if form in ("list", "unaligned", "torch float64") else 4)
    np.testing.assert_allclose(probs, ls.probs(LOGITS, CHAIN, **given), atol=1e-7)
    values = logits.detach().double().numpy() if form.startswith("torch") else logits
    assert np.array_equal(np.array(values, float), LOGITS)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_value_is_widened_exactly(dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        wide = values.astype(np.float64)
    rows = np.stack([values, np.zeros_like(values)], axis=1)
    tokens = ls.sample(rows, ls.Greedy(), on_invalid="flag", backend="cpu")
    assert np.array_equal(tokens, np.where(wide < np.inf, wide < 0, -1))
    below = wide <= 0
    found = ls.logprobs(rows[below], "Temperature(1e-9)", backend="cpu")[:, 0]
    large = (wide[below] < -5e-8) & (wide[below] > -1e29)
    np.testing.assert_allclose(found[large], wide[below][large] * 1e9, rtol=1e-6)


def test_shapes_and_kinds(backend):
    assert type(ls.sample(LOGITS[0], CHAIN, backend=backend)) is int
    token = ls.sample(torch.tensor(LOGITS[0]), CHAIN, backend=backend)
    assert (token.shape, token.dtype) == ((), torch.int64)
    cube = LOGITS.reshape(2, 3, -1)
    assert sample(cube, backend=backend) == np.reshape(sample(LOGITS), (2, 3)).tolist()
    result = ls.draw(torch.tensor(cube).float(), CHAIN, top=4, backend=backend)
    assert (result.logprob.shape, result.logprob.dtype) == ((2, 3), torch.float32)
    assert result.top_tokens.shape == (2, 3, 4)
    assert len(result.state) == 6


@pytest.mark.parametrize("shape", [(0, 7), (2, 0, 7)])
def test_an_empty_batch(shape, backend):
    logits = np.zeros(shape, np.float32)
    assert ls.sample(logits, CHAIN, backend=backend).shape == shape[:-1]
    assert ls.draw(logits, "XTC(0.1, 0.5) | Mirostat(3)", top=2).logprob.shape == shape[:-1]
    assert ls.probs(logits, [], backend=backend).shape == shape


@pytest.mark.sampled(0, backend="gpu")
def test_lanes_seeds_and_steps(backend):
    def alone(**given):
        return [sample(LOGITS[i], **{k: v[i] for k, v in given.items()}) for i in range(6)]

    rows, seeds = list(range(6)), [2**64 - 1, 2**63, 0, 1, 2, 3]
    assert sample(LOGITS, backend=backend) == alone(lane=rows)
    assert sample(LOGITS, lane=0, backend=backend) == alone()
    assert sample(LOGITS, seed=seeds, backend=backend) == alone(seed=seeds)
    assert sample(LOGITS, seed=torch.arange(6), step=np.arange(6)) == alone(seed=rows, step=rows)
    assert sample(LOGITS, "", generated=[[7] * n for n in rows]) == sample(LOGITS, "", step=rows)
    assert sample(LOGITS[:1], seed=[2**64 - 1], backend=backend) == alone(seed=seeds)[:1]


def test_forms_of_history(backend):
    def probs(prompt, logits=LOGITS[:2]):
        return ls.probs(logits, "RepetitionPenalty(9)", prompt=prompt, backend=backend).tolist()

    expected = probs([[4, 9], []])
    assert expected == [probs([4, 9], LOGITS[0]), probs((), LOGITS[1])] != probs([])
    assert probs(np.array([[-1, 4, 9], [-1, -1, -1]], np.int32)) == expected
    assert probs(torch.tensor([[4, 9, -1], [-1, -1, -1]])) == expected
    assert probs([np.array([4, 0, 9])[::2], torch.tensor([])]) == expected
    assert probs([[[4, 9]], [[]]], LOGITS[:2, None]) == [[row] for row in expected]
    assert probs([4, 9]) == probs([[4, 9], [4, 9]])


@pytest.mark.sampled(0, backend="gpu")
def test_forms_of_mask(backend):
    allowed = np.random.default_rng(1).random(LOGITS.shape) < 0.3
    # The bits past the vocabulary are set, as grammar engines may leave them.
    padded = np.pad(allowed, ((0, 0), (0, 19)), constant_values=True)
    packed = np.packbits(padded, axis=1, bitorder="little").view("<i4")
    expected = ls.probs(np.where(allowed, LOGITS, -np.inf), CHAIN, backend=backend)
    for mask in (allowed, allowed.tolist(), torch.tensor(allowed), packed, torch.tensor(packed)):
        np.testing.assert_allclose(ls.probs(LOGITS, CHAIN, mask=mask, backend=backend), expected)
    shared = ls.probs(LOGITS, "", mask=packed[0], backend=backend)
    assert np.array_equal(shared > 0, np.tile(allowed[0], (6, 1)))
    some = ls.probs(LOGITS[:2], "", mask=[None, allowed[1]], backend=backend)
    assert (some > 0).sum(axis=1).tolist() == [301, allowed[1].sum()]


def test_top_is_padded_where_few_survive(backend):
    result = ls.draw([1.0, 3.0, 3.0, 2.0], "TopK(2)", top=3, backend=backend)
    assert result.top_tokens.tolist() == [1, 2, -1]
    assert result.top_logprobs == pytest.approx([np.log(0.5), np.log(0.5), -np.inf])


@pytest.mark.sampled(0, backend="gpu")
def test_a_server_can_regroup_rows_with_their_state(backend):
    chains = ["Mirostat(3)", "TopK(9)", "MinP(0.1) | AdaptiveP(0.2)"]
    samplers = [ls.Sampler(chain, seed=row, backend=backend) for row, chain in enumerate(chains)]
    states, rng = [None] * 3, np.random.default_rng(0)
    for step in range(6):
        order = rng.permutation(3).tolist()
        given = {"seed": order, "step": step, "state": [states[row] for row in order]}
        result = ls.draw(LOGITS[order], [chains[row] for row in order], backend=backend, **given)
        for row, token, state in zip(order, result.token, result.state, strict=True):
            assert (samplers[row](LOGITS[row]), samplers[row].state) == (token, state)
            states[row] = state


@pytest.mark.parametrize("own", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("other", [torch.float16, torch.float32, torch.float64])
def test_one_negative_row_expanded_over_a_batch(own, other, backend):
    logits = torch.tensor([0, 1, 2, 3], dtype=own).expand(2, -1)
    negative = torch.tensor([0, 0, 0, 9], dtype=other).expand(2, -1)
    assert sample(logits, "Guidance(3) | Greedy()", negative=negative, backend=backend) == [2, 2]


def test_top_goes_by_logit_where_probabilities_round_alike(backend):
    result = ls.draw(np.array([1, 2, 3], np.float32), "Temperature(1e30)", top=9, backend=backend)
    assert result.top_tokens.tolist() == [2, 1, 0]
