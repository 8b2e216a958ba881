"""These tests need only NumPy, torch and Triton. They run at full size where there is a GPU."""

import contextlib

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode


@pytest.fixture
def full_size(gpu):
    return gpu == "cuda"


@pytest.fixture
def no_waiting(gpu, monkeypatch):
    """A context in which reading a tensor from the host is an error."""

    @contextlib.contextmanager
    def on_a_gpu():
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    @contextlib.contextmanager
    def interpreted():
        numpy = torch.Tensor.numpy
        with monkeypatch.context() as patch:
            for name in "tolist item cpu nonzero __array__ __bool__ __int__ __index__".split():
                patch.setattr(torch.Tensor, name, lambda *_, name=name, **__: pytest.fail(name))
            patch.setattr(torch.Tensor, "numpy", lambda self: numpy(self))  # But not force=True.
            yield

    return on_a_gpu if gpu == "cuda" else interpreted


class _Recording(TorchDispatchMode):
    """Stands in for a CUDA graph: the same operations on the same memory, and nothing else."""

    def __init__(self):
        super().__init__()
        self.actions = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        if not operation.is_view and "empty" not in operation.name():
            self.actions.append(lambda: result.copy_(operation(*arguments, **options or {})))
        return result

    def replay(self):
        with np.errstate(all="ignore"):
            for action in self.actions:
                action()


@pytest.fixture
def capture(gpu, monkeypatch):
    """Captures a call, and gives its result and a function that replays it."""

    def on_a_gpu(call):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = call()
        return result, graph.replay

    def interpreted(call):
        from triton.runtime.interpreter import InterpretedFunction

        from logitsieve.backends.gpu import transfer

        recording, run = _Recording(), InterpretedFunction.run

        def record_launch(*arguments, **options):
            recording.actions.append(lambda: run(*arguments, **options))

        with monkeypatch.context() as patch, recording:
            patch.setattr(InterpretedFunction, "run", record_launch)
            patch.setattr(transfer, "is_capturing", lambda _: True)
            return call(), recording.replay

    return on_a_gpu if gpu == "cuda" else interpreted
