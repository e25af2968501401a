"""What the adapters for other tools share: one farm for the process, and a rule for blame."""

import asyncio
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rollfarm import _blocking, aio
from rollfarm._errors import EpisodeEnded, Refused, Unreachable
from rollfarm._task import Limits

# For tools that keep their own clock and count their own turns.
ROOMY = Limits(time="24h", steps=1_000_000)

_connecting = threading.Lock()


@functools.cache
def _blocking_farm() -> _blocking.Farm:
    return _blocking.connect()


def default_farm() -> _blocking.Farm:
    """That of ROLLFARM_URL, or else a private one that lasts as long as the process."""
    with _connecting:
        return _blocking_farm()


_aio_farms: list[aio.Farm] = []


async def default_aio_farm() -> aio.Farm:
    """Another client of `default_farm()`."""
    if not _aio_farms:
        farm = await aio.connect((await asyncio.to_thread(default_farm)).url)
        if _aio_farms:
            await farm.close()
        else:
            _aio_farms.append(farm)
    return _aio_farms[0]


def is_fault(error: BaseException) -> bool:
    """Whether the policy cannot have caused this error, so that it must not lead to a reward."""
    if isinstance(error, EpisodeEnded):
        return error.outcome.status in ("farm_error", "task_error", "abandoned")
    if isinstance(error, Refused):
        return error.code != "INVALID_ARGUMENT"
    return isinstance(error, Unreachable)


class Watch:
    """Remembers a fault in one episode. Agents catch errors and go on, and the work that they
    then lack would be graded as their own failure."""

    def __init__(self, raised: Callable[[str], Exception]) -> None:
        self._raised = raised
        self.fault: Exception | None = None

    def check(self) -> None:
        if self.fault:
            raise self._raised(f"rollfarm failed, not the agent: {self.fault}") from self.fault

    @contextmanager
    def step(self) -> Iterator[None]:
        self.check()
        try:
            yield
        except Exception as error:
            if is_fault(error):
                self.fault = error
                self.check()
            raise
