"""Where a farm listens, and how a socket to it is made. Proxy variables are never read."""

import socket
from contextlib import suppress
from urllib.parse import urlsplit

from rollfarm._errors import InvalidInput

DIAL_SECONDS = 20

# A step may be silent for hours, so only TCP can tell that the farm's machine has gone.
_TCP_OPTIONS = {
    "TCP_NODELAY": 1,
    "TCP_KEEPIDLE": 30,
    "TCP_KEEPINTVL": 10,
    "TCP_KEEPCNT": 3,
    "TCP_USER_TIMEOUT": 60_000,
}


class Address:
    def __init__(self, url: str, token: str | None) -> None:
        self.url = url
        self.token = token and token.strip()
        if self.token and not (self.token.isascii() and self.token.isprintable()):
            raise InvalidInput("the token must be printable ASCII")
        self._target = _target(url)

    def headers(self, method: str) -> list[tuple[bytes, bytes]]:
        authority = "localhost" if isinstance(self._target, str) else self.url.split("//")[-1]
        headers = [
            (b":method", b"POST"),
            (b":scheme", b"http"),
            (b":path", f"/rollfarm.v1.Farm/{method}".encode()),
            (b":authority", authority.rstrip("/").encode()),
            (b"content-type", b"application/grpc"),
            (b"te", b"trailers"),
        ]
        if self.token:
            headers.append((b"authorization", f"Bearer {self.token}".encode()))
        return headers

    def dial(self) -> socket.socket:
        if isinstance(self._target, str):
            sock = socket.socket(socket.AF_UNIX)
            try:
                sock.settimeout(DIAL_SECONDS)
                sock.connect(self._target)
            except BaseException:
                sock.close()
                raise
        else:
            sock = socket.create_connection(self._target, DIAL_SECONDS)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _TCP_OPTIONS.items():
                with suppress(AttributeError, OSError):
                    sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        sock.setblocking(False)
        return sock


def _target(url: str) -> str | tuple[str, int]:
    if url.startswith("unix:") and (path := url.removeprefix("unix:").removeprefix("//")):
        return path
    with suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        extras = parts.path.strip("/") or parts.query or parts.fragment or "@" in parts.netloc
        if parts.scheme == "http" and parts.hostname and parts.port and not extras:
            return parts.hostname.encode("idna").decode(), parts.port
    raise InvalidInput(f"the farm's URL must be http://HOST:PORT or unix:PATH, not {url!r}")
