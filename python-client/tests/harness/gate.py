"""Holds a command in a sandbox until the test lets it go on, with no help from the farm."""

import os
import secrets
import signal
from contextlib import suppress
from pathlib import Path

from harness import eventually
from harness.host import alive, processes


class Gate:
    """For runtimes whose processes the host can see."""

    def __init__(self):
        self._word = secrets.token_hex(8)
        self.script = f"sh -c 'kill -STOP $$' {self._word}"

    def waiting(self):
        return list(filter(is_stopped, processes(self._word)))

    def await_arrivals(self, count=1):
        eventually(lambda: len(self.waiting()) == count)
        return self.waiting()

    def open(self):
        """Lets those through that are waiting. Later ones wait again."""
        pids = eventually(self.waiting)
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
        eventually(lambda: not alive(pids))


def is_stopped(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"
