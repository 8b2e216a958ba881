"""`score` and `verify`, beside what trainers and transformers do in their place."""

import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import torch

import logitsieve as ls
from benchmarks import data
from benchmarks.timing import table, time_calls

TEMPERATURE, MASS = 0.8, 0.95
CHAIN = ls.Temperature(TEMPERATURE) | ls.TopP(MASS)
TOKENS, DRAFTS, REPEATS = 2048, 4, 3

Scorer = Callable[[torch.Tensor, torch.Tensor, list[torch.Tensor]], torch.Tensor]


def _masking(logits: torch.Tensor, tokens: torch.Tensor, kept: list[torch.Tensor]) -> torch.Tensor:
    removed = torch.ones(logits.shape, dtype=torch.bool)
    positions = torch.repeat_interleave(torch.tensor([len(ids) for ids in kept]))
    removed[positions, torch.cat(kept)] = False
    scaled = logits.masked_fill(removed, -torch.inf).float().div_(TEMPERATURE)
    return scaled.log_softmax(-1).gather(1, tokens[:, None])[:, 0]


def _scorers() -> dict[str, tuple[Scorer, str]]:
    """Each with the field of a `Draw` that it should give."""
    from trl.trainer.utils import selective_log_softmax

    def ours(field: str, **options: bool) -> tuple[Scorer, str]:
        def scorer(logits: torch.Tensor, tokens: torch.Tensor, kept: list[torch.Tensor]) -> Any:
            return getattr(ls.score(logits, tokens, CHAIN, kept=kept, **options), field)

        return scorer, field

    return {
        "`score` with `kept`": ours("logprob"),
        "The same with `raw=False, entropy=False`": ours("logprob", raw=False, entropy=False),
        "torch: masking and `log_softmax`": (_masking, "logprob"),
        "No chain: `score`'s `raw_logprob`": ours("raw_logprob", entropy=False),
        "No chain: TRL's `selective_log_softmax`": (
            lambda logits, tokens, _: selective_log_softmax(logits[None], tokens[None])[0],
            "raw_logprob",
        ),
    }


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _train(name: str, dtype: torch.dtype) -> tuple[float, float]:
    """Seconds, and peak memory as a multiple of the logits. It needs a process of its own."""
    torch.set_num_threads(1)
    scorer, field = _scorers()[name]
    rows = torch.from_numpy(data.real_rows()).to(dtype)
    scorer(rows[:1].requires_grad_(), torch.tensor([0]), [torch.tensor([0])]).sum().backward()
    logits = rows.repeat(TOKENS // len(rows), 1)
    draws = [ls.draw(row, CHAIN, seed=7, step=step, kept=True) for step, row in enumerate(logits)]
    tokens, kept = torch.stack([one.token for one in draws]), [one.kept for one in draws]
    expected = torch.stack([getattr(one, field) for one in draws])
    before, seconds = _peak_bytes(), []
    logits.requires_grad_()
    for _ in range(REPEATS):
        logits.grad, start = None, time.perf_counter()
        found = scorer(logits, tokens, kept)
        found.sum().backward()
        seconds.append(time.perf_counter() - start)
        slack = 0.1 if found.dtype == torch.bfloat16 else 1e-3  # TRL answers in the logits' type.
        torch.testing.assert_close(found.detach().float(), expected, atol=slack, rtol=0)
        del found
    return statistics.median(seconds), (_peak_bytes() - before) / logits.nbytes


def score() -> None:
    """The target is 5 times torch's speed, in a tenth of the logits' size besides the gradient."""
    data.real_rows()
    types, found = (torch.bfloat16, torch.float32), {}
    fresh = multiprocessing.get_context("forkserver")  # A forked child would inherit our peak.
    with ProcessPoolExecutor(1, fresh, max_tasks_per_child=1) as pool:
        for name in _scorers():
            found[name] = [pool.submit(_train, name, dtype).result() for dtype in types]
    table(
        f"Scoring {TOKENS:,} tokens, forward and backward",
        ["", "bfloat16, ms", "Peak memory", "float32, ms", "Peak memory"],
        (
            [name, *(cell for s, peak in pair for cell in (f"{s * 1000:,.0f}", f"{peak:.2f}"))]
            for name, pair in found.items()
        ),
    )


def verify() -> None:
    """transformers' time is its processors and rejection sampling. The target is 20 times less."""
    import transformers as hf
    from transformers.generation.utils import _speculative_sampling

    # Each text's drafts are all right, so that every row is read.
    texts = data.real_rows()[: data.ROWS // (DRAFTS + 1) * (DRAFTS + 1)]
    texts = texts.reshape(-1, DRAFTS + 1, data.VOCABULARY)
    warpers = hf.LogitsProcessorList(
        [hf.TemperatureLogitsWarper(TEMPERATURE), hf.TopPLogitsWarper(MASS)]
    )

    def prepare(rows: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        drafts = [ls.sample(rows[step], CHAIN, seed=7, step=step) for step in range(DRAFTS)]
        return torch.from_numpy(rows), torch.tensor(drafts)

    def ours(given: Any, _: int) -> None:
        assert ls.verify(*given, CHAIN, seed=7).tokens[-1] >= 0

    def prepare_theirs(rows: np.ndarray) -> tuple[torch.Tensor, ...]:
        logits, drafts = prepare(rows)
        return logits, drafts[None], ls.logprobs(logits[None, :DRAFTS], CHAIN)

    def theirs(given: Any, _: int) -> None:
        logits, drafts, drafters = given
        warped = torch.stack([warpers(drafts, row[None]) for row in logits], dim=1)
        assert _speculative_sampling(drafts, drafters, DRAFTS, warped)[1] == DRAFTS

    timing, peer = time_calls(ours, texts, prepare), time_calls(theirs, texts, prepare_theirs)
    table(
        f"Verifying {DRAFTS} drafts",
        ["logitsieve, µs", "transformers, µs"],
        [[timing, f"{peer.median:,.0f} ({peer.median / timing.median:,.1f}x)"]],
    )
