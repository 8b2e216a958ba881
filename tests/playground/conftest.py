"""The real server on the tiny model, in this process so that tests can watch the model."""

import socket
import threading

import pytest
import uvicorn

from logitsieve.playground.app import make_app
from logitsieve.playground.clipboard import Launch
from logitsieve.playground.loading import Loader


@pytest.fixture(scope="module")
def serve():
    """Gives a server's address, and its loader, which has not started."""
    running = []

    def start(model, **options):
        launch = Launch(model, "cpu", chain="Ban([0]) | TopK(5) | Temperature(0.8)", **options)
        loader, listener = Loader(launch, print), socket.create_server(("127.0.0.1", 0))
        server = uvicorn.Server(uvicorn.Config(make_app(launch, loader), log_level="error"))
        running.append((server, threading.Thread(target=server.run, args=[[listener]])))
        running[-1][1].start()
        return f"http://127.0.0.1:{listener.getsockname()[1]}", loader

    yield start
    for server, thread in running:
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def address(serve, model_folder):
    address, loader = serve(model_folder)
    loader.run()
    return address
