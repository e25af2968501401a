"""Where a farm listens, and how a socket to it is made. Proxy variables are never read."""

import os
import socket
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from rollfarm._errors import InvalidInput

if TYPE_CHECKING:
    import ssl

    from rollfarm._transport.tls import Session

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
    def __init__(self, url: str, token: str | None, ca_file: str | None = None) -> None:
        self.url = url
        self.token = token and token.strip()
        if self.token and not (self.token.isascii() and self.token.isprintable()):
            raise InvalidInput("the token must be printable ASCII")
        self._target = _target(url)
        self._secure = url.lower().startswith("https://")
        # The file's text, since a copy may be on a machine that lacks the file.
        self._authorities: str | None = None
        self._trust: dict[int, ssl.SSLContext] = {}
        if self._secure and ca_file:
            from rollfarm._transport import tls

            self._authorities = tls.read_authorities(ca_file)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_trust": {}}

    def headers(self, method: str) -> list[tuple[bytes, bytes]]:
        authority = "localhost" if isinstance(self._target, str) else self.url.split("//")[-1]
        headers = [
            (b":method", b"POST"),
            (b":scheme", b"https" if self._secure else b"http"),
            (b":path", f"/rollfarm.v1.Farm/{method}".encode()),
            (b":authority", authority.rstrip("/").encode()),
            (b"content-type", b"application/grpc"),
            (b"te", b"trailers"),
        ]
        if self.token:
            headers.append((b"authorization", f"Bearer {self.token}".encode()))
        return headers

    def dial(self) -> "tuple[socket.socket, socket.socket | Session]":
        """A socket to wait on, and what to send and receive through."""
        sock = self._connect()
        try:
            wire = self._encrypt(sock) if self._secure else sock
            sock.setblocking(False)
        except BaseException:
            sock.close()
            raise
        return sock, wire

    def _encrypt(self, sock: socket.socket) -> "Session":
        from rollfarm._transport import tls

        # By process: another thread may have held the context's lock at a fork.
        if (pid := os.getpid()) not in self._trust:
            self._trust[pid] = tls.context(self._authorities)
        return tls.Session(sock, self._trust[pid], self._target[0], self.url)

    def _connect(self) -> socket.socket:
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
        return sock


def _target(url: str) -> str | tuple[str, int]:
    if url.startswith("unix:") and (path := url.removeprefix("unix:").removeprefix("//")):
        return path
    with suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        extras = parts.path.strip("/") or parts.query or parts.fragment or "@" in parts.netloc
        port = 443 if parts.scheme == "https" and parts.port is None else parts.port
        if parts.scheme in ("http", "https") and parts.hostname and port and not extras:
            return parts.hostname.encode("idna").decode(), port
    raise InvalidInput(f"the farm's URL must be http(s)://HOST:PORT or unix:PATH, not {url!r}")
