"""`logitsieve generate`."""

import time
from typing import Annotated, Any

import typer

from logitsieve.cli import options
from logitsieve.cli.chain_source import ChosenChain
from logitsieve.cli.output import say
from logitsieve.generation import Continuation, load_model
from logitsieve.sampler import Sampler
from logitsieve.sampling import sample
from logitsieve.support.terminal import inert

DEFAULT_PROMPT = "Write a short paragraph about a lighthouse."


def generate(
    prompt: Annotated[
        str, typer.Argument(help="What to answer or continue; - reads stdin.")
    ] = DEFAULT_PROMPT,
    chain: options.ChainText = None,
    settings: options.SettingsOption = None,
    engine: options.Engine = None,
    pick: options.Pick = None,
    model: options.ModelName = options.DEFAULT_MODEL,
    seed: options.Seed = None,
    max_tokens: Annotated[
        int, typer.Option(min=0, metavar="N", help="Stop after this many.")
    ] = 200,
    chat_template: options.ChatTemplate = True,
    negative_prompt: options.NegativePrompt = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Explain each step on stderr.")
    ] = False,
    plugins: options.Plugins = None,
    device: options.Device = None,
) -> None:
    """Have a model write text. Only the text goes to stdout."""
    prompt = options.read_prompt(prompt, settings)
    chosen = ChosenChain(chain, settings, engine, pick, plugins, negative_prompt)
    seed = options.chosen_seed(chosen.seed if seed is None else seed)
    loaded = load_model(model, device, max_tokens)
    prompts = [loaded.encode(prompt, chat_template)]
    if negative_prompt is not None:
        prompts.append(loaded.encode(negative_prompt, chat_template, "negative prompt"))
    sampler = Sampler(chosen.with_ids(loaded.tokenizer, model), seed=seed, prompt=prompts[0])
    say(f"chain: {chosen.shown or '(empty)'}\nseed: {seed}")

    room = loaded.context_size - max(map(len, prompts))
    texts = [Continuation(loaded, ids) for ids in prompts]
    writer = _TextWriter(loaded.tokenizer, prompts[0])
    started, sampling = time.perf_counter(), 0.0
    for _ in range(min(max_tokens, room)):
        logits, *others = (text.logits() for text in texts)
        negative = others[0] if others else None
        if not sampler.step:
            started += _load_kernels(logits)
        if explain:
            say(f"\n{sampler.explain(logits, negative=negative, tokenizer=loaded.tokenizer)}")
        before = time.perf_counter()
        token = int(sampler(logits, negative=negative))
        sampling += time.perf_counter() - before
        if loaded.is_end(token):
            break
        writer.add(token)
        for text in texts:
            text.add(token)
    elapsed = time.perf_counter() - started
    writer.finish()
    if sampler.step == room < max_tokens:
        say(f"stopped at the end of the model's context, {loaded.context_size:,} tokens")
    if sampler.step:
        say(
            f"{sampler.step} tokens, {sampler.step / elapsed:.1f} tokens/s; "
            f"sampling took {sampling / elapsed:.2%} of the time"
        )


def _load_kernels(logits: Any) -> float:
    """Give the seconds that it took, which are no part of the speed of writing."""
    started = time.perf_counter()
    sample(logits, "", on_invalid="flag")
    return time.perf_counter() - started


class _TextWriter:
    """Writes text as it comes. A token's text depends on its neighbours, so some are kept."""

    def __init__(self, tokenizer: Any, prompt: list[int]) -> None:
        self._tokenizer, self._ids, self._written = tokenizer, prompt[-1:], 1

    def add(self, token: int) -> None:
        self._ids.append(token)
        text = self._unwritten()
        if text and not text.endswith("\ufffd"):  # Else the rest of a character is still to come.
            print(inert(text), end="", flush=True)
            self._ids = self._ids[self._written :]
            self._written = len(self._ids)

    def finish(self) -> None:
        print(inert(self._unwritten()), flush=True)

    def _unwritten(self) -> str:
        written, everything = (
            self._tokenizer.decode(
                ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            for ids in (self._ids[: self._written], self._ids)
        )
        return str(everything[len(written) :])
