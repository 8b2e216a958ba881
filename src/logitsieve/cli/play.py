"""`logitsieve play`."""

import os
import socket
import threading
import webbrowser
from typing import Annotated

import typer

from logitsieve.cli import options
from logitsieve.cli.output import say
from logitsieve.support.extras import require

HOST = "127.0.0.1"


def play(
    model: options.ModelName = options.DEFAULT_MODEL,
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any free one.")
    ] = 8431,
    browser: Annotated[bool, typer.Option(help="Open the page.")] = True,
    device: options.Device = None,
    plugins: options.Plugins = None,
) -> None:
    """See what a chain does to a live model, on a local page."""
    uvicorn, *_ = (require(name, "play") for name in ("uvicorn", "fastapi", "cachetools"))
    from logitsieve.playground.app import make_app
    from logitsieve.playground.clipboard import Launch
    from logitsieve.playground.loading import Loader

    stages = options.load_plugins(plugins)
    launch = Launch(model, device, plugins or (), stages, options.DEFAULT_CHAIN)
    loader = Loader(launch, say)
    config = uvicorn.Config(make_app(launch, loader), log_level="warning", ws="none")
    with _listening(port) as listener:
        address = f"http://{HOST}:{listener.getsockname()[1]}/"
        print(address, flush=True)
        say("Press Ctrl+C to stop.")
        loader.start()
        if browser:  # A browser in the terminal would not return until it is closed.
            threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
        uvicorn.Server(config).run([listener])


def _listening(port: int) -> socket.socket:
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise ValueError(f"cannot listen on port {port} ({reason}): try --port 0") from None
    # Without this, each answer's body can wait 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
