from dataclasses import dataclass

import numpy as np
import pytest
from custom_stages import NotAgain

import logitsieve as ls


class Returning(ls.Stage):
    def __init__(self, make):
        self.make = make

    def apply(self, logits, context):
        return self.make(logits, context)


def test_it_runs_among_the_built_in_stages():
    sampler = ls.Sampler(NotAgain(2) | ls.Greedy(), prompt=[0])
    assert [sampler(np.array([4, 3, 2, 1], np.float16)) for _ in range(4)] == [1, 2, 0, 1]
    assert sampler.explain([4, 3, 2, 1]).about(0).removed_by == "NotAgain(last=2)"


def test_text_can_name_it():
    chain = ls.TopK(3) | NotAgain(2)
    assert ls.parse("top_k(3) | not-again(2)", stages=[NotAgain]) == chain
    assert ls.parse(str(chain), stages=[NotAgain]) == chain
    with pytest.raises(ValueError, match="unknown stage"):
        ls.parse("NotAgain()")


def test_it_shares_a_batch_with_other_chains():
    logits = np.random.default_rng(0).normal(size=(3, 200)).astype(np.float32)
    chains = ["Mirostat(3)", NotAgain(), "TopP(0.5)"]
    given = {"prompt": [7], "top": 2}
    result = ls.draw(logits, chains, seed=[1, 2, 3], **given)
    assert ls.sample(logits, chains, seed=[1, 2, 3], prompt=[7]).tolist() == result.token.tolist()
    for row, chain in enumerate(chains):
        alone = ls.draw(logits[row], chain, seed=row + 1, **given)
        assert (alone.token, alone.logprob) == (result.token[row], result.logprob[row])
        assert alone.state == result.state[row]
    assert ls.probs(logits, chains, prompt=[7])[1, 7] == 0


def test_the_gpu_backend_does_not_fall_back(gpu):
    with pytest.raises(ValueError, match="gpu backend cannot run your own stage NotAgain"):
        ls.sample([1.0], NotAgain(), backend="gpu")


def test_a_subclass_of_a_built_in_stage_is_the_users_own():
    class Worst(ls.Greedy):
        def apply(self, logits, context):
            return np.where(logits == logits.min(), logits, -np.inf)

    assert ls.sample([2.0, 0.0, 1.0], Worst()) == 1


def test_it_cannot_revive_a_token():
    flatten = Returning(lambda logits, _: np.zeros_like(logits))
    assert ls.probs([1.0, 2.0, 3.0], flatten, mask=[True, False, True]).tolist() == [0.5, 0, 0.5]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda logits, _: logits.fill(0), "read-only"),
        (lambda _, context: context.prompt.fill(0), "read-only"),
        (lambda logits, _: logits[:1], "Returning.apply must return a row of 2 logits"),
        (lambda logits, _: None, "not None"),
        (lambda logits, _: logits * np.nan, "row 0: stage 1, Returning.* returned NaN"),
        (lambda logits, _: logits - np.inf, "no token is left after stage 1, Returning"),
    ],
)
def test_its_mistakes_are_reported(make, words):
    logits, prompt = np.array([1.0, 2.0]), np.array([1])
    with pytest.raises(ValueError, match=words):
        ls.sample(logits, Returning(make), prompt=prompt)
    assert (logits.tolist(), prompt.tolist()) == ([1, 2], [1])


def test_it_may_hold_an_array():
    @dataclass(frozen=True)
    class Add(ls.Stage):
        bias: np.ndarray = None

        def apply(self, logits, context):
            return logits + self.bias

    assert ls.explain([3.0, 2.0], Add(np.array([0, 99]))).token == 1
