"""`score` from hidden states, beside TRL's fused head and plain torch, on real kept sets.

With kept sets, the targets are 100 times TRL's speed and 25 times that of `score` on the logits, in
under 5% of the logits' size. Without them, it is to be no slower than TRL.
"""

import functools
import importlib.util
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import logitsieve as ls
from benchmarks.stored import VOCABULARY
from benchmarks.stored_rollouts import CHAIN, LENGTH, PROMPT, TEMPERATURE, stored_rollouts
from benchmarks.timing import table

OURS = "`score` with `head`"
SMOLLM2, LARGE = (49_152, 576), (VOCABULARY, 896)
"""The shapes of two heads. The second is Qwen2.5-0.5B's."""
SECONDS = 2
_SCALED = ls.Temperature(TEMPERATURE)
_TRL_TILE = 32_768  # As in its trainers.


class Problem(NamedTuple):
    hidden: torch.Tensor
    weight: torch.Tensor
    tokens: torch.Tensor
    kept: list[list[np.ndarray]]


Side = Callable[[], torch.Tensor]


def _ours(given: Problem, chain: Any, kept: Any) -> torch.Tensor:
    head = ls.Head(given.weight)
    return ls.score(given.hidden, given.tokens, chain, head=head, kept=kept, raw=False).logprob


def _through_logits(given: Problem) -> torch.Tensor:
    logits = given.hidden @ given.weight.T
    return ls.score(logits, given.tokens, CHAIN, kept=given.kept, raw=False).logprob


def _plain(given: Problem, support: torch.Tensor | None) -> torch.Tensor:
    logits, tokens = (given.hidden @ given.weight.T).flatten(0, 1), given.tokens.view(-1, 1)
    if support is None:
        return (logits.float() / TEMPERATURE).log_softmax(-1).gather(1, tokens)
    kept = logits.gather(1, support.clamp(min=0)).float().masked_fill(support < 0, -torch.inf)
    return (kept / TEMPERATURE).log_softmax(-1)[support == tokens]


def _trl(given: Problem, support: torch.Tensor | None) -> torch.Tensor:
    from trl.kernels.chunked_logprob import ChunkedLogProbFunction

    hidden, tokens = given.hidden.flatten(0, 1), given.tokens.flatten()
    options = TEMPERATURE, _TRL_TILE, None, 1.0, ("entropy",), support
    return ChunkedLogProbFunction.apply(hidden, given.weight, None, tokens, *options)[0]


def _liger(given: Problem) -> torch.Tensor:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    loss = LigerFusedLinearCrossEntropyLoss(reduction="none", accum_dtype=torch.float32)
    return -loss(given.weight, given.hidden.flatten(0, 1) / TEMPERATURE, given.tokens.flatten())


def sides(given: Problem, with_kept: bool) -> dict[str, Side]:
    """Ours comes first. The peers get their padded table of kept ids ready-made."""
    support = None
    if with_kept:
        sets = [torch.from_numpy(ids).long() for text in given.kept for ids in text]
        support = torch.nn.utils.rnn.pad_sequence(sets, True, -1).to(given.tokens.device)
        found = {
            OURS: functools.partial(_ours, given, CHAIN, given.kept),
            "`score` on the logits": functools.partial(_through_logits, given),
        }
    else:
        found = {OURS: functools.partial(_ours, given, _SCALED, None)}
    found["Plain torch"] = functools.partial(_plain, given, support)
    if importlib.util.find_spec("trl"):
        found["TRL's fused head"] = functools.partial(_trl, given, support)
    if given.hidden.is_cuda and not with_kept and importlib.util.find_spec("liger_kernel"):
        found["Liger, with no entropy"] = functools.partial(_liger, given)
    return found


def train(side: Side, given: Problem) -> list[torch.Tensor]:
    """The log-probabilities, and the gradients of a weighted sum of them."""
    logprobs = side().flatten()
    advantages = torch.linspace(-1, 1, len(logprobs), device=logprobs.device)
    return [logprobs.detach(), *torch.autograd.grad(logprobs @ advantages, given[:2])]


