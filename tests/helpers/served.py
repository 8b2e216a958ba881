"""The real server, in this process so that tests can watch the model."""

import asyncio
import contextlib
import json
import socket
import threading
import time

import httpx
import openai

from logitsieve.server.access import Access
from logitsieve.server.app import Server
from logitsieve.server.parsing import ServerConfig

HI = [{"role": "user", "content": "Hi"}]
LETTERS = f"Allow({list(range(65, 91))})"
CHAT = "/v1/chat/completions"


@contextlib.contextmanager
def serving(model, access=None, cache_bytes=2**30, **setup):
    server = Server(ServerConfig(model, **setup), access or Access(), cache_bytes)
    listener = socket.create_server(("127.0.0.1", 0))
    thread = threading.Thread(target=asyncio.run, args=[server.serve([listener])])
    served = Served(server, listener.getsockname()[1])
    thread.start()
    try:
        yield served
    finally:
        served.http.close()
        server.should_exit = True
        thread.join()


class Served:
    def __init__(self, server, port):
        self.server, self.port, address = server, port, f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=address, timeout=60, trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{address}/v1", api_key="k", max_retries=0, http_client=self.http
        )

    def chat(self, messages=HI, extra=None, **fields):
        fields = {"model": self.server._config.model.name, "seed": 7, "max_tokens": 12} | fields
        return self.client.chat.completions.create(messages=messages, extra_body=extra, **fields)

    def hold(self, stream):
        """A request whose client does not read."""
        body = json.dumps({"messages": HI, "stream": stream, "chain": LETTERS})
        connection = socket.create_connection(("127.0.0.1", self.port))
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        return connection

    def wait_for_entries(self, count):
        deadline = time.monotonic() + 30
        while len(self.server._scheduler._entries) != count:
            assert time.monotonic() < deadline
            time.sleep(0.01)
