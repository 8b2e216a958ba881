"""Bad input gets an error that names the cause, and changes nothing."""

from functools import partial

import numpy as np
import pytest
import torch

import logitsieve as ls

CALLS = [ls.sample, ls.draw, ls.probs, ls.logprobs, ls.explain]


def rows(dtype=np.float32):
    return np.tile(np.linspace(0, 3, 300), (3, 1)).astype(dtype)


@pytest.mark.sampled(13, backend="gpu")
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(
    ("index", "value", "cause"),
    [
        (0, np.nan, "NaN"),
        (299, np.nan, "NaN"),
        (130, np.inf, r"\+inf"),
        (slice(None), -np.inf, "no token is left"),
    ],
)
def test_a_bad_row_is_named(call, dtype, index, value, cause, backend):
    logits = rows(dtype)
    logits[1, index] = value
    before = logits.tobytes()
    with pytest.raises(ValueError, match=f"row 1: .*{cause}"):
        call(logits, "Ban([0, 130, 299]) | Greedy()", backend=backend)
    assert logits.tobytes() == before


def test_smoothing_hides_no_bad_logit(backend):
    logits = rows()
    logits[0, 7], logits[1, 7], logits[2] = np.nan, np.inf, -np.inf
    tokens = ls.sample(logits, "Smoothing(0.3, 2)", on_invalid="flag", backend=backend)
    assert tokens.tolist() == [-1] * 3


@pytest.mark.sampled(99, backend="gpu")
@pytest.mark.parametrize("call", CALLS)
def test_what_emptied_a_row_is_named(call, backend):
    with pytest.raises(ValueError, match=r"row 2: no token is left after stage 3, Ban\(\[299\]\)"):
        call(rows(), ["", "", "Temperature(1) | Greedy() | Ban([299])"], backend=backend)
    with pytest.raises(ValueError, match="row 0: no token is left after the mask"):
        call(rows(), "", mask=np.zeros(300, bool), backend=backend)
    with pytest.raises(ValueError, match="row 0: the vocabulary is empty"):
        call(np.zeros((2, 0)), "", backend=backend)
    with pytest.raises(ValueError, match="row 0: the negative logits hold NaN"):
        call(rows(), "Guidance(2)", negative=np.full(300, np.nan), backend=backend)


