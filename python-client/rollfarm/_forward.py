"""A local port that leads to one in a sandbox."""

import asyncio
import logging
import os
import socket
import threading
from contextlib import suppress

from rollfarm._errors import Error
from rollfarm._steps import CHUNK_BYTES, Steps
from rollfarm._transport.call import Call, frame
from rollfarm._transport.loop import LoopChannel
from rollfarm.v1 import farm_pb2

_CONNECTIONS = 256
_ACCEPT_PAUSE_SECONDS = 0.1

_log = logging.getLogger("rollfarm")


class Forward:
    """Runs on a thread of its own, so the caller may use the port with blocking code."""

    def __init__(self, steps: Steps, port: int) -> None:
        self._steps = steps
        self._start = farm_pb2.ForwardRequest.Start(episode_id=steps.lease.episode_id, port=port)
        self._owner = os.getpid()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setblocking(False)
        self._port: int = self._listener.getsockname()[1]
        self._loop = asyncio.new_event_loop()
        self._serving = self._loop.create_task(self._serve())
        self._thread = threading.Thread(target=self._run, name="rollfarm-forward", daemon=True)
        self._thread.start()
        steps.lease.on_end.append(self._stop)

    @property
    def port(self) -> int:
        """On 127.0.0.1."""
        return self._port

    async def close(self) -> None:
        """Stops listening, and drops the open connections. The episode's end does so too."""
        self._stop()
        await self._steps.channel.offload(self._thread.join)

    async def __aenter__(self) -> "Forward":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _stop(self) -> None:
        with suppress(ValueError, RuntimeError):
            self._steps.lease.on_end.remove(self._stop)
            if os.getpid() == self._owner:
                self._loop.call_soon_threadsafe(self._serving.cancel)

    def _run(self) -> None:
        with self._listener, suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._serving)
        self._loop.close()

    async def _serve(self) -> None:
        channel = LoopChannel(self._steps.channel.address)
        relays: set[asyncio.Task[None]] = set()
        try:
            while True:
                if len(relays) >= _CONNECTIONS:
                    await asyncio.wait(relays, return_when=asyncio.FIRST_COMPLETED)
                try:
                    local, _ = await self._loop.sock_accept(self._listener)
                except OSError as error:
                    _log.warning("port %d cannot accept: %s", self._port, error)
                    await asyncio.sleep(_ACCEPT_PAUSE_SECONDS)
                    continue
                relay = asyncio.create_task(self._relay(channel, local))
                relays.add(relay)
                relay.add_done_callback(relays.discard)
        finally:
            for relay in relays:
                relay.cancel()
            await asyncio.gather(*relays, return_exceptions=True)
            channel.close()

    async def _relay(self, channel: LoopChannel, local: socket.socket) -> None:
        try:
            local.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with await channel.start("Forward") as call:
                call.send(frame(farm_pb2.ForwardRequest(start=self._start).SerializeToString()))
                await call.receive()
                inward = asyncio.create_task(self._carry_in(local, call))
                try:
                    while (message := await call.receive()) is not None:
                        if data := farm_pb2.ForwardResponse.FromString(message).data:
                            await self._loop.sock_sendall(local, data)
                        else:
                            local.shutdown(socket.SHUT_WR)
                finally:
                    inward.cancel()
                    await asyncio.wait([inward])
        except (Error, OSError) as error:
            # As with any proxy, the local side sees its connection close.
            _log.info("a connection to port %d ended: %s", self._start.port, error)
        finally:
            local.close()

    async def _carry_in(self, local: socket.socket, call: Call) -> None:
        try:
            while data := await self._loop.sock_recv(local, CHUNK_BYTES):
                call.send(frame(farm_pb2.ForwardRequest(data=data).SerializeToString()))
                await call.drain()
        except OSError:
            call.link.release(call)
        else:
            call.send(b"", last=True)
            await call.drain()