def check(name: str, found: list[torch.Tensor], ours: list[torch.Tensor]) -> None:
    slack = 1e-3 if ours[1].dtype == torch.float32 else 0.1  # Peers round their logits.
    for what, one, own in zip(("logprobs", "hidden.grad", "weight.grad"), found, ours, strict=True):
        error = float((one.float() - own.float()).norm() / own.float().norm())
        assert error < slack, f"{name} differs from logitsieve by {error:.2g} in {what}"


def random_problem(shape: tuple[int, int], copies: int, dtype: torch.dtype, device: str) -> Problem:
    """The real sets on a random head. Each copy of them names other rows."""
    stored, (vocabulary, width) = stored_rollouts(), shape
    shifts = [copy * vocabulary // copies for copy in range(copies)]
    tokens = torch.cat([(stored.tokens + shift) % vocabulary for shift in shifts]).to(device)
    kept = [
        [np.sort((ids + n) % vocabulary) for ids in text] for n in shifts for text in stored.kept
    ]
    torch.manual_seed(0)
    hidden = torch.randn(*tokens.shape, width, dtype=dtype, device=device)
    weight = torch.randn(shape, dtype=dtype, device=device).mul_(2 / width**0.5)
    return Problem(hidden.requires_grad_(), weight.requires_grad_(), tokens, kept)


def _share_beyond(peak: int, given: Problem) -> float:
    """Memory beyond the inputs' gradients, as a share of the logits' size."""
    logits = given.tokens.numel() * len(given.weight) * given.weight.itemsize
    return max(peak - given.hidden.nbytes - given.weight.nbytes, 0) / logits


def _timed(action: Callable[[], Any], clock: Callable[[], float]) -> tuple[float, Any]:
    """The median seconds of as many runs as fill `SECONDS`, and the last result."""
    seconds, result = [], None
    while sum(seconds) < SECONDS:
        result, start = None, clock()
        result = action()
        seconds.append(clock() - start)
    return statistics.median(seconds), result


def _compare(given: Problem, with_kept: bool, clock: Callable[[], float]) -> dict[str, float]:
    small = given._replace(hidden=given.hidden[:1, :8], tokens=given.tokens[:1, :8])
    warm_up = given if given.hidden.is_cuda else small._replace(kept=[given.kept[0][:8]])
    for side in sides(warm_up, with_kept).values():
        train(side, warm_up)
    found, ours = {}, None
    for name, side in sides(given, with_kept).items():
        found[name], results = _timed(functools.partial(train, side, given), clock)
        check(name, results, ours := ours or results)
    return found


def _cells(seconds: dict[str, float], name: str) -> list[str]:
    if name not in seconds:
        return ["", ""]
    ms = seconds[name] * 1000
    return [f"{ms:,.{int(ms < 20)}f}", f"{seconds[name] / seconds[OURS]:,.1f}"]


def _resident(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def _memory(dtype: torch.dtype) -> float:
    """It needs a process of its own, in which no freed memory is used again unseen."""
    torch.set_num_threads(1)
    small = random_problem((SMOLLM2[0], 8), 1, dtype, "cpu")
    train(functools.partial(_ours, small, CHAIN, small.kept), small)
    given = random_problem(LARGE, 4, dtype, "cpu")
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = _resident("VmRSS")
    for gradient in train(functools.partial(_ours, given, CHAIN, given.kept), given):
        gradient.mul_(1)  # Pages of zeros count only once they are written.
    return _share_beyond(_resident("VmHWM") - before, given)


def head() -> None:
    """Times are of the processor, since one thread does all the work."""
    from benchmarks import data

    model, stored = data.model_and_tokenizer()[0], stored_rollouts()
    texts, states, body = torch.cat([stored.prompt, stored.tokens], 1), [], 0.0
    for batch in texts[:, :-1].split(4):
        start = time.process_time()
        hidden = model.model(batch).last_hidden_state[:, PROMPT - 1 :]
        hidden.sum().backward()
        body += time.process_time() - start
        states.append(hidden.detach())
    model.zero_grad()
    given = Problem(
        torch.cat(states).requires_grad_(), model.lm_head.weight, stored.tokens, stored.kept
    )
    torch.testing.assert_close(_ours(given, CHAIN, given.kept), stored.logprobs, atol=1e-3, rtol=0)

    kept, whole = (_compare(given, with_kept, time.process_time) for with_kept in (True, False))
    sizes = [len(ids) for text in stored.kept for ids in text]
    table(
        f"SmolLM2's head on {len(sizes):,} positions in float32, forward and backward",
        ["", "With kept sets, ms", "Ratio", "With no cut, ms", "Ratio"],
        ([name, *_cells(kept, name), *_cells(whole, name)] for name in kept),
    )
    print(
        f"\nThe sets' median size is {np.median(sizes):.0f}, the mean {np.mean(sizes):.0f}, ",
        end="",
    )
    print(f"and the largest {max(sizes):,}. The rest of the model takes {body:.1f} s.")
    for name in list(kept)[1:]:
        saved = (kept[name] - kept[OURS]) / (body + kept[name])
        print(f"Of a whole forward and backward pass with {name}, `head` saves {saved:.0%}.")

    types, fresh = (torch.float32, torch.bfloat16), multiprocessing.get_context("forkserver")
    with ProcessPoolExecutor(1, fresh, max_tasks_per_child=1) as pool:
        shares = [f"{share:.1%}" for share in pool.map(_memory, types)]
    title = f"Memory beyond the inputs and their gradients, at {4 * len(sizes):,} by {LARGE[0]:,}"
    table(title, ["", "float32", "bfloat16"], [["Share of the logits' size", *shares]])


def drawn() -> None:
    """How often `drawn` is the stored token, when the checker has one thing wrong."""
    from benchmarks import data

    model, stored = data.model_and_tokenizer()[0], stored_rollouts()
    prompt, tokens = stored.prompt[:8], stored.tokens[:8]

    @torch.no_grad()
    def logits_of(changed: Any = None) -> torch.Tensor:
        weights = {name: changed(value) for name, value in model.named_parameters() if changed}
        ids, options = torch.cat([prompt, tokens[:, :-1]], 1), {"logits_to_keep": LENGTH}
        return torch.func.functional_call(model, weights, ids, options).logits

    def in_four_bits(weight: torch.Tensor) -> torch.Tensor:
        if weight.ndim < 2 or len(weight) == model.config.vocab_size:
            return weight
        groups = weight.view(-1, 32)
        step = groups.abs().amax(1, keepdim=True) / 7
        return ((groups / step).round() * step).view_as(weight)

    def cases() -> Iterator[tuple[str, torch.Tensor, Any, int]]:
        yield "Nothing", (right := logits_of()), CHAIN, 7
        yield "The model runs in bfloat16", logits_of(torch.Tensor.bfloat16), CHAIN, 7
        yield "The temperature is 0.9", right, ls.Temperature(0.9) | CHAIN[1:], 7
        yield "The weights are rounded to 4 bits", logits_of(in_four_bits), CHAIN, 7
        yield "The seed is another", right, CHAIN, 8

    def matches(logits: torch.Tensor, chain: Any, seed: int) -> str:
        found = ls.score(logits, tokens, chain, seed=seed, raw=False, entropy=False).drawn
        return f"{(found == tokens).float().mean():.1%}"

    rows = ([name, matches(*given)] for name, *given in cases())
    table(f"Checking {tokens.numel():,} stored tokens", ["What differs", "Tokens that match"], rows)


def on_a_gpu() -> None:
    def clock() -> float:
        torch.cuda.synchronize()
        return time.perf_counter()

    def lines(given: Problem, with_kept: bool) -> Iterator[list[str]]:
        seconds = _compare(given, with_kept, clock)
        for name, side in sides(given, with_kept).items():
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            train(side, given)
            share = _share_beyond(torch.cuda.max_memory_allocated() - before, given)
            yield [name, *_cells(seconds, name), f"{share:.1%}"]

    for package in ("trl", "liger_kernel"):
        if not importlib.util.find_spec(package):
            print(f"Skipped: {package}, which is not installed")
    for shape, copies in ((SMOLLM2, 1), (LARGE, 4)):
        given = random_problem(shape, copies, torch.bfloat16, "cuda")
        size = f"{given.tokens.numel():,} positions, a bfloat16 head of {shape[0]:,} by {shape[1]}"
        for with_kept in (True, False):
            title = f"{size}, with {'kept sets' if with_kept else 'no cut'}, forward and backward"
            header = ["", "ms", "Ratio", "Extra memory, of the logits' size"]
            table(title, header, lines(given, with_kept))
