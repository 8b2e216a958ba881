"""Any site that the user visits can send requests to a local server. These tell them apart."""

import re
from collections.abc import Mapping

LOOPBACK = ("127.0.0.1", "localhost", "::1")
# Any port, so that a forwarded one works.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)


def is_own_host(headers: Mapping[str, str]) -> bool:
    """A foreign name is how DNS rebinding would arrive."""
    return bool(_OWN_HOST.fullmatch(headers.get("host", "")))


def is_from_another_site(headers: Mapping[str, str]) -> bool:
    own_origin = f"http://{headers.get('host', '')}"
    is_foreign = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
    return is_foreign or headers.get("origin", own_origin) != own_origin
