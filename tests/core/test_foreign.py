"""Arrays of other libraries, which offer DLPack or the buffer protocol."""

import array

import numpy as np
import pytest
import torch

import logitsieve as ls
from logitsieve.core.arrays import read_logits

TYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
CHAIN = "RepetitionPenalty(1.3) | TopP(0.9)"


class Foreign:
    """It offers only DLPack."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()


class Old(Foreign):
    def __dlpack__(self, stream=None):
        return self.tensor.__dlpack__()


class OnAGpu(Foreign):
    """Like CuPy's, it reaches the host only when it is asked to."""

    def __array__(self, *_, **__):
        raise TypeError("implicit conversion is not allowed")

    def __dlpack__(self, dl_device=None, **options):
        if dl_device != (1, 0):
            raise BufferError("it is on a GPU")
        return self.tensor.clone().__dlpack__(**options)

    def __dlpack_device__(self):
        return (2, 0)


def rows(dtype):
    return torch.tensor(np.random.default_rng(0).normal(size=(3, 200)) * 3).to(dtype)


@pytest.mark.sampled(99, backend="gpu")
@pytest.mark.parametrize("kind", [Foreign, Old, OnAGpu])
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_call_takes_them_and_gives_numpy(kind, dtype, backend):
    logits, given = rows(dtype)[:, ::2], {"prompt": [3], "backend": backend}
    drafts = ls.verify(logits[:1], [], CHAIN, seed=1, **given).tokens.tolist() + [0]  # noqa: RUF005
    for call in (
        lambda x: ls.sample(x, CHAIN, seed=1, **given),
        lambda x: ls.probs(x, CHAIN, **given),
        lambda x: ls.score(x, [*drafts, 0], CHAIN, **given).logprob,
        lambda x: ls.verify(x, drafts, CHAIN, seed=1, **given).tokens,
    ):
        found = call(kind(logits))
        assert type(found) is np.ndarray
        np.testing.assert_allclose(found, call(logits), rtol=1e-6)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_nothing_is_copied_or_changed(dtype):
    logits = rows(dtype)
    assert read_logits(Foreign(logits))[0].ctypes.data == logits.data_ptr()
    assert logits.dtype == dtype


def test_other_arguments_and_buffers():
    logits, mask = rows(torch.float32), torch.arange(200) % 2 == 0
    expected = ls.sample(logits, CHAIN, seed=1, mask=mask, prompt=[[1], [2], [3]]).tolist()
    prompt = Foreign(torch.tensor([[1], [2], [3]]))
    assert ls.sample(logits, CHAIN, seed=1, mask=Foreign(mask), prompt=prompt).tolist() == expected
    assert ls.sample(array.array("f", [0, 9, 0]), "Greedy()") == 1


def test_what_cannot_be_read_is_named():
    with pytest.raises(TypeError, match=r"logits must hold.*uint16"):
        ls.sample(Foreign(torch.zeros(3, dtype=torch.uint16)), "")
    with pytest.raises(TypeError, match=r"logits is a .*Foreign that cannot be read"):
        ls.sample(Foreign(torch.zeros(3, dtype=torch.float8_e5m2)), "")
