"""The real server on the tiny model, in this process so that tests can watch the model."""

import shutil
import socket
import threading
import time
from urllib.parse import urlencode

import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright

from logitsieve.generation.model import LoadOptions
from logitsieve.playground.app import make_app
from logitsieve.playground.config import PlaygroundConfig
from logitsieve.playground.loading import ModelLoader
from logitsieve.playground.stepper import TextStepper

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


class Server:
    """Its model is not loaded until `loader.run()`."""

    def __init__(self, model, port=0, **options):
        config = PlaygroundConfig(
            model, LoadOptions("cpu"), chain="Ban([0]) | TopK(5) | Temperature(0.8)", **options
        )
        self.loader, listener = (
            ModelLoader(config, print),
            socket.create_server(("127.0.0.1", port)),
        )
        self.port = listener.getsockname()[1]
        self.address = f"http://127.0.0.1:{self.port}"
        app = make_app(config, self.loader)
        self._server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
        self._thread = threading.Thread(target=self._server.run, args=[[listener]], daemon=True)
        self._thread.start()

    def stop(self):
        self._server.should_exit = True
        self._thread.join()


@pytest.fixture(scope="module")
def serve():
    running = []

    def start(model, ready=True, **options):
        running.append(server := Server(model, **options))
        if ready:
            server.loader.run()
        return server

    yield start
    for server in running:
        server.stop()


@pytest.fixture(scope="module")
def address(serve, model_folder):
    return serve(model_folder).address


@pytest.fixture(scope="module")
def playwright():
    with sync_playwright() as playwright:
        yield playwright


@pytest.fixture(scope="module")
def browser(playwright):
    return playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture
def visit(browser, address):
    """Opens a tab. A script's error, or a request to anywhere else, fails the test."""
    context, errors = browser.new_context(permissions=["clipboard-read", "clipboard-write"]), []
    context.on("weberror", lambda event: errors.append(event.error))
    context.on("request", lambda r: r.url.startswith("http://127.0.0.1:") or errors.append(r.url))
    context.on("console", lambda m: "Content Security" in m.text and errors.append(m.text))

    def open_tab(url=None, **state):
        page = context.new_page()
        page.goto((url or f"{address}/") + f"#{urlencode(state)}" * bool(state))
        if url is None:
            expect(page.locator(".charts").first).to_have_attribute("aria-busy", "false")
        return page

    yield open_tab
    context.close()
    assert errors == []


@pytest.fixture
def slow_down(monkeypatch):
    """Makes each step take some seconds."""
    step = TextStepper.step
    return lambda seconds: monkeypatch.setattr(
        TextStepper, "step", lambda *given: time.sleep(seconds) or step(*given)
    )
