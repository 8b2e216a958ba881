"""`logitsieve generate`, and printing a reply, which `chat` does too."""

import threading
import time
from typing import Annotated

import typer

from logitsieve.chain import Chain
from logitsieve.cli import constraints, options
from logitsieve.cli.chosen_chain import ChosenChain
from logitsieve.cli.output import say, say_dimmed
from logitsieve.explaining import Explanation
from logitsieve.explaining.explanation import rename_stages
from logitsieve.generation.loading import open_model
from logitsieve.generation.loop import GenerationLoop
from logitsieve.generation.messages import ChatOptions
from logitsieve.generation.model import LoadOptions
from logitsieve.generation.request import load_kernels, make_request
from logitsieve.plan.queries import stage_names
from logitsieve.support.terminal import inert

DEFAULT_PROMPT = "Write a short paragraph about a lighthouse."


def generate(
    prompt: Annotated[
        str, typer.Argument(help="What to answer or continue; - reads stdin.")
    ] = DEFAULT_PROMPT,
    chain: options.ChainOrModels = None,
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
    thinking: options.Thinking = None,
    thinking_chain: options.ThinkingChain = None,
    thinking_budget: options.ThinkingBudget = None,
    draft: options.DraftName = None,
    negative_prompt: options.NegativePrompt = None,
    explain: options.Explain = False,
    plugins: options.Plugins = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    context_size: options.ContextSize = None,
    gpu_layers: options.GpuLayers = None,
    threads: options.Threads = None,
) -> None:
    """Have a model write text. Only the answer goes to stdout."""
    prompt = options.read_prompt(prompt, settings)
    chosen = ChosenChain(
        chain, settings, engine, pick, plugins, negative_prompt, thinking_chain, thinking_budget
    )
    seed = options.chosen_seed(chosen.seed if seed is None else seed)
    phrases, shape = constraints.read_phrases(avoid, avoid_files), constraints.read_schema(schema)
    chat = ChatOptions(options.read_thinking(thinking))
    loading = LoadOptions(device, dtype, context_size, gpu_layers, threads)
    loaded = open_model(model, loading)
    against = None
    if negative_prompt is not None:
        against = loaded.as_prompt(negative_prompt, chat_template, system)
    request = make_request(
        loaded,
        loaded.as_prompt(prompt, chat_template, system),
        chosen.for_model(loaded, chat_template),
        seed=seed,
        max_tokens=max_tokens,
        stop=stop,
        avoid=phrases,
        schema=shape,
        draft=constraints.load_draft(draft, loaded, loading),
        negative_prompt=against,
        chat=chat,
        thinking=chosen.thinking,
    )
    say(f"{chosen.described(loaded)}\nseed: {seed}")
    if max_tokens:
        load_kernels(loaded)
    loop, started = GenerationLoop(request), time.perf_counter()
    print_reply(loop, chosen.whole(loaded) if explain else None)
    elapsed = time.perf_counter() - started
    if count := len(loop.sampler.tokens):
        say(
            f"{count} tokens, {count / elapsed:.1f} tokens/s; "
            f"sampling took {loop.sampler.sampling_seconds / elapsed:.2%} of the time"
        )


def explained(loop: GenerationLoop, position: int, shown: Chain) -> Explanation:
    """`shown` is the chain with words for its ids."""
    report = loop.sampler.explain(position, loop.request.model.tokenizer)
    rename_stages(report, stage_names(shown))
    return report


def print_reply(
    loop: GenerationLoop, explain: Chain | None, stop: threading.Event | None = None
) -> None:
    """Print the answer as it comes, and the reasoning on stderr, until it ends or `stop` is set.

    Each step is explained if `explain` is given, as the chain that the user wrote.
    """
    if explain is not None:
        loop.on_draw = lambda at: say(f"\n{explained(loop, at, explain)}")
    shown, is_thinking = 0, False
    while not (loop.finish_reason or (stop and stop.is_set())):
        piece = loop.step()
        if thought := loop.reasoning[shown:]:
            say_dimmed(thought)
            shown, is_thinking = len(loop.reasoning), True
        if piece:
            if is_thinking:
                say("\n")
            print(inert(piece), end="", flush=True)
            is_thinking = False
    if is_thinking:
        say("")
    print(flush=True)
    request = loop.request
    if loop.finish_reason == "length" and loop.reasoning and not loop.text:
        say("the model had not begun its answer: raise --max-tokens, or set --thinking-budget")
    if loop.finish_reason == "length" and request.limit != request.max_tokens:
        say(f"stopped at the end of the model's context, {request.model.context_size:,} tokens")
    if loop.finish_reason and request.grammar and not loop.is_whole:
        cause = "a stop string" if loop.finish_reason == "stop" else "the limit on tokens"
        say(f"the JSON is unfinished, because of {cause}")
