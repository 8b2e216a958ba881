"""`logitsieve chat`."""

import codecs
import functools
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from logitsieve.cli import constraints, options
from logitsieve.cli.chosen_chain import ChosenChain
from logitsieve.cli.conversation import COMMANDS, Conversation
from logitsieve.cli.options import decoded
from logitsieve.cli.output import say
from logitsieve.generation.loading import open_model
from logitsieve.generation.model import LoadOptions
from logitsieve.generation.request import load_kernels, make_request
from logitsieve.support.extras import require


def chat(
    chain: options.ChainOrModels = None,
    settings: options.SettingsOption = None,
    engine: options.Engine = None,
    pick: options.Pick = None,
    model: options.ModelName = options.DEFAULT_MODEL,
    seed: options.Seed = None,
    max_tokens: Annotated[
        int, typer.Option(min=1, metavar="N", help="Stop each reply after this many.")
    ] = 1024,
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
    """Talk with a model. From a pipe, each line is a message or a command."""
    if settings == "-":
        raise ValueError("the messages and --settings cannot both come from stdin")
    is_typed = sys.stdin.isatty()
    lines: Iterator[str | bytes] = _typed_lines() if is_typed else _piped_lines()
    chosen = ChosenChain(
        chain, settings, engine, pick, plugins, negative_prompt, thinking_chain, thinking_budget
    )
    seed = options.chosen_seed(chosen.seed if seed is None else seed)
    phrases, shape = constraints.read_phrases(avoid, avoid_files), constraints.read_schema(schema)
    mode = options.read_thinking(thinking)
    loading = LoadOptions(device, dtype, context_size, gpu_layers, threads)
    loaded = open_model(model, loading)
    if not loaded.has_chat_template:
        raise ValueError(f"{model} has no chat template, so it cannot chat: use generate")
    requests = functools.partial(
        make_request,
        loaded,
        max_tokens=max_tokens,
        stop=stop,
        avoid=phrases,
        schema=shape,
        draft=constraints.load_draft(draft, loaded, loading),
    )
    conversation = Conversation(
        loaded, requests, chosen, seed, mode, system, negative_prompt, explain
    )
    load_kernels(loaded)
    say(f"{chosen.described(loaded)}\nseed: {seed}")
    if is_typed:
        say("Type a message, or /help. Ctrl+C stops a reply, and Ctrl+D ends the chat.")
    has_failed = False
    for number, line in enumerate(lines, 1):
        try:
            text = line if isinstance(line, str) else decoded(line, f"line {number} of stdin")
            conversation.take(text)
        except EOFError:
            break
        except KeyboardInterrupt:
            say("\ninterrupted")
        except ValueError as error:
            say(f"error: {error}")
            has_failed = True
    if has_failed and not is_typed:
        raise typer.Exit(1)


def _piped_lines() -> Iterator[bytes]:
    """They are decoded one by one, so that a bad line spoils only itself."""
    for line in sys.stdin.buffer:
        if b"\0" in line or line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            decoded(line, "stdin")  # It raises: in UTF-16, not even the lines can be told apart.
        yield line.rstrip(b"\r\n")


def _typed_lines() -> Iterator[str]:
    toolkit = require("prompt_toolkit", "chat")
    names = toolkit.completion.WordCompleter(list(COMMANDS), sentence=True)
    # The prompt stays on the terminal when the replies go to a file.
    output = toolkit.output.create_output(always_prefer_tty=True)
    session = toolkit.PromptSession(
        "> ", completer=names, complete_while_typing=False, output=output
    )

    def lines() -> Iterator[str]:
        while True:
            try:
                yield session.prompt()
            except KeyboardInterrupt:
                continue
            except EOFError:
                return

    return lines()
