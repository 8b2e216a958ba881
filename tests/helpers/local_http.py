"""A real HTTP server on loopback, whose replies come from a function."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


@contextlib.contextmanager
def listening(respond):
    """`respond` takes and returns what `httpx.MockTransport`'s handler does. Yields the address."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            url = f"http://127.0.0.1{self.path}"
            request = httpx.Request(
                self.command, url, headers=self.headers.items(), content=content
            )
            response = respond(request)
            with contextlib.suppress(ConnectionError):
                self.send_response(response.status_code)
                for name, value in response.headers.items():
                    if name != "transfer-encoding":
                        self.send_header(name, value)
                self.end_headers()
                for chunk in response.stream:
                    self.wfile.write(chunk)

        def do_GET(self):
            self.do_POST()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


def failing_after(count, server, fail):
    """A handler that is `server` for some requests, and `fail` from then on."""
    return lambda request: (server if len(server.bodies) < count else fail)(request)
