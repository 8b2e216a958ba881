"""`logitsieve play`."""

import threading
import webbrowser
from typing import Annotated

import typer

from logitsieve.cli import options
from logitsieve.cli.output import say
from logitsieve.cli.serve import HOST, address_of, listening
from logitsieve.generation.chains import DEFAULT_CHAIN, ThinkingOptions
from logitsieve.generation.model import LoadOptions
from logitsieve.support.extras import require
from logitsieve.syntax import parse


def play(
    model: options.ModelName = options.DEFAULT_MODEL,
    port: options.Port = 8431,
    browser: Annotated[bool, typer.Option(help="Open the page.")] = True,
    device: options.Device = None,
    dtype: options.Dtype = None,
    context_size: options.ContextSize = None,
    gpu_layers: options.GpuLayers = None,
    threads: options.Threads = None,
    thinking: options.Thinking = None,
    thinking_chain: options.ThinkingChain = None,
    thinking_budget: options.ThinkingBudget = None,
    plugins: options.Plugins = None,
) -> None:
    """See what a chain does to a live model, on a local page."""
    uvicorn, *_ = (require(name, "play") for name in ("uvicorn", "fastapi", "cachetools"))
    from logitsieve.playground.app import make_app
    from logitsieve.playground.config import PlaygroundConfig
    from logitsieve.playground.loading import ModelLoader

    stages = options.load_plugins(plugins)
    loading = LoadOptions(device, dtype, context_size, gpu_layers, threads)
    inside = None if thinking_chain is None else parse(thinking_chain, stages)
    mode, between = options.read_thinking(thinking), ThinkingOptions(inside, thinking_budget)
    config = PlaygroundConfig(model, loading, plugins or (), stages, DEFAULT_CHAIN, mode, between)
    loader = ModelLoader(config, say)
    server_config = uvicorn.Config(make_app(config, loader), log_level="warning", ws="none")
    with listening(HOST, port) as listener:
        address = f"{address_of(listener)}/"
        print(address, flush=True)
        say("Press Ctrl+C to stop.")
        loader.start()
        if browser:  # A browser in the terminal would not return until it is closed.
            threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
        uvicorn.Server(server_config).run([listener])
