"""What `start` returns."""

import asyncio
import atexit
import os
import time
from typing import Any

import ray
from ray.exceptions import RayActorError

from rollfarm import aio
from rollfarm._blocking import Farm, connect
from rollfarm._errors import Error, Unreachable
from rollfarm._opening import opening
from rollfarm._text import Path

NAMESPACE = "rollfarm"
# Enough for a farm that is being started again.
_DIAL_SECONDS = 60
_REDIAL_PAUSE = 0.25


class Handle:
    """A farm on a Ray cluster. It pickles; a copy can connect, but owns nothing."""

    def __init__(self, name: str, url: str, http_url: str, token: str) -> None:
        self.name = name
        """Of the farm's actor, in the Ray namespace `rollfarm`."""
        self.url = url
        self.http_url = http_url
        self.token = token
        self._owned: tuple[int, Any] | None = None

    def __repr__(self) -> str:
        return f"<rollfarm.ray.Handle {self.url}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Handle, (self.name, self.url, self.http_url, self.token)

    def connect(self, *, runtime: str | None = None, ca_file: Path | None = None) -> Farm:
        """A new client, as from `rollfarm.connect`. Waits for a farm that is restarting."""
        deadline = time.monotonic() + _DIAL_SECONDS
        while True:
            try:
                return connect(self.url, token=self.token, runtime=runtime, ca_file=ca_file)
            except Unreachable as error:
                self._pause_or_give_up(error, deadline)

    @opening
    async def connect_aio(
        self, *, runtime: str | None = None, ca_file: Path | None = None
    ) -> aio.Farm:
        """The same, as from `rollfarm.aio.connect`."""
        deadline = time.monotonic() + _DIAL_SECONDS
        while True:
            try:
                return await aio.connect(
                    self.url, token=self.token, runtime=runtime, ca_file=ca_file
                )
            except Unreachable as error:
                await asyncio.to_thread(self._pause_or_give_up, error, deadline)

    def close(self) -> None:
        """Returns once the records are whole and the workers have gone. A copy does nothing."""
        if self._owned is None or self._owned[0] != os.getpid():
            return
        (_, actor), self._owned = self._owned, None
        atexit.unregister(self.close)
        if ray.is_initialized() and self._has_actor() and (failure := _stop(actor)):
            raise Error(f"the next farm with the same `out` finishes the records, since {failure}")

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _own(self, actor: Any) -> None:
        self._owned = os.getpid(), actor
        # This also keeps the actor, which Ray would end with the last reference to it.
        atexit.register(self.close)

    def _has_actor(self) -> bool:
        try:
            ray.get_actor(self.name, NAMESPACE)
        except ValueError:
            return False
        return True

    def _pause_or_give_up(self, error: Unreachable, deadline: float) -> None:
        # Asking a Ray that is not initialised would start one.
        if ray.is_initialized() and not self._has_actor():
            raise Unreachable(
                f"the farm at {self.url} was closed, or has lost its node or its owner"
            ) from error
        if time.monotonic() > deadline:
            raise error
        time.sleep(_REDIAL_PAUSE)


def _stop(actor: Any) -> str | None:
    """Ends a farm's actor, and says what went wrong with the farm, if anything."""
    try:
        failure: str | None = ray.get(actor.stop.remote())
        return failure
    except RayActorError:
        return None
    finally:
        ray.kill(actor)
