"""Keeps this process's episodes alive, from a thread that no event loop can hold up."""

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

from rollfarm import _decoding
from rollfarm._errors import Error, Refused
from rollfarm._results import Outcome
from rollfarm._transport.address import Address
from rollfarm._transport.blocking import BlockingChannel, run
from rollfarm.v1 import episode_pb2, farm_pb2

_RENEWALS_PER_LEASE = 4


class Lease:
    """Renewed until it has an outcome, or until nothing refers to it."""

    def __init__(self, episode_id: str) -> None:
        self.episode_id = episode_id
        self.owner = os.getpid()
        self.outcome: Outcome | None = None
        self.on_end: list[Callable[[], None]] = []

    def end(self, message: episode_pb2.Outcome) -> Outcome:
        outcome = self.outcome = _decoding.outcome(message)
        for callback in self.on_end.copy():
            callback()
        return outcome


class Leases:
    def __init__(self, address: Address, lease_seconds: float) -> None:
        self._channel = BlockingChannel(address)
        self._period = lease_seconds / _RENEWALS_PER_LEASE
        self._reset()
        _everyones.add(self)

    def _reset(self) -> None:
        self._held: weakref.WeakValueDictionary[str, Lease] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._renewing = False

    def of(self, episode_id: str) -> Lease:
        """Every handle on an episode shares one lease, so that it lasts as long as any of them."""
        with self._lock:
            return self._held.get(episode_id) or Lease(episode_id)

    def hold(self, lease: Lease) -> None:
        with self._lock:
            self._held[lease.episode_id] = lease
            if not self._renewing:
                threading.Thread(target=self._renew, name="rollfarm-leases", daemon=True).start()
                self._renewing = True

    def release(self, episode_id: str) -> None:
        with self._lock:
            self._held.pop(episode_id, None)

    def _renew(self) -> None:
        while True:
            closing = self._closing.wait(self._period)
            with self._lock:
                request = farm_pb2.RenewLeasesRequest(episode_ids=list(self._held))
                if closing or not request.episode_ids:
                    self._renewing = False
                    return
            # The next round tries again, and the episode's own next call reports the trouble.
            with suppress(Error):
                response = run(self._channel.once("RenewLeases", request.SerializeToString()))
                for ended in farm_pb2.RenewLeasesResponse.FromString(response).ended_episode_ids:
                    self.release(ended)

    def close(self) -> None:
        """Closes the episodes that are still open. If the farm is gone, so are they."""
        with self._lock:
            leases = list(self._held.values())
        try:
            with suppress(Error):
                for lease in leases:
                    self._close_episode(lease)
        finally:
            self._closing.set()
            self._channel.close()

    def _close_episode(self, lease: Lease) -> None:
        request = farm_pb2.CloseEpisodeRequest(episode_id=lease.episode_id)
        with suppress(Refused):
            response = run(self._channel.once("CloseEpisode", request.SerializeToString()))
            lease.end(farm_pb2.CloseEpisodeResponse.FromString(response).outcome)


_everyones: weakref.WeakSet[Leases] = weakref.WeakSet()


def _after_fork() -> None:
    """A child may use its parent's episodes, but neither keeps them alive nor closes them."""
    for leases in _everyones:
        leases._reset()


os.register_at_fork(after_in_child=_after_fork)
