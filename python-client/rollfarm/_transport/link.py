"""One HTTP/2 connection on a non-blocking socket. Subclasses say how to wait for it."""

import select
import socket
from abc import ABC, abstractmethod
from contextlib import suppress

from hpack import HPACKError

from rollfarm._errors import Error
from rollfarm._transport import frames
from rollfarm._transport.address import DIAL_SECONDS, Address
from rollfarm._transport.call import Call, Dropped, Unanswered, status_error
from rollfarm._transport.headers import Decoder, Encoder

# The unread windows of all calls must fit in half of the connection's.
_CALLS = 64
_STREAM_WINDOW = 4 << 20
_CONNECTION_WINDOW = frames.MAX_NUMBER
_FRAME_BYTES = 1 << 20
_HEADER_BYTES = 64 << 10
_READ_BYTES = 256 << 10
_UNSENT_BYTES = 256 << 10
_LAST_STREAM_ID = 2**30

_GREETING = (
    frames.PREFACE
    + frames.pack_settings(
        {
            frames.ENABLE_PUSH: 0,
            frames.INITIAL_WINDOW: _STREAM_WINDOW,
            frames.MAX_FRAME_SIZE: _FRAME_BYTES,
        }
    )
    + frames.pack_number(frames.WINDOW_UPDATE, 0, _CONNECTION_WINDOW - frames.DEFAULT_WINDOW)
)


