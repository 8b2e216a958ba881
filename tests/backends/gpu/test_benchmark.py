"""The benchmark times no side whose output is wrong."""

import pytest
import torch

from benchmarks.gpu_peers import CASES, Case, Route
from benchmarks.stored import stored_rows


@pytest.fixture
def check(gpu):
    from benchmarks.gpu import BUFFERS, checked_calls

    rows = torch.tensor(stored_rows()[13::2, :2048], device=gpu).bfloat16()
    return lambda case, peer=None: checked_calls(peer, case, [rows] * BUFFERS)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.chain)
def test_every_case_passes_its_check(case, check):
    sides = check(case)
    assert (len(sides["logitsieve"]), len(sides["torch"])) == (1, bool(case.in_torch))


@pytest.mark.parametrize(("chain", "words"), [("TopK(5)", "is cut"), ("", "too unlikely")])
def test_a_wrong_peer_ends_the_run(chain, words, check):
    with pytest.raises(AssertionError, match=words):
        check(Case(chain, lambda logits, _: logits.argmin(-1)))


def test_a_peer_that_raises_ends_the_run(check, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    with pytest.raises(AttributeError, match="sampling"):
        check(Case("", None, (Route(lambda peer, _: peer.sampling),)), peer=torch)


def test_wrong_tokens_of_ours_end_the_run(check, monkeypatch):
    from logitsieve.backends.gpu import launch

    monkeypatch.setattr(launch, "_bits_of_bfloat16", lambda logits: -logits.float())
    with pytest.raises(AssertionError, match="not the reference's"):
        check(CASES[0])
