"""`logitsieve serve`, and the socket that it and `play` listen on."""

import socket
from typing import Annotated

import typer

from logitsieve.cli import constraints, options
from logitsieve.cli.chosen_chain import ChosenChain
from logitsieve.cli.output import say
from logitsieve.generation.chains import with_thinking
from logitsieve.generation.chat_options import template_variables
from logitsieve.generation.loading import open_model
from logitsieve.generation.messages import ChatOptions, ToolUse
from logitsieve.generation.model import LoadOptions
from logitsieve.generation.request import checked_chain, load_kernels
from logitsieve.support.extras import require

HOST = "127.0.0.1"


def serve(
    model: options.ModelName = options.DEFAULT_MODEL,
    chain: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT",
            help="The stages, joined by |. Only a request's own chain overrides them.",
            show_default="each request's sampling fields, over the model's own settings",
        ),
    ] = None,
    settings: options.SettingsOption = None,
    engine: options.Engine = None,
    pick: options.Pick = None,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but this machine's own needs a key.")
    ] = HOST,
    port: options.Port = 8432,
    api_key: Annotated[
        str | None,
        typer.Option(metavar="KEY", envvar="LOGITSIEVE_API_KEY", help="What clients must send."),
    ] = None,
    origins: Annotated[
        list[str] | None,
        typer.Option(
            "--allow-origin", metavar="URL", help="A site whose pages may call the server."
        ),
    ] = None,
    avoid: options.Avoid = None,
    avoid_files: options.AvoidFiles = None,
    thinking: options.Thinking = None,
    thinking_chain: options.ThinkingChain = None,
    thinking_budget: options.ThinkingBudget = None,
    draft: options.DraftName = None,
    negative_prompt: options.NegativePrompt = None,
    cache_mb: Annotated[
        int, typer.Option(min=0, metavar="N", help="Memory for conversations between their turns.")
    ] = 2048,
    plugins: options.Plugins = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    context_size: options.ContextSize = None,
    gpu_layers: options.GpuLayers = None,
    threads: options.Threads = None,
) -> None:
    """Answer chat apps and other clients of OpenAI's API, with any chain."""
    for name in ("fastapi", "uvicorn"):
        require(name, "serve")
    from logitsieve.server.access import Access
    from logitsieve.server.app import Server
    from logitsieve.server.chains import ResolvedChain
    from logitsieve.server.parsing import ServerConfig

    access = Access(host, api_key, tuple(one.lower().removesuffix("/") for one in origins or ()))
    if plugins and chain is None and thinking_chain is None:
        raise ValueError("--plugin goes with --chain: a request cannot name a plugin's stages")
    chosen = ChosenChain(
        chain, settings, engine, pick, plugins, negative_prompt, thinking_chain, thinking_budget
    )
    phrases = tuple(constraints.read_phrases(avoid, avoid_files))
    mode = options.read_thinking(thinking)
    loading = LoadOptions(device, dtype, context_size, gpu_layers, threads)
    with listening(host, port) as listener:
        loaded, inside = open_model(model, loading), chosen.thinking.chain
        with_ids = chosen.for_model(loaded, is_chat=True, default="")
        choice = ResolvedChain(chosen.shown, with_ids) if chosen.is_given else None
        # A mistake in the options is told now, and not to the first client.
        whole = with_thinking(loaded, with_ids, chosen.thinking)
        checked_chain(loaded, whole, negative_prompt is not None)
        if mode is not None:
            template_variables(loaded.chat_template, ChatOptions(mode), ToolUse())
        config = ServerConfig(
            loaded,
            choice,
            chosen.seed,
            phrases,
            constraints.load_draft(draft, loaded, loading),
            negative_prompt,
            mode,
            None if inside is None else ResolvedChain(inside, loaded.texts.resolve(inside)),
            thinking_budget,
            say,
        )
        load_kernels(loaded)
        if not loaded.has_chat_template:
            say("note: this model has no chat template, so only /v1/completions will work")
        say(f"model: {model}\n{chosen.described(loaded)}")
        if not chosen.is_given:
            say("Each request's sampling fields override these settings, one by one.")
        print(f"{address_of(listener)}/v1", flush=True)
        say("Press Ctrl+C to stop.")
        Server(config, access, cache_mb * 2**20).run([listener])


def listening(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        reason = (error.strerror or "").partition(" (while")[0]
        hint = "--port 0" if host == HOST else "--port 0, or another --host"
        where = f"port {port}" if host == HOST else f"port {port} of {host}"
        raise ValueError(f"cannot listen on {where} ({reason}): try {hint}") from None
    # Without this, each answer's body can wait 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
