"""Keeps the server to its own page: any site that the user visits can send it requests."""

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from logitsieve.support.sites import is_from_another_site, is_own_host

MAX_BODY_BYTES = 256 * 1024

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class Guard:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        refusal = _refusal(scope) if scope["type"] == "http" else None
        app = self._app if refusal is None else JSONResponse({"error": refusal[1]}, refusal[0])
        await app(scope, receive, send_with_headers)


def _refusal(scope: Scope) -> tuple[int, str] | None:
    headers = Headers(scope=scope)
    if not is_own_host(headers):
        return 403, "the playground answers only as 127.0.0.1 or localhost"
    is_a_link = (scope["method"], scope["path"]) == ("GET", "/")
    if is_from_another_site(headers) and not (
        is_a_link and headers.get("sec-fetch-dest") == "document"
    ):
        return 403, "the playground does not answer other sites"
    if "transfer-encoding" in headers:
        return 411, "a request must state its length"
    if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
        return 413, f"a request is limited to {MAX_BODY_BYTES // 1024} KB"
    return None
