"""Who may ask: by host name, by the site that a browser is on, and by key."""

import hashlib
import hmac
import re
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from logitsieve.server.errors import ApiError

LOOPBACK = ("127.0.0.1", "localhost", "::1")
# Any port, so that a forwarded one works.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Access:
    host: str = "127.0.0.1"
    key: str | None = None
    origins: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.key is not None and not (self.key and all("!" <= c <= "~" for c in self.key)):
            raise ValueError(
                "the key must be made of ASCII letters, digits and signs, with no space"
            )
        if self.key is None and (self.host not in LOOPBACK or "*" in self.origins):
            cause = "--allow-origin *" if self.host in LOOPBACK else f"--host {self.host}"
            raise ValueError(f"{cause} needs a key: set LOGITSIEVE_API_KEY, or give --api-key")
        for origin in self.origins:
            scheme, _, name = origin.partition("://")
            if origin != "*" and not (scheme and name and "/" not in name and "*" not in name):
                raise ValueError(
                    f"--allow-origin must be like http://localhost:3000, not {origin!r}"
                )

    def guarded(self, app: ASGIApp) -> ASGIApp:
        async def check_key(scope: Scope, receive: Receive, send: Send) -> None:
            is_open = scope["path"] == "/health" or self._has_key(Headers(scope=scope))
            message = "the API key is missing or wrong"
            answer = app if is_open else ApiError(message, None, "invalid_api_key", 401).response()
            await answer(scope, receive, send)

        # A browser asks what it may send before it sends a key.
        with_origins = CORSMiddleware(check_key, self.origins, ["GET", "POST"], ["*"])

        async def check_site(scope: Scope, receive: Receive, send: Send) -> None:
            refusal = self.refusal(Headers(scope=scope))
            answer = ApiError(refusal, status=403).response() if refusal else with_origins
            await answer(scope, receive, send)

        return check_site

    def refusal(self, headers: Headers, allows_links: bool = False) -> str | None:
        """Any site that the user visits can send requests to a local server."""
        host = headers.get("host", "")
        if self.host in LOOPBACK and not _OWN_HOST.fullmatch(host):  # As DNS rebinding would come.
            return "this server answers only as 127.0.0.1 or localhost"
        origin, site = headers.get("origin"), headers.get("sec-fetch-site", "none")
        is_own = site in ("none", "same-origin") and origin in (None, f"http://{host}")
        is_link = allows_links and headers.get("sec-fetch-dest") == "document"
        if is_own or is_link or {"*", origin} & {*self.origins}:
            return None
        return "this server does not answer other sites, unless serve's --allow-origin names them"

    def _has_key(self, headers: Headers) -> bool:
        if self.key is None:
            return True
        scheme, _, given = headers.get("authorization", "").partition(" ")
        # Digests have one length, so the time taken does not tell the key's either.
        digests = [hashlib.sha256(text.encode()).digest() for text in (given.strip(), self.key)]
        return hmac.compare_digest(digests[0], digests[1]) and scheme.lower() == "bearer"
