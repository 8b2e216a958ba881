"""What keeps the backend from running is named, with stand-ins for the cards."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import logitsieve as ls
from logitsieve.backends import dispatch
from logitsieve.backends.gpu import availability
from logitsieve.core.request import Request


@pytest.fixture
def cards(gpu, monkeypatch):
    """The capability of each card. The current one is card 0."""
    found = []
    monkeypatch.setattr(availability, "is_interpreted", lambda: False)
    monkeypatch.setattr(availability, "obstacle", availability.obstacle.__wrapped__)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(found))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda card=None: found[card or 0])
    return found


def backend_on(card):
    logits = SimpleNamespace(is_cuda=True, device=card, shape=(1, 4))
    return dispatch.backend_for(Request(logits, "Greedy()", "gpu"))


@pytest.mark.parametrize("old", [0, 1])
def test_the_tensors_card_is_checked(cards, old):
    cards += [(7, 5) if card == old else (9, 0) for card in range(2)]
    assert backend_on(1 - old) is dispatch._load_gpu()
    ls.Sampler("Greedy()", backend="gpu")
    with pytest.raises(RuntimeError, match=r"capability 8\.0 or later, not 7\.5"):
        backend_on(old)


def test_with_only_old_cards_a_sampler_is_refused_at_once(cards):
    cards.append((7, 5))
    with pytest.raises(RuntimeError, match=r"not 7\.5"):
        ls.Sampler("Greedy()", backend="gpu")


def test_rocm_is_named(cards, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(RuntimeError, match="ROCm"):
        backend_on(0)


BROKEN = """
import os, sys, pytest, torch
import logitsieve as ls

class Broken:
    def find_spec(self, name, *_):
        if name == {module!r}:
            raise OSError("could not get source code")

class OnCard(torch.Tensor):
    is_cuda = True

os.environ["TRITON_INTERPRET"] = "1"
sys.meta_path.insert(0, Broken())
sys.modules.pop({module!r}, None)
logits, words = torch.tensor([[0.0, 1.0]]).as_subclass(OnCard), "cannot be imported .*source code"
with pytest.warns(UserWarning, match=words):
    assert ls.sample(logits, "Greedy()").tolist() == [1]
with pytest.raises(RuntimeError, match=words):
    ls.sample(logits, "Greedy()", backend="gpu")
with pytest.raises(RuntimeError, match=words):
    ls.PreparedBatch(1, 2)
"""


@pytest.mark.slow
@pytest.mark.parametrize("module", ["triton", "logitsieve.backends.gpu.kernels.layout"])
def test_a_failed_import_is_named(gpu, module):
    code = BROKEN.format(module=module)
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
