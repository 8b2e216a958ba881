"""The socket that `play` and `serve` listen on. It opens first, so a taken port fails at once."""

import socket

HOST = "127.0.0.1"


def listening(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        reason = (error.strerror or "").partition(" (while")[0]
        hint = "--port 0" if host == HOST else "--port 0, or another --host"
        place = f"port {port}" if host == HOST else f"port {port} of {host}"
        raise ValueError(f"cannot listen on {place} ({reason}): try {hint}") from None
    # Without this, each answer's body can wait 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
