"""The decoding loop and the server, beside the bare model and llama-server."""

import contextlib
import itertools
import json
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import httpx
import torch

import logitsieve as ls
from benchmarks import data
from benchmarks.timing import table
from logitsieve.generation import phrases
from logitsieve.generation.loading import open_model
from logitsieve.generation.model import LoadOptions
from logitsieve.generation.output import OutputProcessor

LLAMA_SERVER = Path(sys.prefix) / "llama-server" / "bin" / "llama-server"
CHAIN, TOKENS, RUNS = "Ban([0, 2]) | MinP(0.1) | Temperature(0.8)", 96, 5
STORIES = ["a lighthouse", "a fox who learns to swim", "the last train", "a baker", "winter"]


def _user_message(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def _passage(start: int, length: int) -> str:
    return data.model_and_tokenizer()[1].decode(data.text(start + length)[start:])


@contextlib.contextmanager
def _all_cores() -> Iterator[None]:
    torch.set_num_threads(os.cpu_count() or 1)
    yield
    torch.set_num_threads(1)


def _models() -> dict[str, str]:
    return {"transformers": data.MODEL, "GGUF": data.model_as_gguf()}


def _timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start, result = time.perf_counter(), call()
    return time.perf_counter() - start, result


@contextlib.contextmanager
def _spent_in(owner: Any, name: str) -> Iterator[list[float]]:
    method, spent = getattr(owner, name), []

    def timed(*arguments: Any) -> Any:
        seconds, result = _timed(lambda: method(*arguments))
        spent.append(seconds)
        return result

    setattr(owner, name, timed)
    yield spent
    setattr(owner, name, method)


def loop() -> None:
    """The model's time is taken within each run, since two runs differ by more than we add.

    The targets are 5% for the loop, and 1% for the search for phrases, which includes detokenizing.
    """
    words = _passage(0, 60_000).split()
    triples = dict.fromkeys(" ".join(words[n : n + 3]) for n in range(len(words) - 3))
    avoid = list(itertools.islice((one for one in triples if "*" not in one), 10_000))

    def line(engine: str, name: str) -> list[object]:
        model = open_model(name, LoadOptions("cpu"))
        kind = type(model.new_cache())

        def generate(**options: Any) -> tuple[float, float, int]:
            with _spent_in(kind, "_forward") as passes:
                replies = (
                    ls.generate(
                        model, _user_message(f"Write about {one}."), CHAIN, 7, TOKENS, **options
                    )
                    for one in STORIES
                )
                seconds, _ = _timed(lambda: [reply.text for reply in replies])
            return seconds, sum(passes), len(passes)

        ls.generate(model, "a", CHAIN, max_tokens=2).text  # noqa: B018
        seconds, in_model, steps = generate()
        with _spent_in(OutputProcessor, "add") as searches:
            _, with_phrases, _ = generate(avoid=avoid)
        added, share = seconds / in_model - 1, sum(searches) / with_phrases
        return [engine, f"{in_model / steps * 1e3:.1f}", f"{added:.1%}", f"{share:.2%}"]

    with _all_cores():
        header = ["Engine", "Forward pass, ms", "Loop overhead", "10,000 phrases add"]
        table("The decoding loop", header, itertools.starmap(line, _models().items()))
    seconds, _ = _timed(lambda: phrases.AvoidedPhrases(tuple(avoid)))
    print(f"\nPreparing the phrases, once: {seconds * 1e3:.0f} ms")


def drafts() -> None:
    """Times include the prefill. The targets are 1.5 for copying and 0.95 for open-ended text."""
    copying = (
        "Repeat the following text exactly, word for word.\n\n{}\n\nHere is the same text:\n\n"
    )
    requests = {
        "Copying": [(copying.format(_passage(n * 999, 120)), "Greedy()") for n in range(RUNS)],
        "Open-ended": [(_user_message(f"Write about {one}."), CHAIN) for one in STORIES],
    }

    def line(engine: str, model: Any, request: str) -> list[object]:
        plain = drafted = same = 0.0
        for prompt, chain in requests[request]:
            replies = [
                ls.generate(model, prompt, f"Ban([0, 2]) | {chain}", 7, TOKENS, draft=draft)
                for draft in (None, "lookup")
            ]
            # They take turns by the piece, so that a busy machine slows both alike.
            seconds, generated = [0.0, 0.0], [0, 0]
            while min(generated) < sys.maxsize:
                behind = generated.index(min(generated))
                spent, piece = _timed(lambda: next(replies[behind], None))  # noqa: B023
                seconds[behind] += spent
                generated[behind] = sys.maxsize if piece is None else generated[behind] + len(piece)
            plain, drafted = plain + seconds[0], drafted + seconds[1]
            same += replies[0].text == replies[1].text
        speeds = [f"{RUNS * TOKENS / total:.1f}" for total in (plain, drafted)]
        return [engine, request, *speeds, f"{plain / drafted:.2f}", f"{same:.0f} of {RUNS}"]

    with _all_cores():
        models = (
            (engine, open_model(name, LoadOptions("cpu"))) for engine, name in _models().items()
        )
        table(
            "Prompt lookup decoding",
            ["Engine", "Task", "Tokens/s", "With lookup", "Speed-up", "Same text"],
            (line(engine, model, request) for engine, model in models for request in requests),
        )


@contextlib.contextmanager
def _serving(*command: object) -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False)
    with client, subprocess.Popen(list(map(str, [*command, "--port", port])), **quiet) as process:
        try:
            while True:
                assert process.poll() is None, f"{command} has ended"
                with contextlib.suppress(httpx.TransportError):
                    if client.get("/health").is_success:
                        break
                time.sleep(0.2)
            yield client
        finally:
            process.kill()


