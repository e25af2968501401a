"""A TCP relay on loopback that a test can unplug."""

import socket
import threading
from contextlib import suppress


class Cable:
    def __init__(self, url, path=None):
        """With `path`, its near end is a Unix socket, which other network namespaces can reach."""
        self._target = ("127.0.0.1", int(url.rpartition(":")[2]))
        near, family = (path, socket.AF_UNIX) if path else (("127.0.0.1", 0), socket.AF_INET)
        self._listener = socket.create_server(near, family=family)
        self._lock, self._sockets = threading.Lock(), []
        self.url = f"unix:{path}" if path else f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.plugged = True
        self.lose_replies = False
        """Puts what the dialling end sends in `lost`, while the connection stays up."""
        self.lost = b""
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                with self._lock:
                    if not self.plugged:
                        near.close()
                        continue
                    far = socket.create_connection(self._target)
                    self._sockets += [near, far]
                for ends in [(near, far, True), (far, near, False)]:
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink, from_dialler):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if from_dialler and self.lose_replies:
                    self.lost += data
                else:
                    sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def unplug(self):
        with self._lock:
            self.plugged = False
            while self._sockets:
                with self._sockets.pop() as end, suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)

    def plug(self):
        self.plugged, self.lose_replies = True, False

    def close(self):
        self.unplug()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
