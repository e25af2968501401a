"""One HTTP/2 connection on a non-blocking socket. Subclasses say how to wait for it."""

import select
import socket
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import H2Error
from h2.settings import SettingCodes, Settings

from rollfarm._errors import Error
from rollfarm._transport.address import DIAL_SECONDS, Address
from rollfarm._transport.call import Call, Dropped, status_error
from rollfarm._transport.headers import Decoder, Encoder

# h2 walks all open streams to start one, and their unread windows must fit in the connection's.
_CALLS = 64
_STREAM_WINDOW = 4 << 20
_CONNECTION_WINDOW = 2**31 - 1
_FRAME_BYTES = 1 << 20
_READ_BYTES = 256 << 10
_UNSENT_BYTES = 256 << 10
_LAST_STREAM_ID = 2**30

_CONFIG = H2Configuration(
    client_side=True,
    header_encoding=None,
    validate_outbound_headers=False,
    normalize_outbound_headers=False,
    validate_inbound_headers=False,
    normalize_inbound_headers=False,
)


class _Connection(H2Connection):
    MAX_CLOSED_STREAMS = 4096

    def __init__(self) -> None:
        super().__init__(_CONFIG)
        self.encoder = Encoder()
        self.decoder = Decoder(self.DEFAULT_MAX_HEADER_LIST_SIZE)
        self.local_settings = Settings(
            initial_values={
                SettingCodes.ENABLE_PUSH: 0,
                SettingCodes.INITIAL_WINDOW_SIZE: _STREAM_WINDOW,
                SettingCodes.MAX_FRAME_SIZE: _FRAME_BYTES,
            }
        )
        self.max_inbound_frame_size = _FRAME_BYTES
        self.initiate_connection()
        self.increment_flow_control_window(_CONNECTION_WINDOW - self.inbound_flow_control_window)

    def _receive_goaway_frame(self, frame: Any) -> tuple[list[Any], list[events.Event]]:
        # h2 would refuse all that follows, but a farm that is stopping still sends outcomes.
        event = events.ConnectionTerminated()
        event.last_stream_id = frame.last_stream_id
        return [], [event]


class Link(ABC):
    def __init__(self, address: Address) -> None:
        """Blocks until the farm has greeted us."""
        self.url = address.url
        self.calls: dict[int, Call] = {}
        self.sending: dict[int, Call] = {}
        self.closed = False
        self.draining = False
        self.unsent = bytearray()
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._room = 0
        self._h2 = _Connection()
        try:
            self.socket = address.dial()
        except OSError as error:
            raise Dropped(f"cannot reach the farm at {self.url}: {error}") from None
        self.poll = select.poll()
        self.poll.register(self.socket, select.POLLIN)
        try:
            self._greet()
        except BaseException:
            self.socket.close()
            raise

    def _greet(self) -> None:
        self.flush()
        while not self._room:
            if self.closed or not self.poll.poll(DIAL_SECONDS * 1000):
                raise Dropped(f"{self.url} does not greet as a farm does; is it the gRPC port?")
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
        stream_id = self._h2.get_next_available_stream_id()
        self._h2.send_headers(stream_id, headers)
        if stream_id > _LAST_STREAM_ID:
            self.draining = True
        call = self.calls[stream_id] = Call(self, stream_id)
        return call

    def acknowledge(self, call: Call) -> None:
        if call.unacknowledged and not self.closed:
            self._h2.acknowledge_received_data(call.unacknowledged, call.id)
            call.unacknowledged = 0

    def finish(self, call: Call, error: Error | None) -> None:
        if self.calls.pop(call.id, None) is None:
            return
        if self.sending.pop(call.id, None) or not call.ending or error:
            with suppress(H2Error):
                self._h2.reset_stream(call.id, ErrorCodes.CANCEL)
        self.acknowledge(call)
        call.finish(error)

    def flush(self) -> None:
        """Sends all that flow control and the socket allow, without waiting."""
        while not self.closed:
            if self.sending and len(self.unsent) < _UNSENT_BYTES:
                for call in list(self.sending.values()):
                    self._frame(call)
            self.unsent += self._h2.data_to_send()
            if not self.unsent:
                return
            try:
                del self.unsent[: self.socket.send(self.unsent, socket.MSG_NOSIGNAL)]
            except BlockingIOError:
                return
            except OSError:
                # The farm's last words may be unread. Reading finds them, and then the end.
                self.unsent.clear()
                return
            if not (self.unsent or self.sending):
                return

    def _frame(self, call: Call) -> None:
        h2, outbox = self._h2, call.outbox
        budget = max(0, min(h2.local_flow_control_window(call.id), _UNSENT_BYTES))
        while outbox and (budget or not outbox[0]):
            data = outbox.popleft()
            size = min(len(data), budget, h2.max_outbound_frame_size)
            if size < len(data):
                outbox.appendleft(data[size:])
            last = call.ending and not outbox
            if size:
                h2.send_data(call.id, bytes(data[:size]), end_stream=last)
            elif last:
                h2.end_stream(call.id)
            budget -= size
        if not outbox:
            del self.sending[call.id]
            call.wake()

    def read(self) -> None:
        """Takes in what has arrived, without waiting."""
        try:
            count = self.socket.recv_into(self._buffer)
            happened = self._h2.receive_data(bytes(self._buffer[:count]))
        except BlockingIOError:
            return
        except (OSError, H2Error) as error:
            self.close(str(error))
            return
        if not count:
            self.close("it was closed")
        for event in happened:
            self._handle(event)

    def _handle(self, event: Any) -> None:
        kind = type(event)
        if kind is events.RemoteSettingsChanged:
            self._room = min(_CALLS, self._h2.remote_settings.max_concurrent_streams)
        elif kind is events.ConnectionTerminated:
            self.draining = True
            for unheard in [c for c in self.calls.values() if c.id > event.last_stream_id]:
                self.finish(unheard, self._lost("the farm is stopping"))
        elif (call := self.calls.get(getattr(event, "stream_id", 0))) is None:
            return
        elif kind is events.DataReceived:
            call.inbox += event.data
            call.unacknowledged += event.flow_controlled_length
            call.wake()
        elif kind is events.TrailersReceived or (
            kind is events.ResponseReceived and event.stream_ended
        ):
            self.finish(call, status_error(self.url, dict(event.headers)))
        elif kind is events.StreamEnded:
            self.finish(call, status_error(self.url, {}))
        elif kind is events.StreamReset:
            self.finish(call, self._lost(f"the call was reset with {event.error_code!r}"))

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
