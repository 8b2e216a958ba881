"""`logitsieve generate`."""

import time
from typing import Annotated

import typer

from logitsieve.cli import constraints, options
from logitsieve.cli.chain_source import ChosenChain
from logitsieve.cli.output import say
from logitsieve.cli.writing import write
from logitsieve.generation.loading import load_runner
from logitsieve.generation.loop import Loop
from logitsieve.generation.task import load_kernels, make_task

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
    max_tokens: options.MaxTokens = 200,
    chat_template: options.ChatTemplate = True,
    system: options.System = None,
    stop: options.Stop = None,
    avoid: options.Avoid = None,
    avoid_files: options.AvoidFiles = None,
    schema: options.Schema = None,
    draft: options.DraftName = None,
    negative_prompt: options.NegativePrompt = None,
    explain: options.Explain = False,
    plugins: options.Plugins = None,
    device: options.Device = None,
) -> None:
    """Have a model write text. Only the text goes to stdout."""
    prompt = options.read_prompt(prompt, settings)
    chosen = ChosenChain(chain, settings, engine, pick, plugins, negative_prompt)
    seed = options.chosen_seed(chosen.seed if seed is None else seed)
    phrases, shape = constraints.read_phrases(avoid, avoid_files), constraints.read_schema(schema)
    loaded = load_runner(model, device)
    against = None
    if negative_prompt is not None:
        against = loaded.as_prompt(negative_prompt, chat_template, system)
    task = make_task(
        loaded,
        loaded.as_prompt(prompt, chat_template, system),
        chosen.with_ids(loaded.texts, model, loaded.end_tokens_for(chat_template)),
        seed=seed,
        max_tokens=max_tokens,
        stop=stop,
        avoid=phrases,
        schema=shape,
        draft=constraints.load_draft(draft, loaded, device),
        negative_prompt=against,
    )
    say(f"chain: {chosen.shown or '(empty)'}\nseed: {seed}")
    if max_tokens:
        load_kernels(loaded)
    loop, started = Loop(task), time.perf_counter()
    write(loop, explain)
    elapsed = time.perf_counter() - started
    if count := len(loop.decoder.tokens):
        say(
            f"{count} tokens, {count / elapsed:.1f} tokens/s; "
            f"sampling took {loop.decoder.sampling_seconds / elapsed:.2%} of the time"
        )
