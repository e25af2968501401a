"""Calls that wait on the running event loop, many to a link. Each loop has links of its own."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from rollfarm._errors import Error
from rollfarm._transport.address import Address
from rollfarm._transport.call import Call
from rollfarm._transport.channel import Channel
from rollfarm._transport.link import Link

T = TypeVar("T")


class _LoopLink(Link):
    """Watches its own socket. An asyncio transport could not be closed once its loop has been."""

    _loop: asyncio.AbstractEventLoop | None = None
    _writing = False

    def attach(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        loop.add_reader(self.socket.fileno(), self._readable)

    def _readable(self) -> None:
        self.read()
        self.flush()
        self._close_if_drained()

    def flush(self) -> None:
        super().flush()
        if self._loop and not self.closed and self._writing != bool(self.unsent):
            self._writing = not self._writing
            if self._writing:
                self._loop.add_writer(self.socket.fileno(), self.flush)
            else:
                self._loop.remove_writer(self.socket.fileno())

    async def wait(self, call: Call) -> None:
        woken: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        def wake() -> None:
            if not woken.done() and not woken.get_loop().is_closed():
                woken.set_result(None)

        call.wakers.append(wake)
        await woken

    def release(self, call: Call) -> None:
        if not call.done:
            self.finish(call, Error("the call was given up"))
            self.flush()
            self._close_if_drained()

    def _close_if_drained(self) -> None:
        if self.draining and not self.calls:
            self.close("the farm is stopping")

    def close(self, reason: str) -> None:
        if self._loop and not self.closed and not self._loop.is_closed():
            self._loop.remove_reader(self.socket.fileno())
            self._loop.remove_writer(self.socket.fileno())
        super().close(reason)


class _Pool:
    """The links of one loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.links: list[_LoopLink] = []
        self._dialling: asyncio.Future[_LoopLink] | None = None

    async def grow(self, address: Address) -> None:
        """However many calls ask at once, they wait for the same dial."""
        if self._dialling is None:
            self._dialling = self.loop.run_in_executor(None, _LoopLink, address)
            self._dialling.add_done_callback(self._dialled)
        if self._dialling.done():
            # `_dialled` is yet to run. Awaiting a finished future would never give it its turn.
            await asyncio.sleep(0)
        else:
            await asyncio.shield(self._dialling)

    def _dialled(self, dial: "asyncio.Future[_LoopLink]") -> None:
        self._dialling = None
        if not dial.cancelled() and dial.exception() is None:
            dial.result().attach(self.loop)
            self.links = [link for link in self.links if not link.closed] + [dial.result()]

    def close(self) -> None:
        for link in self.links:
            link.close("the client was closed")


class LoopChannel(Channel):
    def __init__(self, address: Address) -> None:
        self._pools: dict[asyncio.AbstractEventLoop, _Pool] = {}
        super().__init__(address)

    async def link(self) -> Link:
        loop = asyncio.get_running_loop()
        if (pool := self._pools.get(loop)) is None:
            for old in self._pools.copy():
                if old.is_closed() and (stale := self._pools.pop(old, None)):
                    stale.close()
            pool = self._pools[loop] = _Pool(loop)
        while True:
            for link in pool.links:
                if link.has_room():
                    return link
            await pool.grow(self.address)
            if self.closed:
                pool.close()
                self.check_open()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    @staticmethod
    async def offload(work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    def close(self) -> None:
        self.closed = True
        current = None
        with suppress(RuntimeError):
            current = asyncio.get_running_loop()
        while self._pools:
            loop, pool = self._pools.popitem()
            if loop.is_running() and loop is not current:
                loop.call_soon_threadsafe(pool.close)
            else:
                pool.close()

    def after_fork(self) -> None:
        while self._pools:
            for link in self._pools.popitem()[1].links:
                link.disown()