def test_flagged_rows_leave_the_others_right(backend):
    logits = torch.tensor(np.tile(rows(), (2, 1)))
    chains = ["Mirostat(4)"] * 5 + ["Greedy() | Ban([299])"]
    given = {"seed": 3, "backend": backend, "on_invalid": "flag"}
    good = ls.draw(logits, chains[0], prompt=[5], **given)
    logits[0, 7], logits[2, 7] = np.nan, np.inf
    prompt = torch.tensor([[5], [5], [5], [300], [5], [5]])
    result = ls.draw(logits, chains, prompt=prompt, **given)
    assert result.token.tolist() == [-1, good.token[1], -1, -1, good.token[4], -1]
    assert result.logprob.isnan().tolist() == (result.token < 0).tolist()
    assert result.state[:2] == [(8.0,), good.state[1]]
    assert ls.sample(logits, chains, prompt=prompt, **given).tolist() == result.token.tolist()
    assert ls.sample(np.zeros(0), "", **given) == -1


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ({"logits": 1.0}, ValueError, "logits must have shape"),
        ({"logits": None}, TypeError, "logits must hold float64"),
        ({"logits": [[1.0], [1.0, 2.0]]}, ValueError, "logits has rows of different lengths"),
        ({"logits": np.arange(3)}, TypeError, "logits must hold.*int64"),
        ({"logits": torch.arange(3)}, TypeError, "logits must hold.*int64"),
        ({"logits": ["a"]}, TypeError, "logits must hold"),
        ({"logits": np.broadcast_to(0.0, 2**24 + 1)}, ValueError, r"limit is 2\*\*24"),
        ({"chain": ls.Greedy}, TypeError, "chain must be a stage"),
        ({"chain": ["", ""]}, ValueError, "chain has 2 entries, but the logits have 3 rows"),
        (
            {"chain": "Allow([300])"},
            ValueError,
            r"Allow holds the token id 300, outside \[0, 300\)",
        ),
        ({"chain": "DRY(1, breakers=[(300, 1)])"}, ValueError, "DRY holds the token id 300"),
        ({"chain": "Ban(['word'])"}, ValueError, "resolve_text"),
        ({"chain": "Guidance(2)"}, ValueError, "negative="),
        ({"negative": np.zeros(7)}, ValueError, "negative has 7 tokens"),
        ({"negative": np.zeros((2, 300))}, ValueError, "negative has shape"),
        ({"prompt": [300]}, ValueError, "prompt holds the token id 300"),
        ({"prompt": [300], "on_invalid": "flag"}, ValueError, "prompt holds the token id 300"),
        ({"prompt": [-1]}, ValueError, "padding only in a 2-D"),
        ({"prompt": [2**70]}, ValueError, "prompt holds"),
        ({"prompt": np.full((3, 1), 2**64 - 1, np.uint64)}, ValueError, "prompt"),
        ({"prompt": "text"}, TypeError, "prompt must be a list of token ids"),
        ({"generated": [1.0]}, TypeError, "generated must hold integer"),
        ({"generated": [[1], [2], [-2]]}, ValueError, r"generated\[2\] holds the token id -2"),
        ({"generated": [[1], [2]]}, ValueError, "generated has 2 entries"),
        ({"seed": -1}, ValueError, r"seed must be an integer in \[0, 2\*\*64\)"),
        ({"seed": 2**64}, ValueError, "seed must"),
        ({"seed": 1.0}, TypeError, "seed must"),
        ({"seed": [1, "2", 3]}, TypeError, "seed must"),
        ({"seed": [1, 2]}, ValueError, "seed has shape"),
        ({"step": 2**32}, ValueError, "step must"),
        ({"lane": np.array([0, 1, -1])}, ValueError, "lane must"),
        ({"mask": np.ones(299, bool)}, ValueError, "300 booleans or at most 10 int32 words"),
        ({"mask": np.ones(300, np.int32)}, ValueError, "300 booleans or at most 10 int32 words"),
        ({"mask": np.ones(300)}, TypeError, "mask must hold booleans"),
        ({"mask": np.ones((2, 300), bool)}, ValueError, "mask has shape"),
        ({"state": (1.0,)}, ValueError, "state .* is not from this chain"),
        ({"state": (np.nan,), "chain": "Mirostat(3)"}, ValueError, "finite"),
        ({"state": [None, None]}, ValueError, "state has 2 entries"),
        ({"state": 3}, TypeError, "state must be"),
        ({"top": -1}, ValueError, "top must be"),
        ({"backend": "fast"}, ValueError, "backend must be one of"),
        ({"on_invalid": "ignore"}, ValueError, "on_invalid must be"),
    ],
)
def test_a_bad_argument_is_named(given, error, words, backend):
    with pytest.raises(error, match=words):
        ls.draw(**{"logits": rows(), "chain": "", "backend": backend} | given)


@pytest.mark.parametrize("rows", [2, 3])
@pytest.mark.parametrize("kind", [list, tuple])
def test_a_list_that_could_be_one_chain_is_refused(kind, rows, backend):
    stages, logits = kind([ls.TopK(2), ls.Temperature(0.5)]), np.zeros((rows, 1, 4), np.float32)
    calls = [partial(call, logits) for call in (ls.sample, ls.draw, ls.probs, ls.logprobs)]
    calls += [partial(ls.explain, logits), ls.Sampler, partial(ls.score, logits, [[0]] * rows)]
    for call in [*calls, partial(ls.verify, logits, np.zeros((rows, 0), int))]:
        with pytest.raises(ValueError, match=r"one chain for all rows or one stage for each row"):
            call(stages, backend=backend)


@pytest.mark.parametrize(
    "chains",
    [
        [ls.TopK(2)],
        [ls.TopK(2), ls.TopK(1)],
        [ls.TopK(2), ls.Temperature(0.5), ls.TopK(1)],
        [ls.TopK(2), "Temperature(0.5)"],
        [ls.Chain([ls.TopK(2)]), ls.Temperature(0.5)],
    ],
    ids=str,
)
def test_any_other_list_has_a_chain_for_each_row(chains):
    row = [2.0, 1.0, 0.0]
    expected, logits = [ls.probs(row, chain).tolist() for chain in chains], [row] * len(chains)
    assert ls.probs(logits, chains).tolist() == expected
    assert ls.Sampler(chains).probs(logits).tolist() == expected
