"""Under torch.compile a call gives its eager result. Other tracers are refused by name."""

import logging

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import logitsieve as ls

CHAIN = "RepetitionPenalty(1.3) | TopP(0.9) | Temperature(0.8)"


def decode(x, **given):
    sampler = ls.Sampler(f"{CHAIN} | Mirostat(4)", seed=3, prompt=[1], **given)
    first, second = sampler(x), sampler.draw(x, top=2, kept=True)
    sampler.accept(first, x)
    sampler.rewind()
    sampler.select([1, 0])
    twin = sampler.copy()
    found = [first, second.logprob, twin(x), twin.probs(x), twin.logprobs(x), twin.step]
    return [*found, twin.generated, twin.state, twin.explain(x)[0].token]


CALLS = {
    "sample": lambda x, **given: ls.sample(x, CHAIN, seed=3, prompt=[1], **given),
    "one row": lambda x, **given: ls.sample(x[0], "TopK(5)", seed=3, **given),
    "stages": lambda x, **given: ls.sample(x, ls.TopK(5) | ls.Ban([1]), seed=3, **given),
    "parse": lambda x, **given: ls.sample(x, ls.parse(CHAIN), seed=3, **given),
    "draw": lambda x, **given: ls.draw(x, CHAIN, seed=3, **given).logprob * 2,
    "probs": lambda x, **given: ls.probs(x, CHAIN, **given),
    "logprobs": lambda x, **given: ls.logprobs(x, CHAIN, **given),
    "explain": lambda x, **given: ls.explain(x[0], CHAIN, seed=3, **given).token,
    "score": lambda x, **given: ls.score(x, x.argmax(-1), CHAIN, **given).logprob + 1,
    "verify": lambda x, **given: ls.verify(x, [0], CHAIN, seed=3, **given).tokens,
    "Sampler": decode,
    "Sampler.verify": lambda x, **given: ls.Sampler(CHAIN, seed=3, **given).verify(x, [0]),
    "classic": lambda x: ls.classic.typical_top_k_filtering(x, top_k=3),
}


def rows(seed=0):
    return torch.randn(2, 20, generator=torch.Generator().manual_seed(seed))


@pytest.fixture
def compiled(caplog, recwarn):
    """torch.compile, which must have nothing to complain of."""
    torch.compiler.reset()
    logger = logging.getLogger("torch._dynamo")
    logger.addHandler(caplog.handler)
    yield lambda function: torch.compile(function, backend="aot_eager")
    logger.removeHandler(caplog.handler)
    logged = [one for one in caplog.get_records("call") if one.levelno >= logging.WARNING]
    assert [one.getMessage() for one in logged] == []
    assert [str(one.message) for one in recwarn if "Dynamo" in str(one.message)] == []


@pytest.mark.sampled(7)
@pytest.mark.parametrize("name", CALLS)
def test_a_compiled_call_gives_the_eager_result(name, compiled):
    function = compiled(lambda x: CALLS[name](x * 2))
    for seed in range(2):
        torch.testing.assert_close(function(rows(seed)), CALLS[name](rows(seed) * 2))


@pytest.mark.sampled(0, backend="gpu")
@pytest.mark.parametrize("name", ["sample", "score", "Sampler.verify"])
def test_on_every_backend(name, backend, compiled):
    found = compiled(lambda x: CALLS[name](x * 2, backend=backend))(rows())
    torch.testing.assert_close(found, CALLS[name](rows() * 2, backend=backend))


def test_a_sampler_goes_on_through_a_compiled_step(compiled):
    ours, plain = (ls.Sampler(CHAIN, seed=3) for _ in range(2))
    step = compiled(lambda x: ours(x * 2) + 0)
    for seed in range(12):
        assert torch.equal(step(rows(seed)), plain(rows(seed) * 2))
    assert torch.equal(compiled(ours)(rows()), plain(rows()))
    assert torch.equal(compiled(ls.sample)(rows(), "", seed=1), ls.sample(rows(), "", seed=1))


def test_stages_and_samplers_can_be_made_and_read_in_compiled_code(compiled):
    def step(x, t, k):
        chain = ls.LogitBias({k: t}) | ls.DRY(t, breakers=[k]) | ls.Temperature(t) | ls.TopK(k)
        sampler = ls.Sampler(chain, seed=[k, 2**63])
        return sampler(x * 2) + sampler.step, sampler.seed, str(sampler.chain)

    function = compiled(step)
    for t, k in [(0.5, 3), (0.7, 4), (1.5, 5)]:
        found, expected = function(rows(), t, k), step(rows(), t, k)
        assert (found[0].tolist(), found[1:]) == (expected[0].tolist(), expected[1:])


def test_a_prepared_batch(gpu, compiled):
    def step(x):
        batch = ls.PreparedBatch(2, 20)
        batch.set_row(0, "TopK(5)", seed=3)
        return batch.sample(x * 2), batch.draw(x).token

    torch.testing.assert_close(compiled(step)(rows().to(gpu)), step(rows().to(gpu)))


def test_the_gradient_of_a_compiled_score(compiled):
    def train(x):
        CALLS["score"](x * 2).sum().backward()
        return x.grad

    assert torch.equal(compiled(train)(rows().requires_grad_()), train(rows().requires_grad_()))


@pytest.mark.parametrize("name", CALLS)
def test_other_transforms_are_refused(name):
    call = CALLS[name]
    for transformed in (torch.func.vmap(call), torch.func.grad(call), torch.func.jacfwd(call)):
        with pytest.raises(TypeError, match=r"cannot run under a torch\.func transform"):
            transformed(rows().repeat(2, 1, 1))
    with pytest.raises(TypeError, match=r"cannot run under torch\.jit\.trace"):
        torch.jit.trace(call, rows())


def test_score_refuses_a_forward_derivative():
    with forward_ad.dual_level(), pytest.raises(ValueError, match="no forward-mode derivative"):
        CALLS["score"](forward_ad.make_dual(rows(), rows(1)))


class DynamicJaxprTracer:
    shape, ndim = (2, 20), 2

    def __array__(self, *_, **__):
        raise TypeError("The numpy.ndarray conversion method __array__() was called")

    def __dlpack__(self, **_):
        raise TypeError("The __dlpack__() method was called")


@pytest.mark.parametrize("name", ["logits", "seed", "mask", "prompt"])
def test_a_jax_tracer_is_refused(name):
    given = {"logits": np.zeros((2, 20)), name: DynamicJaxprTracer()}
    with pytest.raises(TypeError, match=f"{name} is a JAX tracer"):
        ls.sample(chain="", **given)
    seed, prompt = given.pop("seed", None), given.pop("prompt", ())
    with pytest.raises(TypeError, match=f"{name} is a JAX tracer"):
        ls.Sampler("", seed=seed, prompt=prompt)(**given)


def test_a_warning_names_the_callers_line():
    with pytest.warns(UserWarning, match="use score") as caught:
        ls.logprobs(rows().requires_grad_(), "")
    assert caught[0].filename == __file__