class Link(ABC):
    def __init__(self, address: Address) -> None:
        """Blocks until the farm has greeted us."""
        self.url = address.url
        self.calls: dict[int, Call] = {}
        self.sending: dict[int, Call] = {}
        self.closed = False
        self.draining = False
        self.unsent = bytearray(_GREETING)
        self._unread = bytearray()
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._room = 0
        self._next_id = 1
        self._encoder, self._decoder = Encoder(), Decoder(_HEADER_BYTES)
        # The flags and the start of a block of headers whose end is still to come.
        self._block: tuple[int, bytearray] | None = None
        self._unacknowledged = 0
        # What the farm lets us send: now on the connection, at first on a call, and in one frame.
        self._window = self._call_window = frames.DEFAULT_WINDOW
        self._frame_bytes = frames.DEFAULT_FRAME_SIZE
        try:
            self.socket, self._wire = address.dial()
        except Error:
            # Such as a bad certificate, which no second try will mend.
            raise
        except OSError as error:
            raise Unanswered(f"cannot reach the farm at {self.url}: {error}") from None
        self.poll = select.poll()
        self.poll.register(self.socket, select.POLLIN)
        try:
            self._greet()
        except BaseException:
            self.socket.close()
            raise

    def _greet(self) -> None:
        self.flush()
        while self.closed or not self._room:
            if self.closed or not self.poll.poll(DIAL_SECONDS * 1000):
                raise Unanswered(
                    f"{self.url} does not greet as a farm does; "
                    "is it the gRPC port, and does it need https://?"
                )
            self.read()

    @abstractmethod
    async def wait(self, call: Call) -> None:
        """Returns when the call may have made progress."""

    @abstractmethod
    def release(self, call: Call) -> None:
        """The caller has finished with the call, or given it up."""

    def has_room(self) -> bool:
        return len(self.calls) < self._room and not (self.closed or self.draining)

    def start(self, headers: list[tuple[bytes, bytes]]) -> Call:
        stream = self._next_id
        self._next_id += 2
        self.unsent += frames.pack_headers(stream, self._encoder.encode(headers))
        if stream > _LAST_STREAM_ID:
            self.draining = True
        call = self.calls[stream] = Call(self, stream)
        return call

    def acknowledge(self, call: Call) -> None:
        if call.unacknowledged >= _STREAM_WINDOW // 2 and not self.closed:
            self.unsent += frames.pack_number(frames.WINDOW_UPDATE, call.id, call.unacknowledged)
            call.unacknowledged = 0

    def finish(self, call: Call, error: Error | None, *, reset: bool = True) -> None:
        if self.calls.pop(call.id, None) is None:
            return
        self.sending.pop(call.id, None)
        if reset:
            self.unsent += frames.pack_number(frames.RST_STREAM, call.id, frames.CANCEL)
        call.finish(error)

    def flush(self) -> None:
        """Sends all that flow control and the socket allow, without waiting."""
        while not self.closed:
            if self.sending and len(self.unsent) < _UNSENT_BYTES:
                for call in list(self.sending.values()):
                    self._frame(call)
            if not self.unsent:
                return
            try:
                del self.unsent[: self._wire.send(self.unsent, socket.MSG_NOSIGNAL)]
            except BlockingIOError:
                return
            except OSError:
                # The farm's last words may be unread. Reading finds them, and then the end.
                self.unsent.clear()
                return
            if not (self.unsent or self.sending):
                return

    def _frame(self, call: Call) -> None:
        outbox = call.outbox
        budget = max(0, min(self._window, self._call_window + call.credit, _UNSENT_BYTES))
        while outbox and (budget or not outbox[0]):
            data = outbox.popleft()
            size = min(len(data), budget, self._frame_bytes)
            if size < len(data):
                outbox.appendleft(data[size:])
            flags = frames.END_STREAM if call.ending and not outbox else 0
            if size or flags:
                self.unsent += frames.pack(frames.DATA, flags, call.id, data[:size])
            budget -= size
            self._window -= size
            call.credit -= size
        if not outbox:
            del self.sending[call.id]
            call.wake()

    def read(self) -> None:
        """Takes in what has arrived, without waiting."""
        try:
            count = self._wire.recv_into(self._buffer)
            self._unread += self._buffer[:count]
            for frame in frames.take(self._unread, _FRAME_BYTES):
                self._hear(*frame)
        except BlockingIOError:
            return
        except (OSError, HPACKError, frames.Malformed) as error:
            self.close(str(error))
            return
        if not count:
            self.close("it was closed")

    def _hear(self, kind: int, flags: int, stream: int, payload: bytearray) -> None:
        call = self.calls.get(stream)
        if (kind == frames.CONTINUATION) != (self._block is not None):
            raise frames.Malformed("a block of headers is broken off")
        if kind == frames.DATA:
            self._hear_data(call, flags, payload)
        elif kind == frames.HEADERS:
            self._hear_headers(call, flags, frames.content(kind, flags, payload))
        elif self._block is not None:
            self._hear_headers(call, self._block[0] | flags, self._block[1] + payload)
        elif kind == frames.WINDOW_UPDATE:
            if call:
                call.credit += frames.number(payload)
            elif not stream:
                self._window += frames.number(payload)
        elif kind == frames.RST_STREAM and call:
            lost = self._lost(f"the call was reset with code {frames.number(payload)}")
            self.finish(call, lost, reset=False)
        elif kind == frames.PING and not flags & frames.ACK:
            self.unsent += frames.pack(kind, frames.ACK, 0, bytes(payload))
        elif kind == frames.SETTINGS and not flags & frames.ACK:
            self._hear_settings(frames.settings(payload))
        elif kind == frames.GOAWAY:
            # A farm that is stopping still answers the calls that it has heard.
            self.draining, last = True, frames.number(payload)
            for unheard in [call for call in self.calls.values() if call.id > last]:
                self.finish(unheard, self._lost("the farm is stopping"), reset=False)

    def _hear_data(self, call: Call | None, flags: int, payload: bytearray) -> None:
        self._unacknowledged += len(payload)
        if self._unacknowledged >= _CONNECTION_WINDOW // 2:
            self.unsent += frames.pack_number(frames.WINDOW_UPDATE, 0, self._unacknowledged)
            self._unacknowledged = 0
        if call:
            call.inbox += frames.content(frames.DATA, flags, payload)
            call.unacknowledged += len(payload)
            call.wake()
            if flags & frames.END_STREAM:
                self._end(call, {})

    def _hear_headers(self, call: Call | None, flags: int, block: bytearray) -> None:
        if len(block) > _HEADER_BYTES:
            raise frames.Malformed("its headers are too large")
        if not flags & frames.END_HEADERS:
            self._block = flags, block
            return
        self._block = None
        # Even those of a call that was given up, since they may change the table.
        headers = self._decoder.decode(bytes(block), raw=True)
        if call and flags & frames.END_STREAM:
            self._end(call, dict(headers))

    def _end(self, call: Call, trailers: dict[bytes, bytes]) -> None:
        still_sending = not call.ending or call.id in self.sending
        self.finish(call, status_error(self.url, trailers), reset=still_sending)

    def _hear_settings(self, settings: dict[int, int]) -> None:
        self._room = min(_CALLS, settings.get(frames.MAX_STREAMS, self._room or _CALLS))
        self._call_window = settings.get(frames.INITIAL_WINDOW, self._call_window)
        asked = settings.get(frames.MAX_FRAME_SIZE, self._frame_bytes)
        self._frame_bytes = max(asked, frames.DEFAULT_FRAME_SIZE)
        table = self._encoder.header_table_size
        if (allowed := settings.get(frames.HEADER_TABLE_SIZE, table)) < table:
            self._encoder.header_table_size = allowed
        self.unsent += frames.pack(frames.SETTINGS, frames.ACK, 0)

    def _lost(self, reason: str) -> Dropped:
        return Dropped(f"lost the connection to the farm at {self.url}: {reason}")

    def close(self, reason: str) -> None:
        self.closed = True
        self.socket.close()
        self.sending.clear()
        while self.calls:
            self.calls.popitem()[1].finish(self._lost(reason))

    def interrupt(self) -> None:
        """Makes whoever waits on this link, on any thread, find it closed."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def disown(self) -> None:
        """In a forked child: closes our copy of the socket, and touches nothing shared."""
        for call in self.calls.values():
            call.wakers.clear()
        Link.close(self, "it belongs to the parent process")