def _streamed(client: httpx.Client, messages: Any, tokens: int) -> tuple[float, float, str]:
    """The seconds to the first token and from there to the last, and the text."""
    body = {"messages": messages, "max_tokens": tokens, "seed": 7, "stream": True}
    body |= {"ignore_eos": True, "min_p": 0.1, "temperature": 0.8, "top_k": 0, "top_p": 1}
    start, times, text = time.perf_counter(), [], ""
    with client.stream("POST", "/v1/chat/completions", json=body) as reply:
        for line in reply.raise_for_status().iter_lines():
            choices = json.loads(line[6:])["choices"] if line.startswith("data: {") else ()
            if piece := "".join(one["delta"].get("content") or "" for one in choices):
                times.append(time.perf_counter())
                text += piece
    return times[0] - start, times[-1] - times[0], text


def server() -> None:
    """The medians of ten conversations of two turns. TTFT is the time to the first token.

    The overhead is over the bare model, and its target is under 5%. The model is timed after each
    reply and not during it, so that column moves by a few points from run to run.
    """
    ours = [sys.executable, "-m", "logitsieve", "serve", "--device", "cpu", "--model"]
    rows = []
    for engine, name in _models().items():
        commands = {f"logitsieve, {engine}": [*ours, name]}
        if engine == "GGUF":
            commands["llama-server"] = theirs = [LLAMA_SERVER, "-m", name, "-c", 2048, "--offline"]
            commands["llama-server, `--flash-attn off`"] = [*theirs, "--flash-attn", "off"]
        with contextlib.ExitStack() as stack, _all_cores():
            clients = {n: stack.enter_context(_serving(*one)) for n, one in commands.items()}
            model, found = open_model(name, LoadOptions("cpu")), {label: [] for label in clients}
            for run, (label, client) in itertools.product(range(2 * RUNS), clients.items()):
                first = _user_message(f"{_passage(run * 999, 300)}\n\nWhat is this about?")
                cache, ids = model.new_cache(), model.encode(first)
                cache.logits(ids)
                cold, decoding, text = _streamed(client, first, TOKENS)
                more = ids + model.tokenizer.encode(text)[:TOKENS]
                ends = range(len(ids) + 1, len(more))
                bare = _timed(lambda: [cache.logits(more[:n]) for n in ends])[0]  # noqa: B023
                second = [*first, {"role": "assistant", "content": text}, *_user_message("Go on.")]
                step, warm = decoding / (TOKENS - 1), _streamed(client, second, 2)[0]
                found[label].append((1 / step, step / (bare / len(ends)) - 1, cold, warm))
        for label, runs in found.items():
            speed, added, cold, warm = map(statistics.median, zip(*runs, strict=True))
            share = f"{added:+.1%}" if label.startswith("logitsieve") else ""
            rows.append([label, f"{speed:.1f}", share, f"{cold * 1e3:,.0f}", f"{warm * 1e3:,.0f}"])
    header = ["Server", "Tokens/s", "Overhead", "TTFT, first turn, ms", "TTFT, second turn, ms"]
    table("The server", header, rows)
