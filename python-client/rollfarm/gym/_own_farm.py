"""The farm of environments that were given none. They share it, and the last to close ends it."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import rollfarm


class _Shared:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.farm: rollfarm.Farm | None = None
        self.users = 0


_by_process: dict[int, _Shared] = {}


@contextmanager
def borrowed() -> Iterator[rollfarm.Farm]:
    """The borrower's records are whole once it has given the farm back."""
    shared = _by_process.setdefault(os.getpid(), _Shared())
    with shared.lock:
        farm = shared.farm = shared.farm or rollfarm.connect()
        shared.users += 1
    try:
        yield farm
    finally:
        with shared.lock:
            shared.users -= 1
            try:
                farm.flush()
            finally:
                if not shared.users:
                    shared.farm = None
                    farm.close()
