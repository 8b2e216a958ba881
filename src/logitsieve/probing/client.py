"""HTTP to one address: no proxy, no redirect, and a bound on every wait and every reply."""

import email.utils
import json
import math
import os
import re
import ssl
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlsplit

from logitsieve.support.extras import require
from logitsieve.support.terminal import visible

if TYPE_CHECKING:
    import httpx

MAX_REPLY_BYTES = 2**23
MAX_RETRIES = 5
MAX_WAIT, MAX_TOTAL_WAIT = 60, 300
_LONGEST_QUOTE = 200


class ServerError(OSError):
    """The server gave no usable reply."""


class StatusError(ServerError):
    """The server answered with an error status, so it generated nothing."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_refusal(self) -> bool:
        return self.status in (400, 422, 501)


def base_address(url: str) -> tuple[str, str]:
    """The root of the API, and the query string. A whole route or a bare host will also do.

    >>> base_address("http://localhost:8080"), base_address("http://localhost:11434/api/chat")
    (('http://localhost:8080/v1', ''), ('http://localhost:11434/api', ''))
    """
    # No message repeats the address, which may hold a secret.
    try:
        parts = urlsplit(url.strip())
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not url.strip().isprintable():
        raise ValueError("the server's address must look like http://127.0.0.1:8080/v1")
    if "@" in parts.netloc:
        raise ValueError("the address must hold no password: give a key with --api-key-env")
    route = r"(?:/chat)?/completions$|(?<=/api)/(?:chat|generate)$"
    path = re.sub(route, "", parts.path.rstrip("/") or "/v1")
    return f"{parts.scheme}://{parts.netloc}{path}", parts.query


def _key_from(variable: str) -> str:
    # What does not look like a variable's name may be the key itself.
    name = variable if re.fullmatch(r"[A-Z][A-Z0-9]*(_[A-Z0-9]+)+", variable) else "for the key"
    if not (key := os.environ.get(variable, "").strip()):
        raise ValueError(f"the environment variable {name} is not set, or is empty")
    if not (key.isascii() and key.isprintable()):
        raise ValueError(f"the environment variable {name} has characters that no key can have")
    return key


class Client:
    def __init__(
        self,
        url: str,
        api_key_env: str | None,
        timeout: float,
        progress: Callable[[str], None],
        transport: "httpx.BaseTransport | None" = None,
    ) -> None:
        require("httpx", "probe")
        import httpx

        if not 0 < timeout < math.inf:
            raise ValueError(f"the timeout must be a positive number of seconds, not {timeout}")
        self.url, self._query = base_address(url)
        self._key = None if api_key_env is None else _key_from(api_key_env)
        self._timeout, self._progress, self._waited = timeout, progress, 0.0
        # A compressed reply could grow past the limit before we had a chance to count it.
        headers = {"Accept-Encoding": "identity", "Cache-Control": "no-cache"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        self._http = httpx.Client(
            headers=headers,
            timeout=timeout,
            follow_redirects=False,
            trust_env=False,
            # The system's certificates, so that a private authority works.
            transport=transport or httpx.HTTPTransport(verify=ssl.create_default_context()),
        )

    def close(self) -> None:
        self._http.close()

    def redact(self, text: str) -> str:
        if self._key:
            in_json = json.dumps(self._key)[1:-1]
            for spelling in (self._key, in_json, in_json.replace("/", "\\/"), quote(self._key, "")):
                text = text.replace(spelling, "[the key]")
        return text

    def quote(self, text: str) -> str:
        """The server's text on one short line, without the key."""
        text = visible(" ".join(self.redact(text)[: 4 * _LONGEST_QUOTE].split()))
        return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."

    def send(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """POST the body, or GET if there is none, and return the reply's JSON."""
        for attempt in range(MAX_RETRIES + 1):
            response, text = self._exchange(route, body)
            status, asked = response.status_code, response.headers.get("Retry-After")
            if attempt == MAX_RETRIES or not (status == 429 or (status == 503 and asked)):
                break
            self._wait(status, _seconds(asked, 2.0**attempt))
        if 300 <= status < 400:
            target = self.quote(response.headers.get("Location", "another address"))
            raise StatusError(status, f"the server redirects to {target}, which was not followed")
        if not response.is_success:
            raise StatusError(status, self._describe(status, route, text))
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise ServerError(f"the reply is not JSON: {self.quote(text) or '(empty)'}") from None

    def _exchange(self, route: str, body: dict[str, Any] | None) -> "tuple[httpx.Response, str]":
        import httpx

        url = self.url + route + (f"?{self._query}" if self._query else "")
        deadline, data = time.monotonic() + self._timeout, bytearray()
        try:
            with self._http.stream("GET" if body is None else "POST", url, json=body) as response:
                if response.headers.get("Content-Encoding", "identity") != "identity":
                    raise ServerError("the reply is compressed, although the request ruled it out")
                for chunk in response.iter_bytes():
                    data += chunk
                    if len(data) > MAX_REPLY_BYTES:
                        raise ServerError(
                            f"the reply is too large: over {MAX_REPLY_BYTES >> 20} MB"
                        )
                    if time.monotonic() > deadline:  # httpx only limits the wait for each chunk.
                        raise httpx.ReadTimeout("")
        except httpx.TimeoutException:
            raise ServerError(f"the request timed out after {self._timeout:g} s") from None
        except (httpx.ConnectError, httpx.InvalidURL) as error:
            raise ServerError(
                f"could not connect to {self.url}: {self.quote(str(error))}"
            ) from None
        except httpx.HTTPError as error:
            raise ServerError(f"the connection failed: {self.quote(str(error))}") from None
        return response, data.decode("utf-8-sig", errors="replace")

    def _wait(self, status: int, seconds: float) -> None:
        self._waited += seconds
        if seconds > MAX_WAIT or self._waited > MAX_TOTAL_WAIT:
            raise StatusError(
                429,
                f"the server is busy (status {status}) and asks for a wait of {seconds:.0f} s, but "
                f"a probe waits at most {MAX_WAIT} s at a time and {MAX_TOTAL_WAIT} s in all",
            )
        self._progress(f"The server is busy (status {status}): waiting {seconds:.3g} s")
        time.sleep(seconds)

    def _describe(self, status: int, route: str, text: str) -> str:
        try:
            error = json.loads(text)["error"]
            text = str(error["message"] if isinstance(error, dict) else error)
        except (ValueError, KeyError, TypeError, RecursionError):
            pass  # The whole body is then the best description.
        message = f"status {status}: {self.quote(text) or '(no message)'}"
        if status in (401, 403) and not self._key:
            return f"{message} (to send a key, name its variable with --api-key-env)"
        if status == 429:
            return f"{message} (after {MAX_RETRIES} retries)"
        return f"{message} (from {self.url}{route})" if status in (404, 405) else message


def _seconds(retry_after: str | None, default: float) -> float:
    """Retry-After is either a number of seconds or a date."""
    if retry_after and re.fullmatch(r"\d+(\.\d*)?", retry_after):
        return float(retry_after)
    try:
        return max(
            0, email.utils.parsedate_to_datetime(retry_after or "").timestamp() - time.time()
        )
    except (ValueError, OverflowError):
        return default
