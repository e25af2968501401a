"""A TCP relay on loopback between a client and its farm, whose connections a test can break."""

import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit


class Relay:
    def __init__(self, url):
        self.lead_to(url)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.accepted = 0
        self.cuts = 0
        self._sockets = []
        self._trigger = None
        threading.Thread(target=self._accept, daemon=True).start()

    def lead_to(self, url):
        """For new connections."""
        self._farm = ("127.0.0.1", urlsplit(url).port)

    def cut(self):
        """Breaks every open connection. New ones still work."""
        self.cuts += 1
        while self._sockets:
            with suppress(OSError, IndexError):
                self._sockets.pop().shutdown(socket.SHUT_RDWR)

    def cut_at(self, text):
        """Cuts once, in place of passing on the next data that holds `text`, either way."""
        self._trigger = text

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self.cut()

    def _accept(self):
        with suppress(OSError), self._listener:
            while True:
                near = self._listener.accept()[0]
                far = socket.create_connection(self._farm)
                self.accepted += 1
                self._sockets += [near, far]
                for ends in (near, far), (far, near):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, sink):
        with suppress(OSError), source:
            while data := source.recv(1 << 16):
                if (trigger := self._trigger) and trigger in data:
                    self._trigger = None
                    self.cut()
                    return
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
