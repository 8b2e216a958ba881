"""The kernels are tried on a device before they are trusted."""

from unittest.mock import Mock

import pytest
import torch

import logitsieve as ls

LOGITS = [[0.0, 1.0, 3.0, 2.0]]


class OnCard(torch.Tensor):
    """`auto` takes it for a CUDA tensor."""

    is_cuda = True


@pytest.fixture
def self_test(gpu, monkeypatch):
    """As in a new process."""
    from logitsieve.backends.gpu import self_test

    monkeypatch.setattr(self_test, "_OUTCOMES", {})
    return self_test


def on_card(device, dtype):
    logits = torch.tensor(LOGITS, dtype=dtype, device=device)
    return logits if logits.is_cuda else logits.as_subclass(OnCard)


def assert_refused(logits, words):
    with pytest.warns(UserWarning, match=f"copying logits to the CPU: .*{words}"):
        assert ls.sample(logits, "Greedy()").tolist() == [2]
    with pytest.raises(RuntimeError, match=f"cannot run: .*{words}"):
        ls.sample(logits, "Greedy()", backend="gpu")
    with pytest.raises(RuntimeError, match=f"cannot run: .*{words}"):
        ls.PreparedBatch(1, 4).sample(logits)


def test_sound_kernels_are_tried_once(self_test, gpu, monkeypatch):
    logits = on_card(gpu, torch.bfloat16)
    assert ls.sample(logits, "Greedy()").tolist() == [2]
    assert list(self_test._OUTCOMES.values()) == [None]
    monkeypatch.setattr(self_test, "_try", lambda *_: pytest.fail("a second self-test"))
    assert ls.sample(logits, "TopK(1)").tolist() == [2]


@pytest.mark.slow
def test_misread_bfloat16_is_caught(self_test, gpu, monkeypatch):
    from logitsieve.backends.gpu import launch

    def misread(logits):
        return logits.view(torch.float16) if logits.dtype == torch.bfloat16 else logits

    monkeypatch.setattr(launch, "_bits_of_bfloat16", misread)
    assert_refused(on_card(gpu, torch.bfloat16), "bfloat16 logits .* than the reference")


def test_kernels_that_cannot_be_built_are_named(self_test, gpu, monkeypatch):
    from logitsieve.backends.gpu import launch

    def build(*_):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(launch, "_summarise", build)
    assert_refused(on_card(gpu, torch.float32), r"Failed to find C compiler.*Python\.h")


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("CUDA error: out of memory"),
        torch.OutOfMemoryError("CUDA out of memory"),
    ],
)
def test_running_out_of_memory_is_no_verdict(self_test, gpu, monkeypatch, error):
    from logitsieve.backends.gpu import launch

    logits = on_card(gpu, torch.float32)
    with monkeypatch.context() as patch:
        patch.setattr(launch, "_summarise", Mock(side_effect=error))
        for backend in ("auto", "gpu"):
            with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
                ls.sample(logits, "Greedy()", backend=backend)
    assert not self_test._OUTCOMES


def test_another_failure_is_not_blamed_on_the_compiler(self_test, gpu, monkeypatch):
    from logitsieve.backends.gpu import launch

    monkeypatch.setattr(launch, "_summarise", Mock(side_effect=RuntimeError("PTXAS error")))
    assert_refused(on_card(gpu, torch.float32), r"PTXAS error\)$")
