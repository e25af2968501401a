"""TLS on a non-blocking socket.

`ssl.SSLSocket` will not do: it can raise SIGPIPE, and falls back to plain text while another thread
shuts it down.
"""

import socket
import ssl
from contextlib import suppress

from rollfarm._errors import InvalidInput, Unreachable

_HANDSHAKE_BYTES = 64 << 10
_SEND_BYTES = 256 << 10


def context(authorities: str | None) -> ssl.SSLContext:
    """Trusts these certificates, in PEM, or else the system's."""
    made = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    made.minimum_version = ssl.TLSVersion.TLSv1_2
    made.set_alpn_protocols(["h2"])
    if authorities is None:
        made.load_default_certs()
    else:
        made.load_verify_locations(cadata=authorities)
    return made


def read_authorities(path: str) -> str:
    try:
        # Bundles have comments in any language, and `cadata` takes only ASCII.
        with open(path, encoding="ascii", errors="ignore") as file:
            authorities = file.read()
        context(authorities)
    except (ssl.SSLError, ValueError):
        raise InvalidInput(f"the CA file {path} holds no certificate in PEM") from None
    except OSError as error:
        raise InvalidInput(f"cannot read the CA file {path}: {error.strerror}") from None
    return authorities


class Session:
    """Has the `send` and `recv_into` of the socket that it wraps."""

    def __init__(self, sock: socket.socket, trust: ssl.SSLContext, host: str, url: str) -> None:
        """Shakes hands, for which the socket must still be blocking."""
        self._socket = sock
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = trust.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        # What is left to send of the caller's first `_taken` bytes, encrypted.
        self._sealed = memoryview(b"")
        self._taken = 0
        try:
            self._shake_hands()
        except ssl.SSLCertVerificationError as error:
            raise Unreachable(
                f"the certificate of {url} is not trusted: {error.verify_message}; it must name "
                "that host, and be signed by ca_file=, ROLLFARM_TLS_CA_FILE or the system's roots"
            ) from None
        except ssl.SSLError as error:
            raise Unreachable(
                f"cannot speak TLS with {url} ({error.reason}); is it an http:// farm?"
            ) from None

    def _shake_hands(self) -> None:
        while True:
            with suppress(ssl.SSLWantReadError):
                return self._tls.do_handshake()
            self._socket.sendall(self._outgoing.read(), socket.MSG_NOSIGNAL)
            if not (data := self._socket.recv(_HANDSHAKE_BYTES)):
                raise ConnectionError("it hung up during the TLS handshake")
            self._incoming.write(data)

    def send(self, data: bytearray, flags: int, /) -> int:
        """Counts bytes only once they have left, so the caller must offer the rest again."""
        if not self._sealed:
            self._taken = self._tls.write(data[:_SEND_BYTES])
            self._sealed = memoryview(self._outgoing.read())
        while self._sealed:
            self._sealed = self._sealed[self._socket.send(self._sealed, flags) :]
        return self._taken

    def recv_into(self, buffer: memoryview, /) -> int:
        # With room to spare for a record begun earlier, nothing stays where `poll` cannot see it.
        received = self._socket.recv_into(buffer, len(buffer) // 2)
        self._incoming.write(buffer[:received])
        count = 0
        try:
            while data := self._tls.read(len(buffer) - count):
                buffer[count : count + len(data)] = data
                count += len(data)
        except ssl.SSLWantReadError:
            if received and not count:
                raise BlockingIOError from None
        except ssl.SSLZeroReturnError:
            pass
        return count
