"""Calls that block their thread. Each has a link to itself, so none takes a lock."""

import select
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from rollfarm._transport.address import Address
from rollfarm._transport.call import Call
from rollfarm._transport.channel import Channel
from rollfarm._transport.link import Link

T = TypeVar("T")

_IDLE_LINKS = 256


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that waits only on a `BlockingChannel`."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        value: T = stop.value
        return value
    coroutine.close()
    raise RuntimeError("a blocking call tried to wait on an event loop")


class _BlockingLink(Link):
    def __init__(self, address: Address, give_back: Callable[["_BlockingLink"], None]) -> None:
        super().__init__(address)
        self._give_back = give_back

    async def wait(self, call: Call) -> None:
        self.poll.modify(self.socket, select.POLLIN | (select.POLLOUT if self.unsent else 0))
        self.poll.poll()
        self.read()

    def release(self, call: Call) -> None:
        if not call.done:
            # Ctrl-C can land in the middle of a frame, so the link cannot be trusted again.
            self.close("the call was given up")
        self.flush()
        self._give_back(self)


class BlockingChannel(Channel):
    def __init__(self, address: Address) -> None:
        self._links: set[_BlockingLink] = set()
        self._idle: list[_BlockingLink] = []
        super().__init__(address)

    async def link(self) -> Link:
        while link := self._pop_idle():
            # The farm may have hung up while the link was idle.
            while not link.closed and link.poll.poll(0):
                link.poll.modify(link.socket, select.POLLIN)
                link.read()
            if link.has_room():
                return link
            self._discard(link)
        link = _BlockingLink(self.address, self._give_back)
        self._links.add(link)
        if self.closed:
            self._discard(link)
            self.check_open()
        return link

    def _pop_idle(self) -> _BlockingLink | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _give_back(self, link: _BlockingLink) -> None:
        if link.has_room() and len(self._idle) < _IDLE_LINKS and not self.closed:
            self._idle.append(link)
        else:
            self._discard(link)

    def _discard(self, link: _BlockingLink) -> None:
        link.close("it is no longer needed")
        self._links.discard(link)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    @staticmethod
    async def offload(work: Callable[[], T]) -> T:
        return work()

    def close(self) -> None:
        self.closed = True
        while link := self._pop_idle():
            self._discard(link)
        for link in self._links.copy():
            link.interrupt()

    def after_fork(self) -> None:
        self._idle.clear()
        while self._links:
            self._links.pop().disown()
