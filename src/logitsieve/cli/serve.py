"""`logitsieve serve`."""

from typing import Annotated

import typer

from logitsieve.cli import constraints, options
from logitsieve.cli.chain_source import ChosenChain
from logitsieve.cli.listening import HOST, address_of, listening
from logitsieve.cli.output import say
from logitsieve.generation.loading import load_runner
from logitsieve.generation.task import checked_chain, load_kernels
from logitsieve.support.extras import require


def serve(
    model: options.ModelName = options.DEFAULT_MODEL,
    chain: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT",
            help="The stages, joined by |. Only a request's own chain overrides them.",
            show_default="each request's sampling fields",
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
    draft: options.DraftName = None,
    negative_prompt: options.NegativePrompt = None,
    cache_mb: Annotated[
        int, typer.Option(min=0, metavar="N", help="Memory for conversations between their turns.")
    ] = 2048,
    plugins: options.Plugins = None,
    device: options.Device = None,
) -> None:
    """Answer chat apps and other clients of OpenAI's API, with any chain."""
    for name in ("fastapi", "uvicorn"):
        require(name, "serve")
    from logitsieve.server.access import Access
    from logitsieve.server.app import Server
    from logitsieve.server.chains import Choice
    from logitsieve.server.orders import Setup

    access = Access(host, api_key, tuple(one.lower().removesuffix("/") for one in origins or ()))
    has_chain = chain is not None or settings is not None
    if plugins and chain is None:
        raise ValueError("--plugin goes with --chain: a request cannot name a plugin's stages")
    chosen = ChosenChain(chain, settings, engine, pick, plugins, negative_prompt)
    phrases = tuple(constraints.read_phrases(avoid, avoid_files))
    with listening(host, port) as listener:
        loaded, choice = load_runner(model, device), None
        if has_chain:
            with_ids = chosen.with_ids(loaded.texts, model, loaded.end_tokens_for(is_chat=True))
            choice = Choice(
                chosen.shown, checked_chain(loaded, with_ids, negative_prompt is not None)
            )
        drafter = constraints.load_draft(draft, loaded, device)
        setup = Setup(loaded, choice, chosen.seed, phrases, drafter, negative_prompt)
        load_kernels(loaded)
        if not loaded.has_chat_template:
            say("note: this model has no chat template, so only /v1/completions will work")
        shown = (chosen.shown or "(empty)") if has_chain else "from each request's sampling fields"
        say(f"model: {model}\nchain: {shown}")
        print(f"{address_of(listener)}/v1", flush=True)
        say("Press Ctrl+C to stop.")
        Server(setup, access, cache_mb * 2**20).run([listener])
