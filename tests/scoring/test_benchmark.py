"""The benchmark of heads times no side whose results are wrong, and its GPU part runs."""

import pytest
import torch

from benchmarks import heads


@pytest.fixture(scope="module")
def problem():
    whole = heads.random_problem((2000, 8), 1, torch.float32, "cpu")
    hidden = whole.hidden[:1, :8].detach().requires_grad_()
    return whole._replace(hidden=hidden, tokens=whole.tokens[:1, :8], kept=[whole.kept[0][:8]])


def test_a_side_that_ignores_the_kept_sets_ends_the_run(problem):
    kept, whole = (heads.sides(problem, with_kept) for with_kept in (True, False))
    ours = heads.train(kept[heads.OURS], problem)
    heads.check("Plain torch", heads.train(kept["Plain torch"], problem), ours)
    with pytest.raises(AssertionError, match="Plain torch differs from logitsieve"):
        heads.check("Plain torch", heads.train(whole["Plain torch"], problem), ours)


@pytest.mark.slow
def test_the_tables_for_a_gpu_are_printed(problem, monkeypatch, capsys):
    for name in (
        "synchronize",
        "reset_peak_memory_stats",
        "memory_allocated",
        "max_memory_allocated",
    ):
        monkeypatch.setattr(torch.cuda, name, lambda: 0)
    monkeypatch.setattr(heads, "random_problem", lambda *_: problem)
    monkeypatch.setattr(heads, "SECONDS", 1e-9)
    heads.on_a_gpu()
    assert capsys.readouterr().out.count(f"| {heads.OURS} |") == 4
