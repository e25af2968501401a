"""Calls to one farm, over as many links as they need, sent again when a link drops."""

import os
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import TypeVar

from rollfarm._errors import Error, Unreachable
from rollfarm._transport.address import Address
from rollfarm._transport.call import Call, Dropped, Unanswered, frame
from rollfarm._transport.link import Link

T = TypeVar("T")

# The last one repeats.
_RETRY_DELAYS = (0, 0.05, 0.1, 0.25, 0.5, 1)
# A drop after an attempt this long is a new mishap, not the same one again.
_FRESH_START_SECONDS = 60


def request_id() -> str:
    """From the kernel, since forked children and seeded trainers share any other source."""
    return os.urandom(16).hex()


class Channel(ABC):
    def __init__(self, address: Address) -> None:
        self.address = address
        self.closed = False
        # How long a lost farm is dialled. The farm itself says, in `Describe`.
        self.redial_seconds = 0.0
        self.worth_retrying: Callable[[], bool] = lambda: True
        self._headers: dict[str, list[tuple[bytes, bytes]]] = {}
        _channels.add(self)

    @abstractmethod
    async def link(self) -> Link:
        """One with room for a call."""

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @staticmethod
    @abstractmethod
    async def offload(work: Callable[[], T]) -> T:
        """Does something that blocks, without stalling an event loop."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def after_fork(self) -> None: ...

    def check_open(self) -> None:
        if self.closed:
            raise Error(f"the client of {self.address.url} is closed; connect again")

    async def start(self, method: str) -> Call:
        self.check_open()
        if method not in self._headers:
            self._headers[method] = self.address.headers(method)
        return (await self.link()).start(self._headers[method])

    async def once(self, method: str, request: bytes) -> bytes:
        frames = frame(request)
        with await self.start(method) as call:
            call.send(frames, last=True)
            response = await call.receive()
            if response is None or await call.receive() is not None:
                raise Unreachable(f"{self.address.url} did not answer {method} as a farm does")
            return response

    async def unary(self, method: str, request: bytes) -> bytes:
        return await self.retry(lambda: self.once(method, request))

    async def retry(self, attempt: Callable[[], Awaitable[T]]) -> T:
        failures, waited = 0, 0.0
        while True:
            began = time.monotonic()
            try:
                return await attempt()
            except Dropped as dropped:
                self.check_open()
                took = time.monotonic() - began
                if isinstance(dropped, Unanswered):
                    waited += took
                elif took > _FRESH_START_SECONDS:
                    failures, waited = 0, 0.0
                if failures and (waited >= self.redial_seconds or not self.worth_retrying()):
                    raise Unreachable(str(dropped)) from None
            delay = _RETRY_DELAYS[min(failures, len(_RETRY_DELAYS) - 1)]
            await self.sleep(delay)
            failures, waited = failures + 1, waited + delay


_channels: weakref.WeakSet[Channel] = weakref.WeakSet()


def _after_fork() -> None:
    for channel in _channels:
        channel.after_fork()


os.register_at_fork(after_in_child=_after_fork)
